// Package control keeps the registry of running sessions and serves each
// one's control socket.
//
// Everything lives in one folder inside belay's state folder, which no sandbox
// can see. A record is alive for as long as its process holds a lock on it, so
// a crash or a reused pid never leaves a false entry. The package trusts
// whoever can read that folder.
package control

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
)

const (
	version      = 2 // of the record, and of every message: their fields go by position
	recordSuffix = ".json"
	socketSuffix = ".sock"

	seePs = "`belay ps` lists the running ones"
)

// Session describes one running `belay run`.
type Session struct {
	ID        string    `json:"id"`
	Name      string    `json:"name,omitempty"`
	Workspace string    `json:"workspace"`
	PID       int       `json:"pid"`
	Command   []string  `json:"command"`
	Started   time.Time `json:"started"`
}

// Label is what a person calls the session: its name, or else its id.
func (s Session) Label() string { return cmp.Or(s.Name, s.ID) }

// record is the stored form of a Session.
type record struct {
	V int `json:"v"`
	Session
	// Key opens every conversation. Without namespaces (--isolation minimal) a
	// sandbox may be able to connect to the socket, but cannot read this file.
	Key string `json:"key"`
}

// Sessions lists the running sessions, oldest first, and clears the records of
// those that died.
func Sessions() ([]Session, error) {
	reg, err := lockRegistry()
	if err != nil {
		return nil, err
	}
	defer reg.unlock()
	return reg.sessions()
}

// Find returns the running session with this name or id.
func Find(name string) (Session, error) {
	all, err := Sessions()
	s, ok := named(all, name)
	if err == nil && !ok {
		err = hint.Errorf(seePs, "no running session is called %q", name)
	}
	return s, err
}

func named(all []Session, name string) (Session, bool) {
	for _, s := range all {
		if name != "" && (s.ID == name || s.Name == name) {
			return s, true
		}
	}
	return Session{}, false
}

// Running reports whether the session with this id is alive.
func Running(id string) bool {
	dir, err := registryDir()
	return err == nil && held(filepath.Join(dir, id+recordSuffix))
}

// registry is the folder of records and sockets, locked. The lock keeps a sweep from taking a record that is still
// being made for a stale one.
type registry struct{ dir *os.File }

func registryDir() (string, error) {
	dir, err := state.Dir()
	return filepath.Join(dir, "running"), err
}

func lockRegistry() (reg registry, err error) {
	path, err := registryDir()
	if err == nil {
		err = os.MkdirAll(path, 0o700)
	}
	if err == nil {
		reg.dir, err = os.Open(path)
	}
	if err != nil {
		return reg, err
	}
	if err := state.Flock(reg.dir, unix.LOCK_EX); err != nil {
		reg.dir.Close()
		return reg, fmt.Errorf("lock %s: %w", reg.dir.Name(), err)
	}
	return reg, nil
}

// unlock releases the lock by name: a child between fork and exec shares the
// descriptor, and would keep the lock past a mere close.
func (r registry) unlock() {
	_ = state.Flock(r.dir, unix.LOCK_UN)
	r.dir.Close()
}

func (r registry) path(name string) string { return filepath.Join(r.dir.Name(), name) }

// claim makes a file that counts as alive until it is released or this process
// ends.
func (r registry) claim(name string, content []byte) (*os.File, error) {
	f, err := os.OpenFile(r.path(name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err = state.Flock(f, unix.LOCK_EX); err == nil {
		_, err = f.Write(content)
	}
	if err != nil {
		_ = release(f)
		return nil, err
	}
	return f, nil
}

func release(claimed *os.File) error {
	err := os.Remove(claimed.Name())
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return errors.Join(err, claimed.Close())
}

func (r registry) sessions() ([]Session, error) {
	names, err := r.dir.Readdirnames(-1)
	if err != nil {
		return nil, err
	}
	var all []Session
	for _, name := range names {
		owner := name
		if id, ok := strings.CutSuffix(name, socketSuffix); ok {
			owner = id + recordSuffix
		}
		if !held(r.path(owner)) {
			_ = os.Remove(r.path(name)) // whoever lists next tries again
		} else if strings.HasSuffix(name, recordSuffix) {
			if rec, err := readRecord(r.path(name)); err == nil {
				all = append(all, rec.Session)
			}
		}
	}
	slices.SortFunc(all, func(a, b Session) int {
		return cmp.Or(a.Started.Compare(b.Started), cmp.Compare(a.ID, b.ID))
	})
	return all, nil
}

func readRecord(path string) (record, error) {
	var rec record
	data, err := os.ReadFile(path)
	if err != nil {
		return rec, err
	}
	if err := json.Unmarshal(data, &rec); err != nil {
		return rec, fmt.Errorf("%s: %w", path, err)
	}
	return rec, nil
}

// held reports whether a live process has claimed the file. When that cannot
// be learnt (no descriptors left, say) it answers yes, so that a live record is
// never cleared.
func held(path string) bool {
	f, err := os.Open(path)
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist)
	}
	defer f.Close()
	return state.Flock(f, unix.LOCK_SH|unix.LOCK_NB) != nil
}
