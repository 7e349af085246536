package fusefs

import (
	"errors"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/policy"
)

const (
	// The kernel may keep for long whatever the watcher would tell it about, and briefly the rest.
	longTimeout  = time.Hour
	shortTimeout = 400 * time.Millisecond

	maxAbsentNames = 1 << 15
)

func timeout(watched bool) time.Duration {
	if watched {
		return longTimeout
	}
	return shortTimeout
}

// lookup finds a name. A missing name is a reply too, so that the kernel caches it.
func (c *call) lookup(base string, out *fuse.EntryOut) error {
	p, err := c.at(c.node, base)
	if errors.Is(err, errMisspelt) {
		return nil // absent, and not to be cached
	} else if err != nil {
		return err
	}
	st, err := c.statVisible(p)
	if errors.Is(err, unix.ENOENT) {
		out.SetEntryTimeout(timeout(c.noteAbsent(p.name)))
		return nil
	} else if err != nil {
		return err
	}
	c.pinForRetry(p, &st)
	_, err = c.enter(p, &st, out)
	return err
}

// statVisible describes what the sandbox may see at a place.
func (c *call) statVisible(p place) (unix.Statx_t, error) {
	st, err := p.stat()
	if err == nil && c.hidden(p.path, kindOf(&st) == unix.S_IFDIR) {
		err = unix.ENOENT
	}
	return st, err
}

// noteAbsent remembers a missing name for recheckAll, and reports whether the kernel may keep it for long.
func (f *fileSystem) noteAbsent(at name) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.collect(f.detach(at))
	dir := at.parent.folder
	delete(dir.outdated, at.base)
	if !dir.absent[at.base] {
		if f.absentNames >= maxAbsentNames {
			return false
		}
		if dir.absent == nil {
			dir.absent = map[string]bool{}
		}
		dir.absent[at.base] = true
		f.absentNames++
	}
	return at.parent.watched()
}

// enter gives the kernel one more reference to the file at p.
func (c *call) enter(p place, st *unix.Statx_t, out *fuse.EntryOut) (*node, error) {
	c.mu.Lock()
	n := c.known(st)
	if n == nil {
		n = c.newNode(st)
	}
	// A name that is new to the table may be gone already, with its event spent.
	late := p.parent.folder.children[p.base] != n && p.parent.folder.losses != p.losses
	if !c.attach(p.name, n) {
		c.mu.Unlock()
		return nil, unix.ESTALE
	}
	if late {
		go c.amend(p.name)
	}
	delete(p.parent.folder.outdated, p.base)
	n.lookups++
	n.links = st.Nlink
	n.linked = n.linked || n.folder == nil && st.Nlink > 1
	nameWatched, watched := p.parent.watched(), n.watched()
	n.described = watched
	c.mu.Unlock()

	// A folder's times change with its entries, which only a watch on the folder itself reports.
	if n.folder != nil && nameWatched && !watched {
		defer c.giveBack(len(c.borrowed))
		if fd, err := c.openFolder(n); err == nil {
			if fresh, err := stat(fd, ""); err == nil {
				c.mu.Lock()
				*st, watched = fresh, n.watched()
				c.mu.Unlock()
			}
		}
	}
	out.NodeId, out.Attr = n.id, c.describe(st)
	out.SetEntryTimeout(timeout(nameWatched))
	out.SetAttrTimeout(timeout(watched))
	return n, nil
}

// describe reports the host's own inode number and times: git's index records them.
func (f *fileSystem) describe(st *unix.Statx_t) fuse.Attr {
	attr := fuse.Attr{
		Ino: st.Ino, Size: st.Size, Blocks: st.Blocks, Blksize: st.Blksize,
		Mode: uint32(st.Mode), Nlink: st.Nlink, Owner: f.owner,
		Rdev:  uint32(unix.Mkdev(st.Rdev_major, st.Rdev_minor)),
		Atime: uint64(st.Atime.Sec), Atimensec: st.Atime.Nsec,
		Mtime: uint64(st.Mtime.Sec), Mtimensec: st.Mtime.Nsec,
		Ctime: uint64(st.Ctime.Sec), Ctimensec: st.Ctime.Nsec,
	}
	if f.AllIDs {
		attr.Owner = fuse.Owner{Uid: st.Uid, Gid: st.Gid}
	}
	// The folders of a filesystem that is mounted in the workspace must differ, or find would see a loop.
	if dev := inodeOf(st).dev; kindOf(st) == unix.S_IFDIR && dev != f.root.inode.dev {
		attr.Ino ^= dev << 40
	}
	return attr
}

// getAttr describes a node, also one that is deleted but still in use.
func (c *call) getAttr(out *fuse.AttrOut) (err error) {
	n := c.node
	var st unix.Statx_t
	if h := c.anyHandle(n); h != nil {
		defer h.put()
		st, err = stat(h.fd, "")
	} else {
		_, st, err = c.locate(n)
	}
	if err == nil {
		c.replyAttr(&st, out)
		return nil
	}
	// A working folder or a FIFO stays in use after it is deleted, and has no handle here.
	if !c.isRemoved(n) || n.folder == nil && n.kind != unix.S_IFIFO {
		return err
	}
	out.Attr = fuse.Attr{Ino: n.inode.ino, Mode: uint32(n.kind) | 0o700, Owner: c.owner}
	return nil
}

func (c *call) replyAttr(st *unix.Statx_t, out *fuse.AttrOut) {
	n := c.node
	out.Attr = c.describe(st)
	c.mu.Lock()
	defer c.mu.Unlock()
	if n.links = st.Nlink; n.removed {
		out.Nlink = 0 // its name in the trash does not count
	}
	n.described = n.watched() && (len(n.names) > 0 || n == c.root)
	out.SetTimeout(timeout(n.described))
}

// readlink replies with a symlink's text. The kernel resolves it inside the sandbox.
func (c *call) readlink() error {
	fd, _, err := c.openFile(c.node, unix.O_PATH)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	size, err := unix.Readlinkat(fd, "", c.room(unix.PathMax-1))
	c.keep(max(size, 0))
	return err
}

// access predicts an open. It logs nothing and asks nobody, so what needs a yes counts as allowed.
func (c *call) access(mask uint32) error {
	n := c.node
	n.change.Lock()
	defer n.change.Unlock()
	p, st, err := c.locate(n)
	if err != nil {
		return err
	}
	c.observe(n, &st)
	denied := func(perm policy.Perm) bool { return isFinal(c.needNode(n, perm)) }
	if n.folder == nil && mask&(unix.R_OK|unix.X_OK) != 0 && denied(policy.Read) ||
		mask&unix.W_OK != 0 && denied(policy.Write) && (n.folder == nil || denied(policy.Create)) {
		return unix.EACCES
	}
	return unix.Faccessat(p.dir, p.base, mask, unix.AT_SYMLINK_NOFOLLOW)
}

// statFs reports the host filesystem's space.
func (c *call) statFs(out *fuse.StatfsOut) error {
	var st syscall.Statfs_t
	err := syscall.Fstatfs(c.rootFD(), &st)
	out.FromStatfsT(&st)
	return err
}
