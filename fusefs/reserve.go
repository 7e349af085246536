package fusefs

import (
	"path/filepath"
	"slices"

	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/policy"
)

// reserved holds the public paths of Config.Hide, Pin and Freeze, which come before the policy.
type reserved struct{ hidden, pinned, frozen []string }

func (f *fileSystem) beneathRoot(hostPaths []string) (paths []string) {
	for _, path := range hostPaths {
		if rel, err := filepath.Rel(f.Root, path); err == nil && rel != "." && filepath.IsLocal(rel) {
			paths = append(paths, f.public(rel))
		}
	}
	return paths
}

func (r *reserved) hides(path string) bool {
	return slices.ContainsFunc(r.hidden, func(dir string) bool { return hostexec.Within(path, dir) })
}

// anchors reports whether path is on the way to something reserved, and so may only ever be the folder that it is.
func (r *reserved) anchors(path string) bool {
	below := func(reserved string) bool { return hostexec.Within(reserved, path) }
	return slices.ContainsFunc(r.hidden, below) || slices.ContainsFunc(r.pinned, below) || slices.ContainsFunc(r.frozen, below)
}

func (r *reserved) forbids(e policy.Entry, perm policy.Perm) bool {
	return r.hides(e.Path) || perm != policy.Read && slices.Contains(r.frozen, e.Path) ||
		(perm == policy.Delete || perm == policy.Create && !e.Dir) && r.anchors(e.Path)
}

func (r *reserved) denial(path string) policy.Decision {
	if slices.ContainsFunc(r.frozen, func(file string) bool { return hostexec.Within(file, path) }) {
		return policy.Decision{Effect: policy.Deny, Rule: "built-in", Reason: "it belongs to another git worktree, whose files are not in the sandbox"}
	}
	return policy.Decision{Effect: policy.Deny, Rule: "built-in", Reason: "belay's own files or an unprotected folder are at or beneath this path"}
}
