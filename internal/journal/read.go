package journal

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
)

// A Log holds up to an hour of one session's changes to one root.
type Log struct {
	Number   uint64
	Session  string
	Root     string    // absolute
	Trash    string    // the folder of its copies; empty if it has none
	Modified time.Time // within a second of the session's last write
	name     string
	size     int64
}

// History is all that a workspace's journal holds.
type History struct {
	Logs    []*Log
	Records []*Record // in the order of their sequence numbers, without the void ones
	Damage  []string  // one line of text for each line that could not be read
}

func (s store) logPath(name string) string { return s.path(name + ".log") }

// logs is listLogs, for where missing some does no harm.
func (s store) logs() []*Log {
	logs, _ := s.listLogs()
	return logs
}

// listLogs lists the logs, oldest first, and reads none.
func (s store) listLogs() ([]*Log, error) {
	folders := map[string]string{}
	trashes, err := s.trashes()
	for _, trash := range trashes {
		content, listErr := list(trash)
		for _, name := range content {
			folders[name] = filepath.Join(trash, name)
		}
		err = cmp.Or(err, listErr)
	}
	files, listErr := list(s.path())
	if err = cmp.Or(err, listErr); err != nil {
		return nil, err
	}
	var logs []*Log
	for _, file := range files {
		if l := s.describe(file); l != nil {
			l.Trash, logs = folders[l.name], append(logs, l)
		}
	}
	slices.SortFunc(logs, func(a, b *Log) int { return cmp.Compare(a.Number, b.Number) })
	return logs, nil
}

// describe learns what it can from a log's name, which no damage to its lines can affect.
// It returns nil for any other file.
func (s store) describe(file string) *Log {
	name, isLog := strings.CutSuffix(file, ".log")
	parts := strings.SplitN(name, ".", 3)
	number, err := strconv.ParseUint(parts[0], 10, 64)
	if !isLog || len(parts) != 3 || err != nil {
		return nil
	}
	info, err := os.Stat(s.path(file))
	if err != nil {
		return nil
	}
	l := &Log{Number: number, Session: parts[2], Root: s.ws.Root, Modified: info.ModTime(), name: name, size: info.Size()}
	if parts[1] != workspaceRoot {
		if l.Root, err = os.Readlink(s.path("roots", parts[1])); err != nil {
			return nil
		}
	}
	return l
}

// Load reads the whole journal, after settling what any crashed session left in doubt.
func Load(ws *state.Workspace) (*History, error) {
	s := store{ws}
	if err := s.recover(); err != nil {
		return nil, err
	}
	logs, err := s.listLogs()
	if err != nil {
		return nil, err
	}
	h := &History{Logs: logs}

	// Listing the trash takes about as long as parsing, so the two overlap.
	var copies []uint64
	listed := make(chan error, 1)
	go func() {
		var err error
		copies, err = listCopies(logs)
		listed <- err
	}()
	for _, l := range logs {
		if err := h.read(s, l); err != nil {
			return nil, err
		}
	}
	slices.SortFunc(h.Records, func(a, b *Record) int { return cmp.Compare(a.Seq, b.Seq) })
	if err := <-listed; err != nil {
		return nil, err
	}
	for _, rec := range h.Records {
		for len(copies) > 0 && copies[0] < rec.Seq {
			copies = copies[1:]
		}
		rec.InTrash = rec.Saved != Nothing && len(copies) > 0 && copies[0] == rec.Seq
	}
	return h, nil
}

// listCopies returns the numbers of the records whose copies are in the trash, in order.
func listCopies(logs []*Log) (copies []uint64, err error) {
	for _, l := range logs {
		names, err := list(l.Trash)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			number, _, _ := strings.Cut(name, "-")
			if seq, err := strconv.ParseUint(number, 10, 64); err == nil {
				copies = append(copies, seq)
			}
		}
	}
	slices.Sort(copies)
	return copies, nil
}

// read adds the records of one log.
func (h *History) read(s store, l *Log) error {
	f, err := os.Open(s.logPath(l.name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil // pruned just now
	}
	if err != nil {
		return err
	}
	defer f.Close()
	data := large[byte](int(l.size))
	n, err := f.ReadAt(data, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	all := unsafe.String(unsafe.SliceData(data), n) // the records' strings share data, which nothing changes
	if err := checkFormat(f.Name(), all); err != nil {
		return err
	}
	records := large[Record](strings.Count(all, "\n") + 1)
	kept, void, number := make([]*Record, 0, len(records)), map[uint64]bool{}, 0
	for whole := range strings.Lines(all) {
		line, ended := strings.CutSuffix(whole, "\n")
		rec := &records[number]
		switch number++; {
		case line == header || line == "":
		case !rec.parse(line):
			if ended || !s.isRunning(l) {
				h.Damage = append(h.Damage, fmt.Sprintf("%s:%d: damaged line skipped; the change on it cannot be undone", text.Safe(f.Name()), number))
			}
		case rec.Op == Void:
			void[rec.Ref] = true
		case rec.Op != End:
			rec.Log, kept = l, append(kept, rec)
		}
	}
	h.Records = append(h.Records, slices.DeleteFunc(kept, func(rec *Record) bool { return void[rec.Seq] || rec.Op == Replace && void[rec.Ref] })...)
	return nil
}

// large makes a slice, on huge pages if it can. Page faults are otherwise a quarter of the time to load a long log.
func large[T any](n int) []T {
	s := make([]T, n)
	if size := n * int(unsafe.Sizeof(s[0])); size > 4<<20 {
		_ = unix.Madvise(unsafe.Slice((*byte)(unsafe.Pointer(&s[0])), size), unix.MADV_HUGEPAGE)
	}
	return s
}

// IsCurrent reports whether no log has been added, written or pruned since h was loaded.
func (h *History) IsCurrent(ws *state.Workspace) bool {
	return slices.EqualFunc(h.Logs, store{ws}.logs(), func(a, b *Log) bool { return a.name == b.name && a.size == b.size })
}
