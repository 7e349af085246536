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
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

// An execution is one attempt to start a program.
type execution struct {
	policy.Exec
	dir   string
	began time.Time
	hold  func() // if set, it is called before anything that may wait

	step  uint64
	first bool // it opened that step
}

func (x *execution) event(op string) audit.Event {
	e := audit.Event{Step: x.step, Kind: audit.Exec, Op: op, Args: x.Argv, Dir: x.dir}
	if op == audit.OpStep {
		e.Target = titleOf(x.Argv)
	} else {
		e.Target = text.Command(x.Argv)
	}
	return e
}

// ended returns the event for its end. status is nil if it is not known.
func (x *execution) ended(at time.Time, status *int) audit.Event {
	e := x.event(audit.OpRun)
	if x.first {
		e.Op = audit.OpEnd
	}
	e.Status, e.Milliseconds = status, float64(at.Sub(x.began).Microseconds())/1000
	return e
}

func (x *execution) aboutToWait() {
	if x.hold != nil {
		x.hold()
	}
}

// sameSearch reports whether x is a PATH search that goes on after a refusal, and finds /usr/bin's program again in /bin.
func (x *execution) sameSearch(refused *execution) bool {
	return refused != nil && slices.Equal(refused.Argv, x.Argv) && refused.Path != x.Path
}

// judge decides a program, however the gate came to see it, and asks a person if a rule says so. It logs and
// explains a no. refused, if not nil, is the last program that the same process was denied.
func (c *Commands) judge(ctx context.Context, x, refused *execution) (policy.Decision, bool) {
	d := c.gate.Policy().Command(x.Exec)
	if d.Effect == policy.Allow || c.mode == policy.GateOff {
		return d, true
	}
	if x.sameSearch(refused) {
		return d, false
	}
	x.aboutToWait()
	return d, c.gate.Admit(ctx, d, x.event(audit.OpRun))
}

// exec returns what an exec fails with, or 0 to let it run.
func (c *Commands) exec(ctx context.Context, call *notify.Call, hold func()) unix.Errno {
	thread := int(call.Thread)
	a := c.steps.of(thread)
	if c.steps.arrive(a, thread) {
		return 0
	}
	x := &execution{began: time.Now(), hold: hold}
	if err := c.inspect(x, call); err != nil {
		return c.verdictUnseen(c.gate.Policy(), x, err, thread)
	}
	prog := c.identify(x, thread)
	proc := c.exits.watch(thread)
	if proc == nil || !c.listener.Waiting(call) {
		return unix.EAGAIN // the caller has gone, or there is no descriptor left to follow it by
	}
	c.steps.enter(proc.pid, a, x, prog)
	refused := proc.refused.Load()
	if _, ok := c.judge(ctx, x, refused); !ok {
		if !x.sameSearch(refused) { // a new search is known by its coming back to this path
			proc.refused.Store(x)
		}
		if x.first {
			c.gate.Record(x.ended(time.Now(), new(statusRefused)))
		}
		return unix.EACCES
	}
	c.exits.add(proc, x)
	return 0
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
	case x.Argv != nil && !passing(err) && p.Command(x.Exec).Effect == policy.Allow:
		return 0 // no such program, as in most of a PATH search: the kernel has the last word on that
	case errno == unix.EPERM:
		c.work.Go(func() {
			c.gate.Notice(fmt.Sprintf("refused an exec whose arguments cannot be read (process %d); "+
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

// inspect reads an exec from its caller. x.Argv is set even if the error is that there is no such program.
func (c *Commands) inspect(x *execution, call *notify.Call) (err error) {
	thread := int(call.Thread)
	name, pointer := c.filter.Name(call)
	args, dirfd := call.Args[:], int32(unix.AT_FDCWD)
	if name == "execveat" {
		args, dirfd = args[1:], int32(args[0])
	}
	if x.Path, x.Argv, err = readExec(thread, args[0], args[1], pointer); err != nil {
		return err
	}
	path := x.Path
	if dirfd != unix.AT_FDCWD && !filepath.IsAbs(path) {
		path = strings.TrimSuffix(fmt.Sprintf("/proc/self/fd/%d/%s", dirfd, path), "/")
	}
	if !filepath.IsAbs(path) {
		x.dir, _ = c.steps.link(thread, "cwd")
	}
	if link, rest, ok := ownLink(path); ok {
		if path, err = c.steps.link(thread, link); err != nil {
			return err
		}
		if rest == "" { // it may be a deleted file or a memfd, which no path leads to
			x.Resolved = strings.TrimSuffix(path, " (deleted)")
			x.Path = x.Resolved
		}
		path += "/" + rest
	}
	if x.Resolved == "" {
		x.Resolved, err = c.resolve(x, thread, path)
	}
	if err == nil && x.dir == "" { // the misses of a PATH search do without
		x.dir, _ = c.steps.link(thread, "cwd")
	}
	return err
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
