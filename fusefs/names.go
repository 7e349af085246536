package fusefs

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/policy"
)

// Mkdir makes a folder.
func (f *fileSystem) Mkdir(cancel <-chan struct{}, in *fuse.MkdirIn, base string, out *fuse.EntryOut) fuse.Status {
	c, parent := f.begin(cancel, &in.InHeader)
	return c.run(func() error {
		return c.make(parent, base, policy.Entry{Dir: true}, in.Mode, out, func(p place) error {
			return unix.Mkdirat(p.Dir, p.Name, in.Mode&0o7777)
		})
	})
}

// Mknod makes a FIFO, a socket or an empty file, and never a device.
func (f *fileSystem) Mknod(cancel <-chan struct{}, in *fuse.MknodIn, base string, out *fuse.EntryOut) fuse.Status {
	if kind := in.Mode & unix.S_IFMT; kind != unix.S_IFIFO && kind != unix.S_IFSOCK && kind != unix.S_IFREG {
		return fuse.EPERM
	}
	c, parent := f.begin(cancel, &in.InHeader)
	return c.run(func() error {
		return c.make(parent, base, policy.Entry{}, in.Mode, out, func(p place) error {
			if in.Mode&unix.S_IFMT != unix.S_IFREG && c.policy.JudgesContent(c.public(p.Path)) {
				return c.unjudgeable("create", p.Path)
			}
			return unix.Mknodat(p.Dir, p.Name, in.Mode&^setID, 0)
		})
	})
}

// Symlink makes a symlink. It may point anywhere, for only the sandbox's own kernel view ever follows it.
func (f *fileSystem) Symlink(cancel <-chan struct{}, in *fuse.InHeader, target, base string, out *fuse.EntryOut) fuse.Status {
	c, parent := f.begin(cancel, in)
	return c.run(func() error {
		return c.make(parent, base, policy.Entry{Link: target}, 0, out, func(p place) error {
			if c.policy.JudgesContent(c.public(p.Path)) {
				return c.unjudgeable("create", p.Path)
			}
			return unix.Symlinkat(target, p.Dir, p.Name)
		})
	})
}

// make judges, journals and enters a new name, which create makes on the host.
func (c *call) make(parent *node, base string, e policy.Entry, mode uint32, out *fuse.EntryOut, create func(place) error) error {
	p, err := c.at(parent, base)
	if err != nil {
		return err
	}
	e.Path, e.Own = c.public(p.Path), true
	if err := stricter(c.need(e, policy.Create), c.mayDivert(e)); err != nil {
		return err
	}
	var st unix.Statx_t
	err = c.Journal.Create(c.step(), p.At, func() error {
		if err := create(p); err != nil {
			return err
		}
		fd, err := openAt(p.Dir, p.Name, unix.O_PATH, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		st, err = restoreMode(object{fd, true}, mode)
		return err
	})
	if err != nil {
		return c.journaled(err, "create", p.Path)
	}
	_, err = c.enterNew(p, &st, out)
	return err
}

// enterNew is enter for a file that this call made.
func (c *call) enterNew(p place, st *unix.Statx_t, out *fuse.EntryOut) (*node, error) {
	c.record("create", p.Path, "")
	c.mu.Lock()
	if dead := c.inodes[inodeOf(st)]; dead != nil && dead != c.root {
		c.unindex(dead) // the number has been reused
	}
	n := c.newNode(st)
	n.own = true
	c.mu.Unlock()
	return c.enter(p, st, out)
}

// Link gives a file another name.
func (f *fileSystem) Link(cancel <-chan struct{}, in *fuse.LinkIn, base string, out *fuse.EntryOut) fuse.Status {
	c, parent := f.begin(cancel, &in.InHeader)
	n := f.node(in.Oldnodeid)
	c.subjects, c.exclusive = append(c.subjects, n), true
	return c.run(func() error {
		to, err := c.at(parent, base)
		if err != nil {
			return err
		}
		n.change.Lock()
		defer n.change.Unlock()
		from, st, err := c.locate(n)
		if err != nil {
			return err
		}
		c.observe(n, &st)
		if c.judgesContent(n) || c.policy.JudgesContent(c.public(to.Path)) {
			return c.unjudgeable("create", to.Path)
		}
		source, err := c.entryAt(from.Dir, from.Name, from.Path, &st)
		if err != nil {
			return err
		}
		target := source
		target.Path = c.public(to.Path)
		if err := stricter(c.need(target, policy.Create), c.mayMove(n, source, target, "link"), c.mayShare(source, target), c.mayDivert(target)); err != nil {
			return err
		}
		err = c.Journal.Link(c.step(), from.At, to.At, func() error {
			return unix.Linkat(from.Dir, from.Name, to.Dir, to.Name, 0)
		})
		if err != nil {
			return c.journaled(err, "create", to.Path)
		}
		c.record("link", from.Path, to.Path)
		if st, err = stat(to.Dir, to.Name); err == nil {
			_, err = c.enter(to, &st, out)
		}
		return err
	})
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

// Unlink deletes a name, into the trash.
func (f *fileSystem) Unlink(cancel <-chan struct{}, in *fuse.InHeader, base string) fuse.Status {
	return f.delete(cancel, in, base, false)
}

// Rmdir deletes an empty folder.
func (f *fileSystem) Rmdir(cancel <-chan struct{}, in *fuse.InHeader, base string) fuse.Status {
	return f.delete(cancel, in, base, true)
}

func (f *fileSystem) delete(cancel <-chan struct{}, in *fuse.InHeader, base string, dir bool) fuse.Status {
	c, parent := f.begin(cancel, in)
	return c.run(func() error {
		p, err := c.at(parent, base)
		if err != nil {
			return err
		}
		e := policy.Entry{Path: c.public(p.Path), Dir: dir}
		c.mu.Lock()
		if n := parent.folder.children[base]; n != nil {
			e.Own = n.own
		}
		c.mu.Unlock()
		if err := c.need(e, policy.Delete); err != nil {
			// git tries to remove every folder above a file that it has deleted. That is no refusal to report.
			if dir && c.hasEntries(p) {
				return unix.ENOTEMPTY
			}
			return err
		}
		if err := c.Journal.Remove(c.step(), p.At, dir); err != nil {
			return c.journaled(err, "delete", p.Path)
		}
		c.record("delete", p.Path, "")
		c.mu.Lock()
		defer c.mu.Unlock()
		c.remove(p.name)
		return nil
	})
}

func (f *fileSystem) hasEntries(p place) bool {
	entries, _ := f.readFolder(p.Dir, p.Name)
	return len(entries) > len([...]string{".", ".."})
}
