package policy

import (
	"slices"
	"strings"
)

// Git on the host obeys a few files in every git folder. A git folder is known by its name, .git or NAME.git,
// and no other folder can be made into one, because it cannot get a HEAD.

// A gitRole is what a path means to git.
type gitRole uint8

const (
	gitNothing   gitRole = iota
	gitData              // in a git folder, and not obeyed
	gitPointer           // .git itself, which as a file names the real folder
	gitStrayHead         // a HEAD outside any git folder
	gitTodo
	gitStrategy // of an unfinished rebase
	gitOptions  // of an unfinished cherry-pick or revert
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
	case strings.EqualFold(path, "rebase-merge/strategy"):
		return gitStrategy
	case strings.EqualFold(path, "sequencer/opts"):
		return gitOptions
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
func gitRefusal(e Entry, perm Perm) (reason, hint string) {
	role := gitRoleOf(e.Path)
	switch {
	case perm != Delete && e.Link != "" && hasSuffixFold(e.Path, ".git"):
		return "git on the host would take this symlink for a git folder, and it could lead to one that is not guarded", hostExecutedHint
	case role == gitNothing || role == gitStrayHead:
	case role == gitHook && perm != Delete:
		return "git on the host runs its hooks, so not even a git checkout may change them", hostExecutedHint
	case perm != Delete && e.Link != "" && !isSymlinkProbe(e):
		return "git on the host would follow a symlink in its folder to a place that is not guarded", hostExecutedHint
	case !inRootRepository(e.Path):
	case len(e.Path) == len(".git") && !e.Dir:
		return "it tells git on the host where the workspace's repository is", outsideHint
	case perm == Delete && !e.Own && role >= gitPointer && belongsToRoot(e.Path):
		return "the workspace's own repository keeps its hooks and its config", outsideHint
	}
	return "", ""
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
