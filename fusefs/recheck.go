package fusefs

import (
	"errors"
	"maps"
	"path/filepath"
	"slices"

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
	if n.kind != unix.S_IFREG {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if now := stampOf(st); now != n.stamp {
		n.stamp, n.own, n.stale = now, false, true
	}
	if st.Nlink != n.links {
		n.links, n.stale = st.Nlink, true
	}
}

// A finding is what looking at a name on the host has shown.
type finding struct {
	before, now *node  // what it led to and leads to, where the kernel knows that file
	differs     bool   // it leads elsewhere than the table said, or the kernel must forget it anyway
	touch       string // its path or, if it is gone, its folder's; empty if it is hidden
}

// recheck compares one name with the host and corrects the table and the kernel. It returns the path to touch.
func (f *fileSystem) recheck(at name, why suspicion) string {
	var found finding
	c := &call{fileSystem: f}
	compare := func() (err error) {
		found, err = c.compare(at, why)
		return err
	}
	err := c.attempt(compare)
	if c.alone = errors.Is(err, errNotAlone); c.alone {
		err = c.attempt(compare)
	}
	if shortage(err) {
		f.missed.Store(true)
	} else if displaced(err) {
		f.distrust(at)
	}
	if err != nil {
		return ""
	}
	if found.before != nil && found.before != found.now && !f.refresh(found.before) {
		f.invalidate(found.before, attributesOnly)
	}
	if found.now != nil && !f.refresh(found.now) && (why != 0 || found.differs) {
		// Unknown to the kernel means that the reply that introduces it is still on its way.
		found.differs = !f.invalidate(found.now, attributesOnly) || found.differs
	}
	if found.differs {
		f.expire(at.parent, at.base)
	} else if why&suspectName != 0 {
		f.expire(at.parent)
	}
	return found.touch
}

// distrust drops what the kernel has of a name that cannot be looked at, because the host has moved its folder.
// The folder may turn up again, and the event will not.
func (f *fileSystem) distrust(at name) {
	f.mu.Lock()
	n := at.parent.folder.children[at.base]
	f.mu.Unlock()
	if n != nil {
		f.dropContent(n)
	}
	f.expire(at.parent, at.base)
}

// compare is the part of recheck that corrects the table.
func (c *call) compare(at name, why suspicion) (found finding, err error) {
	p, err := c.at(at.parent, at.base)
	if err != nil {
		return found, err
	}
	st, err := c.statVisible(p)
	if shortage(err) {
		return found, err
	}
	exists := err == nil
	if exists {
		found.touch = p.path
	} else if why != 0 && !c.mayBeHidden(p.path) {
		found.touch = filepath.Dir(p.path)
	}
	c.mu.Lock()
	if found.before = at.parent.folder.children[at.base]; exists {
		found.now = c.known(&st)
	}
	found.differs = found.before != found.now || exists && found.now == nil || at.isOutdated()
	if found.differs && c.alone {
		c.rebind(at, found.now)
	}
	if !exists {
		at.parent.folder.losses++
	}
	c.mu.Unlock()
	// A difference may be only a call of the sandbox that is halfway done, unless the host made a name that is new.
	if found.differs && !c.alone && (found.before != found.now || why&suspectName == 0) {
		return found, errNotAlone
	}
	if found.now != nil {
		c.recheckContent(p, found.now, stampOf(&st), why)
		if found.now.folder != nil && why&suspectName != 0 && c.renewWatch(found.now) {
			found.differs = true // what the kernel has beneath it was given for long
		}
	}
	return found, nil
}

// rebind points a name at the node that it now leads to, which may be none. It needs f.mu.
func (f *fileSystem) rebind(at name, now *node) {
	before := f.detach(at)
	if before != nil && before.folder != nil {
		f.dropDescriptors()
	}
	if before != nil && len(before.handles) > 0 {
		f.polled[before] = true // the host may go on writing to it where no event tells
	}
	if f.collect(before); now != nil {
		f.attach(at, now)
	}
	at.outdate(before)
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
	defer c.mu.Unlock()
	n.own = n.own && why&suspectAuthor == 0
	n.stale = n.stale || why&(suspectContent|suspectName) != 0
}

// renewWatch marks a folder again, as it may be a new one that got the old one's inode number.
func (c *call) renewWatch(n *node) (lost bool) {
	c.mu.Lock()
	watched := n.watched()
	c.unwatch(n)
	c.mu.Unlock()
	_, _ = c.openFolder(n) // the watch tells
	c.mu.Lock()
	defer c.mu.Unlock()
	return watched && !n.watched()
}

// recheckAll rechecks every name that the kernel may know, and drops its listings. It leaves alone what has not
// changed, since expiring a folder's name would unmount what is beneath and break getcwd there.
func (f *fileSystem) recheckAll(why suspicion) {
	for queue := []*node{f.root}; len(queue) > 0; queue = queue[1:] {
		dir := queue[0]
		f.mu.Lock()
		names := slices.AppendSeq(slices.Collect(maps.Keys(dir.folder.children)), maps.Keys(dir.folder.absent))
		names = slices.AppendSeq(names, maps.Keys(dir.folder.outdated))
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
