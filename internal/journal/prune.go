package journal

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
)

// Within protected, only large files that a sandbox made are pruned to make room.
const protected = 24 * time.Hour

// Prune drops the logs that are older than keep, with their copies. It may be
// interrupted at any point, so nobody has to wait for it.
func (j *Journal) Prune() error {
	// Every run comes here, so as a rule only the first log is looked at. All others began after it did.
	if first := j.firstLog(); j.cfg.Keep == 0 || first == nil || time.Since(first.Modified)+2*logAge < j.cfg.Keep {
		return nil
	}
	expired := func(l *Log) bool {
		age := time.Since(l.Modified)
		return age > j.cfg.Keep && (age > 2*logAge || !j.isRunning(l))
	}
	if !slices.ContainsFunc(j.logs(), expired) {
		return nil
	}
	_, err := j.dropAll(expired)
	return err
}

func (s store) firstLog() *Log {
	for _, file := range slices.Sorted(slices.Values(names(s.path()))) {
		if l := s.describe(file); l != nil {
			return l
		}
	}
	return nil
}

// Purge drops the logs that were last written more than olderThan ago, with
// their copies, and returns the bytes freed. It works on a full disk.
func Purge(ws *state.Workspace, olderThan time.Duration) (int64, error) {
	s := store{ws}
	before, newest := time.Now().Add(-olderThan), s.lastSeq()
	// Running sessions move on to new logs, and save each file anew.
	if c, err := s.openCounters(); err == nil {
		_, _ = add(&c.purges, 1)
		_ = unmap(c)
	}
	return s.dropAll(func(l *Log) bool {
		return l.Number <= uint64(newest) && (olderThan == 0 || l.Modified.Before(before))
	})
}

func (s store) dropAll(doomed func(*Log) bool) (freed int64, err error) {
	unlock, err := Lock(s.ws)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	defer unlock()
	logs, err := s.listLogs()
	if err != nil {
		return 0, err
	}
	for _, l := range logs {
		if doomed(l) {
			freed += l.measure()
			if err := s.drop(l); err != nil {
				return freed, err
			}
		}
	}
	// The workspace's own folders are not left behind empty.
	trashes, _ := s.trashes()
	for _, trash := range trashes[1:] {
		if slices.Equal(names(trash), []string{".gitignore"}) && len(names(s.path("running"))) == 0 {
			_ = os.Remove(filepath.Join(trash, ".gitignore"))
			_ = os.Remove(trash)
		}
	}
	return freed, nil
}

// drop removes the log last: what is interrupted is still found the next time.
func (s store) drop(l *Log) error {
	if l.Trash != "" {
		if err := os.RemoveAll(l.Trash); err != nil {
			return err
		}
	}
	return os.Remove(s.logPath(l.name))
}

// diskSize returns the size of a file, without its holes.
func diskSize(file string) int64 {
	var st unix.Stat_t
	if unix.Lstat(file, &st) != nil {
		return 0
	}
	return min(st.Size, st.Blocks*512)
}

func (l *Log) measure() int64 {
	size := l.size
	for _, name := range names(l.Trash) {
		size += diskSize(filepath.Join(l.Trash, name))
	}
	return size
}

func (s store) measure() (size int64) {
	for _, l := range s.logs() {
		size += l.measure()
	}
	return size
}

// Exists reports whether a workspace has any history.
func Exists(ws *state.Workspace) bool { return store{ws}.firstLog() != nil }

// Usage returns the bytes that a workspace's journal and trash hold.
func Usage(ws *state.Workspace) int64 { return store{ws}.measure() }

func (j *Journal) fits(size int64) bool {
	return j.cfg.MaxSize == 0 || size == 0 || j.counters.Load().usage.Load()+size <= j.cfg.MaxSize
}

// reserve makes room in the trash for size bytes of the file that rec describes.
// It returns false, and no error, if that file would itself be the next to be pruned.
func (r *Recorder) reserve(rec *Record, size int64) (keep bool, err error) {
	if !r.j.fits(size) {
		if keep, err := r.j.makeRoom(rec, size); !keep {
			return false, err
		}
	}
	if err := r.openTrash(); err != nil {
		return false, refusal(err)
	}
	_, _ = add(&r.log.counters.usage, size)
	return true, nil
}

// large is the size from which a file that a sandbox made counts as build output.
func (j *Journal) large() int64 { return min(256<<10, j.cfg.MaxSize/64) }

func (j *Journal) makeRoom(rec *Record, size int64) (keep bool, err error) {
	j.room.Lock()
	defer j.room.Unlock()
	limit, c := j.cfg.MaxSize, j.counters.Load()
	full := &SaveError{
		unix.ENOSPC, "outside the sandbox, run `belay trash purge`, or raise filesystem.soft_delete.max_size",
		fmt.Errorf("the trash would exceed its max_size of %s", text.Bytes(limit)),
	}
	if j.fits(size) {
		return true, nil
	}
	// A refused `rm -r` asks again for every file.
	if size < j.large() && time.Since(j.jammed) < 2*time.Second && j.jamPurges == c.purges.Load() {
		return false, full
	}
	counted := c.usage.Load()
	used, freed := j.measure(), int64(0)
	var made map[ID]State
	if size > limit {
		_, made = j.buildOutput()
	} else if used+size > limit {
		// A tenth more than is needed, so that the next change does not prune again.
		freed, made = j.free(used + size - limit + limit/10)
	}
	_, _ = add(&c.usage, used-freed-counted)
	if used-freed+size <= limit {
		return true, nil
	}
	if rec != nil && size >= j.large() {
		if last, ok := made[rec.State.ID]; ok && last.SameContent(&rec.State) {
			return false, nil
		}
	}
	j.jammed, j.jamPurges = time.Now(), c.purges.Load()
	return false, full
}

// freeDisk prunes what may be pruned on a full disk, and reports whether there was anything.
func (j *Journal) freeDisk() bool {
	if j.cfg.MaxSize == 0 {
		return false
	}
	freed, _ := j.free(max(j.cfg.MaxSize/10, 2*wholeLimit))
	return freed > 0
}

// free prunes at least want bytes if it may: old sessions first, then build
// output. If it gets that far, it also returns the files that a sandbox made.
func (j *Journal) free(want int64) (freed int64, made map[ID]State) {
	unlock, err := Lock(j.ws)
	if err != nil {
		return 0, nil
	}
	defer unlock()
	for _, l := range j.logs() {
		if freed < want && time.Since(l.Modified) > protected {
			if size := l.measure(); j.drop(l) == nil {
				freed += size
			}
		}
	}
	if freed >= want {
		return freed, nil
	}
	output, made := j.buildOutput()
	for _, rec := range output {
		if size := diskSize(rec.Copy()); freed < want && os.Remove(rec.Copy()) == nil {
			freed += size
		}
	}
	return freed, made
}

// buildOutput returns the large copies, largest first, of files that a sandbox
// made and nobody else changed; and the last state of each such file.
func (j *Journal) buildOutput() (copies []*Record, made map[ID]State) {
	h, err := Load(j.ws)
	if err != nil {
		return nil, nil
	}
	made = map[ID]State{}
	making := map[uint64]bool{}
	for _, rec := range h.Records {
		switch rec.Op {
		case Create:
			making[rec.Seq] = rec.State.Mode == 0
		case After:
			if making[rec.Ref] {
				made[rec.State.ID] = rec.State
			}
		case Write, Attr, Remove, Replace:
			last, ok := made[rec.State.ID]
			if !ok || !last.SameContent(&rec.State) {
				delete(made, rec.State.ID)
				continue
			}
			making[rec.Seq] = true
			if rec.InTrash && rec.State.Size >= j.large() {
				copies = append(copies, rec)
			}
		}
	}
	slices.SortStableFunc(copies, func(a, b *Record) int { return cmp.Compare(b.State.Size, a.State.Size) })
	return copies, made
}
