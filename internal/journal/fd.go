package journal

import (
	"errors"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// FdPath returns a path that leads to exactly what fd refers to, whatever its name now.
func FdPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// OpenBeneath opens a path below the folder dir, and follows no symlink at all.
func OpenBeneath(dir int, path string, flags int) (int, error) {
	how := unix.OpenHow{Flags: uint64(flags | unix.O_CLOEXEC), Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS}
	return unix.Openat2(dir, path, &how)
}

// Stat describes name in dir without following it, or dir itself if name is empty.
func Stat(dir int, name string) (State, error) {
	var x unix.Statx_t
	err := unix.Statx(dir, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &x)
	if err != nil {
		return State{}, err
	}
	nanos := func(t unix.StatxTimestamp) int64 { return t.Sec*1e9 + int64(t.Nsec) }
	s := State{
		ID:   ID{x.Ino, nanos(x.Btime)},
		Size: int64(x.Size), Mtime: nanos(x.Mtime), Ctime: nanos(x.Ctime),
		Mode: uint32(x.Mode), Links: x.Nlink, UID: x.Uid, GID: x.Gid,
	}
	if s.Type() == unix.S_IFLNK {
		buf := make([]byte, unix.PathMax)
		n, err := unix.Readlinkat(dir, name, buf)
		if err != nil {
			return State{}, err
		}
		s.Target = string(buf[:n])
	}
	return s, nil
}

// Reopen opens the regular file fd again with other flags. If its owner lacks
// the permission, the owner gets it for the moment of the open.
func Reopen(fd, flags int) (int, error) {
	opened, err := unix.Open(FdPath(fd), flags|unix.O_CLOEXEC, 0)
	if !errors.Is(err, unix.EACCES) {
		return opened, err
	}
	st, statErr := Stat(fd, "")
	if statErr != nil || unix.Chmod(FdPath(fd), st.Mode&0o7777|0o600) != nil {
		return -1, err
	}
	defer func() { _ = unix.Chmod(FdPath(fd), st.Mode&0o7777) }()
	return unix.Open(FdPath(fd), flags|unix.O_CLOEXEC, 0)
}

// SetTime sets the modification time of fd, which may be an O_PATH descriptor of anything.
func SetTime(fd int, nanos int64) error {
	return unix.UtimesNano(FdPath(fd), []unix.Timespec{{Nsec: unix.UTIME_OMIT}, unix.NsecToTimespec(nanos)})
}

// CopyRange makes length bytes at off in dst equal to those in src, or as many
// as src has. Holes stay holes: a sparse file may be far larger than the disk.
func CopyRange(dst, src int, off, length int64) error {
	if length <= chunk || unix.Fallocate(dst, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, off, length) != nil {
		return copyData(dst, src, off, length)
	}
	size, err := unix.Seek(src, 0, unix.SEEK_END)
	end := min(off+length, size)
	for err == nil && off < end {
		var start int64
		if start, err = unix.Seek(src, off, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) || start >= end {
			return copyData(dst, src, end-1, 1) // gives dst its length
		}
		if err == nil {
			off, err = unix.Seek(src, start, unix.SEEK_HOLE)
		}
		if err == nil {
			err = copyData(dst, src, start, min(off, end)-start)
		}
	}
	return err
}

// copyData lets the kernel share the blocks, where the filesystem has reflinks.
func copyData(dst, src int, off, length int64) error {
	end := off + length
	for to := off; off < end; {
		n, err := unix.CopyFileRange(src, &off, dst, &to, int(min(end-off, 1<<30)), 0)
		if err != nil || n == 0 {
			break // across filesystems, for one; the loop below meets any real error again
		}
	}
	buf := make([]byte, min(end-off, 1<<20))
	for off < end {
		n, err := unix.Pread(src, buf[:min(end-off, int64(len(buf)))], off)
		if err != nil || n == 0 {
			return err
		}
		if n, err = unix.Pwrite(dst, buf[:n], off); err != nil {
			return err
		}
		off += int64(n)
	}
	return nil
}

// list lists a folder, unsorted. One that cannot be read counts as empty, unless that is for a shortage.
func list(dir string) ([]string, error) {
	f, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, Shortage(err)
	}
	defer f.Close()
	all, err := f.Readdirnames(-1)
	return all, Shortage(err)
}

// names is list, for where missing some does no harm.
func names(dir string) []string {
	all, _ := list(dir)
	return all
}

// Shortage passes on only an error that says nothing of the file, and so must not be taken for its absence.
func Shortage(err error) error {
	if errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM) {
		return err
	}
	return nil
}

// Handle returns an O_PATH descriptor of the entry p beneath the folder root, and follows no symlink there.
func Handle(root, p string) (int, error) {
	top, err := unix.Open(root, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer unix.Close(top)
	return OpenBeneath(top, p, unix.O_PATH|unix.O_NOFOLLOW)
}

// StatBeneath is Stat of a Handle.
func StatBeneath(root, p string) (State, error) {
	fd, err := Handle(root, p)
	if err != nil {
		return State{}, err
	}
	defer unix.Close(fd)
	return Stat(fd, "")
}
