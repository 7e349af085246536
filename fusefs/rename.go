package fusefs

import (
	"errors"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/policy"
)

// An end is one side of a rename, as it is on the host now.
type end struct {
	place
	exists bool
	st     unix.Statx_t
	entry  policy.Entry
	node   *node // nil if the kernel has not seen this file
}

// Rename moves a name, or with RENAME_EXCHANGE swaps two.
func (f *fileSystem) Rename(cancel <-chan struct{}, in *fuse.RenameIn, oldBase, newBase string) fuse.Status {
	if in.Flags&^(unix.RENAME_NOREPLACE|unix.RENAME_EXCHANGE) != 0 {
		return fuse.EINVAL
	}
	c, oldParent := f.begin(cancel, &in.InHeader)
	newParent := f.node(in.Newdir)
	c.subjects, c.exclusive = append(c.subjects, newParent), true
	return c.run(func() error {
		from, err := c.endAt(oldParent, oldBase)
		if err != nil {
			return err
		}
		to, err := c.endAt(newParent, newBase)
		if err != nil {
			return err
		}
		return c.rename(from, to, uint(in.Flags))
	})
}

func (c *call) rename(from, to *end, flags uint) error {
	exchange := flags&unix.RENAME_EXCHANGE != 0
	switch {
	case !from.exists || exchange && !to.exists:
		return unix.ENOENT
	case to.exists && flags&unix.RENAME_NOREPLACE != 0 && !c.hidden(to.Path, to.entry.Dir):
		return unix.EEXIST
	case to.exists && inodeOf(&from.st) == inodeOf(&to.st):
		return unix.ESTALE // two links of one file, which the kernel would have noticed if it were up to date
	}
	err := c.mayRename(from, to)
	if exchange {
		err = stricter(err, c.mayRename(to, from))
	}
	if err != nil {
		return err
	}
	if err := c.Journal.Rename(c.step(), from.At, to.At, flags); err != nil {
		return c.journaled(err, "rename", from.Path)
	}
	c.record("rename", from.Path, to.Path)

	c.mu.Lock()
	defer c.mu.Unlock()
	moved := c.detach(from.name)
	if exchange {
		c.record("rename", to.Path, from.Path)
		if other := c.detach(to.name); other != nil {
			c.attach(from.name, other)
		}
	} else {
		c.remove(to.name)
	}
	if moved != nil {
		c.attach(to.name, moved)
	}
	return nil
}

func (c *call) endAt(parent *node, base string) (*end, error) {
	p, err := c.at(parent, base)
	if err != nil {
		return nil, err
	}
	e := &end{place: p, entry: policy.Entry{Path: c.public(p.Path)}}
	if e.st, err = stat(p.Dir, p.Name); errors.Is(err, unix.ENOENT) {
		return e, nil
	} else if err != nil {
		return nil, err
	}
	c.mu.Lock()
	e.exists, e.node = true, c.known(&e.st)
	c.mu.Unlock()
	if e.node != nil {
		e.node.change.Lock()
		c.observe(e.node, &e.st)
		e.node.change.Unlock()
	}
	e.entry, err = c.entryAt(p.Dir, p.Name, p.Path, &e.st)
	return e, err
}

// entryAt describes a host file to the policy. No other call may be changing it.
func (c *call) entryAt(dir int, base, path string, st *unix.Statx_t) (e policy.Entry, err error) {
	e = policy.Entry{Path: c.public(path), Dir: st.Mode&unix.S_IFMT == unix.S_IFDIR}
	if st.Mode&unix.S_IFMT == unix.S_IFLNK {
		e.Link, err = readlink(dir, base)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	n := c.known(st)
	e.Own = n != nil && n.own && (e.Dir || n.stamp == stampOf(st))
	return e, err
}

// mayRename judges one direction of a rename.
func (c *call) mayRename(from, to *end) error {
	if c.reserved.anchors(to.entry.Path) {
		return c.check(c.reserved.denial(to.entry.Path), "rename", from.entry.Path, to.entry.Path)
	}
	arriving := from.entry
	arriving.Path = to.entry.Path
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
	if err = stricter(err, c.mayMove(from.node, from.entry, arriving, "rename")); err != nil && !isQuestion(err) {
		return err
	}
	if !arriving.Dir {
		return stricter(err, c.mayKeepLinks(from.entry, arriving, &from.st), c.mayDivert(arriving), c.judgeArrival(from, to))
	}
	if c.policy.SameBeneath(from.entry.Path, to.entry.Path) && !c.onRoute(to.entry.Path) {
		return err
	}
	return stricter(err, c.mayCarry(from, to, from.Dir, from.Name, ""))
}

// mayMove checks that content would gain no permission under a new name, whichever of its names it is judged by.
func (c *call) mayMove(n *node, from, to policy.Entry, op string) error {
	check := func(e policy.Entry) error {
		e.Link = from.Link
		return c.check(c.policy.Move(e, to), op, e.Path, to.Path)
	}
	if n == nil || from.Dir {
		return check(from)
	}
	return stricter(check(from), c.eachEntry(n, check))
}

// mayCarry judges everything beneath a folder that is being renamed. below is the part walked so far.
func (c *call) mayCarry(from, to *end, parent int, base, below string) (worst error) {
	dir, err := openAt(parent, base, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	entries, err := c.readFolder(dir, ".")
	if err != nil {
		return err
	}
	for _, e := range entries {
		if e.position < firstPosition {
			continue
		}
		if worst = stricter(worst, c.mayCarryEntry(from, to, dir, e.base, join(below, e.base))); worst != nil && !isQuestion(worst) {
			break
		}
	}
	return worst
}

func (c *call) mayCarryEntry(from, to *end, dir int, base, below string) error {
	st, err := stat(dir, base)
	if errors.Is(err, unix.ENOENT) {
		return nil
	} else if err != nil {
		return err
	}
	source, err := c.entryAt(dir, base, join(from.Path, below), &st)
	if err != nil {
		return err
	}
	target := source
	target.Path = join(to.entry.Path, below)

	// One question covers the whole folder, and a refusal does not name what is hidden.
	d := c.policy.Carry(source, target)
	if d.Effect == policy.Ask || d.Effect == policy.Deny && c.policy.Hidden(source) {
		err = c.check(d, "rename", from.entry.Path, to.entry.Path)
	} else {
		err = c.check(d, "rename", source.Path, target.Path)
	}
	switch {
	case err != nil && !isQuestion(err):
		return err
	case source.Dir:
		return stricter(err, c.mayCarry(from, to, dir, base, below))
	}
	return stricter(err, c.mayKeepLinks(source, target, &st), c.mayDivert(target), c.judgeCarried(dir, base, &st, source.Path, target.Path))
}

// mayKeepLinks judges the move of a file that has other names as the making of a link.
func (c *call) mayKeepLinks(from, to policy.Entry, st *unix.Statx_t) error {
	if st.Nlink == 1 {
		return nil
	}
	return c.mayShare(from, to)
}
