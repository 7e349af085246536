package fusefs

import (
	"errors"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// A lockTable forwards the locks of one file to the host, where they meet the host's own and other sandboxes'.
// Each owner of fcntl locks gets a description of the file to itself, and holds open file description locks on it.
type lockTable struct {
	fs      *fileSystem
	mu      sync.Mutex
	owners  map[uint64]*lockOwner
	flocked map[*handle]struct{}
	wal     *walClaim // set while a SQLite wal-index is in use
}

type lockOwner struct {
	fd  int
	pid uint32
	via map[*handle]struct{} // the handles that it took locks through
}

const (
	maxLockDelay = 20 * time.Millisecond

	// releaseGrace is how long a lock that does not wait may still give a RELEASE to arrive.
	releaseGrace = 50 * time.Millisecond
)

// getLock reports a lock that is in the way.
func (c *call) getLock(in *fuse.LkIn, out *fuse.FileLock) error {
	h := c.handle
	t, walIndex := c.lockTable(h.node)
	t.mu.Lock()
	defer t.mu.Unlock()
	var lock syscall.Flock_t
	in.Lk.ToFlockT(&lock)
	fd := h.fd
	switch owner := t.owners[in.Owner]; {
	case owner != nil:
		fd = owner.fd
	case t.wal != nil:
		fd = t.wal.private
	case walIndex && walInUse(h.fd):
		*out = fuse.FileLock{Typ: unix.F_WRLCK, Start: in.Lk.Start, End: in.Lk.End}
		return nil
	}
	if err := syscall.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, &lock); err != nil {
		return err
	}
	if out.FromFlockT(&lock); lock.Type != unix.F_UNLCK {
		out.Pid = t.holder(lock, in.Owner)
	}
	return nil
}

// holder returns the process in the sandbox that has a lock, if one has it alone. A description does not see
// its own locks, so the holder is the one to which the range looks free.
func (t *lockTable) holder(lock syscall.Flock_t, asking uint64) uint32 {
	for id, owner := range t.owners {
		probe := unix.Flock_t{Type: unix.F_WRLCK, Start: lock.Start, Len: lock.Len}
		if id != asking && unix.FcntlFlock(uintptr(owner.fd), unix.F_OFD_GETLK, &probe) == nil && probe.Type == unix.F_UNLCK {
			return owner.pid
		}
	}
	return 0
}

// setLock takes or drops a lock. It waits by trying again, since a thread asleep in fcntl could not be interrupted.
func (c *call) setLock(in *fuse.LkIn, wait bool) error {
	h := c.handle
	if answered, err := c.admitToDatabase(&in.Lk); answered && (err == nil || !wait) {
		return err
	}
	t, walIndex := c.lockTable(h.node)
	start := time.Now()
	for delay := 100 * time.Microsecond; ; delay = min(2*delay, maxLockDelay) {
		fresh, err := t.set(h, in, walIndex)
		if fresh {
			c.catchUpWith(h.node, walIndex)
		}
		if !errors.Is(err, unix.EAGAIN) || !wait && (time.Since(start) > releaseGrace || !t.mayBeClosing(h)) {
			return err
		}
		c.kernel.relieve()
		if !pause(c.life, delay) || wait && c.worker.interrupted() {
			return unix.EINTR // the kernel restarts the call if the signal allows
		}
	}
}

// catchUpWith makes everything that the last holder of a lock did visible to the next.
func (f *fileSystem) catchUpWith(n *node, walIndex bool) {
	f.group.drain(f.apply)
	f.dropContent(n)
	for _, suffix := range []string{"", "-wal"} {
		if other := f.sibling(n, walIndexSuffix, suffix); walIndex && other != nil {
			f.dropContent(other)
		}
	}
}

func (f *fileSystem) lockTable(n *node) (t *lockTable, walIndex bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if n.locks == nil {
		n.locks = &lockTable{fs: f, owners: map[uint64]*lockOwner{}, flocked: map[*handle]struct{}{}}
	}
	return n.locks, len(n.names) > 0 && strings.HasSuffix(n.names[0].base, walIndexSuffix)
}

// set tries once. It reports whether it got a lock that someone outside the sandbox could have held before.
func (t *lockTable) set(h *handle, in *fuse.LkIn, walIndex bool) (fresh bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	unlock := in.Lk.Typ == unix.F_UNLCK
	if in.LkFlags&fuse.LK_FLOCK != 0 {
		how := map[uint32]int{unix.F_RDLCK: unix.LOCK_SH, unix.F_WRLCK: unix.LOCK_EX, unix.F_UNLCK: unix.LOCK_UN}[in.Lk.Typ]
		if err := unix.Flock(h.fd, how|unix.LOCK_NB); err != nil || unlock {
			delete(t.flocked, h)
			return false, err
		}
		t.flocked[h] = struct{}{}
		return true, nil
	}

	owner := t.owners[in.Owner]
	if owner == nil && unlock {
		return false, nil
	}
	claimed := t.wal != nil
	if owner == nil {
		if owner, err = t.newOwner(h, walIndex); err != nil {
			return false, err
		}
		t.owners[in.Owner] = owner
	}
	var lock syscall.Flock_t
	in.Lk.ToFlockT(&lock)
	if err = syscall.FcntlFlock(uintptr(owner.fd), unix.F_OFD_SETLK, &lock); err == nil && !unlock {
		owner.pid, owner.via[h] = in.Lk.Pid, struct{}{}
	}
	if len(owner.via) == 0 {
		t.drop(in.Owner)
	}
	return err == nil && !unlock && !claimed, err
}

func (t *lockTable) newOwner(h *handle, walIndex bool) (_ *lockOwner, err error) {
	if walIndex && len(t.owners) == 0 {
		if t.wal, err = t.fs.claimWAL(h); err != nil {
			return nil, err
		}
	}
	source := h.fd
	if t.wal != nil {
		source = t.wal.private
	}
	// The owner may go on to lock through a handle with other access.
	fd, err := reopen(source, unix.O_RDWR)
	if err != nil {
		fd, err = reopen(source, h.access)
	}
	if errors.Is(err, unix.EACCES) {
		fd, err = unix.FcntlInt(uintptr(source), unix.F_DUPFD_CLOEXEC, 0) // made with a mode that forbids opening
	}
	if err != nil {
		t.drop(0)
		return nil, unix.ENOLCK
	}
	return &lockOwner{fd: fd, via: map[*handle]struct{}{}}, nil
}

// mayBeClosing reports whether the lock in the way could belong to a file that its process has already closed.
func (t *lockTable) mayBeClosing(asking *handle) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, owner := range t.owners {
		for h := range owner.via {
			if h != asking && !h.flushes {
				return true
			}
		}
	}
	return len(t.flocked) > 0
}

// flush is a close(2), which drops the process's fcntl locks on the file.
func (c *call) flush(owner uint64) {
	c.mu.Lock()
	t := c.handle.node.locks
	c.mu.Unlock()
	if t != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.drop(owner)
	}
}

func (t *lockTable) releaseHandle(h *handle) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, ok := t.flocked[h]; ok {
		_ = unix.Flock(h.fd, unix.LOCK_UN) // closing would do the same, a moment later
		delete(t.flocked, h)
	}
	// A RELEASE can come long after the close, when the owner has locked the file again through another handle.
	for id, owner := range t.owners {
		if delete(owner.via, h); len(owner.via) == 0 {
			t.drop(id)
		}
	}
}

func (t *lockTable) drop(id uint64) {
	if owner := t.owners[id]; owner != nil {
		closeLocked(owner.fd)
		delete(t.owners, id)
	}
	if t.wal != nil && len(t.owners) == 0 {
		t.wal.release()
		t.wal = nil
	}
}

// closeLocked unlocks before it closes, in case a child of the supervisor has the description between fork and exec.
func closeLocked(fd int) {
	_ = unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK})
	unix.Close(fd)
}
