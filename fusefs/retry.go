package fusefs

import (
	"time"

	"golang.org/x/sys/unix"
)

// retries closes the gap between LOOKUP and OPEN or READLINK. On a disk, opening a file that is being replaced by rename
// always succeeds. Here the file may be gone by the OPEN, and the kernel retries only once. So for that
// second try the LOOKUP keeps hold of what it found. There is a slot for each thread, give or take collisions.
type retries [16]retry

type retry struct {
	pid    uint32
	pinned bool
	fd     int
	since  time.Time
}

// retryTime ends a retry that no OPEN did, as after a stat, so that a deleted file does not keep its space.
const retryTime = 5 * time.Second

func (r *retries) slot(pid uint32) *retry { return &r[pid%uint32(len(r))] }

func (r *retry) reset(pid uint32) {
	if r.pinned {
		unix.Close(r.fd)
	}
	if *r = (retry{pid: pid}); pid != 0 {
		r.since = time.Now()
	}
}

// clear ends the retries that began no later than until.
func (r *retries) clear(until time.Time) {
	for i := range r {
		if !r[i].since.After(until) {
			r[i].reset(0)
		}
	}
}

// expectRetry notes that this thread's system call is about to fail with ESTALE.
func (c *call) expectRetry() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.retries.slot(c.pid).reset(c.pid)
}

// pinForRetry holds on to the file at p if this thread is retrying, and makes st describe that file.
func (c *call) pinForRetry(p place, st *unix.Statx_t) {
	c.mu.Lock()
	retrying := c.pid != 0 && c.retries.slot(c.pid).pid == c.pid
	c.mu.Unlock()
	if !retrying || kindOf(st) == unix.S_IFDIR {
		return
	}
	fd, err := p.open(unix.O_PATH, 0)
	if err != nil {
		return
	}
	fresh, err := stat(fd, "")
	if err != nil || kindOf(&fresh) == unix.S_IFDIR {
		unix.Close(fd)
		return
	}
	*st = fresh
	c.mu.Lock()
	defer c.mu.Unlock()
	slot := c.retries.slot(c.pid)
	slot.reset(c.pid)
	slot.pinned, slot.fd = true, fd
}

// takeRetry ends this thread's retry, if it is in one. The caller resets the result.
func (c *call) takeRetry() (taken retry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if slot := c.retries.slot(c.pid); slot.pid == c.pid {
		taken, *slot = *slot, retry{}
	}
	return taken
}
