package jail

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/wire"
)

// ErrGone is the error of every call once init has ended.
var ErrGone = errors.New("the sandbox has ended")

// A Jail is the supervisor's handle on one init. Its methods are safe for concurrent use.
type Jail struct {
	shared  bool
	allIDs  bool
	process *os.Process
	conn    *wire.Conn
	crash   *os.File // init's stderr
	done    chan struct{}

	proc, root, listener int

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]func(reply) // nil once init is gone
	usage   syscall.Rusage
}

// Start makes the namespaces and starts init in them. It does not wait for init to come up.
func Start(o Options) (*Jail, error) {
	if len(os.Args) > 0 && os.Args[0] == initName {
		return nil, errors.New("this program must call sandbox.Init before anything else")
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot make a socket for the sandbox: %w", err)
	}
	theirs := os.NewFile(uintptr(pair[1]), "supervisor")
	defer theirs.Close()
	j := &Jail{shared: o.Shared, done: make(chan struct{}), waiting: map[uint64]func(reply){}, proc: -1, root: -1, listener: -1}
	if j.conn, err = wire.FromFD(pair[0]); err != nil {
		return nil, err
	}
	if err := j.clone(o, theirs); err != nil {
		_, _ = j.conn.Close(), j.crash.Close()
		return nil, err
	}
	go j.receive()
	return j, nil
}

func (j *Jail) clone(o Options, socket *os.File) error {
	fd, err := unix.MemfdCreate(initName, unix.MFD_CLOEXEC)
	if err != nil {
		return fmt.Errorf("memfd_create: %w", err)
	}
	j.crash = os.NewFile(uintptr(fd), initName)
	sys := &syscall.SysProcAttr{Setsid: true}
	args := []string{initName, sharedArg}
	if !o.Shared {
		args = args[:1]
		sys.Cloneflags = unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET |
			unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP
		// An exec takes the new namespace's capabilities from everyone but root. Overlays act with the last three.
		sys.AmbientCaps = []uintptr{
			unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_SETPCAP, unix.CAP_DAC_OVERRIDE, unix.CAP_CHOWN, unix.CAP_FOWNER,
		}
		j.allIDs = mapIDs(sys)
	}
	if o.Cgroup != nil {
		sys.UseCgroupFD, sys.CgroupFD = true, int(o.Cgroup.Fd())
	}
	j.process, err = os.StartProcess("/proc/self/exe", args, &os.ProcAttr{
		Dir: "/",
		// A thread in vfork keeps its P, and would hold up a collection until the exec: see spawner.run.
		Env:   []string{"GOMAXPROCS=2", "GOGC=off", "GODEBUG=containermaxprocs=0,updatemaxprocs=0"},
		Files: []*os.File{j.crash, j.crash, j.crash, socket},
		Sys:   sys,
	})
	if err != nil {
		return explainClone(err, o.Shared)
	}
	return nil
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

// call makes a request that has one reply, with want descriptors.
func (j *Jail) call(req request, want int) (reply, error) {
	replies := make(chan reply, 1)
	j.send(req, nil, func(r reply) { replies <- r })
	r := <-replies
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
		return initError{r.Error, r.Hint, r.Errno}
	case len(r.fds) != want:
		wire.CloseAll(r.fds)
		return hint.Errorf("raise the limit with ulimit -n", "receiving a descriptor from the sandbox: %w", syscall.EMFILE)
	}
	return nil
}

// Build has init set the sandbox up. Nothing can be started if it fails.
func (j *Jail) Build(spec Spec) error {
	trees := j.shieldSystem(&spec)
	defer wire.CloseAll(trees)
	replies := make(chan reply, len(spec.Mounts)+1)
	j.send(request{Op: opBuild, Spec: &spec}, append(trees, spec.Tasks...), func(r reply) { replies <- r })
	r := <-replies
	for ; r.More; r = <-replies {
		if err := j.check(r, 1); err != nil {
			return err
		}
		if err := spec.Mounts[r.N].Serve(r.fds[0]); err != nil {
			return err
		}
	}
	want := 2
	if spec.Listen {
		want++
	}
	if err := j.check(r, want); err != nil {
		return err
	}
	j.proc, j.root = r.fds[0], r.fds[1]
	if spec.Listen {
		j.listener = r.fds[2]
	}
	return nil
}

// Pid returns init's process ID on the host.
func (j *Jail) Pid() int { return j.process.Pid }

// MapsAllIDs reports whether every user and group exists inside, and not only the caller's own.
func (j *Jail) MapsAllIDs() bool { return j.allIDs }

// Proc returns a descriptor of the sandbox's /proc. It is valid from Build to Close.
func (j *Jail) Proc() int { return j.proc }

// Root returns a descriptor of the sandbox's root folder. It is valid from Build to Close.
func (j *Jail) Root() int { return j.root }

// Listener returns the seccomp listener, which the caller is to close, or -1 if none was asked for.
func (j *Jail) Listener() int { return j.listener }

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

// Close ends init, and with it the namespaces and mounts.
func (j *Jail) Close() {
	_ = j.conn.Close()
	if !j.shared { // otherwise init has processes to kill, and ends by itself
		_ = j.process.Kill()
	}
	<-j.done
	// A descriptor into the tree would keep its mounts alive.
	wire.CloseAll([]int{j.proc, j.root})
	_, _ = j.process.Wait()
	_ = j.crash.Close()
}
