package jail

import (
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
	_, err := j.call(request{Op: opSignal, N: [3]int64{int64(pid), int64(sig)}}, 0)
	return err
}

// Socket returns a close-on-exec socket in the sandbox's network namespace, where loopback is up.
func (j *Jail) Socket(domain, typ, proto int) (int, error) {
	r, err := j.call(request{Op: opSocket, N: [3]int64{int64(domain), int64(typ), int64(proto)}}, 1)
	if err != nil {
		return -1, err
	}
	return r.fds[0], nil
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
	_, err := j.call(request{Op: opWriteStderr, N: [3]int64{int64(pid)}, Text: text}, 0)
	return err
}

// Warm lists the folders beneath dir, nearest first, until it has seen that many entries or the time is up.
func (j *Jail) Warm(dir string, entries int, budget time.Duration) error {
	_, err := j.call(request{Op: opWarm, Text: dir, N: [3]int64{int64(entries), int64(budget)}}, 0)
	return err
}

// Touch sets the modification time of a file in the mount at root from inside, which wakes whoever watches it there.
func (j *Jail) Touch(root, path string, mtime time.Time) error {
	_, err := j.call(request{Op: opTouch, Text: root + path, N: [3]int64{mtime.UnixNano(), int64(len(root))}}, 0)
	return err
}
