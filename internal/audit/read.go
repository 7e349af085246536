package audit

import (
	"bufio"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
)

// maxLine is longer than any line that a Log writes.
const maxLine = 1 << 20

// Reader reads a workspace's log, and can follow it.
type Reader struct {
	// Damaged counts the lines that were skipped because they are torn, or of a newer format.
	Damaged int

	dir, session string
	offsets      map[string]int64
	lines        *bufio.Reader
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
	offset := r.offsets[path]
	if info, err := os.Stat(path); err != nil || info.Size() <= offset {
		return err
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if _, err := f.Seek(offset, io.SeekStart); err != nil {
		return err
	}
	if r.lines == nil {
		r.lines = bufio.NewReaderSize(nil, maxLine)
	}
	r.lines.Reset(f)
	defer func() { r.offsets[path] = offset }()
	var e Event
	for {
		line, err := r.lines.ReadSlice('\n')
		if errors.Is(err, io.EOF) {
			return nil // an unfinished line is read again next time
		} else if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
		offset += int64(len(line))
		if decode(line, &e) && e.V == version {
			each(&e, line)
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
