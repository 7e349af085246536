package fusefs

import (
	"errors"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/journal"
)

// A place is a name in an open host folder.
type place struct {
	name
	dir    int
	path   string
	losses uint64 // of its folder, before anything was looked at there
}

func (p place) stat() (unix.Statx_t, error)              { return stat(p.dir, p.base) }
func (p place) open(flags int, mode uint32) (int, error) { return openAt(p.dir, p.base, flags, mode) }

func (f *fileSystem) journalAt(p place) journal.At {
	return journal.At{Dir: p.dir, Name: p.base, Path: f.fromRoot(p.path)}
}

// at is the only way from a request to the host's files. The folder was reached from the root one name at a
// time without following a symlink, the kernel sends no name with a slash or of dots alone, and every call
// made on a place refuses to follow its last name. So no request can leave the root.
func (c *call) at(parent *node, base string) (place, error) {
	if parent == nil || parent.folder == nil {
		return place{}, unix.ESTALE
	}
	here := name{parent, base}
	c.mu.Lock()
	path, ok := c.pathOf(here)
	known, losses := parent.folder.children[base] != nil, parent.folder.losses
	c.mu.Unlock()
	if !ok {
		return place{}, c.missing(parent)
	}
	fd, err := c.openFolder(parent)
	if err == nil && !known {
		err = c.checkSpelling(fd, base)
	}
	return place{here, fd, path, losses}, err
}

// missing is the error for a node that is no longer where it was. ESTALE makes the kernel look the whole path
// up afresh and try once more.
func (f *fileSystem) missing(n *node) error {
	if n.folder != nil && f.isRemoved(n) {
		return unix.ENOENT
	}
	return unix.ESTALE
}

// reach tries each known name of n until use, which returns what it found there, finds n itself.
func (c *call) reach(n *node, use func(place) (unix.Statx_t, error)) (place, unix.Statx_t, error) {
	if n == c.root {
		here, _ := c.at(n, "")
		here.base = "."
		st, err := use(here)
		return here, st, err
	}
	c.mu.Lock()
	names := slices.Clone(n.names)
	c.mu.Unlock()
	for _, name := range names {
		here, err := c.at(name.parent, name.base)
		if err == nil {
			var st unix.Statx_t
			if st, err = use(here); err == nil && n.is(&st) {
				return here, st, nil
			}
		}
		if err != nil && !displaced(err) {
			return place{}, unix.Statx_t{}, err
		}
	}
	return place{}, unix.Statx_t{}, c.missing(n)
}

// changePaths returns the paths under which a change of n is logged and saved. The second is empty if n has none left.
func (c *call) changePaths(n *node) (logged, saved string) {
	c.mu.Lock()
	several := len(n.names) > 1
	c.mu.Unlock()
	if several { // the host may have given one to another file, and the watcher not heard of it yet
		if here, _, err := c.locate(n); err == nil {
			return here.path, c.fromRoot(here.path)
		}
	}
	path, named := c.currentPath(n)
	if !named {
		return path, ""
	}
	return path, c.fromRoot(path)
}

// displaced reports whether an error means that a name now leads to something else, or to nothing.
func displaced(err error) bool {
	return slices.Contains([]error{unix.ENOENT, unix.ESTALE, unix.ENOTDIR, unix.ELOOP, unix.EISDIR, unix.ENXIO}, err)
}

// shortage reports whether an error says nothing of the file, so that a later try may succeed.
func shortage(err error) bool {
	return slices.Contains([]error{unix.EMFILE, unix.ENFILE, unix.ENOMEM}, err)
}

// locate finds n on the host.
func (c *call) locate(n *node) (place, unix.Statx_t, error) {
	return c.reach(n, place.stat)
}

// openNode opens n on the host. The caller closes the descriptor.
func (c *call) openNode(n *node, flags int) (fd int, st unix.Statx_t, err error) {
	_, st, err = c.reach(n, func(p place) (unix.Statx_t, error) {
		if fd, err = p.open(flags, 0); err != nil {
			return st, err
		}
		st, err := stat(fd, "")
		if err != nil || !n.is(&st) {
			unix.Close(fd)
		}
		return st, err
	})
	return fd, st, err
}

// openFile is openNode, or failing that opens n through a descriptor that still has it.
func (c *call) openFile(n *node, flags int) (int, unix.Statx_t, error) {
	retry := c.takeRetry()
	defer retry.reset(0)
	// The mount is in effect noatime, since most reads are served from the cache and some are only preloads.
	fd, st, err := c.openNode(n, flags|unix.O_NOATIME)
	if errors.Is(err, unix.EPERM) {
		fd, st, err = c.openNode(n, flags) // another user's file
	}
	if !errors.Is(err, unix.ESTALE) {
		return fd, st, err
	}
	held, ok := retry.fd, retry.pinned
	if h := c.anyHandle(n); h != nil {
		defer h.put()
		held, ok = h.fd, true
	}
	if ok {
		// A file with no known name but a link somewhere may be in the trash, which must not change.
		if st, err = stat(held, ""); err == nil && n.is(&st) && (!writes(flags) || st.Nlink == 0) {
			fd, err = reopen(held, flags)
			return fd, st, err
		}
	}
	return -1, st, unix.ESTALE
}

func (f *fileSystem) rootFD() int { return f.root.folder.descriptor.fd }

// openFolder returns a descriptor of a folder, good until the call ends.
func (c *call) openFolder(n *node) (int, error) {
	c.mu.Lock()
	d := n.folder.descriptor
	if d != nil {
		d.users++
	}
	c.mu.Unlock()
	if d == nil {
		// The folders above are let go at once, so that depth does not cost descriptors.
		above := len(c.borrowed)
		fd, _, err := c.openNode(n, unix.O_PATH|unix.O_DIRECTORY)
		c.giveBack(above)
		if err != nil {
			return -1, err
		}
		c.watch(n, fd)
		d = &descriptor{fd: fd, users: 1}
		c.cacheDescriptor(n, d)
	}
	c.borrowed = append(c.borrowed, d)
	return d.fd, nil
}

// giveBack releases all but the first keep descriptors that the call has borrowed.
func (c *call) giveBack(keep int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, d := range c.borrowed[keep:] {
		d.release()
	}
	c.borrowed = c.borrowed[:keep]
}

// A descriptor is an O_PATH descriptor of a folder, shared by the cache and the calls that are using it.
type descriptor struct{ fd, users int }

func (d *descriptor) release() {
	if d.users--; d.users == 0 {
		unix.Close(d.fd)
	}
}

func (f *fileSystem) cacheDescriptor(n *node, d *descriptor) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.opened) == f.maxOpened {
		f.opened[0].folder.dropDescriptor()
		f.opened = f.opened[1:]
	}
	n.folder.dropDescriptor()
	n.folder.descriptor, f.opened = d, append(f.opened, n)
	d.users++
}

// dropDescriptors empties the cache, since a descriptor follows a folder wherever the host moves it. It needs f.mu.
func (f *fileSystem) dropDescriptors() {
	for _, n := range f.opened {
		n.folder.dropDescriptor()
	}
	f.opened = nil
}

func (d *folder) dropDescriptor() {
	if d.descriptor != nil {
		d.descriptor.release()
		d.descriptor = nil
	}
}

// stat describes a name in a folder, or with no name the descriptor's own file.
func stat(fd int, base string) (st unix.Statx_t, err error) {
	const flags = unix.AT_SYMLINK_NOFOLLOW | unix.AT_EMPTY_PATH | unix.AT_NO_AUTOMOUNT
	err = unix.Statx(fd, base, flags, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &st)
	return st, err
}

// openAt never follows a symlink, and never waits for the other end of a FIFO.
func openAt(dir int, base string, flags int, mode uint32) (int, error) {
	return unix.Openat(dir, base, flags|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, mode)
}

// procPath names the very file that a descriptor has open, whatever has become of its path.
func procPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func reopen(fd, flags int) (int, error) {
	return unix.Open(procPath(fd), flags|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
}
