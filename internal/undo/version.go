package undo

import (
	"bytes"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/journal"
)

var errLost = errors.New("its content is no longer in the trash")

// isCutShort reports whether a whole copy is shorter than its record says, as a power cut leaves
// one. Restoring it would put zeros in place of a good file.
func isCutShort(rec *journal.Record) bool {
	var st unix.Stat_t
	return unix.Lstat(rec.Copy(), &st) != nil || st.Size < rec.State.Size
}

// A version is the content that a regular file had at some time: a later whole
// copy, or else the file as it is now, with the ranges saved in between laid over it.
type version struct {
	size    int64           // -1: whatever the live file's is
	base    *journal.Record // nil: the live file
	live    opener          // nil if there is none
	patches []patch         // in the order in which to lay them
	lost    bool
}

type patch struct {
	of          *journal.Record
	off, length int64
}

// versionAt returns the content of f just before the record seq.
func (t *tree) versionAt(f *file, seq uint64) *version {
	v := &version{size: -1}
	var ranged *journal.Record
	for _, rec := range f.saves {
		if rec.Seq < seq {
			continue
		}
		if v.size < 0 {
			v.size = rec.State.Size
		}
		switch {
		case rec.InTrash && rec.Saved == journal.Whole:
			v.base, v.lost = rec, isCutShort(rec)
			return v
		case rec.InTrash:
			ranged = rec
			var patches []patch
			for _, span := range t.spans[rec.Seq] {
				off, length := span.Span()
				patches = append(patches, patch{rec, off, length})
			}
			v.patches = append(patches, v.patches...)
		case rec.Op != journal.Write && (t.restored[rec.Seq] || rec.Saved == journal.Nothing && rec.State.Links > 1):
			// The content went on living: it came back, or had another name.
		case rec.Saved == journal.Nothing && ranged != nil && ranged.Step == rec.Step:
			// The step opened it again, and went on adding to the same ranges.
		default:
			v.lost = true
			return v
		}
	}
	if p := f.livePath(); p != "" {
		v.live = t.live.opener(p)
	}
	v.lost = v.live == nil
	return v
}

func (v *version) openBase() (*os.File, error) {
	switch {
	case v.lost:
		return nil, errLost
	case v.base != nil:
		return openCopy(v.base)
	}
	return v.live()
}

// eachPatch calls lay with each saved range that lies within the version, and the file that holds it.
func (v *version) eachPatch(lay func(src int, off, length int64) error) error {
	for _, p := range v.patches {
		if p.off >= v.size {
			continue
		}
		src, err := openCopy(p.of)
		if err != nil {
			return err
		}
		if err := errors.Join(lay(int(src.Fd()), p.off, min(p.length, v.size-p.off)), src.Close()); err != nil {
			return err
		}
	}
	return nil
}

// copyTo writes the version into the empty file dst.
func (v *version) copyTo(dst int) error {
	base, err := v.openBase()
	if err != nil {
		return err
	}
	defer base.Close()
	if err := journal.CopyRange(dst, int(base.Fd()), 0, v.size); err != nil {
		return err
	}
	err = v.eachPatch(func(src int, off, length int64) error { return journal.CopyRange(dst, src, off, length) })
	return errors.Join(err, unix.Ftruncate(dst, v.size))
}

// writeTo streams the version.
func (v *version) writeTo(w io.Writer) error {
	base, err := v.openBase()
	if err != nil {
		return err
	}
	defer base.Close()
	if v.size < 0 || len(v.patches) == 0 && v.base != nil && v.base.State.Size == v.size {
		_, err := io.Copy(w, base)
		return err
	}
	buf := make([]byte, min(v.size, 8<<20))
	for at := int64(0); at < v.size; at += int64(len(buf)) {
		buf = buf[:min(int64(len(buf)), v.size-at)]
		n, err := base.ReadAt(buf, at)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		clear(buf[n:])
		err = v.eachPatch(func(src int, off, length int64) (err error) {
			if start, end := max(off, at), min(off+length, at+int64(len(buf))); start < end {
				_, err = unix.Pread(src, buf[start-at:end-at], start)
			}
			return err
		})
		if err == nil {
			_, err = w.Write(buf)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (v *version) bytes() ([]byte, error) {
	var buf bytes.Buffer
	err := v.writeTo(&buf)
	return buf.Bytes(), err
}

// equals reports whether the file that open gives starts with the version. The caller has compared sizes.
func (v *version) equals(open opener) bool {
	f, err := open()
	if err != nil {
		return false
	}
	defer f.Close()
	return v.writeTo(comparer{f}) == nil
}

// A comparer fails when what is written to it differs from what it reads.
type comparer struct{ r io.Reader }

func (c comparer) Write(p []byte) (int, error) {
	other := make([]byte, len(p))
	if _, err := io.ReadFull(c.r, other); err != nil || !bytes.Equal(p, other) {
		return 0, errors.New("different")
	}
	return len(p), nil
}
