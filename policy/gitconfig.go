package policy

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/belay-sandbox/belay/internal/gitconfig"
)

// harmlessKeys can be set to anything: none makes git run a program, read another config or write elsewhere.
// docs/guards.md publishes the list. A "*" in the middle is a subsection.
const harmlessKeys = `core.{repositoryformatversion,filemode,bare,logallrefupdates,ignorecase,symlinks,precomposeunicode}
	core.{autocrlf,eol,safecrlf,quotepath,abbrev,whitespace,commentchar,compression,longpaths,trustctime,checkstat}
	core.{sparsecheckout,sparsecheckoutcone,untrackedcache,preloadindex,commitgraph,multipackindex,splitindex}
	extensions.{objectformat,refstorage,worktreeconfig,relativeworktrees} index.{sparse,version} feature.manyfiles
	{user,author,committer}.{name,email} user.useconfigonly init.defaultbranch {commit,tag}.gpgsign
	remote.*.{fetch,push,tagopt,mirror,prune,promisor,partialclonefilter,followremotehead,gh-resolved}
	branch.*.{merge,rebase,description,gh-merge-base,vscode-merge-base,github-pr-*} branch.{autosetupmerge,autosetuprebase,sort}
	submodule.*.{active,branch,ignore,shallow} submodule.active
	pull.{rebase,ff} push.{default,autosetupremote,followtags} fetch.{prune,prunetags}
	merge.{ff,conflictstyle,renames} rebase.{autostash,autosquash,updaterefs} rerere.{enabled,autoupdate}
	diff.{algorithm,renames,colormoved} status.{short,branch} log.{date,decorate} color.* advice.*
	gc.{auto,autodetach} maintenance.{auto,strategy} receive.denycurrentbranch
	lfs.repositoryformatversion lfs.*.{access,locksverify} filter.lfs.required`

var harmlessGitKeys = sync.OnceValue(func() globs { return globsOf(strings.Fields(harmlessKeys)...) })

// configRefusal says what is wrong with the settings that after adds to a git config, if anything is.
func configRefusal(before, after []byte, harmless func(gitconfig.Entry) bool) string {
	entries, err := gitconfig.Parse(after)
	if err != nil {
		return "git on the host obeys this config, and " + err.Error()
	}
	known := map[gitconfig.Entry]bool{}
	old, _ := gitconfig.Parse(before) // what follows a mistake counts as new
	for _, e := range old {
		known[e] = true
	}
	for _, e := range entries {
		if !known[e] && !harmless(e) {
			return fmt.Sprintf("git on the host obeys this config, and %.100q with this value is not known to be harmless", e.Key)
		}
	}
	return ""
}

func (p *Policy) isHarmless(path string, e gitconfig.Entry) bool {
	is := func(keys ...string) bool { return globs(keys).match(e.Key) }
	among := func(values ...string) bool { return globs(values).match(e.Value) }
	switch {
	case is("remote.*.url", "remote.*.pushurl", "submodule.*.url", "branch.*.remote", "branch.*.pushremote", "remote.pushdefault"):
		return isPlainRemote(e.Value)
	case is("submodule.*.update"):
		return among("checkout", "rebase", "merge", "none")
	case is("core.fsmonitor"):
		return among("false")
	case is("filter.lfs.clean", "filter.lfs.smudge", "filter.lfs.process"):
		return among("git-lfs clean -- %f", "git-lfs smudge -- %f", "git-lfs filter-process")
	case is("core.worktree"):
		return p.isSubmoduleTree(path, e.Value)
	case is("receive.denycurrentbranch"):
		return !strings.EqualFold(e.Value, "updateInstead") // a push would check files out
	}
	return !strings.HasPrefix(e.Value, "-") && harmlessGitKeys().match(e.Key)
}

// isSubmoduleTree judges core.worktree, which only a submodule needs. Git on the host writes there, so it must
// hold nothing guarded, and lie within its repository, or moving that would make it lead elsewhere.
func (p *Policy) isSubmoduleTree(config, value string) bool {
	rest, _ := cutGitFolder(config)
	repository := filepath.Dir(strings.TrimSuffix(config, "/"+rest))
	tree, inWorkspace := p.follow(filepath.Dir(config), value)
	below, inRepository := beneath(repository, tree)
	return inWorkspace && inRepository && below != "." && strings.Contains("/"+rest, "/modules/") &&
		!inGitFolder(tree) && !p.reachesHostExecuted(tree)
}

// treeStrays reports whether moving a config takes its core.worktree from an allowed place to another.
func (p *Policy) treeStrays(from, to string, config []byte) bool {
	entries, _ := gitconfig.Parse(config) // Content refuses a config with a mistake
	return slices.ContainsFunc(entries, func(e gitconfig.Entry) bool {
		return e.Key == "core.worktree" && p.isSubmoduleTree(from, e.Value) && !p.isSubmoduleTree(to, e.Value)
	})
}

// isPlainRemote accepts a remote's name, a path, or a URL for which git runs no helper and passes ssh no option.
func isPlainRemote(remote string) bool {
	scheme, rest, isURL := strings.Cut(remote, "://")
	if !isURL {
		scheme, rest = "ssh", remote
	}
	name, _, _ := strings.Cut(remote, ":")
	isHelper := strings.HasPrefix(remote[len(name):], "::") && !strings.Contains(name, "[")
	return globs{"https", "http", "ssh", "git", "file"}.match(scheme) && !isHelper &&
		!globs{"-*", "*@-*", `\[-*`, "*[[:cntrl:]]*"}.match(rest)
}
