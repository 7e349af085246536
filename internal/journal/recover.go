package journal

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"path"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/state"
)

// mark makes the marker of a running log, and holds a lock on it. A marker that
// nobody holds belongs to a log whose writer was killed.
func (s store) mark(name string) (*os.File, error) {
	for {
		f, err := os.OpenFile(s.path("running", name), os.O_RDONLY|os.O_CREATE, 0o600)
		if err != nil {
			return nil, err
		}
		if err := state.Flock(f, unix.LOCK_EX); err != nil {
			return nil, errors.Join(err, f.Close())
		}
		// Someone may have recovered it before it was locked.
		if st, err := Stat(int(f.Fd()), ""); err != nil || st.Links > 0 {
			return f, nil
		}
		_ = f.Close()
	}
}

func isRunning(marker string) bool {
	f, err := os.Open(marker)
	if err != nil {
		return false
	}
	defer f.Close()
	return state.Flock(f, unix.LOCK_SH|unix.LOCK_NB) != nil
}

// recover settles the logs of killed sessions. What fails is tried again by the next command, and only
// a shortage is an error.
func (s store) recover() error {
	running, short := list(s.path("running"))
	for _, name := range running {
		marker, err := os.Open(s.path("running", name))
		if err == nil && state.Flock(marker, unix.LOCK_EX|unix.LOCK_NB) == nil {
			if err = s.settleLog(name); err == nil {
				_ = os.Remove(marker.Name())
			}
		}
		_ = marker.Close() // also fit for nil
		short = cmp.Or(short, shortage(err))
	}
	return short
}

// settleLog finds out whether the last change in a log was made, and voids it if not.
func (s store) settleLog(name string) error {
	l := s.describe(name)
	if l == nil {
		return nil
	}
	if isOtherFormat(s.firstLine(l)) {
		return errors.ErrUnsupported // its marker stays, for a belay that knows what the lines mean
	}
	tail, torn, err := s.tail(l)
	if len(tail) == 0 {
		return err
	}
	last := tail[len(tail)-1]
	change := last.Seq
	if last.Op == Replace {
		change = last.Ref // its rename was never written
	} else if made, err := wasMade(l.Root, last); made || err != nil {
		return err
	}
	var line []byte
	if torn {
		line = []byte{'\n'}
	}
	// Nothing refers to a Void, so it needs no number of its own.
	line = (&Record{Op: Void, Seq: last.Seq, Time: time.Now().UnixNano(), Step: last.Step, Ref: change}).appendLine(line)
	f, err := os.OpenFile(s.logPath(name), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = f.Write(line)
	if err := errors.Join(err, f.Close(), os.Chtimes(f.Name(), time.Time{}, l.Modified)); err != nil {
		return err
	}
	for _, rec := range tail {
		if rec.Saved != Nothing && (rec.Seq == change || rec.Op == Replace && rec.Ref == change) && holds(l.Root, rec) {
			trashes, _ := s.trashes()
			for _, trash := range trashes {
				_ = os.Remove(filepath.Join(trash, name, rec.copyName()))
			}
		}
	}
	return nil
}

// wasMade reports whether the root shows that the change of rec happened.
func wasMade(root string, rec *Record) (bool, error) {
	switch rec.Op {
	case Remove, Rename, Swap:
		st, err := statBeneath(root, rec.Path)
		return err != nil || st.ID != rec.State.ID, shortage(err)
	case Create, Link, Restore:
		st, err := statBeneath(root, rec.Path)
		// A Create has a state if the file arrives by a rename from an excluded name.
		return !errors.Is(err, unix.ENOENT) && (rec.State.Mode == 0 || rec.Op == Restore || st.ID == rec.State.ID), shortage(err)
	}
	return true, nil
}

// holds reports whether the file that rec describes is still at its path.
func holds(root string, rec *Record) bool {
	st, err := statBeneath(root, rec.Path)
	return err == nil && st.ID == rec.State.ID
}

func statBeneath(root, p string) (State, error) {
	top, err := unix.Open(root, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return State{}, err
	}
	defer unix.Close(top)
	dir, err := OpenBeneath(top, path.Dir(p), unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return State{}, err
	}
	defer unix.Close(dir)
	return Stat(dir, path.Base(p))
}

func (s store) firstLine(l *Log) string {
	f, err := os.Open(s.logPath(l.name))
	if err != nil {
		return ""
	}
	defer f.Close()
	buf := make([]byte, 64)
	n, _ := f.Read(buf)
	line, _, _ := bytes.Cut(buf[:n], []byte{'\n'})
	return string(line)
}

// tail returns the last records of a log, and whether it ends within a line.
func (s store) tail(l *Log) (records []*Record, torn bool, err error) {
	f, err := os.Open(s.logPath(l.name))
	if err != nil {
		return nil, false, shortage(err)
	}
	defer f.Close()
	buf := make([]byte, min(l.size, 64<<10))
	n, _ := f.ReadAt(buf, l.size-int64(len(buf)))
	for line := range bytes.Lines(buf[:n]) {
		line, ended := bytes.CutSuffix(line, []byte{'\n'})
		if rec := new(Record); rec.parse(line, string(line)) == nil {
			records = append(records, rec)
		}
		torn = !ended
	}
	return records, torn, nil
}

// lastSeq returns the highest sequence number in use.
func (s store) lastSeq() int64 {
	var last uint64
	for _, l := range s.logs() {
		last = max(last, l.Number)
		tail, _, _ := s.tail(l)
		for _, rec := range tail {
			last = max(last, rec.Seq)
		}
	}
	return int64(last)
}
