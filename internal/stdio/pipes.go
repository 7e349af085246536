package stdio

import (
	"errors"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// pipe returns our end of a new pipe, and makes the other the command's i'th stream.
func (s *Streams) pipe(i int) (*os.File, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, err
	}
	ours, theirs := ends[0], ends[1]
	if i == 0 {
		ours, theirs = theirs, ours
	}
	s.FDs[i], s.theirs = theirs, append(s.theirs, theirs)
	err := unix.SetNonblock(ours, true)
	return os.NewFile(uintptr(ours), "pipe"), err
}

func (s *Streams) connectInput(from io.Reader, file *os.File) error {
	to, err := s.pipe(0)
	if err != nil {
		return err
	}
	s.feed = func() {
		// It ends when the command stops reading, as with any pipe. An inherited file may well be unreadable.
		if _, err := io.Copy(to, from); file == nil {
			s.lose(0, err)
		}
		_ = to.Close()
	}
	s.unfeed = func() { _ = to.Close() }
	if file == nil {
		return nil
	}
	// Give back what the command did not read, for whoever reads the file next.
	start, err := file.Seek(0, io.SeekCurrent)
	if info, statErr := file.Stat(); err != nil || statErr != nil || !info.Mode().IsRegular() {
		return nil
	}
	kept, err := unix.FcntlInt(uintptr(s.FDs[0]), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	var fed int64
	var feeding sync.Mutex
	s.feed = func() {
		feeding.Lock()
		defer feeding.Unlock()
		fed, _ = io.Copy(to, io.NewSectionReader(file, start, 1<<62))
		_ = to.Close()
	}
	s.unfeed = func() {
		_ = to.Close()
		feeding.Lock()
		defer feeding.Unlock()
		unread, _ := unix.IoctlGetInt(kept, unix.TIOCINQ)
		_, _ = file.Seek(start+fed-int64(unread), io.SeekStart)
		unix.Close(kept)
	}
	return nil
}

func (s *Streams) connectOutput(i int, to io.Writer) error {
	from, err := s.pipe(i)
	if err == nil {
		if to == nil {
			to = io.Discard
		}
		s.copyOut(from, to, func(err error) { s.lose(i, err) })
	}
	return err
}

// copyOut passes output on until Close, and then what was still waiting.
func (s *Streams) copyOut(from *os.File, to io.Writer, failed func(error)) {
	s.outputs = append(s.outputs, from)
	s.copying.Add(1)
	go func() {
		defer from.Close() // if the reader went away, the command now gets SIGPIPE
		buf := make([]byte, 32<<10)
		pass := func(n int) error {
			if s.meter != nil {
				n = s.meter(n)
			}
			_, err := to.Write(buf[:n])
			failed(err)
			return err
		}
		var err error
		for err == nil {
			var n int
			if n, err = from.Read(buf); n > 0 {
				err = pass(n)
			}
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			s.copying.Done()
			return
		}
		// Bounded by the largest pipe, in case a process in the background is still writing.
		for left := 1 << 20; left > 0; {
			n, _ := syscall.Read(descriptor(from), buf)
			if left -= n; n <= 0 || pass(n) != nil {
				break
			}
		}
		s.copying.Done()
		// Such a process would die of SIGPIPE if nobody read.
		_ = from.SetReadDeadline(time.Time{})
		_, _ = io.Copy(io.Discard, from)
	}()
}
