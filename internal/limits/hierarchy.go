package limits

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// A hierarchy is one mounted tree of cgroups.
type hierarchy struct {
	v2          bool
	controllers []string // v1 only
	mount       string
	own         string // the folder of the cgroup that this process is in
}

func hierarchies() []hierarchy {
	// Where these cannot be read there are no hierarchies, and that is the error reported.
	return parseHierarchies(read("/proc/self", "mountinfo"), read("/proc/self", "cgroup"))
}

// parseHierarchies finds, for each line of /proc/self/cgroup, a mount that shows that cgroup. In a container
// a mount may start below the hierarchy's root.
func parseHierarchies(mountinfo, membership string) []hierarchy {
	type mount struct {
		v2          bool
		root, point string
		options     []string
	}
	var mounts []mount
	for line := range strings.Lines(mountinfo) {
		before, after, _ := strings.Cut(line, " - ")
		if !strings.HasPrefix(after, "cgroup") {
			continue
		}
		if where, what := strings.Fields(before), strings.Fields(after); len(where) >= 5 && len(what) >= 3 {
			mounts = append(mounts, mount{what[0] == "cgroup2", unescape(where[3]), unescape(where[4]), strings.Split(what[2], ",")})
		}
	}
	var found []hierarchy
	for line := range strings.Lines(membership) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		// ".." is a cgroup outside this process's cgroup namespace.
		if len(fields) < 3 || slices.Contains(strings.Split(fields[2], "/"), "..") {
			continue
		}
		h := hierarchy{v2: fields[1] == ""}
		if !h.v2 {
			h.controllers = strings.Split(fields[1], ",")
		}
		for _, m := range slices.Backward(mounts) { // a later mount covers an earlier one
			if m.v2 != h.v2 || !h.v2 && !slices.Contains(m.options, h.controllers[0]) {
				continue
			}
			if rel, err := filepath.Rel(m.root, fields[2]); err == nil && filepath.IsLocal(rel) {
				h.mount, h.own = m.point, filepath.Join(m.point, rel)
				found = append(found, h)
				break
			}
		}
	}
	return found
}

// unescape undoes the kernel's quoting of a path in mountinfo.
func unescape(path string) string {
	for _, c := range " \t\n\\" {
		path = strings.ReplaceAll(path, fmt.Sprintf(`\%03o`, c), string(c))
	}
	return path
}

// holder returns the hierarchy that has a controller. Each is in at most one.
func holder(mounted []hierarchy, controller string) (hierarchy, bool) {
	v1Name := controller
	if controller == "io" {
		v1Name = "blkio"
	}
	for _, h := range mounted {
		if slices.Contains(h.controllers, v1Name) {
			return h, true
		}
	}
	for _, h := range mounted {
		if h.v2 && slices.Contains(words(h.mount, "cgroup.controllers"), controller) {
			return h, true
		}
	}
	return hierarchy{}, false
}
