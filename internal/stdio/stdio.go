// Package stdio connects a command's three streams to the caller's. It does not trust the command with anything that
// leads back to the host: a terminal is replaced by one of the sandbox's own (input can be injected into a terminal),
// and a file by a pipe (through /proc/self/fd it could be reopened for writing). Pipes and sockets pass as they are,
// and /dev/null becomes the sandbox's own, since programs such as rg act differently on a pipe.
package stdio

import (
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Config describes the caller's side. A nil stream is /dev/null.
type Config struct {
	In       io.Reader
	Out, Err io.Writer

	// Terminal makes a pseudo-terminal inside the sandbox.
	Terminal func() (master, slave int, err error)
	// Null opens the sandbox's /dev/null.
	Null func() (int, error)
	// Caller is the process whose streams these are, if it is not this one.
	Caller int
	// Meter, if set, is told of all output before it is passed on, and returns how much of it may be.
	Meter func(n int) int
}

// Streams is a connection made by Connect.
type Streams struct {
	FDs      [3]int // for the command
	Terminal int    // the first of them that is a terminal, or -1

	meter   func(int) int
	tty     *terminal
	theirs  []int // the descriptors in FDs that were made here
	outputs []*os.File
	copying sync.WaitGroup
	feed    func()
	unfeed  func()
	lost    atomic.Pointer[error] // the first failure that the command cannot have noticed
}

// Connect prepares the streams. Call Started once the command has them, and Close in any case.
func Connect(c Config) (*Streams, error) {
	s := &Streams{Terminal: -1, meter: c.Meter}
	inFile, _ := c.In.(*os.File)
	outFile, _ := c.Out.(*os.File)
	errFile, _ := c.Err.(*os.File)
	absent := [...]bool{c.In == nil, c.Out == nil, c.Err == nil}
	for i, f := range []*os.File{inFile, outFile, errFile} {
		var err error
		switch kind := kindOf(f); {
		case kind == kindFolder:
			err = errors.New("it is a folder, through which the host could be reached")
		case kind == kindTerminal:
			err = s.connectTerminal(i, f, c)
		case (kind == kindNull || absent[i]) && (i == 0 || c.Meter == nil):
			if s.FDs[i], err = c.Null(); err == nil {
				s.theirs = append(s.theirs, s.FDs[i])
			}
		case kind == kindPipe && (i == 0 || c.Meter == nil):
			s.FDs[i] = descriptor(f)
		case i == 0:
			err = s.connectInput(c.In, inFile)
		case i == 1:
			err = s.connectOutput(1, c.Out)
		case same(c.Out, c.Err):
			s.FDs[2] = s.FDs[1] // one pipe keeps the two in order
		default:
			err = s.connectOutput(2, c.Err)
		}
		if err != nil {
			_ = s.Close() // nothing was passed on yet
			return nil, streamError(i, err)
		}
	}
	if s.tty != nil {
		s.copyOut(s.tty.master, s.tty.screen(), func(error) {}) // the user has hung up
	}
	return s, nil
}

func streamError(i int, err error) error {
	return fmt.Errorf("cannot pass on %s: %w", [...]string{"stdin", "stdout", "stderr"}[i], err)
}

// lose notes why stream i was cut short. A reader that has had enough is no failure.
func (s *Streams) lose(i int, err error) {
	if err != nil && !errors.Is(err, syscall.EPIPE) && !errors.Is(err, os.ErrClosed) && !errors.Is(err, io.ErrClosedPipe) {
		s.lost.CompareAndSwap(nil, new(streamError(i, err)))
	}
}

type kind int

const (
	kindOther kind = iota
	kindPipe
	kindTerminal
	kindFolder
	kindNull
)

// descriptor is f.Fd, which would switch a shared description to blocking.
func descriptor(f *os.File) int {
	fd := -1
	if raw, err := f.SyscallConn(); err == nil {
		_ = raw.Control(func(n uintptr) { fd = int(n) }) // a closed file stays -1
	}
	return fd
}

func kindOf(f *os.File) kind {
	var st unix.Stat_t
	if f == nil || unix.Fstat(descriptor(f), &st) != nil {
		return kindOther
	}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		return kindFolder
	case unix.S_IFIFO, unix.S_IFSOCK:
		return kindPipe
	case unix.S_IFCHR:
		if st.Rdev == unix.Mkdev(1, 3) {
			return kindNull
		}
		if _, err := unix.IoctlGetTermios(descriptor(f), unix.TCGETS); err == nil {
			return kindTerminal
		}
	}
	return kindOther
}

func same(a, b io.Writer) bool {
	fa, okA := a.(*os.File)
	fb, okB := b.(*os.File)
	if !okA || !okB {
		return a != nil && reflect.ValueOf(a).Comparable() && a == b
	}
	sa, errA := fa.Stat()
	sb, errB := fb.Stat()
	return errA == nil && errB == nil && os.SameFile(sa, sb)
}

// Started begins to pass on input.
func (s *Streams) Started() {
	s.release()
	if s.feed != nil {
		go s.feed()
	}
	if s.tty != nil {
		s.tty.start()
	}
}

func (s *Streams) release() {
	for _, fd := range s.theirs {
		unix.Close(fd)
	}
	s.theirs = nil
}

// Close passes on the last output and puts the terminal back as it was. It reports input or output that was
// lost on the way, as to a full disk.
func (s *Streams) Close() error {
	s.release()
	if s.unfeed != nil {
		s.unfeed()
	}
	if s.tty != nil {
		s.tty.stopInput()
	}
	for _, f := range s.outputs {
		_ = f.SetReadDeadline(time.Now()) // fails once the copy has ended
	}
	s.copying.Wait()
	if s.tty != nil {
		s.tty.close()
	}
	if err := s.lost.Load(); err != nil {
		return *err
	}
	return nil
}
