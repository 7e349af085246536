package fusefs

import (
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// What an event says may have changed about a name, beyond what looking at it shows.
type suspicion uint8

const (
	suspectAttributes suspicion = 1 << iota
	suspectContent              // cached content may be wrong
	suspectName                 // it was made, removed or renamed
	suspectAuthor               // the host certainly wrote to it
)

// observe notices whether the host has changed a file since the sandbox last did. It needs node.change,
// taken before st was.
func (f *fileSystem) observe(n *node, st *unix.Statx_t) {
	if now := stampOf(st); n.kind == unix.S_IFREG && now != n.stamp {
		f.mu.Lock()
		n.stamp, n.own, n.stale = now, false, true
		f.mu.Unlock()
	}
}

// recheck compares one name with the host and corrects the table and the kernel. It returns the name's path
// and whether anything visible is there, or an empty path if the sandbox has nothing to learn.
func (f *fileSystem) recheck(at name, why suspicion) (path string, exists bool) {
	var before, now *node
	var st unix.Statx_t
	var differs bool
	c := &call{fileSystem: f}
	compare := func() error {
		p, err := c.at(at.parent, at.base)
		if shortage(err) {
			f.watcher.missed.Store(true)
		}
		if err != nil {
			return err
		}
		st, err = c.statVisible(p)
		exists, now = err == nil, nil
		if exists || !c.mayBeHidden(p.path) {
			path = p.path
		}
		f.mu.Lock()
		if exists {
			now = f.known(&st)
		}
		before = at.parent.folder.children[at.base]
		differs = before != now || exists && now == nil
		if differs && c.alone {
			f.rebind(at, before, now)
		}
		f.mu.Unlock()
		if now != nil && (!differs || c.alone) {
			c.recheckContent(p, now, stampOf(&st), why)
		}
		return nil
	}
	// A difference may be only a call of the sandbox that is halfway done, so it is confirmed with none running.
	if c.attempt(compare) != nil {
		return "", false
	}
	if c.alone = differs && (before != nil || now != nil || why&suspectName == 0); c.alone && c.attempt(compare) != nil {
		return "", false
	}

	if before != nil && before != now {
		f.invalidate(before, attributesOnly)
	}
	if now != nil && !f.refresh(now) && (why != 0 || differs) {
		// Unknown to the kernel means that the reply that introduces it is still on its way.
		differs = !f.invalidate(now, attributesOnly) || differs
	}
	if differs {
		f.expire(at.parent, at.base)
	} else if why&suspectName != 0 {
		f.expire(at.parent)
	}
	return path, exists
}

// rebind points a name at the node that it now leads to, which may be none. It needs f.mu.
func (f *fileSystem) rebind(at name, before, now *node) {
	if before != nil {
		f.detach(at)
		if before.folder != nil {
			f.dropDescriptors()
		}
		f.collect(before)
	}
	if now != nil {
		f.attach(at, now)
	}
}

func (c *call) recheckContent(p place, n *node, seen stamp, why suspicion) {
	n.change.Lock()
	defer n.change.Unlock()
	if n.kind == unix.S_IFREG && seen != n.stamp { // it was seen before the lock was taken
		if st, err := p.stat(); err == nil && n.is(&st) {
			c.observe(n, &st)
		}
	}
	c.mu.Lock()
	n.own = n.own && why&suspectAuthor == 0
	n.stale = n.stale || why&(suspectContent|suspectName) != 0
	c.mu.Unlock()
	if n.folder != nil && why&suspectName != 0 {
		// It may be a new folder that got the old one's inode number, and so needs a watch of its own.
		c.mu.Lock()
		c.watcher.forget(n)
		n.folder.dropDescriptor()
		c.mu.Unlock()
		_, _ = c.openFolder(n) // without a watch, the folder's timeouts are short
	}
}

// recheckAll rechecks every name that the kernel may know, and drops its listings. It leaves alone what has not
// changed, since expiring a folder's name would unmount what is beneath and break getcwd there.
func (f *fileSystem) recheckAll(why suspicion) {
	for queue := []*node{f.root}; len(queue) > 0; queue = queue[1:] {
		dir := queue[0]
		f.mu.Lock()
		names := slices.AppendSeq(slices.Collect(maps.Keys(dir.folder.children)), maps.Keys(dir.folder.absent))
		f.mu.Unlock()
		for _, base := range names {
			f.recheck(name{dir, base}, why)
		}
		f.invalidate(dir, everything)
		f.mu.Lock()
		for _, child := range dir.folder.children {
			if child.folder != nil {
				queue = append(queue, child)
			}
		}
		f.mu.Unlock()
	}
}

// The functions below tell the kernel to drop things. It takes its own locks to do so, and requests hold
// those, so the caller must hold no lock that a request could wait for. Telling it fails only where it has
// nothing to drop.

// Offsets for invalidate.
const (
	attributesOnly = -1
	everything     = 0
)

// refresh drops n's content if it is known to be stale, and reports whether it did.
func (f *fileSystem) refresh(n *node) bool {
	f.mu.Lock()
	stale := n.stale
	f.mu.Unlock()
	return stale && f.dropContent(n)
}

func (f *fileSystem) dropContent(n *node) (known bool) {
	f.mu.Lock()
	n.stale, n.cached = false, len(n.handles) > 0
	f.mu.Unlock()
	return f.invalidate(n, everything)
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
