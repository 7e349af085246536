package undo

import (
	"cmp"
	"errors"
	"hash/crc32"
	"io"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/gitdir"
	"github.com/belay-sandbox/belay/internal/journal"
)

// A liveRoot reads a root as it is now, and follows no symlink within it. A root that is gone looks empty.
type liveRoot struct {
	root  string
	short error // something looked absent only for want of descriptors or memory
}

// stat returns the zero State for what is absent, and reports whether the folders above p let it look.
func (l *liveRoot) stat(p string) (s journal.State, visible bool) {
	if p == "" {
		return s, true
	}
	s, err := journal.StatBeneath(l.root, p)
	l.short = cmp.Or(l.short, journal.Shortage(err))
	return s, !errors.Is(err, unix.EACCES)
}

func (l *liveRoot) names(dir string) ([]string, error) {
	fd, err := journal.Handle(l.root, dir)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	return readNames(fd)
}

// openRegular turns an O_PATH descriptor into a file for reading. Opening a FIFO or a device could hang, or worse.
func openRegular(fd int, name string) (*os.File, error) {
	defer unix.Close(fd)
	if s, err := journal.Stat(fd, ""); err != nil || !s.IsRegular() {
		return nil, cmp.Or(err, errors.New("not a regular file"))
	}
	opened, err := journal.Reopen(fd, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(opened), name), nil
}

func readNames(dir int) ([]string, error) {
	f, err := os.OpenFile(journal.FdPath(dir), os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return f.Readdirnames(-1)
}

// walk visits all beneath dir, but does not enter the folders in skip.
func (l *liveRoot) walk(dir string, skip map[string]bool, visit func(p string, s *journal.State)) {
	names, _ := l.names(dir)
	for _, name := range names {
		p := path.Join(dir, name)
		if s, _ := l.stat(p); s.Mode != 0 {
			if visit(p, &s); s.IsDir() && !skip[p] {
				l.walk(p, skip, visit)
			}
		}
	}
}

// An opener opens some content, if it is to be had.
type opener func() (*os.File, error)

func (l *liveRoot) opener(p string) opener {
	return func() (*os.File, error) {
		fd, err := journal.Handle(l.root, p)
		if err != nil {
			return nil, err
		}
		return openRegular(fd, p)
	}
}

func copyOpener(rec *journal.Record) opener {
	return func() (*os.File, error) {
		if !rec.InTrash || rec.Saved != journal.Whole {
			return nil, errLost
		}
		return openCopy(rec)
	}
}

func openCopy(rec *journal.Record) (*os.File, error) {
	fd, err := unix.Open(rec.Copy(), unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: rec.Copy(), Err: err}
	}
	return openRegular(fd, rec.Copy())
}

// matches reports whether got, whose content open gives, is still what a step left.
func matches(left, got *journal.State, open opener) bool {
	if left.Mode != got.Mode || !left.IsRegular() {
		return left.Mode == got.Mode && left.Target == got.Target
	}
	untouched := left.SameContent(got) && left.ID == got.ID && left.Ctime == got.Ctime
	if untouched || left.Staged == 0 && (left.Sum == 0 || left.Size != got.Size) {
		return left.SameContent(got)
	}
	f, err := open()
	if err != nil {
		return left.SameContent(got)
	}
	defer f.Close()
	if left.Staged != 0 {
		return gitdir.Staged(f) == left.Staged
	}
	sum := crc32.NewIEEE()
	_, err = io.Copy(sum, f)
	return err == nil && sum.Sum32() == left.Sum
}
