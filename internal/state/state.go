// Package state finds a workspace and the folder in which belay keeps what it knows about it. No sandbox can
// reach that folder, apart from the private homes in it, so its content is trusted.
package state

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/hostexec"
)

// Dir returns belay's state folder, free of symlinks, and makes it if needed.
func Dir() (string, error) {
	const fix = "set XDG_STATE_HOME to the absolute path of a folder that you can write"
	base := os.Getenv("XDG_STATE_HOME")
	if !filepath.IsAbs(base) {
		home := os.Getenv("HOME")
		if !filepath.IsAbs(home) {
			return "", hint.Errorf(fix, "no place for belay's state: HOME is not set")
		}
		base = filepath.Join(home, ".local/state")
	}
	dir := filepath.Join(base, "belay")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", hint.Errorf(fix, "cannot make belay's state folder: %w", err)
	}
	return hostexec.Real(dir)
}

// Find returns the workspace of a command started in cwd: the nearest folder upward, short of the home
// folder, that holds belay.yaml or .git, else cwd itself.
func Find(cwd string) (string, error) {
	cwd, err := Resolve(cwd)
	if err != nil {
		return "", err
	}
	home, _ := hostexec.Real(os.Getenv("HOME"))
	for dir := cwd; dir != home && dir != "/"; dir = filepath.Dir(dir) {
		for _, mark := range []string{"belay.yaml", ".git"} {
			if _, err := os.Lstat(filepath.Join(dir, mark)); err == nil {
				return dir, nil
			}
		}
	}
	return cwd, nil
}

// Resolve returns the absolute path of a workspace, free of symlinks.
func Resolve(dir string) (string, error) {
	abs, err := filepath.Abs(dir)
	if err == nil {
		abs, err = hostexec.Real(abs)
	}
	if err != nil {
		return "", hint.Errorf("name an existing folder with -C", "cannot open the workspace: %w", err)
	}
	return abs, nil
}

// NewSession returns a new session ID.
func NewSession() string {
	var id [4]byte
	_, _ = rand.Read(id[:])   // never fails
	id[0] = 0xa0 + id[0]%0x60 // starts with a letter, so that it is never taken for a step number
	return hex.EncodeToString(id[:])
}

// WriteFile replaces a file whole or not at all, with mode 0600.
func WriteFile(path string, data []byte) error {
	f, err := os.CreateTemp(filepath.Dir(path), ".new-*")
	if err != nil {
		return fmt.Errorf("saving %s: %w", path, err)
	}
	_, err = f.Write(data)
	if err = errors.Join(err, f.Close()); err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		_ = os.Remove(f.Name())
		return fmt.Errorf("saving %s: %w", path, err)
	}
	return nil
}
