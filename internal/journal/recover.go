package journal

import (
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/state"
)

// A marker is a file that a log's writer keeps locked, so one that nobody holds belongs to a writer that was
// killed. It holds the number of the last change that was made, mapped so as to cost no system call. The
// workspace could not tell that later: an undo or another session may have reversed the change.
type marker struct {
	*os.File
	made *atomic.Int64
}

func (s store) mark(name string) (m marker, err error) {
	for st := (State{}); st.Links == 0 && err == nil; { // someone may recover it before it is locked
		_ = m.Close()
		if m.File, err = os.OpenFile(s.path("running", name), os.O_RDWR|os.O_CREATE, 0o600); err != nil {
			return m, err
		}
		if err = state.Flock(m.File, unix.LOCK_EX); err == nil {
			st, err = Stat(int(m.Fd()), "")
		}
	}
	if err == nil {
		_, err = m.Write(make([]byte, 8))
	}
	if err == nil {
		m.made, err = mapped[atomic.Int64](m.File)
	}
	if err != nil {
		m.release()
	}
	return m, err
}

// confirm says that the change seq was made. If it cannot, recovery goes by the workspace.
func (m *marker) confirm(seq uint64) { _, _ = add(m.made, int64(seq)-m.made.Load()) }

// release does what the kernel does at a kill.
func (m *marker) release() {
	_ = errors.Join(unmap(m.made), m.Close())
	m.made = nil
}

func (s store) isRunning(l *Log) bool {
	f, err := os.Open(s.path("running", l.name))
	if err != nil {
		return false
	}
	defer f.Close()
	return state.Flock(f, unix.LOCK_SH|unix.LOCK_NB) != nil
}

// recover settles the logs of killed sessions. It needs no disk space. What fails is tried again by
// the next command, and only a shortage is an error.
func (s store) recover() error {
	running, short := list(s.path("running"))
	for _, name := range running {
		marker, err := os.Open(s.path("running", name))
		if err == nil && state.Flock(marker, unix.LOCK_EX|unix.LOCK_NB) == nil {
			var made uint64
			_ = binary.Read(marker, binary.NativeEndian, &made) // an empty marker confirms nothing
			if err = s.settleLog(name, made); err == nil {
				_ = os.Remove(marker.Name())
			}
		}
		_ = marker.Close() // also fit for nil
		short = cmp.Or(short, Shortage(err))
	}
	return short
}

// settleLog finds out whether the last change in a log was made, and cuts it off if not.
func (s store) settleLog(name string, confirmed uint64) error {
	l := s.describe(name + ".log")
	if l == nil {
		return nil
	}
	tail, err := s.tail(l)
	if len(tail) == 0 || tail[len(tail)-1].Seq == confirmed {
		return err
	}
	first := tail[len(tail)-1]
	if made, err := wasMade(l.Root, &first.Record); made || err != nil {
		return err
	}
	if i := len(tail) - 2; i >= 0 && tail[i].Op == Replace && tail[i].Ref == first.Seq {
		first = tail[i]
	}
	if err := os.Truncate(s.logPath(name), first.offset); err != nil {
		return err
	}
	if st, _ := StatBeneath(l.Root, first.Path); first.Saved != Nothing && st.ID == first.State.ID {
		trashes, _ := s.trashes()
		for _, trash := range trashes {
			_ = os.Remove(path.Join(trash, name, first.copyName()))
		}
	}
	return os.Chtimes(s.logPath(name), time.Time{}, l.Modified)
}

// wasMade reports whether the root shows that the change of rec, the last in its log, happened.
func wasMade(root string, rec *Record) (bool, error) {
	switch rec.Op {
	case Replace:
		return false, nil // its rename was never written
	case Remove, Rename, Swap:
		st, err := StatBeneath(root, rec.Path)
		return err != nil || st.ID != rec.State.ID, Shortage(err)
	case Create, Link, Restore:
		st, err := StatBeneath(root, rec.Path)
		// A Create has a state if the file arrives by a rename from an excluded name.
		return !errors.Is(err, unix.ENOENT) && (rec.State.Mode == 0 || rec.Op == Restore || st.ID == rec.State.ID), Shortage(err)
	}
	return true, nil
}

// A line is a record, and where in its log it starts.
type line struct {
	Record
	offset int64
}

// tail returns the last records of a log. It fails on another format, whose marker so stays for a belay that knows it.
func (s store) tail(l *Log) (lines []line, err error) {
	f, err := os.Open(s.logPath(l.name))
	if err != nil {
		return nil, Shortage(err)
	}
	defer f.Close()
	from := func(offset, length int64) string {
		data, _ := io.ReadAll(io.NewSectionReader(f, offset, length))
		return string(data)
	}
	if err := checkFormat(f.Name(), from(0, 64)); err != nil {
		return nil, err
	}
	offset := max(l.size-64<<10, 0)
	for text := range strings.Lines(from(offset, l.size)) {
		if next := (line{offset: offset}); next.parse(strings.TrimSuffix(text, "\n")) {
			lines = append(lines, next)
		}
		offset += int64(len(text))
	}
	return lines, nil
}

// lastSeq returns the highest sequence number in use.
func (s store) lastSeq() int64 {
	var last uint64
	for _, l := range s.logs() {
		last = max(last, l.Number)
		tail, _ := s.tail(l)
		for _, rec := range tail {
			last = max(last, rec.Seq)
		}
	}
	return int64(last)
}
