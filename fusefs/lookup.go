package fusefs

import (
	"errors"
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

// Lookup finds a name. A missing name is a reply too, so that the kernel caches it.
func (f *fileSystem) Lookup(cancel <-chan struct{}, in *fuse.InHeader, base string, out *fuse.EntryOut) fuse.Status {
	c, parent := f.begin(cancel, in)
	return c.run(func() error {
		p, err := c.at(parent, base)
		if errors.Is(err, errMisspelt) {
			return nil // absent, and not to be cached
		} else if err != nil {
			return err
		}
		st, err := c.statVisible(p)
		if err == nil {
			c.pinForRetry(p, &st)
			_, err = c.enter(p, &st, out)
		} else if errors.Is(err, unix.ENOENT) {
			out.SetEntryTimeout(timeout(c.noteAbsent(p.name)))
			return nil
		}
		return err
	})
}

// statVisible describes what the sandbox may see at a place.
func (c *call) statVisible(p place) (unix.Statx_t, error) {
	st, err := stat(p.Dir, p.Name)
	if err == nil && c.hidden(p.Path, st.Mode&unix.S_IFMT == unix.S_IFDIR) {
		err = unix.ENOENT
	}
	return st, err
}

func (c *call) hidden(path string, dir bool) bool {
	path = c.public(path)
	return c.reserved.hides(path) || c.policy.Hidden(policy.Entry{Path: path, Dir: dir})
}

// noteAbsent remembers a missing name for recheckAll, and reports whether the kernel may keep it for long.
func (f *fileSystem) noteAbsent(at name) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if n := f.detach(at); n != nil {
		f.collect(n)
	}
	dir := at.parent.folder
	if _, ok := dir.absent[at.base]; !ok {
		if f.absentNames >= maxAbsentNames {
			return false
		}
		if dir.absent == nil {
			dir.absent = map[string]struct{}{}
		}
		dir.absent[at.base] = struct{}{}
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
	if !c.attach(p.name, n) {
		c.mu.Unlock()
		return nil, unix.ESTALE
	}
	n.lookups++
	n.linked = n.linked || n.folder == nil && st.Nlink > 1
	nameWatched, watched := p.name.parent.watched(), n.watched()
	c.mu.Unlock()

	// A folder's times change with its entries, which only a watch on the folder itself reports.
	if n.folder != nil && nameWatched && !watched {
		borrowed := len(c.borrowed)
		if fd, err := c.openFolder(n); err == nil {
			if fresh, err := stat(fd, ""); err == nil {
				st, watched = &fresh, c.isWatched(n)
			}
		}
		c.giveBack(borrowed)
	}
	out.NodeId = n.id
	out.SetEntryTimeout(timeout(nameWatched))
	out.SetAttrTimeout(timeout(watched))
	c.describe(st, &out.Attr)
	return n, nil
}

func (f *fileSystem) isWatched(n *node) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return n.watched()
}

// describe reports the host's own inode number and times: git's index records them.
func (f *fileSystem) describe(st *unix.Statx_t, out *fuse.Attr) {
	*out = fuse.Attr{
		Ino: f.inodeNumber(st), Size: st.Size, Blocks: st.Blocks, Blksize: st.Blksize,
		Mode: uint32(st.Mode), Nlink: st.Nlink, Owner: f.owner,
		Rdev:  uint32(unix.Mkdev(st.Rdev_major, st.Rdev_minor)),
		Atime: uint64(st.Atime.Sec), Atimensec: st.Atime.Nsec,
		Mtime: uint64(st.Mtime.Sec), Mtimensec: st.Mtime.Nsec,
		Ctime: uint64(st.Ctime.Sec), Ctimensec: st.Ctime.Nsec,
	}
	if f.AllIDs {
		out.Owner = fuse.Owner{Uid: st.Uid, Gid: st.Gid}
	}
}

// inodeNumber tells apart the folders of filesystems that are mounted in the workspace, or find would see a loop.
func (f *fileSystem) inodeNumber(st *unix.Statx_t) uint64 {
	if id := inodeOf(st); st.Mode&unix.S_IFMT == unix.S_IFDIR && id.dev != f.root.inode.dev {
		return id.ino ^ id.dev<<40
	}
	return st.Ino
}

// GetAttr describes a node, also one that is deleted but still in use.
func (f *fileSystem) GetAttr(cancel <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	c, n := f.begin(cancel, &in.InHeader)
	return c.run(func() error { return c.getAttr(n, out) })
}

func (c *call) getAttr(n *node, out *fuse.AttrOut) error {
	var st unix.Statx_t
	var err error
	if h := c.anyHandle(n); h != nil {
		st, err = stat(h.fd, "")
		h.put()
	} else {
		_, st, err = c.locate(n)
	}
	if err != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		// A working folder or a FIFO stays in use after it is deleted, and has no handle here.
		if !n.removed || n.folder == nil && n.kind != unix.S_IFIFO {
			return err
		}
		out.Attr = fuse.Attr{Ino: n.inode.ino, Mode: uint32(n.kind) | 0o700, Owner: c.owner}
		return nil
	}
	c.replyAttr(n, &st, out)
	return nil
}

func (f *fileSystem) replyAttr(n *node, st *unix.Statx_t, out *fuse.AttrOut) {
	f.describe(st, &out.Attr)
	f.mu.Lock()
	defer f.mu.Unlock()
	if n.removed {
		out.Nlink = 0 // its name in the trash does not count
	}
	out.SetTimeout(timeout(n.watched() && (len(n.names) > 0 || n == f.root)))
}

// Readlink returns a symlink's text. The kernel resolves it inside the sandbox.
func (f *fileSystem) Readlink(cancel <-chan struct{}, in *fuse.InHeader) (target []byte, status fuse.Status) {
	c, n := f.begin(cancel, in)
	status = c.run(func() error {
		retry := c.takeRetry()
		defer retry.reset(0)
		fd := retry.fd
		if !retry.holds(n) {
			opened, _, err := c.openNode(n, unix.O_PATH)
			if err != nil {
				return err
			}
			defer unix.Close(opened)
			fd = opened
		}
		text, err := readlink(fd, "")
		target = []byte(text)
		return err
	})
	return target, status
}

func readlink(dir int, base string) (string, error) {
	var buf [unix.PathMax]byte
	size, err := unix.Readlinkat(dir, base, buf[:])
	return string(buf[:max(size, 0)]), err
}

// Access predicts an open. It logs nothing and asks nobody, so what needs a yes counts as allowed.
func (f *fileSystem) Access(cancel <-chan struct{}, in *fuse.AccessIn) fuse.Status {
	c, n := f.begin(cancel, &in.InHeader)
	return c.run(func() error {
		n.change.Lock()
		defer n.change.Unlock()
		p, st, err := c.locate(n)
		if err != nil {
			return err
		}
		c.observe(n, &st)
		denied := func(perm policy.Perm) bool {
			err := c.needNode(n, perm)
			return err != nil && !isQuestion(err)
		}
		if n.folder == nil && in.Mask&(unix.R_OK|unix.X_OK) != 0 && denied(policy.Read) ||
			in.Mask&unix.W_OK != 0 && denied(policy.Write) && (n.folder == nil || denied(policy.Create)) {
			return unix.EACCES
		}
		return unix.Faccessat(p.Dir, p.Name, in.Mask, unix.AT_SYMLINK_NOFOLLOW)
	})
}

// StatFs reports the host filesystem's space.
func (f *fileSystem) StatFs(cancel <-chan struct{}, in *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	c, _ := f.begin(cancel, in)
	return c.run(func() error {
		var st unix.Statfs_t
		err := unix.Fstatfs(f.root.folder.descriptor.fd, &st)
		*out = fuse.StatfsOut{
			Blocks: st.Blocks, Bfree: st.Bfree, Bavail: st.Bavail, Files: st.Files, Ffree: st.Ffree,
			Bsize: uint32(st.Bsize), Frsize: uint32(st.Frsize), NameLen: uint32(st.Namelen),
		}
		return err
	})
}
