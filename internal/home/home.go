// Package home keeps the folders that sandboxes use as $HOME. A sandbox writes what it likes in them, so nothing
// here trusts their content or follows a symlink in them.
package home

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/state"
)

// ErrInUse is returned for a home that a running sandbox has.
var ErrInUse = errors.New("a running sandbox is using it")

// OfWorkspace returns the path of the home that is kept for one workspace.
func OfWorkspace(ws *state.Workspace) string { return filepath.Join(ws.Dir, "home") }

// Shared returns the path of a named home.
func Shared(stateDir, name string) string { return filepath.Join(stateDir, "homes", name) }

// Scratch returns the path of a folder that lasts for one session.
func Scratch(stateDir, session string) string { return filepath.Join(stateDir, "scratch", session) }

// Use makes a home if needed, and keeps Remove away from it until the result is closed or the process ends.
func Use(dir string) (*os.File, error) {
	for {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, fmt.Errorf("cannot make the sandbox's home: %w", err)
		}
		f, err := lock(dir, unix.LOCK_SH)
		if errors.Is(err, fs.ErrNotExist) {
			continue // removed while we waited
		}
		return f, err
	}
}

func lock(dir string, how int) (*os.File, error) {
	f, err := os.Open(dir)
	if errors.Is(err, fs.ErrPermission) && os.Chmod(dir, 0o700) == nil { // the sandbox ran chmod on it
		f, err = os.Open(dir)
	}
	if err != nil {
		return nil, err
	}
	var st unix.Stat_t
	err = state.Flock(f, how)
	if err == nil && (unix.Fstat(int(f.Fd()), &st) != nil || st.Nlink == 0) {
		err = fs.ErrNotExist
	}
	if errors.Is(err, unix.EWOULDBLOCK) {
		err = ErrInUse
	}
	if err != nil {
		f.Close()
		return nil, fmt.Errorf("%s: %w", dir, err)
	}
	return f, nil
}

// Remove deletes a home and returns how many bytes it held. It fails with fs.ErrNotExist or ErrInUse.
func Remove(dir string) (int64, error) {
	held, err := lock(dir, unix.LOCK_EX|unix.LOCK_NB)
	if err != nil {
		return 0, err
	}
	defer held.Close()
	var size int64
	// Go's module cache, for one, is made of read-only folders. With no sandbox in it, the tree holds still.
	_ = filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() {
			_ = os.Chmod(path, 0o700) // RemoveAll reports what remains
		} else if info, err := os.Lstat(path); err == nil {
			size += info.Size()
		}
		return nil
	})
	return size, os.RemoveAll(dir)
}

// Scratches returns every session's folder, whether it is running or was killed before it could clean up.
func Scratches(stateDir string) []string {
	entries, _ := os.ReadDir(Scratch(stateDir, "")) // none, if it is missing
	dirs := make([]string, len(entries))
	for i, e := range entries {
		dirs[i] = Scratch(stateDir, e.Name())
	}
	return dirs
}
