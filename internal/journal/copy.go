package journal

import (
	"errors"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// FdPath returns a path that leads to exactly what fd refers to, whatever its name now.
func FdPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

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

// copyEntry saves a copy of the file at at, if rec calls for one.
func (r *Recorder) copyEntry(rec *Record, at At) error {
	if rec.Saved == Nothing {
		return nil
	}
	fd, err := unix.Openat(at.Dir, at.Name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if st, err := Stat(fd, ""); err != nil || st.ID != rec.State.ID {
		return refusal(errors.New("the host replaced it at the same moment"))
	}
	return r.copyFile(rec, fd)
}

// copyFile saves a whole copy of fd.
func (r *Recorder) copyFile(rec *Record, fd int) error {
	err := r.retry(func() error {
		return r.fill(rec, fd, unix.O_CREAT|unix.O_TRUNC, func(dst, src int) error {
			if !r.reflink(dst, src) {
				if err := CopyRange(dst, src, 0, rec.State.Size); err != nil {
					return err
				}
			}
			return SetTime(dst, rec.State.Mtime)
		})
	})
	if err != nil {
		return r.dropOnError(rec, refusal(err))
	}
	return nil
}

// startRanges makes the file that will take the ranges of rec. A reflink is as
// cheap and depends on no later version, so it is preferred if max_size allows.
func (r *Recorder) startRanges(rec *Record, fd int) error {
	if !r.noReflink.Load() && r.j.fits(rec.State.Size) {
		rec.Saved = Whole
		cloned := false
		err := r.fill(rec, fd, unix.O_CREAT|unix.O_TRUNC, func(dst, src int) error {
			if cloned = r.reflink(dst, src); !cloned {
				return errors.ErrUnsupported
			}
			return SetTime(dst, rec.State.Mtime)
		})
		if r.dropOnError(rec, err) == nil {
			_, _ = add(&r.log.counters.usage, rec.State.Size)
			return nil
		}
		rec.Saved = Ranges
	}
	if err := r.retry(func() error { return r.copyRange(rec, fd, 0, 0) }); err != nil {
		return refusal(err)
	}
	return nil
}

func (r *Recorder) copyRange(of *Record, fd int, off, length int64) error {
	return r.fill(of, fd, unix.O_CREAT, func(dst, src int) error { return CopyRange(dst, src, off, length) })
}

// fill calls do with the copy of rec open for writing, and fd open for reading.
func (r *Recorder) fill(rec *Record, fd, flags int, do func(dst, src int) error) error {
	src, err := Reopen(fd, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer unix.Close(src)
	dst, err := unix.Openat(r.log.trash, rec.copyName(), flags|unix.O_WRONLY|unix.O_NOFOLLOW|unix.O_CLOEXEC, rec.State.Mode&0o777|0o600)
	if err != nil {
		return err
	}
	return errors.Join(do(dst, src), unix.Close(dst))
}

func (r *Recorder) reflink(dst, src int) bool {
	if r.noReflink.Load() {
		return false
	}
	err := unix.IoctlFileClone(dst, src)
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EXDEV) || errors.Is(err, unix.ENOTTY) {
		r.noReflink.Store(true)
	}
	return err == nil
}

// dropOnError removes the copy made for a change that then failed.
func (r *Recorder) dropOnError(rec *Record, err error) error {
	if err != nil && rec.Saved != Nothing {
		_ = unix.Unlinkat(r.log.trash, rec.copyName(), 0)
	}
	return err
}

// leaveTrash handles a write to a file that was moved to the trash while open,
// by another session or by an undo. The trash gets a copy in its place, and the
// writer keeps a deleted file. It returns the number of links that fd then has.
func (r *Recorder) leaveTrash(fd int, now *State) (links uint32, err error) {
	name, err := os.Readlink(FdPath(fd))
	if err != nil || !strings.HasPrefix(name, r.trash+"/") {
		return now.Links, nil
	}
	if err := r.openTrash(); err != nil {
		return 0, err
	}
	spare := &Record{Path: name, Saved: Whole, State: *now}
	if err := r.number(spare); err != nil {
		return 0, err
	}
	if err := r.copyFile(spare, fd); err != nil {
		return 0, err
	}
	return now.Links - 1, unix.Renameat(r.log.trash, spare.copyName(), unix.AT_FDCWD, name)
}
