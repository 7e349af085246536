package policy

import (
	"bytes"
	"path/filepath"
	"slices"
	"strings"
)

// Git on the host obeys a few files in every git folder. A git folder is known by its name, .git or NAME.git,
// and no other folder can be made into one, because it cannot get a HEAD.

// MaxJudged is the largest content that Content accepts, in bytes.
const MaxJudged = 1 << 20

// A gitRole is what a path means to git.
type gitRole uint8

const (
	gitNothing   gitRole = iota
	gitData              // in a git folder, and not obeyed
	gitPointer           // .git itself, which as a file names the real folder
	gitStrayHead         // a HEAD outside any git folder
	gitTodo
	gitCommonDir
	gitConfig
	gitHooks // the folder
	gitHook
)

func hasSuffixFold(s, suffix string) bool {
	return len(s) >= len(suffix) && strings.EqualFold(s[len(s)-len(suffix):], suffix)
}

// cutGitFolder returns what follows the first git folder in path.
func cutGitFolder(path string) (rest string, found bool) {
	for {
		dot := strings.IndexByte(path, '.')
		if dot < 0 || len(path)-dot < len(".git") {
			return "", false
		}
		if path = path[dot+1:]; strings.EqualFold(path[:3], "git") && (len(path) == 3 || path[3] == '/') {
			return path[min(len(path), 4):], true
		}
	}
}

func inGitFolder(path string) bool {
	_, found := cutGitFolder(path)
	return found
}

// gitTail returns the end of path, from the ".git" of its first git folder on.
func gitTail(path string) string {
	rest, found := cutGitFolder(path)
	if !found {
		return ""
	}
	return ".git/" + rest
}

func inRootRepository(path string) bool {
	first, _, _ := strings.Cut(path, "/")
	return strings.EqualFold(first, ".git")
}

// gitRoleOf returns the weightiest role that path has in any git folder above it.
func gitRoleOf(path string) (role gitRole) {
	for rest, found := cutGitFolder(path); found && rest != ""; rest, found = cutGitFolder(rest) {
		role = max(role, roleInGitFolder(rest))
	}
	switch base := baseName(path); {
	case strings.EqualFold(base, ".git"):
		return max(role, gitPointer)
	case role == gitNothing && strings.EqualFold(base, "HEAD"):
		return gitStrayHead
	}
	return role
}

func roleInGitFolder(path string) gitRole {
	first, rest, _ := strings.Cut(path, "/")
	switch {
	case strings.EqualFold(first, "hooks") && rest == "":
		return gitHooks
	case strings.EqualFold(first, "hooks") && !hasSuffixFold(rest, ".sample"):
		return gitHook
	case strings.EqualFold(path, "config"), strings.EqualFold(path, "config.worktree"):
		return gitConfig
	case strings.EqualFold(path, "commondir"):
		return gitCommonDir
	case strings.EqualFold(path, "rebase-merge/git-rebase-todo"):
		return gitTodo
	case !strings.EqualFold(first, "modules") && !strings.EqualFold(first, "worktrees"):
		return gitData
	}
	// A submodule's name may hold slashes, so any folder below could be a git folder. But "hooks" could also be
	// part of that name or of a branch's, so there only the names that git runs are hooks.
	role := gitData
	for ; rest != ""; _, rest, _ = strings.Cut(rest, "/") {
		name, below, _ := strings.Cut(rest, "/")
		if strings.EqualFold(name, "modules") || strings.EqualFold(name, "worktrees") {
			continue
		}
		if r := roleInGitFolder(rest); r != gitHook || isHookName(below) {
			role = max(role, r)
		}
	}
	return role
}

func isHookName(name string) bool {
	return slices.ContainsFunc([]string{
		"pre-*", "post-*", "*-msg", "update", "proc-receive", "push-to-checkout", "reference-transaction",
		"sendemail-validate", "fsmonitor-watchman*", "p4-*",
	}, func(glob string) bool { return matchGlob(glob, name, true) })
}

// gitRefusal says why an entry's name and kind alone rule out a change, if they do.
func gitRefusal(e Entry, perm Perm) string {
	role := gitRoleOf(e.Path)
	switch {
	case perm != Delete && e.Link != "" && hasSuffixFold(e.Path, ".git"):
		return "git on the host would take this symlink for a git folder, and it could lead to one that is not guarded"
	case role == gitNothing || role == gitStrayHead:
	case role == gitHook && perm != Delete:
		return "git on the host runs its hooks, so not even a git checkout may change them"
	case perm != Delete && e.Link != "" && !isSymlinkProbe(e):
		return "git on the host would follow a symlink in its folder to a place that is not guarded"
	case !inRootRepository(e.Path):
	case len(e.Path) == len(".git") && !e.Dir:
		return "it tells git on the host where the workspace's repository is"
	case perm == Delete && !e.Own && role >= gitPointer && role != gitTodo && belongsToRoot(e.Path):
		return "the workspace's own repository keeps its hooks and its config"
	}
	return ""
}

// belongsToRoot tells the root repository's own files from those of its submodules and worktrees, which come and go.
func belongsToRoot(path string) bool {
	_, rest, _ := strings.Cut(path, "/")
	first, below, _ := strings.Cut(rest, "/")
	return below == "" || strings.EqualFold(first, "hooks")
}

// isSymlinkProbe recognises the link with which git init finds out whether symlinks work.
func isSymlinkProbe(e Entry) bool {
	return e.Link == "testing" && matchGlob("t??????", baseName(e.Path), false)
}

// JudgesContent reports whether a file at path may only hold what Content allows.
func (p *Policy) JudgesContent(path string) bool {
	role := gitRoleOf(path)
	if role < gitPointer || role > gitConfig {
		return false
	}
	s := subjectOf(path, false)
	return p.guardsHost(&s) && !p.unprotected.matches(&s) && (role != gitStrayHead || !guardLists().thirdParty.matches(&s))
}

// Content decides whether the file at path may go from one content to another. A new file has none before.
func (p *Policy) Content(path string, before, after []byte) Decision {
	reason, line := "", strings.TrimRight(string(after), "\r\n")
	switch role := gitRoleOf(path); {
	case len(after) == 0 || !p.JudgesContent(path):
	case len(after) > MaxJudged:
		reason = "git on the host obeys this file, and it is too large to check"
	case role == gitConfig && !isRefContent(path, line):
		reason = p.configRefusal(path, before, after)
	case role == gitCommonDir:
		worktrees := filepath.Dir(filepath.Dir(path))
		if line != "../.." || !strings.EqualFold(baseName(worktrees), "worktrees") || !p.isGuardedGitFolder(filepath.Dir(worktrees)) {
			reason = "commondir may only lead from a linked worktree to its own repository"
		}
	case role == gitPointer && !bytes.Equal(before, after):
		if folder, ok := p.pointee(path, after); !ok || !p.isGuardedGitFolder(folder) {
			reason = "a .git file may only point to a guarded git folder in the workspace"
		}
	case role == gitStrayHead && looksLikeHead(after) && !looksLikeHead(before):
		d := hostExecutedRefusal("this HEAD would make its folder a bare repository, whose config and hooks git on the host obeys")
		d.Hint = "give a bare repository a name that ends in .git, or add the folder to filesystem.guards.host_executed.except"
		return d
	case role == gitTodo && addsExec(before, after):
		reason = "git rebase --continue on the host would run this exec line"
	}
	if reason != "" {
		return hostExecutedRefusal(reason)
	}
	return Decision{Effect: Allow, Rule: hostExecutedRule}
}

// CarriedContent is Content for a file that gets a new path because a folder above it is renamed.
func (p *Policy) CarriedContent(from, to string, content []byte) Decision {
	if !p.JudgesContent(from) {
		return p.Content(to, nil, content)
	}
	if gitRoleOf(to) == gitConfig && p.JudgesContent(to) && p.treeStrays(from, to, content) {
		return hostExecutedRefusal("from there, this config's core.worktree would have git on the host write to another place")
	}
	return p.Content(to, content, content)
}

// isRefContent recognises a submodule's branch that is called "config", or its reflog. With no section
// in it, it sets nothing.
func isRefContent(path, content string) bool {
	return strings.Contains(path, "/refs/") && looksLikeHead([]byte(content)) && !strings.Contains(content, "[")
}

func looksLikeHead(content []byte) bool {
	const sha1Digits = 40
	return bytes.HasPrefix(content, []byte("ref:")) ||
		len(content) >= sha1Digits && len(bytes.Trim(content[:sha1Digits], "0123456789abcdefABCDEF")) == 0
}

func addsExec(before, after []byte) bool {
	known := map[string]bool{}
	for line := range strings.Lines(string(before)) {
		known[strings.TrimSpace(line)] = true
	}
	for line := range strings.Lines(string(after)) {
		if words := strings.Fields(line); len(words) > 0 && (words[0] == "exec" || words[0] == "x") && !known[strings.TrimSpace(line)] {
			return true
		}
	}
	return false
}

// follow returns the workspace path to which target leads from dir, if it leads into the workspace.
func (p *Policy) follow(dir, target string) (string, bool) {
	// A ".." after a name could leave through a symlink.
	if strings.ContainsAny(target, "\x00\n") || strings.Contains("/"+trimParents(target)+"/", "/../") {
		return "", false
	}
	root := filepath.Join("/", p.workspace)
	if !filepath.IsAbs(target) {
		base := filepath.Join(root, dir)
		if p.gitFolder != "" && inRootRepository(dir) {
			base = p.gitFolder + dir[len(".git"):]
		}
		target = filepath.Join(base, target)
	}
	if rest, ok := beneath(p.gitFolder, target); ok {
		return filepath.Join(".git", rest), true
	} else if rest, ok := beneath(root, target); ok {
		return rest, true
	}
	return beneath(p.Filesystem.MountAt, target)
}

func trimParents(path string) string {
	for path == ".." || strings.HasPrefix(path, "../") {
		path = path[min(len(path), 3):]
	}
	return path
}

// beneath returns path as seen from root, if it is root or lies in it.
func beneath(root, path string) (string, bool) {
	rest, err := filepath.Rel(root, path)
	return rest, root != "" && err == nil && filepath.IsLocal(rest)
}

// pointee returns the workspace folder that a .git file names. A relative path must go straight up to a git folder:
// then it leads to one wherever the file is moved, and past nothing that could be a symlink.
func (p *Policy) pointee(path string, content []byte) (string, bool) {
	target, ok := strings.CutPrefix(strings.TrimRight(string(content), "\r\n"), "gitdir: ")
	first, _, _ := strings.Cut(trimParents(target), "/")
	folder, inWorkspace := p.follow(filepath.Dir(path), target)
	_, holdsRepository := beneath(p.workspace, p.gitFolder)
	// In a linked worktree, a submodule has no such way to its git folder.
	direct := filepath.IsAbs(target) || hasSuffixFold(first, ".git") || p.gitFolder != "" && !holdsRepository && inRootRepository(folder)
	return folder, ok && inWorkspace && direct
}

// LeadsThrough returns the folder, if any, in which a .git file with this content has git look for a git folder.
// What Content says of the file holds only while no symlink is on the way to that folder.
func (p *Policy) LeadsThrough(path string, content []byte) string {
	folder, ok := p.pointee(path, content)
	if !ok || gitRoleOf(path) != gitPointer || !bytes.HasPrefix(content, []byte("gitdir: /")) {
		return ""
	}
	for inGitFolder(folder) {
		folder = filepath.Dir(folder)
	}
	if folder == "." {
		return ""
	}
	return folder
}

func (p *Policy) isGuardedGitFolder(folder string) bool {
	hook := subjectOf(folder+"/hooks/pre-commit", false)
	return gitRoleOf(folder+"/config") == gitConfig && p.JudgesContent(folder+"/config") && p.guardsHost(&hook)
}
