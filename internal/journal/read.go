package journal

import (
	"bytes"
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
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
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
		if name, ok := strings.CutSuffix(file, ".log"); ok {
			if l := s.describe(name); l != nil {
				l.Trash = folders[name]
				logs = append(logs, l)
			}
		}
	}
	slices.SortFunc(logs, func(a, b *Log) int { return cmp.Compare(a.Number, b.Number) })
	return logs, nil
}

// describe learns what it can from a log's name, which no damage to its lines can affect.
func (s store) describe(name string) *Log {
	parts := strings.SplitN(name, ".", 3)
	number, err := strconv.ParseUint(parts[0], 10, 64)
	info, statErr := os.Stat(s.logPath(name))
	if len(parts) != 3 || err != nil || statErr != nil {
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
	var listing sync.WaitGroup
	var inTrash []uint64
	var listErr error
	listing.Go(func() {
		for _, l := range h.Logs {
			copies, err := list(l.Trash)
			listErr = cmp.Or(listErr, err)
			for _, name := range copies {
				number, _, _ := strings.Cut(name, "-")
				if seq, err := strconv.ParseUint(number, 10, 64); err == nil {
					inTrash = append(inTrash, seq)
				}
			}
		}
		slices.Sort(inTrash)
	})
	defer listing.Wait()
	for _, l := range h.Logs {
		if err := h.read(s.logPath(l.name), l); err != nil {
			return nil, err
		}
	}
	slices.SortStableFunc(h.Records, func(a, b *Record) int { return cmp.Compare(a.Seq, b.Seq) })
	void := map[uint64]bool{}
	for _, rec := range h.Records {
		if rec.Op == Void {
			void[rec.Ref] = true
		}
	}
	h.Records = slices.DeleteFunc(h.Records, func(rec *Record) bool {
		return rec.Op == Void || rec.Op == End || void[rec.Seq] || rec.Op == Replace && void[rec.Ref]
	})
	if listing.Wait(); listErr != nil {
		return nil, listErr
	}
	for _, rec := range h.Records {
		for len(inTrash) > 0 && inTrash[0] < rec.Seq {
			inTrash = inTrash[1:]
		}
		rec.InTrash = rec.Saved != Nothing && len(inTrash) > 0 && inTrash[0] == rec.Seq
	}
	return h, nil
}

func (h *History) read(file string, l *Log) error {
	f, err := os.Open(file)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // pruned just now
	}
	if err != nil {
		return err
	}
	defer f.Close()
	data := large[byte](int(l.size))
	n, err := io.ReadFull(f, data)
	if data = data[:n]; err != nil && !errors.Is(err, io.ErrUnexpectedEOF) && !errors.Is(err, io.EOF) {
		return err
	}
	// The records' strings share data, which nothing changes.
	all := unsafe.String(unsafe.SliceData(data), len(data))
	records := large[Record](bytes.Count(data, []byte{'\n'}) + 1)
	h.Records = slices.Grow(h.Records, len(records))
	offset, number := 0, 0
	for whole := range strings.Lines(all) {
		line := strings.TrimSuffix(whole, "\n")
		raw, rec := data[offset:offset+len(line)], &records[number]
		offset, number = offset+len(whole), number+1
		switch {
		case line == header || line == "":
		case number == 1 && isOtherFormat(line):
			return hint.Errorf("use the belay that wrote it, or a newer one", "%s has format %s, which this belay cannot read", text.Safe(file), line[len(headerPrefix):])
		case rec.parse(raw, line) == nil:
			rec.Log = l
			h.Records = append(h.Records, rec)
		case line != whole || !isRunning(filepath.Join(filepath.Dir(file), "running", l.name)):
			h.Damage = append(h.Damage, fmt.Sprintf("%s:%d: damaged line skipped; the change on it cannot be undone", text.Safe(file), number))
		}
	}
	return nil
}

// isOtherFormat reports whether line is the header of a log in a format that is not this one.
func isOtherFormat(line string) bool {
	version, isHeader := strings.CutPrefix(line, headerPrefix)
	return isHeader && line != header && version != "" && strings.Trim(version, "0123456789") == ""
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
