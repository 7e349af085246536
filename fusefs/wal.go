package fusefs

import (
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// SQLite's WAL mode coordinates through a file, NAME-shm, that every connection maps. The mount has pages of
// its own, so two sides that used it at once would each miss the other's commits. Every connection holds a
// shared lock on one byte of that file, and backs off if the byte is locked for writing. So a sandbox takes that
// write lock for as long as it has connections, and settles their locks among themselves on a private file.
//
// That alone is safe, but SQLite would retry for ten seconds and then blame the "locking protocol". So the second
// side is also turned away earlier, at the database's pending byte, which gives the usual "database is locked".

const (
	walIndexSuffix = "-shm"
	liveByte       = 128
	pendingByte    = 1 << 30
)

// A walClaim holds descriptors: the locked wal-index, the locked database (or -1), and the private file.
type walClaim struct{ index, database, private int }

func byteLock(offset int64) *unix.Flock_t {
	return &unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: 1}
}

// claimWAL fails with EAGAIN if the host or another sandbox has the database open.
func (f *fileSystem) claimWAL(index *handle) (*walClaim, error) {
	claim := &walClaim{database: -1}
	var err error
	if claim.index, err = lockByte(index, liveByte); err != nil {
		return nil, err
	}
	if claim.private, err = unix.MemfdCreate("wal-locks", unix.MFD_CLOEXEC); err != nil {
		closeLocked(claim.index)
		return nil, unix.ENOLCK
	}
	if h := f.anyHandle(f.sibling(index.node, walIndexSuffix, "")); h != nil {
		defer h.put()
		claim.database, _ = lockByte(h, pendingByte)
	}
	return claim, nil
}

func lockByte(h *handle, offset int64) (int, error) {
	fd, err := reopen(h.fd, unix.O_RDWR)
	if err != nil {
		return -1, unix.ENOLCK
	}
	if err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, byteLock(offset)); err != nil {
		unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

func (c *walClaim) release() {
	unix.Close(c.private)
	closeLocked(c.index)
	if c.database >= 0 {
		closeLocked(c.database)
	}
}

func walInUse(fd int) bool {
	lock := byteLock(liveByte)
	return unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, lock) == nil && lock.Type != unix.F_UNLCK
}

// admitToDatabase answers a request for the pending byte if a WAL is in use, and otherwise leaves it to the host.
func (c *call) admitToDatabase(lock *fuse.FileLock) (answered bool, err error) {
	if lock.Start != pendingByte || lock.End != pendingByte || lock.Typ == unix.F_UNLCK {
		return false, nil
	}
	var index int
	if c.attempt(func() error {
		p, _, err := c.locate(c.handle.node)
		if err == nil {
			index, err = openAt(p.dir, p.base+walIndexSuffix, unix.O_RDONLY, 0)
		}
		return err
	}) != nil {
		return false, nil
	}
	defer unix.Close(index)
	if n := c.sibling(c.handle.node, "", walIndexSuffix); n != nil {
		t, _ := c.lockTable(n)
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.wal != nil {
			return true, nil
		}
	}
	return walInUse(index), unix.EAGAIN
}

// sibling returns the node beside n whose name has another suffix, or nil.
func (f *fileSystem) sibling(n *node, suffix, other string) *node {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(n.names) == 0 {
		return nil
	}
	return n.names[0].parent.folder.children[strings.TrimSuffix(n.names[0].base, suffix)+other]
}
