package journal

import (
	"errors"
	"maps"
	"path"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A Recorder changes one root and records it. Its methods return the change's
// own errno, or a *SaveError. A nil Recorder only makes the change.
//
// The caller must keep a folder from being renamed while a call with a path
// beneath it is under way.
type Recorder struct {
	j         *Journal
	root      string
	trash     string
	noReflink atomic.Bool

	// The locks are taken in this order: use, an inode's, mu, cache.
	use    sync.RWMutex // shared while log is in use
	log    *writer
	closed bool
	mu     sync.Mutex // spans a record and its change

	cache   sync.Mutex
	inodes  map[ID]*inode
	idle    int             // entries added since those without a writer were dropped
	carried map[string]bool // excluded paths that something kept was moved to
}

// At names an entry: its parent folder, its name there, and its path from the root.
type At struct {
	Dir        int
	Name, Path string
}

// Recorder returns the recorder for the folder root, an absolute path. It fails
// if something that belay did not make is where the trash would be.
func (j *Journal) Recorder(root string) (*Recorder, error) {
	trash, err := j.chooseTrash(root)
	if err != nil {
		return nil, err
	}
	r := &Recorder{j: j, root: root, trash: trash, inodes: map[ID]*inode{}, carried: map[string]bool{}}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.recorders = append(j.recorders, r)
	return r, nil
}

// Trash returns the absolute path of the trash, which is made when first needed.
func (r *Recorder) Trash() string { return r.trash }

func (r *Recorder) close() {
	r.use.Lock()
	defer r.use.Unlock()
	if r.log != nil {
		// The kernel sends no RELEASE for what was open when the sandbox ended.
		r.cache.Lock()
		inodes := maps.Clone(r.inodes)
		r.cache.Unlock()
		for _, in := range inodes {
			in.mu.Lock()
			r.settle(in)
			in.mu.Unlock()
		}
	}
	r.endLog()
	r.closed = true
}

// keeps reports whether changes to p are recorded. What is moved to an excluded
// name stays protected, or `mv src x.tmp; rm -r x.tmp` would lose it.
func (r *Recorder) keeps(p string, dir bool) bool {
	if r == nil {
		return false
	}
	if r.j.cfg.Keeps == nil || p == "" || p == "." || r.j.cfg.Keeps(p, dir) {
		return true
	}
	r.cache.Lock()
	defer r.cache.Unlock()
	for ; len(r.carried) > 0 && p != "."; p = path.Dir(p) {
		if r.carried[p] {
			return true
		}
	}
	return false
}

// carry notes that something kept has moved.
func (r *Recorder) carry(from, to string, dir bool) {
	// A pattern such as out/* keeps the folder, and nothing in it.
	kept := r.keeps(to, dir) && (!dir || r.keeps(to+"/_", false))
	r.cache.Lock()
	defer r.cache.Unlock()
	if !kept {
		r.carried[to] = true
	}
	if dir {
		for p := range maps.Clone(r.carried) {
			if rest, ok := strings.CutPrefix(p, from+"/"); ok {
				r.carried[to+"/"+rest] = true
			}
		}
	}
}

// Create records that do makes a folder, symlink or special file.
func (r *Recorder) Create(step uint64, at At, do func() error) error {
	return r.appear(&Record{Op: Create, Step: step, Path: at.Path}, at, do)
}

// Restore records that do brings a file back at at in the state was: exactly what the record
// ref saved, unless ref is 0. If linkTo is set, do makes a further name of the file there.
func (r *Recorder) Restore(step uint64, at At, was *State, ref uint64, linkTo string, do func() error) error {
	return r.appear(&Record{Op: Restore, Step: step, Path: at.Path, To: linkTo, Ref: ref, State: *was}, at, do)
}

// beginNew is beginAt for a new name. One in use is refused first: after a kill,
// its record would pass for true, and an undo would remove what was there before.
func (r *Recorder) beginNew(step uint64, at At) error {
	if _, err := Stat(at.Dir, at.Name); err == nil {
		return unix.EEXIST
	}
	return r.beginAt(step, at)
}

// appear records a new entry and the state in which do leaves it.
func (r *Recorder) appear(rec *Record, at At, do func() error) error {
	if !r.keeps(at.Path, false) {
		return do()
	}
	if err := r.beginNew(rec.Step, at); err != nil {
		return err
	}
	defer r.end()
	if err := r.commit(do, rec); err != nil {
		return err
	}
	if st, err := Stat(at.Dir, at.Name); err == nil {
		if r.isIndex(at.Path) {
			if fd, err := OpenBeneath(at.Dir, at.Name, unix.O_PATH); err == nil {
				st.Staged = staged(fd)
				_ = unix.Close(fd)
			}
		}
		r.noteAfter(rec.Step, rec.Seq, st)
	}
	return nil
}

// Link records that do gives the file from the further name to.
func (r *Recorder) Link(step uint64, from, to At, do func() error) error {
	if !r.keeps(from.Path, false) {
		return r.Create(step, to, do)
	}
	r.carry(from.Path, to.Path, false)
	st, err := Stat(from.Dir, from.Name)
	if err != nil {
		return err
	}
	if err := r.beginNew(step, to); err != nil {
		return err
	}
	defer r.end()
	return r.commit(do, &Record{Op: Link, Step: step, Path: to.Path, To: from.Path, State: st})
}

// Remove deletes an entry, like unlinkat. A regular file goes to the trash.
func (r *Recorder) Remove(step uint64, at At, dir bool) error {
	unlink := func() error {
		if dir {
			return unix.Unlinkat(at.Dir, at.Name, unix.AT_REMOVEDIR)
		}
		return unix.Unlinkat(at.Dir, at.Name, 0)
	}
	if !r.keeps(at.Path, dir) {
		return unlink()
	}
	st, err := Stat(at.Dir, at.Name)
	if err != nil {
		return err
	}
	if err := r.beginAt(step, at); err != nil {
		return err
	}
	defer r.end()
	rec := &Record{Op: Remove, Step: step, Path: at.Path, State: st}
	if dir || !st.IsRegular() {
		return r.commit(unlink, rec)
	}
	in := r.lockInode(st.ID)
	defer in.unlock()
	movable, err := r.prepare(rec, in)
	if err != nil {
		return err
	}
	if movable {
		err = r.commit(func() error {
			return r.retry(func() error { return unix.Renameat(at.Dir, at.Name, r.log.trash, rec.copyName()) })
		}, rec)
		if isFull(err) {
			return refusal(err)
		}
		if !errors.Is(err, unix.EXDEV) {
			return err
		}
		// The trash is on another filesystem. The first record is void by now.
		rec.Seq = 0
		if err := r.log.number(rec); err != nil {
			return refusal(err)
		}
	}
	if err := r.copyEntry(rec, at); err != nil {
		return err
	}
	return r.dropOnError(rec, r.commit(unlink, rec))
}

// prepare gets ready to save the regular file that rec deletes, and reports
// whether the inode itself can go to the trash: nothing else may change it there.
func (r *Recorder) prepare(rec *Record, in *inode) (movable bool, err error) {
	r.settle(in)
	if err := r.log.number(rec); err != nil {
		return false, refusal(err)
	}
	// git stores each object by link and unlink, which loses nothing.
	if in != nil && rec.State.Links > 1 && in.made && in.isSavedFor(r.log, rec.Step, &rec.State) {
		return false, nil
	}
	if keep, err := r.reserve(rec, rec.State.Size); !keep {
		return false, err
	}
	rec.Saved = Whole
	return rec.State.Links == 1 && (in == nil || in.writers.Load() == 0), nil
}

// Rename renames from to to, like renameat2. What it replaces goes to the trash.
func (r *Recorder) Rename(step uint64, from, to At, flags uint) error {
	rename := func() error { return unix.Renameat2(from.Dir, from.Name, to.Dir, to.Name, flags) }
	if r == nil {
		return rename()
	}
	moved, err := Stat(from.Dir, from.Name)
	if err != nil {
		return err
	}
	old, err := Stat(to.Dir, to.Name)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return err
	}
	fromKept, toKept := r.keeps(from.Path, moved.IsDir()), r.keeps(to.Path, moved.IsDir())
	exchange := flags&unix.RENAME_EXCHANGE != 0
	switch {
	case !fromKept && !toKept, old.ID == moved.ID:
		return rename()
	case old.Mode != 0 && flags&unix.RENAME_NOREPLACE != 0:
		return unix.EEXIST
	}
	if err := r.beginAt(step, from, to); err != nil {
		return err
	}
	defer r.end()
	rec := &Record{Op: Rename, Step: step, Path: from.Path, To: to.Path, State: moved}
	gone := &Record{Op: Replace, Step: step, Path: to.Path, State: old}
	records := []*Record{rec}
	switch {
	case exchange:
		rec.Op = Swap
	case !fromKept && !moved.IsDir():
		rec.Op, rec.Path, rec.To = Create, to.Path, ""
	}
	if old.Mode != 0 && !exchange && toKept {
		if old.IsRegular() {
			in := r.lockInode(old.ID)
			defer in.unlock()
			if err := r.saveReplaced(gone, in, to); err != nil {
				return err
			}
		}
		if err := r.log.number(gone, rec); err != nil {
			return r.dropOnError(gone, refusal(err))
		}
		gone.Ref, records = rec.Seq, []*Record{gone, rec}
	}
	err = r.commit(func() error {
		if moved.IsDir() || old.IsDir() {
			clear(r.log.touched)
		}
		return rename()
	}, records...)
	if err != nil {
		return r.dropOnError(gone, err)
	}
	if rec.Op == Create {
		r.noteAfter(step, rec.Seq, moved)
		return nil
	}
	r.carry(from.Path, to.Path, moved.IsDir())
	if exchange {
		r.carry(to.Path, from.Path, old.IsDir())
	}
	return nil
}

// saveReplaced links the file into the trash, so that the rename over it stays atomic.
func (r *Recorder) saveReplaced(rec *Record, in *inode, at At) error {
	movable, err := r.prepare(rec, in)
	if err != nil || movable && unix.Linkat(at.Dir, at.Name, r.log.trash, rec.copyName(), 0) == nil {
		return err
	}
	return r.copyEntry(rec, at)
}

// Mark records that step sets out to undo the listed steps (Undo), or has done so (Undone).
func (r *Recorder) Mark(step uint64, op Op, steps []string) error {
	if err := r.begin(); err != nil {
		return err
	}
	defer r.end()
	return r.note(&Record{Op: op, Step: step, To: strings.Join(steps, " ")})
}
