package undo

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/text"
)

// An applier carries out the plan for one root.
type applier struct {
	*rootPlan
	recorder *journal.Recorder // nil outside any root
	step     uint64
	parked   int
	dirs     map[string]int        // open folders
	locked   []lockedDir           // read-only folders, opened up until the end
	inodes   map[journal.ID]string // where each file with several names has come back
}

type lockedDir struct {
	fd    int
	state journal.State
}

// apply works in phases, so that no name is needed before it is free. Whatever
// moves waits in the root in between, which also untangles swaps.
func (r *rootPlan) apply(recorder *journal.Recorder, step uint64) (err error) {
	a := &applier{rootPlan: r, recorder: recorder, step: step, dirs: map[string]int{}, inodes: map[journal.ID]string{}}
	defer func() { err = errors.Join(err, a.relock()) }()
	defer a.forget()
	inPlace := func(it *item) bool {
		return !it.dropped && it.from != "" && it.to != "" && it.want != nil && !it.isDir()
	}
	isCopy := func(it *item) bool { return it.arrives() && it.from == "" && !it.isDir() }
	leaving := a.ordered((*item).leaves, from)
	folders := a.ordered(func(it *item) bool { return !it.dropped && it.to != "" && it.want != nil && it.isDir() }, to)
	slices.Reverse(leaving)
	slices.Reverse(folders)
	for _, phase := range []struct {
		items []*item
		do    func(*item) error
	}{
		{a.ordered(inPlace, from), func(it *item) error { return a.revert(it, it.from, it.content) }},
		{leaving, a.detach},
		{a.ordered(func(it *item) bool { return it.arrives() && !isCopy(it) }, to), a.attach},
		{a.ordered(isCopy, to), a.bringBack},
		{folders, a.revertFolder},
	} {
		for _, it := range phase.items {
			if err := phase.do(it); err != nil {
				return fmt.Errorf("%s: %w", text.Safe(cmp.Or(it.to, it.from)), err)
			}
		}
	}
	return nil
}

// dir opens a folder, one name at a time, and makes sure that it can be changed.
func (a *applier) dir(p string, create bool) (int, error) {
	if fd, ok := a.dirs[p]; ok {
		return fd, nil
	}
	var fd int
	var err error
	if p == "." {
		fd, err = journal.Handle(a.live.root, p)
	} else {
		var at journal.At
		if at, err = a.locate(p, create); err != nil {
			return -1, err
		}
		fd, err = journal.OpenBeneath(at.Dir, at.Name, unix.O_PATH|unix.O_DIRECTORY)
		if errors.Is(err, unix.ENOENT) && create {
			if err = a.recorder.Create(a.step, at, func() error { return unix.Mkdirat(at.Dir, at.Name, 0o777) }); err == nil {
				fd, err = journal.OpenBeneath(at.Dir, at.Name, unix.O_PATH|unix.O_DIRECTORY)
			}
		}
	}
	if err != nil {
		return -1, err
	}
	a.dirs[p] = fd
	s, err := journal.Stat(fd, "")
	if err != nil || s.Mode&0o700 == 0o700 || int(s.UID) != os.Geteuid() || s.UID == 0 || a.recorder == nil {
		return fd, err
	}
	kept, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	a.locked = append(a.locked, lockedDir{kept, s})
	return fd, a.chmod(fd, p, s.Mode|0o700)
}

func (a *applier) locate(p string, create bool) (journal.At, error) {
	dir, err := a.dir(path.Dir(p), create)
	return journal.At{Dir: dir, Name: path.Base(p), Path: p}, err
}

// at is locate for the start of an operation, when no descriptor of the last one is in use.
func (a *applier) at(p string, create bool) (journal.At, error) {
	if len(a.dirs) > 256 {
		a.forget()
	}
	return a.locate(p, create)
}

func (a *applier) forget() {
	for _, fd := range a.dirs {
		_ = unix.Close(fd)
	}
	clear(a.dirs)
}

func (a *applier) chmod(fd int, p string, mode uint32) error {
	return a.recorder.SetAttr(a.step, fd, p, func() error { return unix.Chmod(journal.FdPath(fd), mode&0o7777) })
}

// relock gives the folders that dir opened up their modes back, wherever they are now.
func (a *applier) relock() (err error) {
	for _, d := range a.locked {
		name, _ := os.Readlink(journal.FdPath(d.fd))
		if rest, ok := strings.CutPrefix(name+"/", a.live.root+"/"); ok && d.state.Mode != 0 {
			err = errors.Join(err, a.chmod(d.fd, path.Clean(rest), d.state.Mode))
		}
		_ = unix.Close(d.fd)
	}
	return err
}

func (a *applier) detach(it *item) error {
	if it.to == "" {
		return a.remove(it.from, it.evicts)
	}
	a.parked++
	parking := fmt.Sprintf(".belay-undo-%d-%d", a.step, a.parked)
	err := a.rename(it, parking)
	it.from = parking
	return err
}

func (a *applier) rename(it *item, to string) error {
	from, err := a.at(it.from, false)
	if err != nil {
		return err
	}
	if it.isDir() {
		defer a.forget()
		// A folder that changes parents has its .. rewritten.
		if _, err := a.dir(it.from, false); err != nil {
			return err
		}
	}
	dest, err := a.locate(to, true)
	if err != nil {
		return err
	}
	return a.recorder.Rename(a.step, from, dest, unix.RENAME_NOREPLACE)
}

// remove puts p in the trash. A folder that is not empty stays, unless all is set.
func (a *applier) remove(p string, all bool) error {
	at, err := a.at(p, false)
	if err != nil {
		return ignore(err, unix.ENOENT)
	}
	s, err := journal.Stat(at.Dir, at.Name)
	if err != nil {
		return ignore(err, unix.ENOENT)
	}
	if s.IsDir() && all {
		dir, err := a.dir(p, false)
		if err != nil {
			return err
		}
		names, err := readNames(dir)
		for _, name := range names {
			err = errors.Join(err, a.remove(p+"/"+name, true))
		}
		if err != nil {
			return err
		}
		return a.remove(p, false)
	}
	if fd, ok := a.dirs[p]; ok {
		_ = unix.Close(fd)
		delete(a.dirs, p)
	}
	return ignore(a.recorder.Remove(a.step, at, s.IsDir()), unix.ENOTEMPTY)
}

func ignore(err error, harmless ...error) error {
	if slices.ContainsFunc(harmless, func(e error) bool { return errors.Is(err, e) }) {
		return nil
	}
	return err
}

// attach puts something that moved, or a deleted folder, in its place.
func (a *applier) attach(it *item) error {
	if it.from != "" {
		return a.rename(it, it.to)
	}
	at, err := a.at(it.to, true)
	if err != nil {
		return err
	}
	if s, err := journal.Stat(at.Dir, at.Name); err == nil && s.IsDir() {
		return nil
	}
	return a.recorder.Restore(a.step, at, it.want, it.source.Seq, "", func() error { return unix.Mkdirat(at.Dir, at.Name, it.want.Mode&0o777|0o700) })
}

// bringBack restores anything but a folder: as a hard link, by a rename out of the trash, or as a copy.
func (a *applier) bringBack(it *item) error {
	at, err := a.at(it.to, true)
	if err != nil {
		return err
	}
	// The entry that it comes from is used up, unless that holds a newer version.
	var ref uint64
	if saved := &it.source.State; hasAttributes(saved, it.want) && saved.Size == it.want.Size && (it.content == nil || it.content.base == it.source && len(it.content.patches) == 0) {
		ref = it.source.Seq
	}
	restore := func(do func() error) error { return a.recorder.Restore(a.step, at, it.want, ref, "", do) }
	for _, sibling := range []string{a.inodes[it.want.ID], it.sibling} {
		if sibling != "" && a.relink(it, at, ref, sibling) {
			return nil
		}
	}
	if it.linked {
		a.inodes[it.want.ID] = it.to
	}
	if !it.want.IsRegular() {
		if err := restore(func() error { return makeSpecial(at, it.want) }); err != nil {
			return err
		}
		return a.revert(it, it.to, nil)
	}
	// The copy of a file that had other names stays: that file may still need it.
	if a.recorder != nil && it.source.Op != journal.Write && it.content.base == it.source && it.source.State.Links == 1 {
		err := a.recorder.Restore(a.step, at, it.want, it.source.Seq, "", func() error {
			return unix.Renameat2(unix.AT_FDCWD, it.source.Copy(), at.Dir, at.Name, unix.RENAME_NOREPLACE)
		})
		if err == nil && len(it.content.patches) == 0 && it.content.size == it.source.State.Size {
			return a.revert(it, it.to, nil)
		}
		if err == nil {
			return a.revert(it, it.to, &version{size: it.content.size, patches: it.content.patches})
		}
		if !errors.Is(err, unix.EXDEV) && !errors.Is(err, unix.EINVAL) {
			return err
		}
	}
	return restore(func() error { return createCopy(at, it.content, it.want) })
}

// relink brings an item back as a further name of the file at sibling, if that is still its equal.
func (a *applier) relink(it *item, at journal.At, ref uint64, sibling string) bool {
	fd, err := journal.Handle(a.live.root, sibling)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	s, _ := journal.Stat(fd, "")
	return s.Mode == it.want.Mode && s.SameContent(it.want) &&
		a.recorder.Restore(a.step, at, it.want, ref, sibling, func() error { return linkTo(fd, at) }) == nil
}

func linkTo(fd int, at journal.At) error {
	return unix.Linkat(unix.AT_FDCWD, journal.FdPath(fd), at.Dir, at.Name, unix.AT_SYMLINK_FOLLOW)
}

func makeSpecial(at journal.At, want *journal.State) error {
	if want.Type() == unix.S_IFLNK {
		return unix.Symlinkat(want.Target, at.Dir, at.Name)
	}
	return unix.Mknodat(at.Dir, at.Name, want.Mode, 0)
}

// createCopy makes a file that appears whole or not at all, where the filesystem allows.
func createCopy(at journal.At, content *version, want *journal.State) error {
	fd, err := unix.Openat(at.Dir, ".", unix.O_TMPFILE|unix.O_WRONLY|unix.O_CLOEXEC, 0o600)
	named := errors.Is(err, unix.EOPNOTSUPP)
	if named {
		fd, err = unix.Openat(at.Dir, at.Name, unix.O_CREAT|unix.O_EXCL|unix.O_WRONLY|unix.O_CLOEXEC, 0o600)
	}
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err = content.copyTo(fd); err == nil {
		err = setAttributes(fd, want)
	}
	if named && err != nil {
		_ = unix.Unlinkat(at.Dir, at.Name, 0)
	}
	if named || err != nil {
		return err
	}
	return linkTo(fd, at)
}

// setAttributes sets the owner where that is allowed, and the mode and the time.
func setAttributes(fd int, want *journal.State) error {
	s, err := journal.Stat(fd, "")
	if err != nil {
		return err
	}
	mode := want.Mode & 0o7777
	if s.UID != want.UID || s.GID != want.GID {
		if unix.Fchownat(fd, "", int(want.UID), int(want.GID), unix.AT_EMPTY_PATH) != nil {
			mode &^= unix.S_ISUID | unix.S_ISGID
		}
	}
	if s.Type() != unix.S_IFLNK {
		if err := unix.Chmod(journal.FdPath(fd), mode); err != nil {
			return err
		}
	}
	return journal.SetTime(fd, want.Mtime)
}

// revert changes the entry at p in place, so that its other names and its open handles follow.
func (a *applier) revert(it *item, p string, content *version) error {
	at, err := a.at(p, false)
	if err != nil {
		return err
	}
	s, err := journal.Stat(at.Dir, at.Name)
	if err != nil || content == nil && hasAttributes(&s, it.want) {
		return err
	}
	fd, err := journal.OpenBeneath(at.Dir, at.Name, unix.O_PATH|unix.O_NOFOLLOW)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if s, err = journal.Stat(fd, ""); err != nil || s.Type() != it.want.Type() {
		return errors.Join(err, errors.New("it was replaced during the undo"))
	}
	if content != nil {
		if err := a.rewrite(fd, p, content); err != nil {
			return err
		}
	}
	return a.recorder.SetAttr(a.step, fd, p, func() error { return setAttributes(fd, it.want) })
}

func hasAttributes(s, want *journal.State) bool {
	return s.Mode == want.Mode && s.Mtime == want.Mtime && s.UID == want.UID && s.GID == want.GID
}

func (a *applier) rewrite(handle int, p string, v *version) error {
	fd, err := journal.Reopen(handle, unix.O_WRONLY)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	f, err := a.recorder.Open(fd)
	if err != nil {
		return err
	}
	defer f.Close()
	if v.base != nil {
		return f.Change(a.step, p, 0, -1, func() error {
			if err := unix.Ftruncate(fd, 0); err != nil {
				return err
			}
			return v.copyTo(fd)
		})
	}
	if err := f.Truncate(a.step, p, fd, v.size); err != nil {
		return err
	}
	return v.eachPatch(func(src int, off, length int64) error {
		return f.Change(a.step, p, off, length, func() error { return journal.CopyRange(fd, src, off, length) })
	})
}

// revertFolder comes last, since changing what is in a folder changes its time and needs its permission.
func (a *applier) revertFolder(it *item) error {
	at, err := a.at(it.to, false)
	if err != nil {
		return ignore(err, unix.ENOENT, unix.ENOTDIR, unix.ELOOP)
	}
	s, err := journal.Stat(at.Dir, at.Name)
	if err != nil || !s.IsDir() {
		return ignore(err, unix.ENOENT)
	}
	for i := range a.locked {
		if a.locked[i].state.ID == s.ID {
			a.locked[i].state.Mode = 0
		}
	}
	// Only its owner can set a folder's time, which is no reason to fail.
	return ignore(a.revert(it, it.to, nil), unix.EPERM)
}
