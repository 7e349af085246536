package fusefs

import (
	"errors"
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

// setAttr changes a file's size, owner, mode or times.
func (c *call) setAttr(in *fuse.SetAttrIn, out *fuse.AttrOut) (err error) {
	if in.Valid&^fuse.FATTR_CTIME == fuse.FATTR_MTIME && time.Unix(int64(in.Mtime), int64(in.Mtimensec)).Equal(TouchTime()) {
		return c.getAttr(out)
	}
	c.node.change.Lock()
	defer c.node.change.Unlock()
	if in.Valid&fuse.FATTR_SIZE == 0 {
		return c.setMetadata(in, out)
	}

	// The only other change that comes with a size is the clearing of set-id bits, which both of these do.
	h := c.handle
	if h != nil {
		err = c.beginChange(h)
	} else if h, err = c.newHandle(c.node, unix.O_WRONLY); err == nil {
		defer h.close()
	}
	if err == nil {
		err = c.truncate(h, int64(in.Size))
	}
	if err != nil {
		return err
	}
	st, err := stat(h.fd, "")
	c.replyAttr(&st, out)
	return err
}

func (c *call) setMetadata(in *fuse.SetAttrIn, out *fuse.AttrOut) (err error) {
	n := c.node
	var fd int
	var st unix.Statx_t
	h := c.anyHandle(n)
	if h != nil {
		defer h.put()
		fd = h.fd
		st, err = stat(fd, "")
	} else if fd, st, err = c.openNode(n, unix.O_PATH); err == nil {
		defer unix.Close(fd)
	}
	if err != nil {
		return err
	}
	c.observe(n, &st)
	if err := c.maySetMetadata(n); err != nil {
		return err
	}
	path, saved := c.changePaths(n)
	if saved == "" && st.Nlink > 0 {
		return unix.ESTALE // it may be in the trash, which must not change
	}
	if change := metadataChange(fd, c.describe(&st), in); change != nil {
		if err := c.Journal.SetAttr(c.step(), fd, saved, change); err != nil {
			return journaled(err, "write", path)
		}
		if st, err = stat(fd, ""); err != nil {
			return err
		}
		n.stamp = stampOf(&st)
		if saved != "" && !c.hasLogged(h) {
			c.record("write", path, "")
		}
	}
	c.replyAttr(&st, out)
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
func metadataChange(fd int, shown fuse.Attr, in *fuse.SetAttrIn) func() error {
	const itself = unix.AT_EMPTY_PATH | unix.AT_SYMLINK_NOFOLLOW
	uid, gid := -1, -1
	if id, ok := in.GetUID(); ok && id != shown.Uid {
		uid = int(id)
	}
	if id, ok := in.GetGID(); ok && id != shown.Gid {
		gid = int(id)
	}
	mode, setMode := in.GetMode()
	if !shown.IsDir() {
		mode &^= setID
	}
	setMode = setMode && mode != shown.Mode&0o7777
	setOwner, setTimes := uid != -1 || gid != -1, in.Valid&(fuse.FATTR_ATIME|fuse.FATTR_MTIME) != 0
	if !setOwner && !setMode && !setTimes {
		return nil
	}
	return func() (err error) {
		if setMode && shown.IsSymlink() {
			return unix.EOPNOTSUPP
		}
		if setOwner {
			err = unix.Fchownat(fd, "", uid, gid, itself)
		}
		if setMode && err == nil {
			err = chmod(fd, mode)
		}
		if setTimes && err == nil {
			err = unix.UtimesNanoAt(fd, "", timesOf(in), itself)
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

// chmod also takes an O_PATH descriptor.
func chmod(fd int, mode uint32) error {
	if err := unix.Fchmod(fd, mode); !errors.Is(err, unix.EBADF) {
		return err
	}
	return unix.Chmod(procPath(fd), mode)
}

// restoreMode gives a new file the permission bits that the supervisor's umask took away: the kernel has
// already applied the sandbox's. It describes the result.
func restoreMode(fd int, mode uint32) (unix.Statx_t, error) {
	st, err := stat(fd, "")
	lost := mode & 0o777 &^ uint32(st.Mode)
	if err != nil || lost == 0 || kindOf(&st) == unix.S_IFLNK {
		return st, err
	}
	_ = chmod(fd, uint32(st.Mode)&0o7777|lost) // some filesystems have no modes to set
	return stat(fd, "")
}
