package fusefs

import (
	"errors"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/policy"
)

// keptFlags are the open flags that the host's descriptor shares. Appending is decided for each write.
const keptFlags = unix.O_ACCMODE | unix.O_SYNC | unix.O_DSYNC

func writes(flags int) bool { return flags&(unix.O_ACCMODE|unix.O_TRUNC) != unix.O_RDONLY }

// open opens an existing file.
func (c *call) open(n *node, flags int, out *fuse.OpenOut) error {
	n.change.Lock()
	defer n.change.Unlock()
	h, err := c.newHandle(n, flags)
	if err != nil {
		return err
	}
	if h.access != unix.O_WRONLY && c.policy.Audit.Reads {
		path, _ := c.currentPath(n)
		c.record("read", path, "")
	}
	c.afterwards(func() { c.refresh(n) })
	if cold := c.register(h, out); cold && !writes(flags) && flags&unix.O_DIRECT == 0 {
		c.preload(h)
	}
	return nil
}

// mayOpen is where an open is decided.
func (c *call) mayOpen(n *node, flags int) (err error) {
	if flags&unix.O_ACCMODE != unix.O_WRONLY {
		err = c.needNode(n, policy.Read)
	}
	if writes(flags) {
		err = stricter(err, c.needNode(n, policy.Write))
	}
	return err
}

// newHandle judges an open and makes it on the host. It needs node.change.
func (c *call) newHandle(n *node, flags int) (*handle, error) {
	h, hostFlags := &handle{node: n, access: flags & unix.O_ACCMODE}, flags&keptFlags
	h.direct = h.access == unix.O_WRONLY && flags&unix.O_APPEND != 0 // only the host knows where the data belongs
	if writes(flags) {
		// Merely opening for writing is seen on the host, so that is also judged first.
		if err := c.mayOpen(n, flags); err != nil {
			return nil, c.unlessDisplaced(n, err)
		}
		if h.access == unix.O_RDONLY {
			hostFlags |= unix.O_RDWR
		}
	}
	if err := c.roomForHandle(); err != nil {
		return nil, err
	}
	fd, st, err := c.openFile(n, hostFlags)
	if err != nil {
		return nil, err
	}
	h.fd = fd
	c.observe(n, &st)
	if err = c.mayOpen(n, flags); err == nil && writes(flags) {
		err = c.prepareToWrite(h, uint32(st.Mode))
	}
	if err == nil && flags&unix.O_TRUNC != 0 {
		err = c.truncate(h, 0)
	}
	if err != nil {
		h.close()
		return nil, err
	}
	return h, nil
}

// unlessDisplaced keeps a refusal from being logged about a file that the host has already replaced.
func (c *call) unlessDisplaced(n *node, refusal error) error {
	if _, named := c.currentPath(n); named {
		if _, _, err := c.locate(n); err != nil {
			return err
		}
	}
	return refusal
}

// prepareToWrite puts an existing file under the journal's care.
func (c *call) prepareToWrite(h *handle, mode uint32) (err error) {
	path, _ := c.currentPath(h.node)
	if h.journal, err = c.Journal.Open(h.fd); err != nil {
		return journaled(err, "write", path)
	}
	if c.judgesContent(h.node) {
		h.direct, h.originalPath = true, path
		if h.original, err = readJudged(h.fd); err != nil {
			return err
		}
	}
	return c.clearSetID(h, mode)
}

// preload stores a small file in the kernel's cache, saving the READ and the GETATTR that follows one.
// With node.change held and no other handle, nothing can be writing the file or locking its pages.
func (c *call) preload(h *handle) {
	const largest = 128 << 10
	size := h.node.stamp.size
	if size == 0 || size > largest {
		return
	}
	buf := c.room(uint32(size))
	if read, _ := unix.Pread(h.fd, buf, 0); read == len(buf) && c.kernel.store(h.node.id, buf) == nil {
		c.meter(c.OnRead, read)
	}
}

// create makes a file and opens it.
func (c *call) create(in *fuse.CreateIn, base string, out *fuse.CreateOut) error {
	p, err := c.at(c.node, base)
	if err != nil {
		return err
	}
	if err := stricter(c.need(policy.Entry{Path: p.path, Own: true}, policy.Create), c.roomForHandle()); err != nil {
		return err
	}
	flags, mode := int(in.Flags), in.Mode&0o7777&^setID
	h := &handle{fd: -1, access: flags & unix.O_ACCMODE, created: true, direct: c.policy.JudgesContent(p.path)}
	h.logged, h.loggedIn = true, c.step()
	var st unix.Statx_t
	h.journal, err = c.Journal.CreateFile(c.step(), c.journalAt(p), func() (_ int, err error) {
		if h.fd, err = p.open(flags&keptFlags|unix.O_CREAT|unix.O_EXCL, mode); err == nil {
			st, err = restoreMode(h.fd, mode)
		}
		return h.fd, err
	})
	if err == nil {
		h.node, err = c.enterNew(p, &st, &out.EntryOut)
	}
	if err == nil {
		c.register(h, &out.OpenOut)
		return nil
	}
	h.close()
	if errors.Is(err, unix.EEXIST) && flags&unix.O_EXCL == 0 {
		return c.openExisting(p, flags, out) // the host was faster
	}
	return journaled(err, "create", p.path)
}

// openExisting serves a create that found a file in its way as an open of that file.
func (c *call) openExisting(p place, flags int, out *fuse.CreateOut) error {
	st, err := c.statVisible(p)
	if err != nil || kindOf(&st) != unix.S_IFREG {
		return unix.ESTALE
	}
	n, err := c.enter(p, &st, &out.EntryOut)
	if err != nil {
		return err
	}
	if err = c.open(n, flags, &out.OpenOut); err != nil {
		c.forget(n.id, 1)
	}
	out.OpenFlags &^= fuse.FOPEN_KEEP_CACHE
	out.SetAttrTimeout(0) // st is from before any truncation
	return err
}
