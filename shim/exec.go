package shim

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/seccomp/notify"
	"github.com/belay-sandbox/belay/policy"
)

const statusRefused = 126

// An execution is one attempt to start a program.
type execution struct {
	policy.Exec
	dir   string
	began time.Time
}

func (x *execution) ended(op string, step uint64, at time.Time, status *int) audit.Event {
	return audit.Event{
		Step: step, Op: op, Args: x.Argv, Dir: x.dir, Status: status,
		Milliseconds: float64(at.Sub(x.began).Microseconds()) / 1000,
	}
}

// errWouldWait says that a call needs more time than the receiving goroutine has.
var errWouldWait = errors.New("would wait")

// receive answers what it can at once, and gives each call that has to wait a goroutine of its own. A signal
// fails a call that has not been received yet, so this loop must come back quickly.
func (c *Commands) receive() {
	for {
		call, ok := c.listener.Receive()
		if !ok {
			return
		}
		if r, refused := c.filter.Refusal(call); refused {
			c.work.Go(func() { c.refuse(call, r) })
		} else if !c.exec(call, false) {
			c.work.Go(func() { c.exec(call, true) })
		}
	}
}

// exec answers one exec. If that would mean waiting, and it may not, it changes nothing and returns false.
func (c *Commands) exec(call *notify.Call, mayWait bool) bool {
	thread := int(call.Thread)
	a := c.steps.of(thread)
	if c.steps.arrive(a, thread) {
		c.listener.Answer(call, 0)
		return true
	}
	p := c.config.Gate.Policy()
	x, err := c.inspect(call, mayWait)
	if errors.Is(err, errWouldWait) {
		return false
	}
	if err != nil {
		c.listener.Answer(call, c.verdictUnseen(p, x, err, thread))
		return true
	}
	d := p.Command(x.Exec)
	var prog program
	if a == nil || a.agent || len(p.Commands.Agents) > 0 {
		prog, err = c.identify(x, thread, mayWait)
	}
	if !mayWait && (err != nil || d.Effect != policy.Allow) {
		return false
	}
	proc := c.exits.watch(thread)
	if proc == nil || !c.listener.Waiting(call) {
		c.listener.Answer(call, unix.EAGAIN) // the caller has gone, or there is no descriptor left to follow it by
		return true
	}
	step, op := c.steps.enter(proc.pid, a, x, prog)
	if d.Effect != policy.Allow && !c.admitCall(call, d, x, step, proc) {
		if op == audit.OpEnd {
			status := statusRefused
			c.record(x.ended(audit.OpEnd, step, time.Now(), &status))
		}
		c.listener.Answer(call, unix.EACCES)
		return true
	}
	c.exits.add(proc, running{x, op, step})
	c.listener.Answer(call, 0)
	return true
}

// verdictUnseen answers an exec that inspect could not make out.
func (c *Commands) verdictUnseen(p *policy.Policy, x *execution, err error, thread int) unix.Errno {
	errno := unix.EACCES
	if !errors.As(err, &errno) && errors.Is(err, os.ErrNotExist) {
		errno = unix.ENOENT
	}
	switch {
	case !restricts(p):
		return 0
	case x != nil && !passing(err) && p.Command(x.Exec).Effect == policy.Allow:
		return 0 // no such program, as in most of a PATH search: the kernel has the last word on that
	case errno == unix.EPERM:
		c.work.Go(func() {
			c.config.Gate.Notice(fmt.Sprintf("refused an exec whose arguments cannot be read (process %d); "+
				"command rules need kernel.yama.ptrace_scope below 3, and programs that are readable", thread))
		})
	}
	return errno
}

// passing reports whether a path failed to resolve for a reason that may be gone when the kernel tries, which
// would then run a program that was judged only by the name of a link to it.
func passing(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return slices.Contains([]unix.Errno{unix.EMFILE, unix.ENFILE, unix.ENOMEM, unix.EIO, unix.ESTALE, unix.EINTR}, errno)
}

// admitCall puts an exec before the gate, and withdraws the question if its process dies.
func (c *Commands) admitCall(call *notify.Call, d policy.Decision, x *execution, step uint64, proc *process) bool {
	// A PATH search goes on after a refusal, and finds /usr/bin's program again in /bin.
	if last := proc.refused.Load(); last != nil && slices.Equal(last.Argv, x.Argv) && last.Path != x.Path {
		return false
	}
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	c.work.Go(func() {
		for tick := time.Tick(250 * time.Millisecond); ctx.Err() == nil; {
			select {
			case <-ctx.Done():
			case <-tick:
				if !c.listener.Waiting(call) {
					cancel()
				}
			}
		}
	})
	if !c.admit(ctx, d, x, step) {
		proc.refused.Store(x)
		return false
	}
	return true
}

// inspect reads an exec from its caller. For a program that is not there it returns both the exec and an error.
func (c *Commands) inspect(call *notify.Call, mayWait bool) (*execution, error) {
	thread := int(call.Thread)
	name, pointer := c.filter.Name(call)
	args, dirfd := call.Args[:], int32(unix.AT_FDCWD)
	if name == "execveat" {
		args, dirfd = args[1:], int32(args[0])
	}
	x := &execution{began: time.Now()}
	var err error
	if x.Path, x.Argv, err = readExec(thread, args[0], args[1], pointer); err != nil {
		return nil, err
	}
	procs := &c.steps.processes
	path := x.Path
	if dirfd != unix.AT_FDCWD && !filepath.IsAbs(path) {
		path = strings.TrimSuffix(fmt.Sprintf("/proc/self/fd/%d/%s", dirfd, path), "/")
	}
	if !filepath.IsAbs(path) {
		x.dir, _ = procs.link(thread, "cwd")
	}
	if link, rest, ok := ownLink(path); ok {
		if path, err = procs.link(thread, link); err != nil {
			return x, err
		}
		if rest == "" { // it may be a deleted file or a memfd, which no path leads to
			x.Resolved = strings.TrimSuffix(path, " (deleted)")
			x.Path = x.Resolved
		}
		path += "/" + rest
	}
	if x.Resolved == "" {
		if x.Resolved, err = c.resolve(thread, absolute(x.dir, path), mayWait); err != nil {
			return x, err
		}
	}
	if x.dir == "" {
		x.dir, _ = procs.link(thread, "cwd")
	}
	return x, nil
}

// ownLink splits a path that starts with one of the caller's links in /proc, which mean something else to
// whoever else follows them.
func ownLink(path string) (link, rest string, ok bool) {
	for _, prefix := range [...][2]string{{"/proc/self/", ""}, {"/proc/thread-self/", ""}, {"/dev/fd/", "fd/"}} {
		tail, ok := strings.CutPrefix(path, prefix[0])
		if !ok {
			continue
		}
		link, rest, _ = strings.Cut(prefix[1]+tail, "/")
		if link == "fd" {
			link, rest, _ = strings.Cut(rest, "/")
			return "fd/" + link, rest, link != "" && strings.Trim(link, "0123456789") == ""
		}
		return link, rest, link == "exe" || link == "cwd" || link == "root"
	}
	return "", "", false
}

// absolute joins without cleaning, because ".." after a symlink is for the kernel to resolve.
func absolute(dir, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return dir + "/" + path
}
