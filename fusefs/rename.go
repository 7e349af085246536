package fusefs

import (
	"errors"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/policy"
)

// An end is one side of a rename or a link, as it is on the host now.
type end struct {
	place
	exists bool
	st     unix.Statx_t
	entry  policy.Entry
	node   *node // nil if the kernel has not seen this file
}

// as describes the file as it would be under another path.
func (e *end) as(path string) policy.Entry {
	moved := e.entry
	moved.Path = path
	return moved
}

// survey describes what is at a place, passing on the error from finding it. The call must be alone.
func (c *call) survey(p place, err error) (*end, error) {
	if err != nil {
		return nil, err
	}
	e := &end{place: p, entry: policy.Entry{Path: p.path}}
	if e.st, err = p.stat(); errors.Is(err, unix.ENOENT) {
		return e, nil
	} else if err != nil {
		return nil, err
	}
	c.mu.Lock()
	e.exists, e.entry.Dir, e.node = true, kindOf(&e.st) == unix.S_IFDIR, c.known(&e.st)
	c.mu.Unlock()
	if n := e.node; n != nil {
		n.change.Lock()
		defer n.change.Unlock()
		c.observe(n, &e.st)
		e.entry.Own = c.entries(n)[0].Own && (e.entry.Dir || n.stamp == stampOf(&e.st))
	}
	if kindOf(&e.st) == unix.S_IFLNK {
		var buf [unix.PathMax]byte
		size, err := unix.Readlinkat(p.dir, p.base, buf[:])
		e.entry.Link = string(buf[:max(size, 0)])
		return e, err
	}
	return e, nil
}

// link gives a file another name.
func (c *call) link(id uint64, base string, out *fuse.EntryOut) error {
	if c.other = c.nodeByID(id); c.other == nil {
		return unix.ESTALE
	} else if !c.alone {
		return errNotAlone
	}
	to, err := c.at(c.node, base)
	if err != nil {
		return err
	}
	source, _, err := c.locate(c.other)
	from, err := c.survey(source, err)
	switch {
	case err != nil:
		return err
	case from.node != c.other:
		return unix.ESTALE
	case c.judgesContent(from.node) || c.policy.JudgesContent(to.path):
		return c.unjudgeable("create", to.path)
	}
	target := from.as(to.path)
	if err := stricter(c.need(target, policy.Create), c.mayMove(from, target, "link"), c.mayShare(from.entry, target), c.mayDivert(target)); err != nil {
		return err
	}
	err = c.Journal.Link(c.step(), c.journalAt(from.place), c.journalAt(to), func() error {
		return unix.Linkat(from.dir, from.base, to.dir, to.base, 0)
	})
	if err != nil {
		return journaled(err, "create", to.path)
	}
	c.record("link", from.path, to.path)
	st, err := to.stat()
	if err == nil {
		_, err = c.enter(to, &st, out)
	}
	return err
}

// rename moves a name, or with RENAME_EXCHANGE swaps two.
func (c *call) rename(newParent uint64, oldBase, newBase string, flags uint) error {
	if flags&^(unix.RENAME_NOREPLACE|unix.RENAME_EXCHANGE) != 0 {
		return unix.EINVAL
	} else if !c.alone {
		return errNotAlone
	}
	c.other = c.nodeByID(newParent)
	from, err := c.survey(c.at(c.node, oldBase))
	if err != nil {
		return err
	}
	to, err := c.survey(c.at(c.other, newBase))
	exchange := flags&unix.RENAME_EXCHANGE != 0
	switch {
	case err != nil:
		return err
	case !from.exists || exchange && !to.exists:
		return unix.ENOENT
	case to.exists && flags&unix.RENAME_NOREPLACE != 0 && !c.hidden(to.path, to.entry.Dir):
		return unix.EEXIST
	case to.exists && inodeOf(&from.st) == inodeOf(&to.st):
		return unix.ESTALE // two links of one file, which the kernel would have noticed if it were up to date
	}
	if err = c.mayRename(from, to); exchange {
		err = stricter(err, c.mayRename(to, from))
	}
	if err == nil {
		err = c.Journal.Rename(c.step(), c.journalAt(from.place), c.journalAt(to.place), flags)
	}
	if err != nil {
		return journaled(err, "rename", from.path)
	}
	if c.record("rename", from.path, to.path); exchange {
		c.record("rename", to.path, from.path)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.move(from.name, to.name, exchange)
	return nil
}

// mayRename judges one direction of a rename.
func (c *call) mayRename(from, to *end) error {
	if c.reserved.anchors(to.path) {
		return c.check(c.reserved.denial(to.path), "rename", from.path, to.path)
	}
	arriving := from.as(to.path)
	err := c.need(from.entry, policy.Delete)
	if to.exists {
		err = stricter(err, c.need(to.entry, policy.Write))
	}
	// Replacing a file is writing it, but a symlink or a folder that was not there before is something new.
	switch {
	case !to.exists || arriving.Dir != to.entry.Dir:
		err = stricter(err, c.need(arriving, policy.Create))
	case arriving.Link != "":
		err = stricter(err, c.need(arriving, policy.Write))
	}
	switch err = stricter(err, c.mayMove(from, arriving, "rename")); {
	case isFinal(err):
		return err
	case !arriving.Dir:
		return stricter(err, c.mayArrive(from, arriving), c.judgeArrival(from, to))
	case c.policy.SameBeneath(from.path, to.path) && !c.onRoute(to.path):
		return err
	}
	return stricter(err, c.mayCarry(from, to, from))
}

// mayMove checks that content would gain no permission under a new name, whichever of its names it is judged by.
func (c *call) mayMove(from *end, to policy.Entry, op string) (worst error) {
	sources := []policy.Entry{from.entry}
	if from.node != nil && !to.Dir {
		sources = append(sources, c.entries(from.node)...)
	}
	for _, e := range sources {
		e.Link = to.Link
		worst = stricter(worst, c.check(c.policy.Move(e, to), op, e.Path, to.Path))
	}
	return worst
}

// mayCarry judges e, and all beneath it, as part of the folder that is renamed from one end to the other.
func (c *call) mayCarry(from, to, e *end) (worst error) {
	if e != from {
		// One question covers the whole folder, and a refusal does not name what is hidden.
		target := e.as(to.path + e.path[len(from.path):])
		if d := c.policy.Carry(e.entry, target); d.Effect == policy.Ask || d.Effect == policy.Deny && c.policy.Hidden(e.entry) {
			worst = c.check(d, "rename", from.path, to.path)
		} else {
			worst = c.check(d, "rename", e.path, target.Path)
		}
		if isFinal(worst) {
			return worst
		} else if !target.Dir {
			return stricter(worst, c.mayArrive(e, target), c.judgeCarried(e, target.Path))
		}
	}
	dir, err := e.open(unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	entries, err := readFolder(dir, ".")
	if err != nil {
		return err
	}
	for _, listed := range entries {
		if listed.position < firstPosition {
			continue
		}
		child, err := c.survey(place{name: name{base: listed.base}, dir: dir, path: join(e.path, listed.base)}, nil)
		if err == nil && child.exists {
			err = c.mayCarry(from, to, child)
		}
		if worst = stricter(worst, err); isFinal(worst) {
			break
		}
	}
	return worst
}

// mayArrive judges what a moved file brings to its new path: other names, or the target of a symlink.
func (c *call) mayArrive(from *end, to policy.Entry) error {
	if from.st.Nlink == 1 {
		return c.mayDivert(to)
	}
	return stricter(c.mayShare(from.entry, to), c.mayDivert(to))
}

// mayShare refuses a hard link between names with different rules. This session would apply the stricter to both,
// but the next knows only the names that it has seen, and would serve what the user has since put in .env as "notes".
func (c *call) mayShare(from, to policy.Entry) error {
	from.Own, to.Own = false, false
	for _, perm := range []policy.Perm{policy.Read, policy.Write} {
		if d, other := c.policy.File(to, perm), c.policy.File(from, perm); d.Effect != other.Effect {
			if d.Effect == policy.Allow {
				d = other
			}
			d.Effect, d.Hint = policy.Deny, "copy the file instead of linking it"
			return c.check(d, "link", from.Path, to.Path)
		}
	}
	return nil
}
