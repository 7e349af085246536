// Package furnish puts things in a sandbox's private home: copies of the user's instructions and settings, files
// that a preset makes, and the logins that workspaces share. Nothing goes back to the user's own home.
//
// A sandbox may have written anything in the private home, and may be doing so now. Every path in it is therefore
// opened without following a symlink, and files are replaced, never written in place.
package furnish

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const maxFile = 8 << 20

// A home is the host path of a folder whose content is not trusted.
type home string

func (h home) open(name string, flags int) (*os.File, error) {
	path := filepath.Join(string(h), name)
	root, err := unix.Open(string(h), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(root)
	fd, err := unix.Openat2(root, name, &unix.OpenHow{Flags: uint64(flags | unix.O_CLOEXEC), Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// folder opens a folder, making it and those above it. A symlink or a file in the way is moved aside.
func (h home) folder(name string) (*os.File, error) {
	dir, err := h.open(name, unix.O_PATH|unix.O_DIRECTORY)
	if err == nil || name == "." {
		return dir, err
	}
	parent, err := h.folder(filepath.Dir(name))
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	fd, base := int(parent.Fd()), filepath.Base(name)
	var st unix.Stat_t
	if unix.Fstatat(fd, base, &st, unix.AT_SYMLINK_NOFOLLOW) == nil && st.Mode&unix.S_IFMT != unix.S_IFDIR {
		_ = unix.Renameat(fd, base, fd, base+".moved-"+rand.Text()[:8])
	}
	_ = unix.Mkdirat(fd, base, 0o700) // opening it tells whether all this worked
	return h.open(name, unix.O_PATH|unix.O_DIRECTORY)
}

func (h home) has(name string) bool {
	fd, err := unix.Openat2(unix.AT_FDCWD, string(h)+"/"+name, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	return err == nil && unix.Close(fd) == nil
}

// read returns a regular file and when it was written, which a sandbox can put back but not forward.
func (h home) read(name string) ([]byte, time.Time, error) {
	f, err := h.open(name, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY)
	if err != nil {
		return nil, time.Time{}, err
	}
	defer f.Close()
	var st unix.Stat_t
	if unix.Fstat(int(f.Fd()), &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFREG || st.Size > maxFile {
		return nil, time.Time{}, fmt.Errorf("%s is not a regular file of at most 8 MiB", f.Name())
	}
	written, changed := time.Unix(st.Mtim.Unix()), time.Unix(st.Ctim.Unix())
	if written.After(changed) {
		written = changed
	}
	data, err := io.ReadAll(io.LimitReader(f, maxFile))
	return data, written, err
}

// write replaces a file whole. A zero time stands for now.
func (h home) write(name string, data []byte, mode fs.FileMode, written time.Time) error {
	dir, err := h.folder(filepath.Dir(name))
	if err != nil {
		return err
	}
	defer dir.Close()
	at, temp := int(dir.Fd()), ".belay-"+rand.Text()
	fd, err := unix.Openat(at, temp, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, uint32(mode))
	if err == nil {
		f := os.NewFile(uintptr(fd), name)
		_, err = f.Write(data)
		if err = errors.Join(err, f.Close()); err == nil && !written.IsZero() {
			t := unix.NsecToTimespec(written.UnixNano())
			err = unix.UtimesNanoAt(at, temp, []unix.Timespec{t, t}, unix.AT_SYMLINK_NOFOLLOW)
		}
	}
	if err == nil {
		err = unix.Renameat(at, temp, at, filepath.Base(name))
	}
	if err != nil {
		_ = unix.Unlinkat(at, temp, 0)
		return &fs.PathError{Op: "write", Path: filepath.Join(string(h), name), Err: err}
	}
	return nil
}

// remove deletes a file if it can.
func (h home) remove(name string) {
	if dir, err := h.open(filepath.Dir(name), unix.O_PATH|unix.O_DIRECTORY); err == nil {
		_ = unix.Unlinkat(int(dir.Fd()), filepath.Base(name), 0)
		dir.Close()
	}
}
