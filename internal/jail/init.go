package jail

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/wire"
)

const (
	sharedArg    = "shared" // there are no namespaces
	idleArg      = "idle"   // only here to have made a user namespace
	supervisorFD = 3
)

// server is init's state.
type server struct {
	conn     *wire.Conn
	shared   bool
	loopback error
	tree     *tree
	prepared error
	children *children
	spawner  chan job
}

// A job is a request for the one thread that starts commands.
type job struct {
	request
	fds []int
}

// Init does not return if this process was started as a sandbox's init.
func Init() {
	if len(os.Args) == 0 || os.Args[0] != initName {
		return
	}
	if len(os.Args) == 1 || os.Args[1] != idleArg {
		if err := serve(len(os.Args) > 1 && os.Args[1] == sharedArg); err != nil {
			fmt.Fprintln(os.Stderr, err)
		}
	}
	syscall.Exit(0) // in a pid namespace the kernel now kills every other process
}

// serve answers requests until the supervisor goes away.
func serve(shared bool) error {
	conn, err := wire.FromFD(supervisorFD)
	if err != nil {
		return err
	}
	err = errors.Join(unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0),
		unix.CloseRange(supervisorFD, ^uint(0)>>32, unix.CLOSE_RANGE_CLOEXEC))
	if err != nil {
		return fmt.Errorf("belay needs Linux 5.15 or later: %w", err)
	}
	s := &server{conn: conn, shared: shared, spawner: make(chan job, 2)}
	s.children = newChildren(s)
	if !shared {
		ignoreSignals()
		s.loopback = raiseLoopback()
	}
	go s.runSpawner()
	for {
		var req request
		fds, err := conn.Receive(&req)
		if err != nil {
			if shared {
				s.children.halt()
			}
			return nil
		}
		if req.ID%collectEvery == collectEvery-1 {
			go func() { s.spawner <- job{request: request{Op: opCollect}} }()
		}
		switch req.Op {
		case opPrepare:
			s.spawner <- job{request: req} // first in line
		case opSockets:
			s.sockets(req)
		default:
			go s.handle(req, fds)
		}
	}
}

func (s *server) handle(req request, fds []int) {
	r := reply{ID: req.ID}
	var err error
	switch req.Op {
	case opBuild, opSpawn:
		s.spawner <- job{req, fds}
		return
	case opSignal:
		err = s.children.signal(int(req.N[0]), syscall.Signal(req.N[1]))
	case opHalt:
		s.children.halt()
		r.Usage = reapedUsage()
	case opAbortOnDeath:
		if len(fds) > 0 {
			go abortOnDeath(fds[0], fds[1:])
		}
	case opTerminal:
		r.fds, err = openTerminal()
	case opResolve:
		r.Text, err = resolveProgram(req.Text)
	case opWriteStderr:
		err = writeStderr(int(req.N[0]), req.Text)
	case opWarm:
		warm(req.Text, int(req.N[0]), time.Duration(req.N[1]), s.children.halted)
	case opTouch:
		err = touch(req.Text[:req.N[1]], req.Text[req.N[1]:], req.N[0])
	}
	s.answer(r, err)
}

func (s *server) sockets(req request) {
	r := reply{ID: req.ID, Errnos: make([]syscall.Errno, len(req.Sockets))}
	for i, kind := range req.Sockets {
		if fd, err := unix.Socket(kind[0], kind[1]|unix.SOCK_CLOEXEC, kind[2]); !errors.As(err, &r.Errnos[i]) {
			r.fds = append(r.fds, fd)
		}
	}
	s.answer(r, s.loopback)
}

// answer sends a reply and closes its descriptors.
func (s *server) answer(r reply, err error) {
	if err != nil {
		r.Error, r.Hint = err.Error(), hint.Of(err)
		errors.As(err, &r.Errno)
	}
	_ = s.conn.Send(r, r.fds...) // if the supervisor is gone, serve ends this process
	wire.CloseAll(r.fds)
}

// ignoreSignals restores the default action of every signal that ends a Go program. The kernel then drops them
// for a namespace's first process, so that `kill 1` inside does nothing. SIG_IGN would pass on to commands.
func ignoreSignals() {
	var defaultAction [4]uint64
	for _, sig := range []syscall.Signal{
		unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGILL, unix.SIGTRAP, unix.SIGABRT, unix.SIGBUS, unix.SIGFPE,
		unix.SIGSEGV, unix.SIGTERM, unix.SIGSTKFLT, unix.SIGSYS,
	} {
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(sig), uintptr(unsafe.Pointer(&defaultAction)), 0, 8, 0, 0)
	}
}

func raiseLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(fd)
		lo, _ := unix.NewIfreq("lo") // fails only for a long name
		lo.SetUint16(unix.IFF_UP)
		err = unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, lo)
	}
	if err != nil {
		return hint.Errorf(privilegeHint(), "cannot bring up the sandbox's loopback interface: %w", err)
	}
	return nil
}

func openTerminal() ([]int, error) {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	master, err := unix.Open("/dev/ptmx", flags, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot make a terminal: %w", err)
	}
	_ = unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0) // if it stays locked, the next call says so
	slave, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, flags)
	if errno != 0 {
		unix.Close(master)
		return nil, fmt.Errorf("cannot make a terminal: %w", errno)
	}
	return []int{master, int(slave)}, nil
}
