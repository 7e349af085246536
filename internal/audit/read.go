package audit

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
)

// blockSize is longer than any line that a Log writes.
const blockSize = 512 << 10

// Reader reads a workspace's log, and can follow it.
type Reader struct {
	// Damaged counts the lines that were skipped because they are torn, or of a newer format.
	Damaged int

	dir, session string
	offsets      map[string]int64
	events       []Event
}

// NewReader reads one session of a workspace, or all of them if session is empty.
func NewReader(ws *state.Workspace, session string) *Reader {
	return &Reader{dir: logDir(ws), session: session, offsets: map[string]int64{}}
}

// Read calls each with every event that was logged since the last call, and its line: session by session,
// oldest first. Both are only valid until each returns.
func (r *Reader) Read(each func(e *Event, line []byte)) error {
	parts, err := listParts(r.dir)
	if err != nil {
		return err
	}
	for _, p := range parts {
		if r.session != "" && p.session != r.session {
			continue
		}
		if err := r.readPart(p.path, each); err != nil && !errors.Is(err, fs.ErrNotExist) { // pruned meanwhile
			return err
		}
	}
	return nil
}

func (r *Reader) readPart(path string, each func(*Event, []byte)) error {
	info, err := os.Stat(path)
	if err != nil || info.Size() <= r.offsets[path] {
		return err
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	block := make([]byte, min(blockSize, info.Size()-r.offsets[path]))
	for {
		n, err := f.ReadAt(block, r.offsets[path])
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		whole := bytes.LastIndexByte(block[:n], '\n') + 1
		if whole == 0 && n < blockSize {
			return nil // an unfinished line is read again next time
		}
		whole = cmp.Or(whole, n)
		r.offsets[path] += int64(whole)
		r.deliver(slices.Collect(bytes.Lines(block[:whole])), each)
	}
}

// deliver decodes lines on several cores, and passes them on in order.
func (r *Reader) deliver(lines [][]byte, each func(*Event, []byte)) {
	const share = 256
	r.events = slices.Grow(r.events[:0], len(lines))[:len(lines)]
	decoded := make([]sync.WaitGroup, len(lines)/share+1)
	for start := 0; start < len(lines); start += share {
		decoded[start/share].Go(func() {
			for i := start; i < min(start+share, len(lines)); i++ {
				if !decode(lines[i], &r.events[i]) {
					r.events[i].V = 0
				}
			}
		})
	}
	for i, line := range lines {
		if decoded[i/share].Wait(); r.events[i].V == version {
			each(&r.events[i], line)
		} else {
			r.Damaged++
		}
	}
}

// Sessions returns the ids of the sessions in a workspace's log, oldest first.
func Sessions(ws *state.Workspace) ([]string, error) {
	parts, err := listParts(logDir(ws))
	ids := make([]string, len(parts))
	for i, p := range parts {
		ids[i] = p.session
	}
	return slices.Compact(ids), err
}

// FindSession returns the id of the session that the user means by "last", an id or the start of one, or
// the name of a running session.
func FindSession(ws *state.Workspace, name string) (string, error) {
	ids, err := Sessions(ws)
	if err != nil {
		return "", err
	}
	if s, err := control.Find(name); err == nil && slices.Contains(ids, s.ID) {
		return s.ID, nil
	}
	if name == "last" && len(ids) > 0 {
		return ids[len(ids)-1], nil
	}
	const fix = "`belay log` shows the sessions of this workspace; -C names another"
	switch ids = slices.DeleteFunc(ids, func(id string) bool { return !strings.HasPrefix(id, name) }); len(ids) {
	case 0:
		return "", hint.Errorf(fix, "the log has no session %q", name)
	case 1:
		return ids[0], nil
	}
	return "", hint.Errorf("type more of the id", "%d sessions start with %q", len(ids), name)
}

// CommandOf returns the command that a session began with, safe to print, or "" if the log does not have it.
func CommandOf(ws *state.Workspace, session string) (command string) {
	_ = NewReader(ws, session).Read(func(e *Event, _ []byte) {
		if e.Kind == Session && e.Op == OpStart {
			command = text.Safe(clip(e.Target, 60))
		}
	})
	return command
}
