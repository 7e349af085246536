package jail

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
)

// This file makes mount points. The private home and the workspace hold whatever an earlier sandbox put there,
// so each step of a path is opened on its own, and a symlink is followed only where no sandbox can have made it.

// attach mounts at target, making the mount point if needed.
func (t *tree) attach(mount int, target string) error {
	dir, err := t.folder(path.Dir(target))
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	at, err := t.entry(dir, target, isDir(mount))
	if err != nil {
		return err
	}
	defer unix.Close(at)
	return move(mount, at)
}

// folder opens a folder inside, making it and those above it if needed.
func (t *tree) folder(name string) (int, error) {
	fd, err := unix.Openat2(t.root, name, &unix.OpenHow{
		Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_SYMLINKS,
	})
	if err == nil || name == "/" {
		return fd, err
	}
	parent, err := t.folder(path.Dir(name))
	if err != nil {
		return -1, err
	}
	defer unix.Close(parent)
	return t.entry(parent, name, true)
}

// entry opens the last step of name, which is in dir, as a mount point for a folder or a file.
func (t *tree) entry(dir int, name string, wantDir bool) (int, error) {
	base, holder := path.Base(name), t.holder(name)
	for range 3 { // another sandbox with the same home may be doing the same
		fd, err := unix.Openat(dir, base, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if errors.Is(err, unix.ENOENT) && holder != Fuse {
			if wantDir {
				err = unix.Mkdirat(dir, base, 0o755)
			} else {
				err = unix.Mknodat(dir, base, unix.S_IFREG|0o644, 0)
			}
			if err == nil || errors.Is(err, unix.EEXIST) {
				continue
			}
		}
		if err != nil {
			return -1, err
		}
		kind := fileType(fd)
		// A file can be mounted on a symlink itself, as on an /etc/resolv.conf that leads nowhere inside.
		if (kind == unix.S_IFDIR) == wantDir && (kind != unix.S_IFLNK || holder != Home) {
			return fd, nil
		}
		unix.Close(fd)
		switch {
		case holder == Home:
			if err := moveAside(dir, base); err != nil {
				return -1, err
			}
		case kind == unix.S_IFLNK && (holder == ReadOnly || holder == System):
			return unix.Openat2(t.root, name, &unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
		default:
			return -1, hint.Errorf("move it away, or mount somewhere else", "%s is in the way of a mount in the sandbox", name)
		}
	}
	return -1, fmt.Errorf("%s keeps changing", name)
}

// holder returns the kind of the mount that name lies in.
func (t *tree) holder(name string) Kind {
	for _, m := range slices.Backward(t.placed) {
		if strings.HasPrefix(name, m.Target+"/") {
			return m.Kind
		}
	}
	return ReadOnly
}

func moveAside(dir int, name string) error {
	err := unix.Renameat2(dir, name, dir, fmt.Sprintf("%s.moved-%d", name, time.Now().UnixNano()), unix.RENAME_NOREPLACE)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// symlink makes a link, unless the name is taken. In the home, it replaces the link of an earlier session.
func (t *tree) symlink(to, name string) error {
	holder := t.holder(name)
	if holder == Writable || holder == Fuse {
		return nil // the host's own link shows there
	}
	dir, err := t.folder(path.Dir(name))
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	base, buf := path.Base(name), make([]byte, unix.PathMax)
	if n, err := unix.Readlinkat(dir, base, buf); err == nil && holder == Home && string(buf[:n]) != to {
		_ = unix.Unlinkat(dir, base, 0) // if it stays, so be it: a link grants nothing
	}
	if err := unix.Symlinkat(to, dir, base); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}

// statx returns what is known of a file without asking a FUSE server, which may not be up yet.
func statx(fd int) (st unix.Statx_t) {
	_ = unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &st) // then it has no type
	return st
}

func fileType(fd int) uint32 { return uint32(statx(fd).Mode) & unix.S_IFMT }

func isDir(fd int) bool { return fileType(fd) == unix.S_IFDIR }

// The rest wraps the kernel's mount API, in which a mount is a descriptor until it is moved into place.

func move(mount, at int) error {
	return unix.MoveMount(mount, "", at, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}

func restrict(mount int, attrs uint64) error {
	return unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: attrs})
}

// openSource refuses symlinks: the supervisor has resolved and checked the path, so one here was just planted.
func openSource(source string) (int, error) {
	return unix.Openat2(unix.AT_FDCWD, source, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
}

func cloneTree(source string) (int, error) {
	fd, err := openSource(source)
	if err != nil {
		return -1, err
	}
	defer unix.Close(fd)
	return unix.OpenTree(fd, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH|unix.AT_RECURSIVE)
}

func newFS(fstype string, attrs int, options ...string) (int, error) {
	fs, err := unix.Fsopen(fstype, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer unix.Close(fs)
	for _, option := range options {
		if key, value, ok := strings.Cut(option, "="); ok {
			err = cmp.Or(err, unix.FsconfigSetString(fs, key, value))
		} else {
			err = cmp.Or(err, unix.FsconfigSetFlag(fs, key))
		}
	}
	if err = cmp.Or(err, unix.FsconfigCreate(fs)); err != nil {
		return -1, err
	}
	return unix.Fsmount(fs, unix.FSMOUNT_CLOEXEC, attrs)
}

func sized(size int64, options ...string) []string {
	if size > 0 {
		return append(options, fmt.Sprintf("size=%d", size))
	}
	return options
}

// newFuse opens /dev/fuse here because the kernel wants it opened in the user namespace that mounts it. Init must
// not keep the device, so that the connection ends with the supervisor.
func newFuse() (mount, device int, err error) {
	if device, err = unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0); err != nil {
		return -1, -1, explainFuse(err)
	}
	mount, err = newFS("fuse", plain, "source=belay", "subtype=belay", fmt.Sprintf("fd=%d", device), "rootmode=40000",
		fmt.Sprintf("user_id=%d", os.Geteuid()), fmt.Sprintf("group_id=%d", os.Getegid()), "max_read=1048576")
	if err != nil {
		unix.Close(device)
		return -1, -1, hint.Errorf(askDoctor, "cannot mount the workspace with FUSE: %w", err)
	}
	return mount, device, nil
}
