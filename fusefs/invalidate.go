package fusefs

import "time"

// The functions here tell the kernel to drop things. It takes its own locks to do so, and requests hold
// those, so the caller must hold no lock that a request could wait for. Telling it fails only where it has
// nothing to drop.

// Offsets for invalidate.
const (
	attributesOnly = -1
	everything     = 0
)

// markStale leaves the dropping of n's content to its next open or event, and so may be called with locks held.
func (f *fileSystem) markStale(n *node) {
	f.mu.Lock()
	defer f.mu.Unlock()
	n.stale = true
}

// refresh drops n's content if it is known to be stale, and reports whether it did.
func (f *fileSystem) refresh(n *node) bool {
	f.mu.Lock()
	stale, dropping := n.stale, n.dropping > 0
	f.mu.Unlock()
	if dropping && !stale {
		return f.invalidate(n, everything) // so as not to overtake it. Counting this one too could go on for ever
	}
	return stale && f.dropContent(n)
}

func (f *fileSystem) dropContent(n *node) (known bool) {
	f.mu.Lock()
	n.stale, n.cached = false, len(n.handles) > 0
	n.dropping++
	f.mu.Unlock()
	known = f.invalidate(n, everything)
	f.mu.Lock()
	defer f.mu.Unlock()
	n.dropping--
	return known
}

// dropRange keeps readers in step with a write that bypassed the cache, which Linux before 6.6 does not.
func (f *fileSystem) dropRange(n *node, offset int64, length int) {
	f.mu.Lock()
	needed := n.cached && n.held == 0
	f.mu.Unlock()
	if needed && length > 0 {
		_ = f.kernel.invalidate(n.id, offset, int64(length))
	}
}

// invalidate reports whether the kernel knows n.
func (f *fileSystem) invalidate(n *node, from int64) (known bool) {
	f.mu.Lock()
	n.described = false
	wait := n.held > 0 && n.folder == nil && from != attributesOnly
	if wait && n.overdue == nil {
		n.overdue = new([]string)
	}
	f.mu.Unlock()
	if wait {
		from = attributesOnly
	}
	return f.kernel.invalidate(n.id, from, 0) == nil
}

// expire drops a folder's listing and the given names in it. That needs the folder's lock, which the kernel
// keeps while a change there waits for a person, so this gives up waiting and lets it finish later.
func (f *fileSystem) expire(dir *node, names ...string) {
	f.mu.Lock()
	if dir.overdue == nil {
		dir.overdue = new([]string)
	}
	*dir.overdue = append(*dir.overdue, names...)
	dir.folder.listing = nil
	busy := dir.held > 0
	if !busy {
		dir.held++
	}
	f.mu.Unlock()
	if busy {
		return
	}
	done := make(chan struct{})
	go func() {
		f.unhold(dir)
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(100 * time.Millisecond):
	}
}

// hold puts off the invalidations of n that would block on the kernel's locks.
func (f *fileSystem) hold(n *node) {
	f.mu.Lock()
	defer f.mu.Unlock()
	n.held++
}

// unhold ends a hold. The last holder delivers what was put off.
func (f *fileSystem) unhold(n *node) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for n.held == 1 && n.overdue != nil {
		names := *n.overdue
		n.overdue = nil
		f.mu.Unlock()
		for _, base := range names {
			_ = f.kernel.expire(n.id, base)
			f.mu.Lock()
			delete(n.folder.outdated, base)
			f.mu.Unlock()
		}
		if len(names) == 0 && n.folder != nil {
			// No file has this name. Taking the lock waits out a listing that is under way.
			_ = f.kernel.expire(n.id, "/")
		}
		_ = f.kernel.invalidate(n.id, everything, 0)
		f.mu.Lock()
	}
	n.held--
}
