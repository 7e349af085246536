package jail

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/wire"
)

// ErrGone is the error of every call once init has ended.
var ErrGone = errors.New("the sandbox has ended")

// A Jail is the supervisor's handle on one init. Its methods are safe for concurrent use.
type Jail struct {
	shared bool
	allIDs bool
	conn   *wire.Conn
	crash  *os.File // init's stderr
	done   chan struct{}

	cloned        chan struct{} // closed once the next three are set
	pid, stranger int
	cloneErr      error

	listener int

	mu         sync.Mutex
	proc, root int // asked for by FUSE servers, which start before Build has these
	lastID     uint64
	waiting    map[uint64]func(reply) // nil once init is gone
	usage      syscall.Rusage
}

// ahead is what StartAhead has started, until Start takes it.
var ahead atomic.Pointer[Jail]

// StartAhead begins the work of the next Start, guessing that it will have no options.
func StartAhead() {
	j, _ := Start(Options{}) // Start meets the error again
	ahead.Store(j)
}

// Start makes the namespaces and starts init in them, in the background. Build tells how that went.
func Start(o Options) (*Jail, error) {
	if len(os.Args) > 0 && os.Args[0] == initName {
		return nil, errors.New("this program must call sandbox.Init before anything else")
	}
	if j := ahead.Swap(nil); j != nil && o == (Options{}) {
		return j, nil
	} else if j != nil {
		j.Close()
	}
	crash, err := unix.MemfdCreate(initName, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("memfd_create: %w", err)
	}
	j := &Jail{
		shared: o.Shared, allIDs: !o.Shared && canMapAllIDs(), crash: os.NewFile(uintptr(crash), initName),
		done: make(chan struct{}), cloned: make(chan struct{}), waiting: map[uint64]func(reply){},
		stranger: -1, proc: -1, root: -1, listener: -1,
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		j.conn, err = wire.FromFD(pair[0])
	}
	if err != nil {
		_ = j.crash.Close()
		return nil, fmt.Errorf("cannot make a socket for the sandbox: %w", err)
	}
	go func() {
		if j.cloneErr = j.cloneInit(o.Cgroup, pair[1]); j.cloneErr != nil {
			_ = j.conn.Close()
		} else if !j.shared {
			_ = j.conn.Send(request{Op: opPrepare}) // it has no reply, and Build learns of a failure
			if os.Geteuid() == 0 {
				j.stranger = strangerNamespace()
			}
		}
		unix.Close(pair[1])
		close(j.cloned)
		j.receive()
	}()
	return j, nil
}

// receive hands each reply to whoever waits for it.
func (j *Jail) receive() {
	for {
		var r reply
		fds, err := j.conn.Receive(&r)
		if err != nil {
			break
		}
		r.fds = fds
		j.mu.Lock()
		deliver := j.waiting[r.ID]
		if !r.More {
			delete(j.waiting, r.ID)
		}
		if r.Usage != nil {
			j.usage = *r.Usage
		}
		j.mu.Unlock()
		deliver(r)
	}
	j.mu.Lock()
	waiting := j.waiting
	j.waiting = nil
	j.mu.Unlock()
	close(j.done)
	for _, deliver := range waiting {
		deliver(reply{Errno: errnoGone})
	}
}

// errnoGone stands for ErrGone in a reply. No call that init makes returns it.
const errnoGone = syscall.EOWNERDEAD

// send makes a request. deliver gets each reply, on the goroutine that receives them all, so it must not block.
func (j *Jail) send(req request, fds []int, deliver func(reply)) {
	<-j.cloned
	j.mu.Lock()
	if j.waiting == nil {
		j.mu.Unlock()
		deliver(reply{Errno: errnoGone})
		return
	}
	j.lastID++
	req.ID = j.lastID
	j.waiting[req.ID] = deliver
	j.mu.Unlock()
	if j.conn.Send(req, fds...) != nil {
		_ = j.conn.Close() // the stream is broken; receive now fails every caller
	}
}

// ask makes a request that has one reply.
func (j *Jail) ask(req request) reply {
	replies := make(chan reply, 1)
	j.send(req, nil, func(r reply) { replies <- r })
	return <-replies
}

// call is ask for a reply that must be a success, with want descriptors.
func (j *Jail) call(req request, want int) (reply, error) {
	r := j.ask(req)
	return r, j.check(r, want)
}

func (j *Jail) check(r reply, want int) error {
	switch {
	case r.Errno == errnoGone:
		out, _ := io.ReadAll(io.NewSectionReader(j.crash, 0, 2048))
		if len(out) > 0 {
			return fmt.Errorf("%w: %s", ErrGone, strings.TrimSpace(string(out)))
		}
		return ErrGone
	case r.Error != "":
		wire.CloseAll(r.fds)
		return initError{r.Error, r.Hint, r.Errno}
	case len(r.fds) != want:
		wire.CloseAll(r.fds)
		return hint.Errorf("raise the limit with ulimit -n", "receiving a descriptor from the sandbox: %w", syscall.EMFILE)
	}
	return nil
}

// Build has init set the sandbox up. Nothing can be started if it fails.
func (j *Jail) Build(spec Spec) error {
	if <-j.cloned; j.cloneErr != nil {
		return j.cloneErr
	}
	spec.Mounts = slices.Clone(spec.Mounts)
	trees := j.shieldSystem(&spec)
	defer wire.CloseAll(trees)
	replies := make(chan reply, len(spec.Mounts)+1)
	j.send(request{Op: opBuild, Spec: &spec}, append(trees, spec.Tasks...), func(r reply) { replies <- r })
	var connections []uint32
	var err error
	r := <-replies
	for ; r.More; r = <-replies {
		if err != nil {
			wire.CloseAll(r.fds) // which makes init fail, and send its last reply
		} else if err = j.check(r, 1); err == nil {
			connections = append(connections, r.Connection)
			err = spec.Mounts[r.N].Serve(r.fds[0])
		}
	}
	if err != nil {
		wire.CloseAll(r.fds)
		return err
	}
	want := 2
	if spec.Listen {
		want++
	}
	if err := j.check(r, want); err != nil {
		return err
	}
	j.mu.Lock()
	j.proc, j.root = r.fds[0], r.fds[1]
	j.mu.Unlock()
	if spec.Listen {
		j.listener = r.fds[2]
	}
	if len(connections) > 0 {
		time.AfterFunc(abortDelay, func() { j.armAbort(connections) })
	}
	return nil
}

// Pid returns init's process ID on the host. It is valid from Build to Close.
func (j *Jail) Pid() int { return j.pid }

// MapsAllIDs reports whether every user and group exists inside, and not only the caller's own.
func (j *Jail) MapsAllIDs() bool { return j.allIDs }

// Proc returns a descriptor of the sandbox's /proc. It is valid from Build to Close.
func (j *Jail) Proc() int {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.proc
}

// Root returns a descriptor of the sandbox's root folder. It is valid from Build to Close.
func (j *Jail) Root() int {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.root
}

// Null opens the sandbox's /dev/null. A command run by root could chmod the host's, given a descriptor of it.
func (j *Jail) Null() (int, error) {
	return unix.Openat(j.Root(), "dev/null", unix.O_RDWR|unix.O_CLOEXEC, 0)
}

// Listener hands the seccomp listener over, for the caller to close. It is -1 if none was asked for.
func (j *Jail) Listener() (fd int) {
	fd, j.listener = j.listener, -1
	return fd
}

// Done is closed when init has ended.
func (j *Jail) Done() <-chan struct{} { return j.done }

// Usage returns the resources used by the processes that have ended.
func (j *Jail) Usage() syscall.Rusage {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.usage
}

// Halt kills every process but init and waits until they are gone. Nothing can be started afterwards.
func (j *Jail) Halt() { _, _ = j.call(request{Op: opHalt}, 0) }

// Kill has init begin to end, which takes the kernel a while. Every call fails from now on.
func (j *Jail) Kill() {
	<-j.cloned
	if j.pid > 0 && !j.shared { // otherwise init has processes to kill, and ends by itself
		_ = unix.Kill(j.pid, unix.SIGKILL)
	}
	_ = j.conn.Close()
}

// Close ends init, and with it the namespaces and mounts.
func (j *Jail) Close() {
	j.Kill()
	// A descriptor into the tree would keep its mounts alive.
	wire.CloseAll([]int{j.Proc(), j.Root(), j.stranger, j.listener})
	<-j.done
	if j.pid > 0 {
		reap(j.pid)
	}
	_ = j.crash.Close()
}
