package journal

import (
	"errors"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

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
	return refusal(r.retry(func() error {
		return r.copyWhole(rec, fd, func(dst, src int) error {
			if r.reflink(dst, src) == nil {
				return nil
			}
			return CopyRange(dst, src, 0, rec.State.Size)
		})
	}))
}

func (r *Recorder) copyWhole(rec *Record, fd int, transfer func(dst, src int) error) error {
	rec.Saved = Whole
	return r.dropOnError(rec, r.fill(rec, fd, unix.O_TRUNC, func(dst, src int) error {
		if err := transfer(dst, src); err != nil {
			return err
		}
		return SetTime(dst, rec.State.Mtime)
	}))
}

// startRanges makes the file that will take the ranges of rec. A reflink is as
// cheap and depends on no later version, so it is preferred if max_size allows.
func (r *Recorder) startRanges(rec *Record, fd int) error {
	if !r.noReflink.Load() && r.j.fits(rec.State.Size) && r.copyWhole(rec, fd, r.reflink) == nil {
		_, _ = add(&r.log.counters.usage, rec.State.Size)
		return nil
	}
	rec.Saved = Ranges
	return r.copyRange(rec, fd, 0, 0)
}

func (r *Recorder) copyRange(of *Record, fd int, off, length int64) error {
	return refusal(r.retry(func() error {
		return r.fill(of, fd, 0, func(dst, src int) error { return CopyRange(dst, src, off, length) })
	}))
}

// fill calls do with the copy of rec open for writing, and fd open for reading.
func (r *Recorder) fill(rec *Record, fd, flags int, do func(dst, src int) error) error {
	src, err := Reopen(fd, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer unix.Close(src)
	dst, err := unix.Openat(r.log.trash, rec.copyName(), flags|unix.O_CREAT|unix.O_WRONLY|unix.O_NOFOLLOW|unix.O_CLOEXEC, rec.State.Mode&0o777|0o600)
	if err != nil {
		return err
	}
	return errors.Join(do(dst, src), unix.Close(dst))
}

func (r *Recorder) reflink(dst, src int) error {
	if r.noReflink.Load() {
		return errors.ErrUnsupported
	}
	err := unix.IoctlFileClone(dst, src)
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EXDEV) || errors.Is(err, unix.ENOTTY) {
		r.noReflink.Store(true)
	}
	return err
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
	spare := &Record{Path: name, State: *now}
	if err := r.log.number(spare); err != nil {
		return 0, err
	}
	if err := r.copyFile(spare, fd); err != nil {
		return 0, err
	}
	return now.Links - 1, unix.Renameat(r.log.trash, spare.copyName(), unix.AT_FDCWD, name)
}
