package undo

import (
	"errors"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/internal/testenv/snapshot"
)

// A world is a workspace that a test changes through the journal, with the calls that fusefs would make.
type world struct {
	*testing.T
	root     string
	ws       *state.Workspace
	cfg      journal.Config
	journal  *journal.Journal
	recorder *journal.Recorder
	step     uint64
}

func newWorld(t *testing.T, files map[string]string) *world {
	w := &world{T: t, root: testenv.Isolate(t)}
	testenv.Write(t, w.root, files)
	var err error
	w.ws, err = state.Open(w.root)
	w.must(err)
	w.newSession()
	t.Cleanup(func() { _ = w.journal.Close() })
	return w
}

func (w *world) must(err error) {
	w.Helper()
	testenv.Must(w.T, err)
}

func (w *world) newSession() {
	if w.journal != nil {
		w.must(w.journal.Close())
	}
	w.cfg.Session = state.NewSession()
	w.journal = journal.Open(w.ws, w.cfg)
	var err error
	w.recorder, err = w.journal.Recorder(w.root)
	w.must(err)
	w.next()
}

// trashElsewhere puts the trash on another filesystem, where nothing can be renamed into it.
func (w *world) trashElsewhere() {
	dir, err := os.MkdirTemp("/dev/shm", "belay-")
	if err != nil {
		testenv.Lacks(w.T, "/dev/shm")
	}
	w.Cleanup(func() { _ = os.RemoveAll(dir) })
	w.cfg.TrashPath = dir
	w.newSession()
}

const innerTrash = ".trash"

// trashInside puts the trash in the workspace, where a search of the tree comes across it.
func (w *world) trashInside() {
	w.cfg.TrashPath = w.abs(innerTrash)
	w.newSession()
}

func (w *world) next() uint64 {
	var err error
	w.step, err = w.ws.NextStep()
	w.must(err)
	return w.step
}

func (w *world) abs(p string) string { return filepath.Join(w.root, p) }

// snap leaves out a trash in the workspace, in which a deleted file may be an inode's first name.
func (w *world) snap() snapshot.Tree { return snapshot.Take(w.T, w.root, innerTrash) }

func (w *world) expect(want snapshot.Tree, when string) {
	w.Helper()
	if diff := want.Diff(w.snap()); diff != "" {
		w.Fatalf("%s:\n%s", when, diff)
	}
}

func (w *world) open(p string, flags int) (int, error) {
	top, err := unix.Open(w.root, unix.O_PATH|unix.O_CLOEXEC, 0)
	w.must(err)
	defer unix.Close(top)
	return journal.OpenBeneath(top, p, flags)
}

func (w *world) at(p string, do func(journal.At) error) error {
	dir, err := w.open(path.Dir(p), unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	return do(journal.At{Dir: dir, Name: path.Base(p), Path: p})
}

// A handle is a file that is open for writing.
type handle struct {
	*journal.File
	fd int
}

func (h handle) close() {
	h.Close()
	_ = unix.Close(h.fd)
}

func (w *world) openFile(p string) (h handle, err error) {
	err = w.at(p, func(at journal.At) error {
		if s, err := journal.Stat(at.Dir, at.Name); err != nil {
			h.File, err = w.recorder.CreateFile(w.step, at, func() (_ int, err error) {
				h.fd, err = unix.Openat(at.Dir, at.Name, unix.O_CREAT|unix.O_EXCL|unix.O_WRONLY|unix.O_CLOEXEC, 0o644)
				return h.fd, err
			})
			return err
		} else if !s.IsRegular() {
			return unix.EINVAL
		}
		if h.fd, err = journal.OpenBeneath(at.Dir, at.Name, unix.O_WRONLY); err == nil {
			h.File, err = w.recorder.Open(h.fd)
		}
		return err
	})
	return h, err
}

func (w *world) edit(p string, do func(handle) error) error {
	h, err := w.openFile(p)
	if err != nil {
		return err
	}
	defer h.close()
	return do(h)
}

func (w *world) writeAt(p, data string, off int64) error {
	return w.edit(p, func(h handle) error {
		_, err := h.Write(w.step, p, h.fd, []byte(data), off)
		return err
	})
}

// write is the shell's >.
func (w *world) write(p, data string) error {
	return w.edit(p, func(h handle) error {
		if err := h.Truncate(w.step, p, h.fd, 0); err != nil {
			return err
		}
		_, err := h.Write(w.step, p, h.fd, []byte(data), 0)
		return err
	})
}

func (w *world) create(p string, do func(journal.At) error) error {
	return w.at(p, func(at journal.At) error { return w.recorder.Create(w.step, at, func() error { return do(at) }) })
}

func (w *world) mkdir(p string) error {
	return w.create(p, func(at journal.At) error { return unix.Mkdirat(at.Dir, at.Name, 0o755) })
}

func (w *world) symlink(target, p string) error {
	return w.create(p, func(at journal.At) error { return unix.Symlinkat(target, at.Dir, at.Name) })
}

func (w *world) both(a, b string, do func(a, b journal.At) error) error {
	return w.at(a, func(a journal.At) error { return w.at(b, func(b journal.At) error { return do(a, b) }) })
}

func (w *world) rename(a, b string, flags uint) error {
	return w.both(a, b, func(a, b journal.At) error { return w.recorder.Rename(w.step, a, b, flags) })
}

func (w *world) link(a, b string) error {
	return w.both(a, b, func(a, b journal.At) error {
		return w.recorder.Link(w.step, a, b, func() error { return unix.Linkat(a.Dir, a.Name, b.Dir, b.Name, 0) })
	})
}

// remove is rm -r.
func (w *world) remove(p string) error {
	return w.at(p, func(at journal.At) error {
		s, err := journal.Stat(at.Dir, at.Name)
		if s.IsDir() {
			entries, _ := os.ReadDir(w.abs(p))
			for _, e := range entries {
				err = errors.Join(err, w.remove(p+"/"+e.Name()))
			}
		}
		if err != nil {
			return err
		}
		return w.recorder.Remove(w.step, at, s.IsDir())
	})
}

func (w *world) setAttr(p string, do func(fd int) error) error {
	fd, err := w.open(p, unix.O_PATH)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return w.recorder.SetAttr(w.step, fd, p, func() error { return do(fd) })
}

func (w *world) chmod(p string, mode uint32) error {
	return w.setAttr(p, func(fd int) error { return unix.Chmod(journal.FdPath(fd), mode) })
}

func (w *world) undo(sel Selection, force bool, paths ...string) (Result, error) {
	plan, err := NewPlan(w.ws, sel, paths)
	if err != nil {
		return Result{}, err
	}
	return plan.Apply(force)
}

func (w *world) mustUndo(sel Selection, paths ...string) Result {
	w.Helper()
	result, err := w.undo(sel, false, paths...)
	w.must(err)
	return result
}

// trash returns all the copies. An undo that comes before any is saved does not know of trash_path.
func (w *world) trash() snapshot.Tree {
	tree := snapshot.Take(w.T, w.ws.Dir)
	if _, err := os.Stat(w.cfg.TrashPath); err == nil { // it is made when first needed
		maps.Copy(tree, snapshot.Take(w.T, w.cfg.TrashPath))
	}
	return tree
}

func (w *world) read(p string) string {
	w.Helper()
	data, err := os.ReadFile(w.abs(p))
	w.must(err)
	return string(data)
}

func (w *world) has(p, want string) {
	w.Helper()
	if got := w.read(p); got != want {
		w.Fatalf("%s holds %.80q, want %.80q", p, got, want)
	}
}

func (w *world) openTrash() *Trash {
	w.Helper()
	trash, err := OpenTrash(w.ws)
	w.must(err)
	return trash
}

func (w *world) restore(p, to string, force bool) error {
	trash := w.openTrash()
	found, err := trash.Find(p, p)
	if err == nil {
		_, err = trash.Restore([]Target{{found[0], to}}, force)
	}
	return err
}

// conflicts fails the test unless err names exactly these paths.
func (w *world) conflicts(err error, paths ...string) {
	w.Helper()
	var got []string
	if e, ok := errors.AsType[*ConflictError](err); ok {
		for _, c := range e.Conflicts {
			got = append(got, c.Path)
		}
	}
	if !slices.Equal(got, paths) {
		w.Fatalf("want conflicts at %q, got %v", paths, err)
	}
}
