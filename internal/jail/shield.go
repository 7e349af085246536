package jail

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// shieldSystem keeps a sandbox that root runs out of the system's private files, which it owns even without
// capabilities. An ID-mapped mount shows them as another user's. Where that cannot be had, as on a container's
// overlay, the ones in the configuration folders are found and covered.
func (j *Jail) shieldSystem(spec *Spec) (trees []int) {
	if os.Geteuid() != 0 {
		return nil
	}
	if j.shared { // Landlock can only allow, so the rest of /etc is named piece by piece
		if i := slices.IndexFunc(spec.Mounts, func(m Mount) bool { return m.Source == "/etc" }); i >= 0 {
			spec.Mounts = slices.Replace(spec.Mounts, i, i+1, allBut("/etc", coverPrivate("/etc"))...)
		}
		return nil
	}
	for i, m := range spec.Mounts {
		if m.Kind != System {
			continue
		}
		if tree, ok := mappedTree(m.Source, j.stranger); ok {
			trees = append(trees, tree)
			spec.Mounts[i].Tree = len(trees)
			continue
		}
		for _, dir := range []string{"/etc", "/usr/etc", "/usr/local/etc"} {
			if dir == m.Source || strings.HasPrefix(dir, m.Source+"/") {
				spec.Mounts = append(spec.Mounts, coverPrivate(dir)...)
			}
		}
	}
	return trees
}

func mappedTree(dir string, userns int) (int, bool) {
	if userns < 0 {
		return -1, false
	}
	tree, err := cloneTree(dir)
	if err != nil {
		return -1, false
	}
	err = unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{
		Attr_set: unix.MOUNT_ATTR_IDMAP | unix.MOUNT_ATTR_RDONLY, Userns_fd: uint64(userns), Propagation: unix.MS_PRIVATE,
	})
	if err != nil {
		unix.Close(tree)
	}
	return tree, err == nil
}

// coverPrivate returns a Cover for everything beneath dir that not everyone may read.
func coverPrivate(dir string) (covers []Mount) {
	_ = filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
		if err != nil || d.Type() == fs.ModeSymlink {
			return nil // what root cannot list, the sandbox cannot either
		}
		if info, err := d.Info(); err == nil && info.Mode()&0o004 != 0 {
			return nil
		}
		covers = append(covers, Mount{Kind: Cover, Target: path})
		if d.IsDir() {
			return filepath.SkipDir
		}
		return nil
	})
	return covers
}

// allBut returns the fewest mounts that show all of path apart from the covers' targets.
func allBut(path string, covers []Mount) (mounts []Mount) {
	switch {
	case slices.ContainsFunc(covers, func(c Mount) bool { return c.Target == path }):
		return nil
	case !slices.ContainsFunc(covers, func(c Mount) bool { return strings.HasPrefix(c.Target, path+"/") }):
		return []Mount{{Kind: System, Source: path, Target: path}}
	}
	entries, _ := os.ReadDir(path) // what cannot be listed stays closed
	for _, e := range entries {
		if e.Type() != fs.ModeSymlink {
			mounts = append(mounts, allBut(path+"/"+e.Name(), covers)...)
		}
	}
	return mounts
}
