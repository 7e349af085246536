package fusefs

import (
	"slices"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/journal"
)

// A handle is a file that the sandbox has open.
type handle struct {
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
	originalPath string // and its path then
	logged       bool
	loggedIn     uint64
}

func (f *fileSystem) roomForHandle() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.handles) >= f.maxHandles {
		return unix.ENFILE
	}
	return nil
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
	out.Fh, h.approved = c.lastID, c.approved
	cold = !n.cached && len(n.handles) == 0 && n.watched()
	c.handles[out.Fh], n.handles = h, append(n.handles, h)
	c.pollIfUnwatched(n)

	// What is only written need not be copied into a second cache. That also stops the kernel splitting
	// unaligned writes in two.
	if h.direct = h.direct || h.access == unix.O_WRONLY && !n.cached; h.direct {
		out.OpenFlags |= fuse.FOPEN_DIRECT_IO
	}
	// A close must drop the process's fcntl locks at once, but hearing of it costs a round trip. Where locks
	// are unlikely, they go with the RELEASE that follows.
	if h.flushes = h.access == unix.O_RDWR || n.locks != nil; !h.flushes {
		out.OpenFlags |= fuse.FOPEN_NOFLUSH
	}
	if n.watched() {
		out.OpenFlags |= fuse.FOPEN_KEEP_CACHE
	}
	n.cached = n.cached || h.access != unix.O_WRONLY
	return cold
}

// release closes a handle. The kernel does not wait for it.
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

// useHandle returns an open handle and what it has been allowed, or nil. The caller puts it back.
func (f *fileSystem) useHandle(id uint64) (*handle, []approval) {
	f.mu.Lock()
	defer f.mu.Unlock()
	h := f.handles[id]
	if h == nil {
		return nil, nil
	}
	h.users.Add(1)
	h.node.described = false // the kernel drops some attributes after a read or a write
	return h, h.approved
}

// anyHandle returns whichever handle n has, or nil. The caller puts it back.
func (f *fileSystem) anyHandle(n *node) *handle {
	f.mu.Lock()
	defer f.mu.Unlock()
	if n == nil || len(n.handles) == 0 {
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
