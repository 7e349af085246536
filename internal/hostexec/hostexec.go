// Package hostexec starts programs on the host, outside any sandbox. Nothing that a sandbox can write is
// trusted to say which program that is: not a PATH folder such as .venv/bin, nor a symlink that leads through one.
package hostexec

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
)

// Writable lists the host folders that a sandbox can write: the workspace, belay's state (the private homes
// are there) and any rw mounts. They must be free of symlinks.
type Writable []string

// Within reports whether path is dir or lies beneath it.
func Within(path, dir string) bool {
	rest, ok := strings.CutPrefix(path, dir)
	return ok && (rest == "" || rest[0] == '/' || dir == "/")
}

// Holds reports whether path, taken as written, lies in a writable folder.
func (w Writable) Holds(path string) bool {
	return slices.ContainsFunc(w, func(dir string) bool { return Within(path, dir) })
}

// Resolve follows the symlinks of an absolute path. It fails if the path does not exist, or if any step of
// the way lies in a writable folder.
func (w Writable) Resolve(path string) (string, bool) {
	if !filepath.IsAbs(path) {
		return "", false
	}
	if err := openDirectly(path); err == nil && !w.Holds(path) {
		return path, true
	} else if err == nil || errors.Is(err, unix.ENOENT) {
		return "", false
	}
	const maxLinks = 40
	real, rest := "/", strings.Split(path, "/")
	for links := 0; len(rest) > 0; {
		next := filepath.Join(real, rest[0])
		if rest = rest[1:]; next == real {
			continue
		}
		info, err := os.Lstat(next)
		if err != nil || w.Holds(next) {
			return "", false
		}
		if info.Mode()&os.ModeSymlink == 0 {
			real = next
			continue
		}
		target, err := os.Readlink(next)
		if links++; err != nil || links > maxLinks {
			return "", false
		}
		if filepath.IsAbs(target) {
			real = "/"
		}
		rest = append(strings.Split(target, "/"), rest...)
	}
	return real, true
}

// Real is filepath.EvalSymlinks, with fewer system calls.
func Real(path string) (string, error) {
	if openDirectly(path) == nil {
		return path, nil
	}
	return filepath.EvalSymlinks(path)
}

// openDirectly succeeds for a clean, absolute path that exists and has no symlink in it, as most do.
func openDirectly(path string) error {
	if !filepath.IsAbs(path) || path != filepath.Clean(path) {
		return unix.EINVAL
	}
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if err == nil {
		unix.Close(fd)
	}
	return err
}

// Path returns the folders of the host's PATH that exist and that no sandbox can influence.
func (w Writable) Path() []string {
	return slices.DeleteFunc(filepath.SplitList(os.Getenv("PATH")), func(dir string) bool {
		_, ok := w.Resolve(dir)
		return !ok
	})
}

// Look finds a program as a shell would, leaving out whatever a sandbox can influence.
func (w Writable) Look(name string) (string, error) {
	candidates := []string{name}
	if !strings.Contains(name, "/") {
		candidates = filepath.SplitList(os.Getenv("PATH"))
		for i, dir := range candidates {
			candidates[i] = filepath.Join(dir, name)
		}
	}
	for _, path := range candidates {
		if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Mode()&0o111 == 0 {
			continue
		}
		if _, ok := w.Resolve(path); ok {
			return path, nil
		}
	}
	return "", hint.Errorf("install it outside the workspace, in a folder on your PATH",
		"%s: %w (places that a sandbox can write do not count)", name, exec.ErrNotFound)
}

// Command prepares a program found by Look. It runs in the root folder, with Path as its PATH.
func (w Writable) Command(ctx context.Context, name string, args ...string) (*exec.Cmd, error) {
	path, err := w.Look(name)
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Dir = "/"
	cmd.Env = append(cmd.Environ(), "PATH="+strings.Join(w.Path(), ":"))
	return cmd, nil
}
