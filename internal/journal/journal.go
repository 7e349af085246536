// Package journal makes changes to a workspace so that they can be taken back.
// It writes down what is about to happen, saves what would be lost, and only
// then acts; if it cannot save, it refuses.
//
// It trusts belay's state folder and the descriptors that it is given. It does
// not trust the workspace, and judges no permission: its callers have.
package journal

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/state"
)

// Config holds a session's soft_delete settings.
type Config struct {
	Session   string
	TrashPath string                           // absolute; empty for the default
	Keep      time.Duration                    // 0: for ever
	MaxSize   int64                            // 0: no limit, and nothing is pruned to make room
	Keeps     func(path string, dir bool) bool // false for what is excluded; nil keeps all
	Notice    func(line string)                // optional
}

// A Journal is one session's access to a workspace's history. Several may be
// open on a workspace, in any processes.
type Journal struct {
	store
	cfg Config

	mu        sync.Mutex
	recorders []*Recorder
	counters  atomic.Pointer[counters]

	room      sync.Mutex // held while making room
	jammed    time.Time  // when that last failed
	jamPurges int64
}

// Open touches no file: a session that changes nothing leaves nothing.
func Open(ws *state.Workspace, cfg Config) *Journal {
	return &Journal{store: store{ws}, cfg: cfg}
}

// Close ends the session's logs. Its recorders refuse all changes from then on.
func (j *Journal) Close() error {
	j.mu.Lock()
	recorders := j.recorders
	j.recorders = nil
	j.mu.Unlock()
	for _, r := range recorders {
		r.close()
	}
	j.room.Lock()
	defer j.room.Unlock()
	return unmap(j.counters.Swap(nil))
}

// shared maps the workspace's counters, at the session's first change.
func (j *Journal) shared() (*counters, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if c := j.counters.Load(); c != nil {
		return c, nil
	}
	for _, dir := range []string{"running", "roots", "trashes"} {
		if err := os.MkdirAll(j.path(dir), 0o700); err != nil {
			return nil, err
		}
	}
	// What a killed session left in doubt is judged by the files, so before this one changes them.
	if err := j.recover(); err != nil {
		return nil, err
	}
	c, err := j.openCounters()
	j.counters.Store(c)
	return c, err
}

// A SaveError says that a change was refused because the earlier state could
// not be saved. Nothing was changed.
type SaveError struct {
	Errno unix.Errno // for the program that asked: ENOSPC or EIO
	Hint  string
	cause error
}

func (e *SaveError) Error() string { return "cannot save it for undo: " + e.cause.Error() }

func isFull(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }

// refusal turns a failure to save into a *SaveError, and nil into nil.
func refusal(err error) error {
	switch _, already := errors.AsType[*SaveError](err); {
	case already || err == nil:
		return err
	case isFull(err):
		return &SaveError{unix.ENOSPC, "outside the sandbox, free some disk space or run `belay trash purge`", errors.New("the disk is full")}
	}
	return &SaveError{unix.EIO, "fix that outside the sandbox, or list the path in filesystem.soft_delete.exclude", err}
}

// store names the files of a workspace's journal.
type store struct{ ws *state.Workspace }

func (s store) path(elem ...string) string {
	return filepath.Join(s.ws.Dir, "journal", filepath.Join(elem...))
}

// Lock keeps other undos, restores and prunings of the workspace waiting until
// unlock is called. It needs no disk space, and does not hold up recording.
func Lock(ws *state.Workspace) (unlock func(), err error) { return lock(ws, unix.LOCK_EX) }

// TryLock is Lock, but fails instead of waiting.
func TryLock(ws *state.Workspace) (unlock func(), err error) {
	return lock(ws, unix.LOCK_EX|unix.LOCK_NB)
}

func lock(ws *state.Workspace, how int) (unlock func(), err error) {
	dir, err := os.Open(store{ws}.path())
	if err != nil {
		return nil, err
	}
	if err := state.Flock(dir, how); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	// A child that is between fork and exec shares the descriptor, and would keep the lock past Close.
	return func() { _ = errors.Join(state.Flock(dir, unix.LOCK_UN), dir.Close()) }, nil
}
