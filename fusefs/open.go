package fusefs

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/policy"
)

// A handle is a file that the sandbox has open.
type handle struct {
	id       uint64
	node     *node
	fd       int
	access   int  // O_RDONLY, O_WRONLY or O_RDWR
	created  bool // it made the file, so it may write with the create permission
	direct   bool // its writes bypass the kernel's cache
	flushes  bool // the kernel reports each close of it
	openedIn uint64
	journal  *journal.File
	users    atomic.Int32

	approved []approval // guarded by fileSystem.mu

	// Guarded by node.change.
	original     []byte // what a file whose content is judged held when it was opened
	originalPath string // and its public path then
	logged       bool
	loggedIn     uint64
}

// keptFlags are the open flags that the host's descriptor shares. Appending is decided for each write.
const keptFlags = unix.O_ACCMODE | unix.O_SYNC | unix.O_DSYNC

// Open opens an existing file.
func (f *fileSystem) Open(cancel <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	c, n := f.begin(cancel, &in.InHeader)
	var loaded int
	status := c.run(func() (err error) {
		loaded, err = c.open(n, int(in.Flags), out)
		return err
	})
	if status.Ok() {
		f.refresh(n)
	}
	if loaded > 0 && f.OnRead != nil {
		f.OnRead(loaded)
	}
	return status
}

// open returns how many bytes it loaded into the kernel's cache.
func (c *call) open(n *node, flags int, out *fuse.OpenOut) (int, error) {
	n.change.Lock()
	defer n.change.Unlock()
	access := flags & unix.O_ACCMODE
	writes := access != unix.O_RDONLY || flags&unix.O_TRUNC != 0
	judge := func() (err error) {
		if access != unix.O_WRONLY {
			err = c.needNode(n, policy.Read)
		}
		if writes {
			err = stricter(err, c.needNode(n, policy.Write))
		}
		return err
	}
	// Merely opening for writing is seen on the host, so that is judged first.
	if writes {
		if err := judge(); err != nil {
			return 0, c.unlessDisplaced(n, err)
		}
	}
	hostFlags := flags & keptFlags
	if writes && access == unix.O_RDONLY {
		hostFlags |= unix.O_RDWR
	}
	fd, st, err := c.openFile(n, hostFlags)
	if err != nil {
		return 0, err
	}
	h := &handle{node: n, fd: fd, access: access}
	c.observe(n, &st)
	if err = judge(); err == nil && writes {
		err = c.prepareToWrite(h, &st, flags&unix.O_TRUNC != 0)
	}
	if err != nil {
		h.close()
		return 0, err
	}
	if access != unix.O_WRONLY && c.policy.Audit.Reads {
		path, _ := c.currentPath(n)
		c.record("read", path, "")
	}
	if cold := c.register(h, out); cold && !writes && flags&unix.O_DIRECT == 0 {
		return c.preload(h, st.Size), nil
	}
	return 0, nil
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

// openFile opens a regular file by its name, or failing that through a descriptor that still has it.
func (c *call) openFile(n *node, flags int) (int, unix.Statx_t, error) {
	if err := c.roomForHandle(); err != nil {
		return -1, unix.Statx_t{}, err
	}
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
		if st, err = stat(held, ""); err == nil && n.is(&st) && (flags&unix.O_ACCMODE == unix.O_RDONLY || st.Nlink == 0) {
			fd, err = reopen(held, flags)
			return fd, st, err
		}
	}
	return -1, st, unix.ESTALE
}

func (f *fileSystem) roomForHandle() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.handles) >= f.maxHandles {
		return unix.ENFILE
	}
	return nil
}

// prepareToWrite puts an existing file under the journal's care. It needs node.change.
func (c *call) prepareToWrite(h *handle, st *unix.Statx_t, truncate bool) (err error) {
	path := c.journalPath(h.node)
	if h.journal, err = c.Journal.Open(h.fd); err != nil {
		return c.journaled(err, "write", path)
	}
	if c.judgesContent(h.node) {
		h.direct, h.originalPath = true, c.public(path)
		if h.original, err = readJudged(h.fd); err != nil {
			return err
		}
	}
	// The kernel would clear these bits on a write, but not on one made by a supervisor that is root.
	if mode := uint32(st.Mode); mode&setID != 0 {
		if err := c.Journal.SetAttr(c.step(), h.fd, path, func() error { return unix.Fchmod(h.fd, mode&^setID) }); err != nil {
			return c.journaled(err, "write", path)
		}
	}
	if !truncate {
		return nil
	}
	return c.truncate(h, 0)
}

// register hands a handle to the kernel, and reports whether none of the file is cached or in use.
func (c *call) register(h *handle, out *fuse.OpenOut) (cold bool) {
	if h.access != unix.O_RDONLY {
		h.openedIn = c.step()
	}
	h.users.Store(1)
	c.mu.Lock()
	defer c.mu.Unlock()
	n := h.node
	c.lastID++
	h.id, h.approved = c.lastID, c.approved
	cold = !n.cached && len(n.handles) == 0 && n.watched()
	c.handles[h.id], n.handles = h, append(n.handles, h)
	c.watcher.pollIfUnwatched(n)

	// What is only written need not be copied into a second cache. That also stops the kernel splitting
	// unaligned writes in two.
	h.direct = h.direct || h.access == unix.O_WRONLY && !n.cached
	// A close must drop the process's fcntl locks at once, but hearing of it costs a round trip. Where locks
	// are unlikely, they go with the RELEASE that follows.
	h.flushes = h.access == unix.O_RDWR || n.locks != nil
	out.Fh = h.id
	if h.direct {
		out.OpenFlags |= fuse.FOPEN_DIRECT_IO
	}
	if !h.flushes {
		out.OpenFlags |= fuse.FOPEN_NOFLUSH
	}
	if n.watched() {
		out.OpenFlags |= fuse.FOPEN_KEEP_CACHE
	}
	n.cached = n.cached || !h.direct || h.access != unix.O_WRONLY
	return cold
}

// preload stores a small file in the kernel's cache, saving the READ and the GETATTR that follows one.
// With node.change held and no other handle, nothing can be writing the file or locking its pages.
func (f *fileSystem) preload(h *handle, size uint64) int {
	if size == 0 || size > bufferSize {
		return 0
	}
	buf := f.buffers.Get().(*[bufferSize]byte)
	defer f.buffers.Put(buf)
	if read, _ := unix.Pread(h.fd, buf[:size], 0); read != int(size) {
		return 0
	}
	if f.kernel.store(h.node.id, buf[:size]) != nil {
		return 0
	}
	return int(size)
}

// Create makes a file and opens it.
func (f *fileSystem) Create(cancel <-chan struct{}, in *fuse.CreateIn, base string, out *fuse.CreateOut) fuse.Status {
	c, parent := f.begin(cancel, &in.InHeader)
	return c.run(func() error {
		p, err := c.at(parent, base)
		if err != nil {
			return err
		}
		entry := policy.Entry{Path: c.public(p.Path), Own: true}
		if err := stricter(c.need(entry, policy.Create), c.roomForHandle()); err != nil {
			return err
		}
		flags, mode := int(in.Flags), in.Mode&0o7777&^setID
		h := &handle{fd: -1, access: flags & unix.O_ACCMODE, created: true, logged: true, loggedIn: c.step()}
		var st unix.Statx_t
		h.journal, err = c.Journal.CreateFile(c.step(), p.At, func() (_ int, err error) {
			if h.fd, err = openAt(p.Dir, p.Name, flags&keptFlags|unix.O_CREAT|unix.O_EXCL, mode); err == nil {
				st, err = restoreMode(object{fd: h.fd}, mode)
			}
			return h.fd, err
		})
		if err == nil {
			h.node, err = c.enterNew(p, &st, &out.EntryOut)
		}
		if err != nil {
			h.close()
			if errors.Is(err, unix.EEXIST) && flags&unix.O_EXCL == 0 {
				return c.openExisting(p, flags, out) // the host was faster
			}
			return c.journaled(err, "create", p.Path)
		}
		h.direct = c.policy.JudgesContent(entry.Path)
		c.register(h, &out.OpenOut)
		return nil
	})
}

// openExisting serves a create that found a file in its way as an open of that file.
func (c *call) openExisting(p place, flags int, out *fuse.CreateOut) error {
	st, err := c.statVisible(p)
	if err != nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
		return unix.ESTALE
	}
	n, err := c.enter(p, &st, &out.EntryOut)
	if err != nil {
		return err
	}
	if _, err = c.open(n, flags, &out.OpenOut); err != nil {
		c.Forget(n.id, 1)
	}
	out.OpenFlags &^= fuse.FOPEN_KEEP_CACHE
	out.SetAttrTimeout(0) // st is from before any truncation
	return err
}

// Release closes a handle. The kernel does not wait for it.
func (f *fileSystem) Release(_ <-chan struct{}, in *fuse.ReleaseIn) { f.release(in.Fh) }

func (f *fileSystem) release(id uint64) {
	f.mu.Lock()
	h := f.handles[id]
	if h == nil {
		f.mu.Unlock()
		return
	}
	delete(f.handles, id)
	n := h.node
	if n.handles = slices.DeleteFunc(n.handles, func(other *handle) bool { return other == h }); len(n.handles) == 0 {
		n.handles = nil
	}
	locks := n.locks
	f.mu.Unlock()
	if locks != nil {
		locks.releaseHandle(h)
	}
	h.put()
}

// useHandle returns an open handle, or nil. The caller puts it back.
func (f *fileSystem) useHandle(id uint64) *handle {
	f.mu.Lock()
	defer f.mu.Unlock()
	h := f.handles[id]
	if h != nil {
		h.users.Add(1)
	}
	return h
}

// anyHandle is useHandle for whichever handle n has.
func (f *fileSystem) anyHandle(n *node) *handle {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(n.handles) == 0 {
		return nil
	}
	n.handles[0].users.Add(1)
	return n.handles[0]
}

func (h *handle) put() {
	if h.users.Add(-1) == 0 {
		h.close()
	}
}

func (h *handle) close() {
	h.journal.Close()
	if h.fd >= 0 {
		unix.Close(h.fd)
	}
}

func (f *fileSystem) currentPath(n *node) (string, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.path(n)
}

// journalPath is the path that the journal records a change of n under: empty if n has none left.
func (f *fileSystem) journalPath(n *node) string {
	path, named := f.currentPath(n)
	switch {
	case n == f.root:
		return "."
	case !named:
		return ""
	}
	return path
}
