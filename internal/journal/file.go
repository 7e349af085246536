package journal

import (
	"fmt"
	"hash/crc32"
	"maps"
	"math"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/gitdir"
)

const (
	wholeLimit = 64 << 20 // a larger file is saved by ranges
	chunk      = 64 << 10 // their unit
	sumLimit   = 4 << 20  // a larger file is recognised by size and time alone
	maxIdle    = 4096     // entries of a cache; forgetting one costs a needless copy at most
)

// An inode remembers what has been saved of a regular file, across its handles and names.
type inode struct {
	writers atomic.Int32

	mu      sync.Mutex
	log     *writer
	step    uint64 // the last writer
	last    State  // as that writer left it
	made    bool   // by that step, so there is nothing to save
	pending uint64 // the record that still lacks its After
	summed  int64  // how many bytes sum covers, or -1
	sum     uint32
	copied  int64          // bytes of whole copies since the file was opened
	ranges  *Record        // the save, if it is by ranges
	chunks  map[int64]bool // what it holds
}

// isSavedFor reports whether step saved the file and nobody else has changed it since.
func (in *inode) isSavedFor(log *writer, step uint64, now *State) bool {
	return in.log == log && in.step == step && in.last.SameContent(now) && in.last.Mode == now.Mode
}

// lockInode returns nil for a file that this session has not opened for writing lately.
func (r *Recorder) lockInode(id ID) *inode {
	r.cache.Lock()
	in := r.inodes[id]
	r.cache.Unlock()
	if in != nil {
		in.mu.Lock()
	}
	return in
}

func (in *inode) unlock() {
	if in != nil {
		in.mu.Unlock()
	}
}

// settle records the state in which the last writer left the file.
func (r *Recorder) settle(in *inode) {
	if in == nil || in.pending == 0 {
		return
	}
	left := in.last
	if in.summed == left.Size {
		left.Sum = in.sum
	}
	r.noteAfter(in.step, in.pending, left)
	in.pending = 0
}

// A File is a handle that is open for writing. A nil File only makes the change.
// Where a method takes a path, it is the file's name now, or empty if it has none.
type File struct {
	r       *Recorder
	fd      int
	in      *inode
	isIndex bool // guarded by in.mu
}

// Open must be told of each descriptor that is opened for writing, and without O_TRUNC.
func (r *Recorder) Open(fd int) (*File, error) {
	if r == nil {
		return nil, nil
	}
	st, err := Stat(fd, "")
	if err != nil {
		return nil, err
	}
	return r.handle(fd, st, nil), nil
}

// handle uses fresh, if it is given, in place of what is known of an earlier file with that ID.
func (r *Recorder) handle(fd int, st State, fresh *inode) *File {
	r.cache.Lock()
	defer r.cache.Unlock()
	in := r.inodes[st.ID]
	if in == nil || fresh != nil {
		if in = fresh; in == nil {
			in = &inode{last: st, summed: -1}
		}
		if r.idle++; r.idle > maxIdle {
			maps.DeleteFunc(r.inodes, func(_ ID, old *inode) bool { return old.writers.Load() == 0 })
			r.idle = 0
		}
		r.inodes[st.ID] = in
	}
	in.writers.Add(1)
	return &File{r: r, fd: fd, in: in}
}

// CreateFile records that do makes a regular file, with O_EXCL, and opens it.
func (r *Recorder) CreateFile(step uint64, at At, do func() (fd int, err error)) (*File, error) {
	var fd int
	create := func() (err error) {
		fd, err = do()
		return err
	}
	if !r.keeps(at.Path, false) {
		if err := create(); err != nil {
			return nil, err
		}
		return r.Open(fd)
	}
	if err := r.beginNew(step, at); err != nil {
		return nil, err
	}
	defer r.end()
	rec := &Record{Op: Create, Step: step, Path: at.Path}
	if err := r.commit(create, rec); err != nil {
		return nil, err
	}
	st, err := Stat(fd, "")
	if err != nil {
		return nil, err
	}
	f := r.handle(fd, st, &inode{log: r.log, step: step, last: st, made: true, pending: rec.Seq})
	f.isIndex = r.isIndex(at.Path)
	return f, nil
}

// Close must be called before the descriptor is closed.
func (f *File) Close() {
	if f == nil {
		return
	}
	in := f.in
	defer in.writers.Add(-1)
	in.mu.Lock()
	pending := in.pending != 0
	in.mu.Unlock()
	if !pending || f.r.begin() != nil {
		return
	}
	defer f.r.end()
	in.mu.Lock()
	defer in.mu.Unlock()
	if f.isIndex {
		in.last.Staged = staged(f.fd)
	}
	f.r.settle(in)
	if in.writers.Load() == 1 {
		in.copied = 0
	}
}

// staged returns gitdir.Staged of the regular file fd.
func staged(fd int) uint32 {
	if st, err := Stat(fd, ""); err != nil || !st.IsRegular() {
		return 0
	}
	opened, err := Reopen(fd, unix.O_RDONLY)
	if err != nil {
		return 0
	}
	index := os.NewFile(uintptr(opened), "index")
	defer index.Close()
	return gitdir.Staged(index)
}

func (r *Recorder) isIndex(p string) bool { return gitdir.IsIndex(p, r.root != r.j.ws.Root) }

// Write is pwrite.
func (f *File) Write(step uint64, path string, fd int, data []byte, off int64) (n int, err error) {
	err = f.change(step, path, off, int64(len(data)), func(in *inode) (err error) {
		if n, err = unix.Pwrite(fd, data, off); err != nil {
			n = 0
		}
		// Most files are written once from start to end, so their checksum costs no read.
		if in.summed == off && off < sumLimit {
			in.summed, in.sum = off+int64(n), crc32.Update(in.sum, crc32.IEEETable, data[:n])
		} else {
			in.summed = -1
		}
		return err
	})
	return n, err
}

// Truncate is ftruncate.
func (f *File) Truncate(step uint64, path string, fd int, size int64) error {
	return f.change(step, path, size, -1, func(in *inode) error {
		err := unix.Ftruncate(fd, size)
		if in.summed, in.sum = -1, 0; err == nil && size == 0 {
			in.summed = 0
		}
		return err
	})
}

// Change records that do changes length bytes at off, or with a negative length all from there on.
func (f *File) Change(step uint64, path string, off, length int64, do func() error) error {
	return f.change(step, path, off, length, func(in *inode) error {
		in.summed = -1
		return do()
	})
}

func (f *File) change(step uint64, path string, off, length int64, do func(*inode) error) error {
	if f == nil || !f.r.keeps(path, false) && !hasOtherNames(f.fd) {
		return do(&inode{summed: -1})
	}
	r, in := f.r, f.in
	if err := r.begin(); err != nil {
		return err
	}
	defer r.end()
	in.mu.Lock()
	defer in.mu.Unlock()
	now, err := Stat(f.fd, "")
	if err != nil {
		return err
	}
	if now.Links > 0 && (path == "" || now.Ctime != in.last.Ctime) {
		if now.Links, err = r.leaveTrash(f.fd, &now); err != nil {
			return refusal(err)
		}
	}
	if now.Links == 0 {
		return do(&inode{summed: -1})
	}
	end := off + length
	if length < 0 || end < 0 {
		end = math.MaxInt64
	}
	rec := &Record{Op: Write, Step: step, Path: path, State: now}
	if !in.isSavedFor(r.log, step, &now) {
		err = f.save(rec, off == 0 && end >= now.Size)
	} else if in.pending == 0 {
		err = f.announce(rec)
	}
	if err == nil && in.ranges != nil {
		err = f.saveRanges(off, end)
	}
	if err != nil {
		return err
	}
	err = do(in)
	if st, err := Stat(f.fd, ""); err == nil {
		in.last = st
	}
	r.heartbeat()
	return err
}

// hasOtherNames reports whether a write to an excluded name may also change a file that is kept.
func hasOtherNames(fd int) bool {
	st, err := Stat(fd, "")
	return err != nil || st.Links > 1
}

func (f *File) announce(rec *Record) error {
	err := f.r.note(rec)
	if err == nil {
		f.in.pending = rec.Seq
	}
	return err
}

// save keeps the file's content for the step of rec, which is about to change some or all of it.
func (f *File) save(rec *Record, all bool) error {
	r, in := f.r, f.in
	r.settle(in)
	if err := r.log.number(rec); err != nil {
		return refusal(err)
	}
	// Two steps that take turns at one log would otherwise copy it at every line.
	byRanges := !all && in.copied+rec.State.Size > wholeLimit
	need := rec.State.Size
	if byRanges {
		need = 0
	}
	keep, err := r.reserve(rec, need)
	if err != nil {
		return err
	}
	if byRanges {
		err = r.startRanges(rec, f.fd)
	} else if keep {
		err = r.copyFile(rec, f.fd)
	}
	if err != nil {
		return err
	}
	if err := f.announce(rec); err != nil {
		return r.dropOnError(rec, err)
	}
	in.log, in.step, in.last, in.made, in.summed = r.log, rec.Step, rec.State, false, -1
	in.copied += need
	if in.ranges, in.chunks = nil, nil; rec.Saved == Ranges {
		in.ranges, in.chunks = rec, map[int64]bool{}
	}
	return nil
}

// saveRanges saves the chunks between off and end that the file had, and that are not saved yet.
func (f *File) saveRanges(off, end int64) error {
	r, in := f.r, f.in
	of := in.ranges
	if end = min(end, of.State.Size); off >= end {
		return nil
	}
	for first := off / chunk; first*chunk < end; first++ {
		next := first
		for next*chunk < end && !in.chunks[next] {
			next++
		}
		if next == first {
			continue
		}
		start := first * chunk
		length := min(next*chunk, of.State.Size) - start
		if _, err := r.reserve(nil, length); err != nil {
			return err
		}
		if err := r.copyRange(of, f.fd, start, length); err != nil {
			return err
		}
		if err := r.note(&Record{Op: Range, Step: of.Step, Ref: of.Seq, To: fmt.Sprintf("%d+%d", start, length)}); err != nil {
			return err
		}
		for ; first < next; first++ {
			in.chunks[first] = true
		}
	}
	return nil
}

// SetAttr records that do changes the mode, owner or times of fd, which may be an O_PATH descriptor.
func (r *Recorder) SetAttr(step uint64, fd int, path string, do func() error) error {
	if r == nil {
		return do()
	}
	now, err := Stat(fd, "")
	if err != nil {
		return err
	}
	if now.Links == 0 || !r.keeps(path, now.IsDir()) {
		return do()
	}
	if err := r.begin(); err != nil {
		return err
	}
	defer r.end()
	in := r.lockInode(now.ID)
	defer in.unlock()
	saved := in != nil && in.isSavedFor(r.log, step, &now)
	rec := &Record{Op: Attr, Step: step, Path: path, State: now}
	if saved && in.pending != 0 {
		err = do()
	} else {
		r.settle(in)
		err = r.commit(do, rec)
	}
	after, statErr := Stat(fd, "")
	if err != nil || statErr != nil {
		return err
	}
	if saved {
		in.last = after
	}
	if rec.Seq != 0 {
		r.noteAfter(step, rec.Seq, after)
	}
	return nil
}
