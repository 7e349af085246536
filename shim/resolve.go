package shim

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/policy"
)

// resolve returns the real path of a program as the thread that makes x would find it. This process serves the
// workspace and must never wait for it, so it asks init about whatever there is not in the kernel's cache.
func (c *Commands) resolve(x *execution, thread int, path string) (string, error) {
	path = absolute(x.dir, path)
	w := walker{root: c.jail.Root(), isFuse: c.isFuse, pathOf: c.steps.pathOf}
	if c.filter.Nests() && thread != c.jail.Pid() { // it may have another root
		root, err := unix.Openat(c.steps.host, fmt.Sprintf("%d/root", thread), unix.O_PATH|unix.O_CLOEXEC, 0)
		if err == nil {
			defer unix.Close(root)
			w.root = root
		}
	}
	if real, err := w.program(path); err == nil || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
		return real, err
	}
	x.aboutToWait()
	return c.jail.Resolve(path)
}

// locate finds a command's program in a PATH, with resolve to try each place. If there is none, only Argv and Path
// are set. An error says that the search could not be finished.
func locate(argv []string, search string, resolve func(path string) (string, error)) (policy.Exec, error) {
	paths := argv[:1]
	if !strings.Contains(argv[0], "/") {
		paths = strings.Split(search, ":") // an empty one is the current folder, as for init and the shells
		for i, dir := range paths {
			paths[i] = filepath.Join(dir, argv[0])
		}
	}
	for _, path := range paths {
		if real, err := resolve(path); err == nil {
			return policy.Exec{Argv: argv, Path: path, Resolved: real}, nil
		} else if passing(err) {
			return policy.Exec{Argv: argv, Path: argv[0]}, err
		}
	}
	return policy.Exec{Argv: argv, Path: argv[0]}, nil
}

func (c *Commands) isFuse(st *unix.Statx_t) bool {
	devices := c.fuseDevices()
	return devices == nil || devices[[2]uint32{st.Dev_major, st.Dev_minor}]
}

// fuseDevices returns the major and minor numbers of the FUSE mounts that a process sees, or nil if it cannot tell.
func fuseDevices(pid int) map[[2]uint32]bool {
	table, err := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", pid))
	if err != nil {
		return nil
	}
	devices := map[[2]uint32]bool{}
	for row := range strings.Lines(string(table)) {
		if strings.Contains(row, " - fuse") {
			var id, parent, major, minor uint32
			_, _ = fmt.Sscanf(row, "%d %d %d:%d", &id, &parent, &major, &minor) // the kernel wrote it
			devices[[2]uint32{major, minor}] = true
		}
	}
	return devices
}

// A walker looks up paths beneath a root without ever sending a request to a FUSE server.
type walker struct {
	root   int
	isFuse func(*unix.Statx_t) bool
	pathOf func(fd int) (string, error)
	links  int
}

const (
	maxLinks      = 40   // as in the kernel
	resolveCached = 0x20 // RESOLVE_CACHED, which x/sys lacks
)

func (w *walker) program(path string) (string, error) {
	fd, err := w.open(path)
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	if st, err := cachedStat(fd); err != nil || st.Mode&unix.S_IFMT != unix.S_IFREG || st.Mode&0o111 == 0 {
		return "", unix.EAGAIN // the cached mode may be stale
	}
	return w.pathOf(fd)
}

// open lets the kernel's cache answer if it can. It cannot for a name that is missing from a tmpfs, nor for a
// symlink whose access time is old, which on a read-only mount is for good. Those are looked up one name at a time.
func (w *walker) open(path string) (int, error) {
	const flags = unix.O_PATH | unix.O_CLOEXEC
	fd, err := unix.Openat2(w.root, path, &unix.OpenHow{Flags: flags, Resolve: unix.RESOLVE_IN_ROOT | resolveCached})
	dir, name := filepath.Split(strings.TrimRight(path, "/"))
	if !errors.Is(err, unix.EAGAIN) || dir == "" {
		return fd, err
	}
	parent, err := w.open(dir)
	if err != nil {
		return -1, err
	}
	defer unix.Close(parent)
	if st, err := cachedStat(parent); err != nil || w.isFuse(&st) {
		return -1, unix.EAGAIN
	}
	fd, err = unix.Openat2(parent, name, &unix.OpenHow{Flags: flags | unix.O_NOFOLLOW, Resolve: unix.RESOLVE_NO_XDEV | unix.RESOLVE_BENEATH})
	if err != nil {
		return -1, err
	}
	target, err := readlinkAt(fd, "")
	if err != nil { // not a symlink
		return fd, nil
	}
	unix.Close(fd)
	if w.links++; w.links > maxLinks {
		return -1, unix.ELOOP
	}
	return w.open(absolute(dir, target))
}

func cachedStat(fd int) (st unix.Statx_t, err error) {
	err = unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_MODE, &st)
	return st, err
}
