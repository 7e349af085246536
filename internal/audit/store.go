package audit

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
)

// bounds limit the size of a workspace's log. A session keeps its first part as well as its latest, so that
// a flood of events cannot push out how the session began.
type bounds struct {
	part        int64 // bytes in one file
	latestParts int
	workspace   int64 // bytes in all; beyond this the oldest sessions go
	sessions    int
}

// store is a session's log on disk: files named START_SESSION_PART.jsonl, which sort in the order written.
type store struct {
	bounds
	dir, session, started string

	number int
	file   *appender
}

func logDir(ws *state.Workspace) string { return filepath.Join(ws.Dir, "log") }

func openStore(ws *state.Workspace, session string) (*store, error) {
	s := &store{
		bounds: bounds{part: 16 << 20, latestParts: 3, workspace: 256 << 20, sessions: 1000},
		dir:    logDir(ws), session: session, started: time.Now().UTC().Format("20060102T150405.000000Z"),
	}
	var err error
	s.file, err = openAppender(s.path(0))
	return s, err
}

func (s *store) path(number int) string {
	return filepath.Join(s.dir, fmt.Sprintf("%s_%s_%06d.jsonl", s.started, s.session, number))
}

// append writes whole lines, and reports whether an earlier part had to go to make room.
func (s *store) append(lines []byte) (dropped bool) {
	s.file.append(lines)
	if s.file.size < s.part {
		return false
	}
	next, err := openAppender(s.path(s.number + 1))
	if err != nil {
		return false // stay with this part, and try again after the next write
	}
	next.lost, next.err = s.file.lost, s.file.err
	_ = s.file.close()
	s.file = next
	s.number++
	old := s.number - s.latestParts
	dropped = old > 0 && os.Remove(s.path(old)) == nil
	s.prune()
	return dropped
}

func (s *store) close() error {
	// Pruning looks at every file, which a run that takes milliseconds should seldom pay for.
	if info, err := os.Stat(s.stamp()); err != nil || time.Since(info.ModTime()).Abs() > time.Minute {
		s.prune()
	}
	return s.file.close()
}

func (s *store) stamp() string { return filepath.Join(s.dir, ".pruned") }

// prune removes the oldest sessions that have ended. What it cannot do now, the next one tries again.
func (s *store) prune() {
	_ = os.WriteFile(s.stamp(), []byte("\n"), 0o600)
	parts, _ := listParts(s.dir)
	var size int64
	keep := map[string]bool{}
	for _, p := range slices.Backward(parts) {
		if _, decided := keep[p.session]; !decided {
			room := size < s.workspace && len(keep) < s.sessions
			keep[p.session] = room || p.session == s.session || control.Running(p.session)
		}
		if !keep[p.session] {
			_ = os.Remove(p.path)
		} else if info, err := os.Stat(p.path); err == nil {
			size += info.Size()
		}
	}
}

type part struct{ path, session string }

// listParts returns a workspace's log files, oldest session first.
func listParts(dir string) ([]part, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var parts []part
	for _, entry := range entries {
		if fields := strings.Split(entry.Name(), "_"); len(fields) == 3 && strings.HasSuffix(fields[2], ".jsonl") {
			parts = append(parts, part{filepath.Join(dir, entry.Name()), fields[1]})
		}
	}
	return parts, nil
}

// appender adds lines to a file. A failure does not stop the session: it is counted, and told at the end.
// A nil appender discards.
type appender struct {
	file *os.File
	size int64
	torn bool // the last write ended inside a line
	lost int
	err  error
}

// openAppender makes the file, and its folder if need be.
func openAppender(path string) (*appender, error) {
	const flags = os.O_WRONLY | os.O_CREATE | os.O_APPEND
	f, err := os.OpenFile(path, flags, 0o600)
	if errors.Is(err, fs.ErrNotExist) {
		if err = os.MkdirAll(filepath.Dir(path), 0o700); err == nil {
			f, err = os.OpenFile(path, flags, 0o600)
		}
	}
	if err != nil {
		return nil, err
	}
	return &appender{file: f}, nil
}

func (a *appender) append(lines []byte) {
	if a == nil {
		return
	}
	if a.torn {
		_, err := a.file.WriteString("\n")
		a.torn = err != nil
	}
	var n int
	if !a.torn {
		var err error
		n, err = a.file.Write(lines)
		a.torn, a.err = n > 0 && lines[n-1] != '\n', cmp.Or(a.err, err)
	}
	a.size += int64(n)
	a.lost += bytes.Count(lines[n:], []byte("\n"))
}

func (a *appender) close() error {
	if a == nil {
		return nil
	}
	err := a.file.Close()
	if a.lost > 0 {
		return hint.Errorf("make room on that disk", "the audit log lacks %s: %w", text.Count(a.lost, "event"), a.err)
	}
	return err
}
