package fusefs

import (
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/policy"
)

// through runs op on an open file. Each use of a handle is judged anew, since the rules, the file's name and
// its ownership can all change while it is open. An approval lasts as long as the handle.
func (c *call) through(id uint64, op func(*handle) error) fuse.Status {
	h := c.useHandle(id)
	if h == nil {
		return fuse.EBADF
	}
	defer h.put()
	c.mu.Lock()
	c.handle, c.approved = h, slices.Clip(h.approved)
	c.mu.Unlock()
	before := len(c.approved)
	status := c.run(func() error { return op(h) })
	if len(c.approved) > before {
		c.mu.Lock()
		h.approved = c.approved
		c.mu.Unlock()
	}
	return status
}

// mayUse checks a read or write through h. The handle that made a file needs only the right to have made it.
func (c *call) mayUse(h *handle, perm policy.Perm) error {
	return c.eachEntry(h.node, func(e policy.Entry) error {
		err := c.need(e, perm)
		if err != nil && h.created && e.Own && c.need(e, policy.Create) == nil {
			return nil
		}
		return err
	})
}

// Read fills the kernel's cache.
func (f *fileSystem) Read(cancel <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	c, n := f.begin(cancel, &in.InHeader)
	var size int
	status := c.through(in.Fh, func(h *handle) (err error) {
		if size, err = unix.Pread(h.fd, buf[:min(len(buf), int(in.Size))], int64(in.Offset)); err != nil {
			return err
		}
		// The verdict comes after the read, so that it covers whatever the host had written by then.
		if n.change.TryLock() {
			_, err = c.examine(h)
			n.change.Unlock()
		}
		return stricter(err, c.mayUse(h, policy.Read))
	})
	if !status.Ok() {
		return nil, status
	}
	if f.OnRead != nil {
		f.OnRead(size)
	}
	return fuse.ReadResultData(buf[:size]), fuse.OK
}

// Write changes a file's content, for write(2) or for pages dirtied through mmap.
func (f *fileSystem) Write(cancel <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	c, n := f.begin(cancel, &in.InHeader)
	c.exclusive = n != nil && f.judgesContent(n)
	appends := in.Flags&unix.O_APPEND != 0 && in.WriteFlags&fuse.WRITE_CACHE == 0
	offset, written := int64(in.Offset), 0
	status := c.through(in.Fh, func(h *handle) error {
		return c.modify(h, func(path string, st *unix.Statx_t) (err error) {
			if appends {
				offset = int64(st.Size) // the kernel's idea of the end misses what the host just added
			}
			if err := c.judgeEdit(h, offset+int64(len(data)), false, func(content []byte) { copy(content[offset:], data) }); err != nil {
				return err
			}
			if !appends {
				written, err = h.journal.Write(c.step(), path, h.fd, data, offset)
				return err
			}
			return h.journal.Change(c.step(), path, offset, int64(len(data)), func() (err error) {
				written, err = unix.Pwritev2(h.fd, [][]byte{data}, offset, unix.RWF_APPEND)
				return err
			})
		})
	})
	if !status.Ok() {
		return 0, status
	}
	if c.handle.direct && in.WriteFlags&fuse.WRITE_CACHE == 0 {
		f.dropRange(n, offset, written)
	}
	if f.OnWrite != nil {
		f.OnWrite(written)
	}
	return uint32(written), fuse.OK
}

// Fallocate reserves, zeroes or frees part of a file.
func (f *fileSystem) Fallocate(cancel <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	const zeroes = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_ZERO_RANGE
	c, n := f.begin(cancel, &in.InHeader)
	offset, length := int64(in.Offset), int64(in.Length)
	return c.through(in.Fh, func(h *handle) error {
		if in.Mode&^(zeroes|unix.FALLOC_FL_KEEP_SIZE) != 0 || c.judgesContent(n) {
			return unix.EOPNOTSUPP
		}
		return c.modify(h, func(path string, _ *unix.Statx_t) error {
			return h.journal.Change(c.step(), path, offset, length, func() error {
				return unix.Fallocate(h.fd, in.Mode, offset, length)
			})
		})
	})
}

// modify judges a change of content through h, and makes it with change.
func (c *call) modify(h *handle, change func(path string, st *unix.Statx_t) error) error {
	h.node.change.Lock()
	defer h.node.change.Unlock()
	st, err := c.examine(h)
	if err == nil {
		err = c.mayUse(h, policy.Write)
	}
	if err != nil {
		return err
	}
	path := c.journalPath(h.node)
	return c.changed(h, path, change(path, &st))
}

// truncate sets the size of a file that the call may write. It needs node.change.
func (c *call) truncate(h *handle, size int64) error {
	if err := c.judgeEdit(h, size, true, func([]byte) {}); err != nil {
		return err
	}
	path := c.journalPath(h.node)
	return c.changed(h, path, h.journal.Truncate(c.step(), path, h.fd, size))
}

// changed follows every attempt to change content. It logs the first of each handle and step.
func (c *call) changed(h *handle, path string, err error) error {
	if st, err := stat(h.fd, ""); err == nil {
		h.node.stamp = stampOf(&st)
	}
	if err == nil && path != "" && (!h.logged || h.loggedIn != c.step()) {
		h.logged, h.loggedIn = true, c.step()
		c.record("write", path, "")
	}
	return c.journaled(err, "write", path)
}

// examine looks at an open file for changes by the host. It needs node.change.
func (f *fileSystem) examine(h *handle) (unix.Statx_t, error) {
	st, err := stat(h.fd, "")
	if err == nil {
		f.observe(h.node, &st)
	}
	return st, err
}

// Fsync makes a file durable. It holds no lock, for it can take long.
func (f *fileSystem) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	h := f.useHandle(in.Fh)
	if h == nil {
		return fuse.EBADF
	}
	defer h.put()
	f.kernel.relieve()
	const dataOnly = 1
	if in.FsyncFlags&dataOnly != 0 {
		return status(unix.Fdatasync(h.fd))
	}
	return status(unix.Fsync(h.fd))
}

// Lseek finds holes and data. The kernel does other seeks itself.
func (f *fileSystem) Lseek(_ <-chan struct{}, in *fuse.LseekIn, out *fuse.LseekOut) fuse.Status {
	h := f.useHandle(in.Fh)
	if h == nil {
		return fuse.EBADF
	}
	defer h.put()
	offset, err := unix.Seek(h.fd, int64(in.Offset), int(in.Whence))
	out.Offset = uint64(offset)
	return status(err)
}
