package fusefs

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/policy"
)

// read fills the kernel's cache.
func (c *call) read(in *fuse.ReadIn) error {
	h := c.handle
	size, err := unix.Pread(h.fd, c.room(in.Size), int64(in.Offset))
	if err != nil {
		return err
	}
	// The verdict comes after the read, so that it covers whatever the host had written by then.
	if h.node.change.TryLock() {
		err = c.examine(h)
		h.node.change.Unlock()
	}
	if err = stricter(err, c.mayUse(h, policy.Read)); err == nil {
		c.keep(size)
		c.meter(c.OnRead, size)
	}
	return err
}

// write changes a file's content, for write(2) or for pages dirtied through mmap.
func (c *call) write(in *fuse.WriteIn, data []byte, out *fuse.WriteOut) error {
	h, mapped := c.handle, in.WriteFlags&fuse.WRITE_CACHE != 0
	h.node.change.Lock()
	defer h.node.change.Unlock()
	if err := c.beginChange(h); err != nil {
		return err
	}
	offset, length, written := int64(in.Offset), int64(len(data)), 0
	appends := in.Flags&unix.O_APPEND != 0 && !mapped
	if appends {
		offset = int64(h.node.stamp.size) // the kernel's idea of the end misses what the host just added
	}
	if err := c.judgeEdit(h, offset, data); err != nil {
		return err
	}
	if offset != int64(in.Offset) && !h.direct {
		c.markStale(h.node) // the kernel has cached the data there, and keeps a page locked until the reply
	}
	err := c.modify(h, func(path string) (err error) {
		if !appends {
			written, err = h.journal.Write(c.step(), path, h.fd, data, offset)
			return err
		}
		return h.journal.Change(c.step(), path, offset, length, func() (err error) {
			written, err = unix.Pwritev2(h.fd, [][]byte{data}, offset, unix.RWF_APPEND)
			return err
		})
	})
	if err != nil {
		return err
	}
	if h.direct && !mapped {
		c.afterwards(func() { c.dropRange(h.node, offset, written) })
	}
	out.Size = uint32(written)
	c.meter(c.OnWrite, written)
	return nil
}

// fallocate reserves, zeroes or frees part of a file.
func (c *call) fallocate(in *fuse.FallocateIn) error {
	const supported = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_ZERO_RANGE | unix.FALLOC_FL_KEEP_SIZE
	h, offset, length := c.handle, int64(in.Offset), int64(in.Length)
	if in.Mode&^supported != 0 || c.judgesContent(h.node) {
		return unix.EOPNOTSUPP
	}
	h.node.change.Lock()
	defer h.node.change.Unlock()
	if err := c.beginChange(h); err != nil {
		return err
	}
	return c.modify(h, func(path string) error {
		return h.journal.Change(c.step(), path, offset, length, func() error { return unix.Fallocate(h.fd, in.Mode, offset, length) })
	})
}

// fsync makes a file durable. It holds no lock, for it can take long.
func (c *call) fsync(fd int, flags uint32) error {
	const dataOnly = 1
	c.kernel.relieve()
	if flags&dataOnly != 0 {
		return unix.Fdatasync(fd)
	}
	return unix.Fsync(fd)
}

// fsyncDir makes a folder's entries durable.
func (c *call) fsyncDir() error {
	var fd int
	if err := c.run(func() (err error) {
		fd, _, err = c.openNode(c.node, unix.O_RDONLY|unix.O_DIRECTORY)
		return err
	}); err != nil {
		return err
	}
	defer unix.Close(fd)
	return c.fsync(fd, 0)
}

// lseek finds holes and data. The kernel does other seeks itself.
func (c *call) lseek(in *fuse.LseekIn, out *fuse.LseekOut) error {
	offset, err := unix.Seek(c.handle.fd, int64(in.Offset), int(in.Whence))
	out.Offset = uint64(offset)
	return err
}

// The functions below need node.change.

// examine looks at an open file for changes by the host.
func (f *fileSystem) examine(h *handle) error {
	st, err := stat(h.fd, "")
	if err == nil {
		f.observe(h.node, &st)
	}
	return err
}

// beginChange judges a change of content through h.
func (c *call) beginChange(h *handle) error {
	st, err := stat(h.fd, "")
	if err != nil {
		return err
	}
	c.observe(h.node, &st)
	if err := c.mayUse(h, policy.Write); err != nil {
		return err
	}
	return c.clearSetID(h, uint32(st.Mode))
}

// clearSetID does what the host's kernel does on a write, but not on one made by a supervisor that is root.
func (c *call) clearSetID(h *handle, mode uint32) error {
	if mode&setID == 0 {
		return nil
	}
	path, saved := c.changePaths(h.node)
	return journaled(c.Journal.SetAttr(c.step(), h.fd, saved, func() error { return unix.Fchmod(h.fd, mode&^setID) }), "write", path)
}

// truncate sets the size of a file that the call may write.
func (c *call) truncate(h *handle, size int64) error {
	if err := c.judgeEdit(h, size, nil); err != nil {
		return err
	}
	return c.modify(h, func(path string) error { return h.journal.Truncate(c.step(), path, h.fd, size) })
}

// modify has change alter content under the journal's path. It logs the first change of each handle and step.
func (c *call) modify(h *handle, change func(path string) error) error {
	path, saved := c.changePaths(h.node)
	err := change(saved)
	if st, err := stat(h.fd, ""); err == nil {
		h.node.stamp = stampOf(&st)
	}
	if err == nil && saved != "" && !c.hasLogged(h) {
		h.logged, h.loggedIn = true, c.step()
		c.record("write", path, "")
	}
	return journaled(err, "write", path)
}

func (c *call) hasLogged(h *handle) bool { return h != nil && h.logged && h.loggedIn == c.step() }
