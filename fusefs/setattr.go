package fusefs

import (
	"slices"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/policy"
)

// setID are the mode bits that no file gets from a sandbox. On the host they would lend the user's identity,
// perhaps root's, to a program that the sandbox wrote.
const setID = unix.S_ISUID | unix.S_ISGID

// TouchTime returns the modification time that the mount takes as a request to change nothing. See Config.Touch.
func TouchTime() time.Time { return time.Unix(1, 999999937) }

// SetAttr changes a file's size, owner, mode or times.
func (f *fileSystem) SetAttr(cancel <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	c, n := f.begin(cancel, &in.InHeader)
	if in.Valid&^fuse.FATTR_CTIME == fuse.FATTR_MTIME && time.Unix(int64(in.Mtime), int64(in.Mtimensec)).Equal(TouchTime()) {
		return c.run(func() error { return c.getAttr(n, out) })
	}
	if in.Valid&fuse.FATTR_SIZE == 0 {
		return c.run(func() error { return c.setMetadata(n, in, out) })
	}

	// The only other change that comes with a size is the clearing of set-id bits, which opening has done.
	c.exclusive = n != nil && f.judgesContent(n)
	resize := func(h *handle) error {
		n.change.Lock()
		defer n.change.Unlock()
		if _, err := c.examine(h); err != nil {
			return err
		}
		if err := c.mayUse(h, policy.Write); err != nil {
			return err
		}
		if err := c.truncate(h, int64(in.Size)); err != nil {
			return err
		}
		return c.getAttr(n, out)
	}
	if id, ok := in.GetFh(); ok {
		return c.through(id, resize)
	}
	return c.run(func() error {
		var opened fuse.OpenOut
		if _, err := c.open(n, unix.O_WRONLY, &opened); err != nil {
			return err
		}
		defer c.release(opened.Fh)
		h := c.useHandle(opened.Fh)
		defer h.put()
		return resize(h)
	})
}

func (c *call) setMetadata(n *node, in *fuse.SetAttrIn, out *fuse.AttrOut) error {
	n.change.Lock()
	defer n.change.Unlock()
	var target object
	var st unix.Statx_t
	var err error
	h := c.anyHandle(n)
	if h != nil {
		defer h.put()
		target = object{fd: h.fd}
		st, err = stat(h.fd, "")
	} else if target.fd, st, err = c.openNode(n, unix.O_PATH); err == nil {
		defer unix.Close(target.fd)
		target.pathOnly = true
	}
	if err != nil {
		return err
	}
	c.observe(n, &st)
	if err := c.maySetMetadata(n); err != nil {
		return err
	}
	path := c.journalPath(n)
	if path == "" && st.Nlink > 0 {
		return unix.ESTALE // it may be in the trash, which must not change
	}
	if change := c.metadataChange(target, &st, in); change != nil {
		if err := c.Journal.SetAttr(c.step(), target.fd, path, change); err != nil {
			return c.journaled(err, "write", path)
		}
		if st, err = stat(target.fd, ""); err != nil {
			return err
		}
		n.stamp = stampOf(&st)
		if path != "" && (h == nil || !h.logged || h.loggedIn != c.step()) {
			c.record("write", path, "")
		}
	}
	c.replyAttr(n, &st, out)
	return nil
}

// maySetMetadata also accepts what an open handle may do, because the kernel does not say which handle an
// fchmod or futimens came through.
func (c *call) maySetMetadata(n *node) error {
	err := c.needNode(n, policy.Write)
	if err == nil {
		return nil
	}
	c.mu.Lock()
	open := slices.Clone(n.handles)
	for _, h := range open {
		c.approved = append(slices.Clip(c.approved), h.approved...)
	}
	c.mu.Unlock()
	if slices.ContainsFunc(open, func(h *handle) bool { return c.mayUse(h, policy.Write) == nil }) {
		return nil
	}
	return err
}

// metadataChange returns the function that applies a request, or nil if there is nothing to do.
func (f *fileSystem) metadataChange(target object, st *unix.Statx_t, in *fuse.SetAttrIn) func() error {
	var shown fuse.Attr
	f.describe(st, &shown)
	uid, gid := -1, -1
	if id, ok := in.GetUID(); ok && id != shown.Uid {
		uid = int(id)
	}
	if id, ok := in.GetGID(); ok && id != shown.Gid {
		gid = int(id)
	}
	mode, chmod := in.GetMode()
	if st.Mode&unix.S_IFMT != unix.S_IFDIR {
		mode &^= setID
	}
	chmod = chmod && mode != shown.Mode&0o7777
	chown, setTimes := uid != -1 || gid != -1, in.Valid&(fuse.FATTR_ATIME|fuse.FATTR_MTIME) != 0
	if !chown && !chmod && !setTimes {
		return nil
	}
	return func() (err error) {
		if chmod && st.Mode&unix.S_IFMT == unix.S_IFLNK {
			return unix.EOPNOTSUPP
		}
		if chown {
			err = unix.Fchownat(target.fd, "", uid, gid, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW)
		}
		if chmod && err == nil {
			err = target.chmod(mode)
		}
		if setTimes && err == nil {
			err = unix.UtimesNanoAt(target.fd, "", timesOf(in), unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW)
		}
		return err
	}
}

func timesOf(in *fuse.SetAttrIn) []unix.Timespec {
	pick := func(given, now uint32, seconds uint64, nanoseconds uint32) unix.Timespec {
		switch {
		case in.Valid&now != 0:
			return unix.Timespec{Nsec: unix.UTIME_NOW}
		case in.Valid&given != 0:
			return unix.Timespec{Sec: int64(seconds), Nsec: int64(nanoseconds)}
		}
		return unix.Timespec{Nsec: unix.UTIME_OMIT}
	}
	return []unix.Timespec{
		pick(fuse.FATTR_ATIME, fuse.FATTR_ATIME_NOW, in.Atime, in.Atimensec),
		pick(fuse.FATTR_MTIME, fuse.FATTR_MTIME_NOW, in.Mtime, in.Mtimensec),
	}
}

// An object is a descriptor of the very file to change.
type object struct {
	fd       int
	pathOnly bool // O_PATH, which fchmod does not take
}

func (o object) chmod(mode uint32) error {
	if o.pathOnly {
		return unix.Chmod(procPath(o.fd), mode)
	}
	return unix.Fchmod(o.fd, mode)
}

// restoreMode gives a new file the permission bits that the supervisor's umask took away: the kernel has
// already applied the sandbox's. It describes the result.
func restoreMode(target object, mode uint32) (unix.Statx_t, error) {
	st, err := stat(target.fd, "")
	lost := mode & 0o777 &^ uint32(st.Mode)
	if err != nil || lost == 0 || st.Mode&unix.S_IFMT == unix.S_IFLNK {
		return st, err
	}
	_ = target.chmod(uint32(st.Mode)&0o7777 | lost) // some filesystems have no modes to set
	return stat(target.fd, "")
}
