package fusefs

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/policy"
)

// make makes a folder, a FIFO, a socket, an empty file or a symlink, and never a device. A symlink may point
// anywhere, for only the sandbox's own kernel view ever follows it.
func (c *call) make(mode uint32, base, target string, out *fuse.EntryOut) error {
	kind := mode & unix.S_IFMT
	if kind == unix.S_IFCHR || kind == unix.S_IFBLK {
		return unix.EPERM
	}
	p, err := c.at(c.node, base)
	if err != nil {
		return err
	}
	e := policy.Entry{Path: p.path, Dir: kind == unix.S_IFDIR, Link: target, Own: true}
	err = stricter(c.need(e, policy.Create), c.mayDivert(e))
	if kind != unix.S_IFREG && !e.Dir && c.policy.JudgesContent(p.path) {
		err = stricter(err, c.unjudgeable("create", p.path))
	}
	if err != nil {
		return err
	}
	var st unix.Statx_t
	err = c.Journal.Create(c.step(), c.journalAt(p), func() (err error) {
		st, err = p.make(mode, target)
		return err
	})
	if err == nil {
		_, err = c.enterNew(p, &st, out)
	}
	return journaled(err, "create", p.path)
}

func (p place) make(mode uint32, target string) (st unix.Statx_t, err error) {
	switch mode & unix.S_IFMT {
	case unix.S_IFDIR:
		err = unix.Mkdirat(p.dir, p.base, mode&0o7777)
	case unix.S_IFLNK:
		err = unix.Symlinkat(target, p.dir, p.base)
	default:
		err = unix.Mknodat(p.dir, p.base, mode&^setID, 0)
	}
	if err != nil {
		return st, err
	}
	fd, err := p.open(unix.O_PATH, 0)
	if err != nil {
		return st, err
	}
	defer unix.Close(fd)
	return restoreMode(fd, mode)
}

// enterNew is enter for a file that this call made.
func (c *call) enterNew(p place, st *unix.Statx_t, out *fuse.EntryOut) (*node, error) {
	c.record("create", p.path, "")
	c.mu.Lock()
	if dead := c.inodes[inodeOf(st)]; dead != nil && dead != c.root {
		c.unindex(dead) // the number has been reused
	}
	c.newNode(st).own = true
	c.mu.Unlock()
	return c.enter(p, st, out)
}

// delete moves a name into the trash, or removes an empty folder.
func (c *call) delete(base string, dir bool) error {
	p, err := c.at(c.node, base)
	if err != nil {
		return err
	}
	c.mu.Lock()
	n := c.node.folder.children[base]
	e := policy.Entry{Path: p.path, Dir: dir, Own: n != nil && n.own}
	c.mu.Unlock()
	if err := c.need(e, policy.Delete); err != nil {
		// git tries to remove every folder above a file that it has deleted. That is no refusal to report.
		if entries, _ := readFolder(p.dir, p.base); dir && len(entries) > len([...]string{".", ".."}) {
			return unix.ENOTEMPTY
		}
		return err
	}
	if err := c.Journal.Remove(c.step(), c.journalAt(p), dir); err != nil {
		return journaled(err, "delete", p.path)
	}
	c.record("delete", p.path, "")
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(p.name)
	return nil
}
