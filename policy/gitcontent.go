package policy

import (
	"bytes"
	"path/filepath"
	"strings"

	"github.com/belay-sandbox/belay/internal/gitconfig"
)

// MaxJudged is the largest content that Content accepts, in bytes.
const MaxJudged = 1 << 20

// JudgesContent reports whether a file at path may only hold what Content allows.
func (p *Policy) JudgesContent(path string) bool {
	role := gitRoleOf(path)
	if role < gitPointer || role > gitConfig {
		return false
	}
	s := subjectOf(path, false)
	return p.guardsHost(&s) && !p.isUnprotected(path) && (role != gitStrayHead || !thirdParty.pattern().matches(&s))
}

// Content decides whether the file at path may go from one content to another. A new file has none before.
func (p *Policy) Content(path string, before, after []byte) Decision {
	if len(after) > 0 && p.JudgesContent(path) {
		if reason, hint := p.contentRefusal(path, before, after); reason != "" {
			return Decision{Deny, hostExecutedRule, reason, hint}
		}
	}
	return Decision{Effect: Allow, Rule: hostExecutedRule}
}

func (p *Policy) contentRefusal(path string, before, after []byte) (reason, hint string) {
	if len(after) > MaxJudged {
		return "git on the host obeys this file, and it is too large to check", hostExecutedHint
	}
	line, changed := strings.TrimRight(string(after), "\r\n"), !bytes.Equal(before, after)
	switch role := gitRoleOf(path); {
	case (role == gitConfig || role == gitOptions) && isRefContent(path, line):
	case role == gitConfig:
		return configRefusal(before, after, func(e gitconfig.Entry) bool { return p.isHarmless(path, e) }),
			"`git -c` and `git config --global` take any key inside; or " + outsideHint
	case role == gitOptions:
		return configRefusal(before, after, func(e gitconfig.Entry) bool { return e.Key != "options.strategy" || isGitsOwnStrategy(e.Value) }), hostExecutedHint
	case role == gitStrategy && changed && !isGitsOwnStrategy(line):
		return "git rebase --continue on the host would run the program that this merge strategy names", hostExecutedHint
	case role == gitTodo && addsExec(before, after):
		return "git rebase --continue on the host would run this exec line", hostExecutedHint
	case role == gitCommonDir:
		worktrees := filepath.Dir(filepath.Dir(path))
		if line != "../.." || !strings.EqualFold(baseName(worktrees), "worktrees") || !p.isGuardedGitFolder(filepath.Dir(worktrees)) {
			return "commondir may only lead from a linked worktree to its own repository", hostExecutedHint
		}
	case role == gitPointer && changed:
		if folder, ok := p.pointee(path, after); !ok || !p.isGuardedGitFolder(folder) {
			return "a .git file may only point to a guarded git folder in the workspace", hostExecutedHint
		}
	case role == gitStrayHead && looksLikeHead(after) && !looksLikeHead(before):
		return "this HEAD would make its folder a bare repository, whose config and hooks git on the host obeys",
			"give a bare repository a name that ends in .git, or add the folder to filesystem.guards.host_executed.except"
	}
	return "", ""
}

func isGitsOwnStrategy(name string) bool {
	return oneOf(name, "ort", "recursive", "resolve", "octopus", "ours", "subtree")
}

// CarriedContent is Content for a file that gets a new path because a folder above it is renamed.
func (p *Policy) CarriedContent(from, to string, content []byte) Decision {
	if !p.JudgesContent(from) || !p.JudgesContent(to) {
		return p.Content(to, nil, content)
	}
	target, points := strings.CutPrefix(string(content), "gitdir: ")
	switch role := gitRoleOf(to); {
	case role == gitConfig && p.treeStrays(from, to, content):
		return hostExecutedRefusal("from there, this config's core.worktree would have git on the host write to another place")
	case role == gitPointer && points && p.unmoors(from, to) && !survivesMoving(strings.TrimRight(target, "\r\n")):
		return Decision{Deny, hostExecutedRule, "from that depth, this submodule's .git file would lead git on the host to another place", outsideHint}
	}
	return p.Content(to, content, content)
}

// isRefContent recognises a submodule's branch that is named like a config, or its reflog. With no section in it,
// it sets nothing.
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
		if p.repo.folder != "" && inRootRepository(dir) {
			base = p.repo.folder + dir[len(".git"):]
		}
		target = filepath.Join(base, target)
	}
	if rest, ok := beneath(p.repo.folder, target); ok {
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

// pointee returns the workspace folder that a .git file names. A relative path must go straight up to a git folder:
// then it leads to one wherever the file is moved, and past nothing that could be a symlink.
func (p *Policy) pointee(path string, content []byte) (string, bool) {
	target, ok := strings.CutPrefix(strings.TrimRight(string(content), "\r\n"), "gitdir: ")
	folder, inWorkspace := p.follow(filepath.Dir(path), target)
	// In a linked worktree, a submodule has no such way to its git folder.
	direct := survivesMoving(target) || p.repo.outside && inRootRepository(folder)
	return folder, ok && inWorkspace && direct
}

func survivesMoving(target string) bool {
	first, _, _ := strings.Cut(trimParents(target), "/")
	return filepath.IsAbs(target) || hasSuffixFold(first, ".git")
}

// unmoors reports whether a move could make the .git file of a linked worktree's submodule lead elsewhere. Its path
// climbs out of the workspace, and from another depth would not.
func (p *Policy) unmoors(from, to string) bool {
	return p.repo.outside && strings.Count(from, "/") != strings.Count(to, "/")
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
