package jail

import (
	"slices"
	"syscall"
	"time"
)

// A Process is a command that init started.
type Process struct {
	Pid     int                     // inside the sandbox
	Stopped chan syscall.Signal     // the signal that stopped it
	Ended   chan syscall.WaitStatus // one value; SIGKILL if init itself died
}

// Spawn starts a command with the three given streams, and returns once it has exec'd. A command that
// does not exist is fs.ErrNotExist.
func (j *Jail) Spawn(c Command, streams [3]int) (*Process, error) {
	p := &Process{Stopped: make(chan syscall.Signal, 1), Ended: make(chan syscall.WaitStatus, 1)}
	first := make(chan reply, 1)
	started := false
	j.send(request{Op: opSpawn, Command: &c}, streams[:], func(r reply) {
		switch status := syscall.WaitStatus(r.N); {
		case !started:
			started = true
			first <- r
		case r.Errno == errnoGone:
			p.Ended <- syscall.WaitStatus(syscall.SIGKILL)
		case !r.More:
			p.Ended <- status
		default:
			select {
			case p.Stopped <- status.StopSignal():
			default:
			}
		}
	})
	r := <-first
	p.Pid = int(r.N)
	return p, j.check(r, 0)
}

// Everyone is the pid with which Signal reaches every process but init.
const Everyone = -1

// Signal signals a process that Spawn started, or with a negative pid its group, unless that process has ended.
func (j *Jail) Signal(pid int, sig syscall.Signal) error {
	_, err := j.call(request{Op: opSignal, N: [2]int64{int64(pid), int64(sig)}}, 0)
	return err
}

// Sockets returns close-on-exec sockets in the sandbox's network namespace, where loopback is up: one for each
// domain, type and protocol, or in its place the negated errno.
func (j *Jail) Sockets(kinds ...[3]int) ([]int, error) {
	r := j.ask(request{Op: opSockets, Sockets: kinds})
	made := len(slices.DeleteFunc(slices.Clone(r.Errnos), func(e syscall.Errno) bool { return e != 0 }))
	if err := j.check(r, made); err != nil {
		return nil, err
	}
	for i, errno := range r.Errnos {
		if errno != 0 {
			r.fds = slices.Insert(r.fds, i, -int(errno))
		}
	}
	return r.fds, nil
}

// Socket is Sockets for one.
func (j *Jail) Socket(domain, typ, proto int) (int, error) {
	fds, err := j.Sockets([3]int{domain, typ, proto})
	if err != nil {
		return -1, err
	}
	if fds[0] < 0 {
		return -1, syscall.Errno(-fds[0])
	}
	return fds[0], nil
}

// Terminal returns both ends of a new pseudo-terminal of the sandbox's own.
func (j *Jail) Terminal() (master, slave int, err error) {
	r, err := j.call(request{Op: opTerminal}, 2)
	if err != nil {
		return -1, -1, err
	}
	return r.fds[0], r.fds[1], nil
}

// The calls below touch the workspace, which the process that serves it must never do: it would wait for itself.

// Resolve returns where an executable's absolute path leads inside. It fails as an exec of it would.
func (j *Jail) Resolve(path string) (string, error) {
	r, err := j.call(request{Op: opResolve, Text: path}, 0)
	return r.Text, err
}

// WriteStderr writes to the standard error of the process with that pid inside. It may block as that write does.
func (j *Jail) WriteStderr(pid int, text string) error {
	_, err := j.call(request{Op: opWriteStderr, N: [2]int64{int64(pid)}, Text: text}, 0)
	return err
}

// Warm lists the folders beneath dir, nearest first, until it has seen that many entries or the time is up.
func (j *Jail) Warm(dir string, entries int, budget time.Duration) error {
	_, err := j.call(request{Op: opWarm, Text: dir, N: [2]int64{int64(entries), int64(budget)}}, 0)
	return err
}

// Touch sets the modification time of a file in the mount at root from inside, which wakes whoever watches it there.
func (j *Jail) Touch(root, path string, mtime time.Time) error {
	_, err := j.call(request{Op: opTouch, Text: root + path, N: [2]int64{mtime.UnixNano(), int64(len(root))}}, 0)
	return err
}
