package jail

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// mapIDs maps the user and group to themselves: any other number would make git's whole index stale. Root
// gets every ID, since the kernel refuses a chown to one that is not mapped, and tar would fail.
func mapIDs(sys *syscall.SysProcAttr) (all bool) {
	var caps [2]unix.CapUserData
	const needed = 1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	if os.Geteuid() == 0 && err == nil && caps[0].Effective&needed == needed {
		sys.UidMappings, sys.GidMappings = identity("/proc/self/uid_map"), identity("/proc/self/gid_map")
		return true
	}
	sys.UidMappings = []syscall.SysProcIDMap{{ContainerID: os.Geteuid(), HostID: os.Geteuid(), Size: 1}}
	sys.GidMappings = []syscall.SysProcIDMap{{ContainerID: os.Getegid(), HostID: os.Getegid(), Size: 1}}
	return false
}

func identity(file string) (ranges []syscall.SysProcIDMap) {
	data, _ := os.ReadFile(file) // without it there are no user namespaces, which the clone reports
	for line := range strings.Lines(string(data)) {
		var first, outside, size int
		if _, err := fmt.Sscan(line, &first, &outside, &size); err == nil {
			ranges = append(ranges, syscall.SysProcIDMap{ContainerID: first, HostID: first, Size: size})
		}
	}
	return ranges
}

// shieldSystem keeps a sandbox that root runs out of the system's private files, which it owns even without
// capabilities. An ID-mapped mount shows them as another user's. Where that cannot be had, as on a container's
// overlay, the ones in the configuration folders are found and covered.
func (j *Jail) shieldSystem(spec *Spec) (trees []int) {
	if os.Geteuid() != 0 {
		return nil
	}
	spec.Mounts = slices.Clone(spec.Mounts)
	if j.shared { // Landlock can only allow, so the rest of /etc is named piece by piece
		if i := slices.IndexFunc(spec.Mounts, func(m Mount) bool { return m.Source == "/etc" }); i >= 0 {
			spec.Mounts = slices.Replace(spec.Mounts, i, i+1, allBut("/etc", coverPrivate("/etc"))...)
		}
		return nil
	}
	userns := strangerNamespace()
	defer unix.Close(userns)
	for i, m := range spec.Mounts {
		if m.Kind != System {
			continue
		}
		if tree, ok := mappedTree(m.Source, userns); ok {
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

// strangerNamespace returns a user namespace whose root is the host's nobody, or -1.
func strangerNamespace() int {
	ids := []syscall.SysProcIDMap{{ContainerID: 0, HostID: 65534, Size: 1}}
	p, err := os.StartProcess("/proc/self/exe", []string{initName, idleArg}, &os.ProcAttr{
		Dir: "/", Env: []string{},
		Sys: &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER, UidMappings: ids, GidMappings: ids},
	})
	if err != nil {
		return -1
	}
	_ = p.Kill() // a process keeps its user namespace until it is reaped
	fd, err := unix.Open(fmt.Sprintf("/proc/%d/ns/user", p.Pid), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	go p.Wait() //nolint:errcheck // only reaps
	if err != nil {
		return -1
	}
	return fd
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
