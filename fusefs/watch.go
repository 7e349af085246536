package fusefs

import (
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A watcher hears of the host's edits through fanotify, with a mark on each folder that the sandbox has seen.
// Where no mark can be had, timeouts are short and it polls what has no timeout.
type watcher struct {
	group   *group
	mark    markFunc
	touches chan string
	missed  atomic.Bool // a name could not be rechecked, so the next poll rechecks all

	// Guarded by fileSystem.mu.
	folders map[string]*node // by folderKey
	polled  map[*node]bool
}

// watch marks a folder, if it is not marked and can be.
func (f *fileSystem) watch(n *node, fd int) {
	f.mu.Lock()
	watched := n.watched()
	path, _ := f.folderPath(n)
	f.mu.Unlock()
	// What happens in a pinned folder bypasses the mount, and must not be touched as if the host had done it.
	if watched || slices.Contains(f.reserved.pinned, path) || f.group == nil {
		return
	}
	if key := folderKey(fd); key != "" && f.mark(f.group.fd, fd) == nil {
		f.mu.Lock()
		defer f.mu.Unlock()
		n.folder.watch, f.folders[key] = key, n
	}
}

// unwatch stops routing events to a folder, and closes it. It needs f.mu.
func (f *fileSystem) unwatch(n *node) {
	if f.folders[n.folder.watch] == n {
		delete(f.folders, n.folder.watch)
	}
	n.folder.watch = ""
	n.folder.dropDescriptor()
}

func (f *fileSystem) listen() {
	for f.group.wait() {
		f.group.drain(f.apply)
		time.Sleep(2 * time.Millisecond) // lets events gather and merge: most are echoes of the sandbox's own changes
	}
}

func (f *fileSystem) apply(e event) {
	f.mu.Lock()
	dir := f.folders[e.folder]
	f.mu.Unlock()
	switch {
	case e.folder == "":
		f.recheckAll(suspectAttributes | suspectContent)
	case dir == nil:
	case e.base == ".":
		f.invalidate(dir, attributesOnly)
	case e.pid == f.pid:
		// It is nearly always the sandbox's own change, but can be an undo or a second sandbox in the same program.
		f.recheck(name{dir, e.base}, 0)
	default:
		why := suspicionOf(e.mask)
		if path := f.recheck(name{dir, e.base}, why); path != "" && why&(suspectName|suspectAuthor) != 0 {
			select {
			case f.touches <- f.fromRoot(path):
			default: // a watcher that has a thousand changes to get through needs no more
			}
		}
	}
}

// amend corrects a lookup that crossed a change on the host. It takes its turn among the events, so that whoever
// has drained them finds no correction half done.
func (f *fileSystem) amend(found name) {
	if f.group != nil {
		f.group.reading.Lock()
		defer f.group.reading.Unlock()
		f.recheck(found, 0)
	}
}

func suspicionOf(mask uint64) suspicion {
	why := suspectAttributes
	if mask&nameEvents != 0 {
		why |= suspectName
	}
	if mask&unix.FAN_MODIFY != 0 {
		why |= suspectContent | suspectAuthor
	}
	if mask&unix.FAN_CLOSE_WRITE != 0 {
		why |= suspectContent
	}
	return why
}

func (f *fileSystem) relayTouches() {
	for f.Touch != nil {
		select {
		case path := <-f.touches:
			f.Touch(path)
		case <-f.life.Done():
			return
		}
	}
}

// pollIfUnwatched takes note of a listing or an open file, which the kernel caches with no timeout. It needs f.mu.
func (f *fileSystem) pollIfUnwatched(n *node) {
	if !n.watched() {
		f.polled[n] = true
	}
}

func (f *fileSystem) poll() {
	for pause(f.life, shortTimeout) {
		if f.missed.Swap(false) {
			f.recheckAll(suspectAttributes | suspectContent)
		}
		f.mu.Lock()
		f.retries.clear(time.Now().Add(-retryTime))
		due := slices.Collect(maps.Keys(f.polled))
		maps.DeleteFunc(f.polled, func(n *node, _ bool) bool { return len(n.handles) == 0 })
		if slices.ContainsFunc(f.opened, func(n *node) bool { return n.folder.descriptor != nil && !n.watched() }) {
			f.dropDescriptors()
		}
		f.mu.Unlock()
		for _, n := range due {
			if n.folder != nil {
				f.expire(n)
			} else if h := f.anyHandle(n); h != nil {
				n.change.Lock()
				_ = f.examine(h) // if that fails, so will the sandbox's next read
				n.change.Unlock()
				h.put()
				f.refresh(n)
			}
		}
	}
}
