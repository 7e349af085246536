package fusefs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/policy"
)

// A call is one request being served.
type call struct {
	*fileSystem
	pid       uint32
	cancel    <-chan struct{}
	exclusive bool    // it changes paths, so no other call may run beside it
	subjects  []*node // what the kernel keeps locked for it
	handle    *handle // the open file that it goes through, if any
	policy    *policy.Policy
	approved  []approval
	borrowed  []*descriptor
	events    []audit.Event
	stepID    uint64

	// Room for the usual case, to save allocations.
	subjectSpace [2]*node
	borrowSpace  [2]*descriptor
}

// An approval is a person's yes to one question.
type approval struct{ op, target, rule string }

// A refusal ends a call that the policy denies, or that must wait for a person.
type refusal struct {
	decision       policy.Decision
	op, target, to string
}

func (r *refusal) Error() string { return r.op + " " + r.target + ": " + r.decision.Reason }

// begin starts a call on the node that a request names.
func (f *fileSystem) begin(cancel <-chan struct{}, in *fuse.InHeader) (*call, *node) {
	c := &call{fileSystem: f, pid: in.Pid, cancel: cancel}
	n := f.node(in.NodeId)
	c.subjects, c.borrowed = append(c.subjectSpace[:0], n), c.borrowSpace[:0]
	return c, n
}

// run serves a call. op must make all its checks before it changes anything: when one needs a person, op ends,
// the question is asked with no lock held, and after a yes op starts again on whatever is there by then.
func (c *call) run(op func() error) fuse.Status {
	if slices.Contains(c.subjects, nil) {
		return fuse.Status(unix.ESTALE)
	}
	for {
		err := c.attempt(op)
		for _, e := range c.events {
			c.Gate.Record(e)
		}
		c.events = nil
		if err == nil {
			return fuse.OK
		}
		if r, ok := errors.AsType[*refusal](err); ok {
			if status := c.submit(r); !status.Ok() {
				return status
			}
			c.approved = append(c.approved, approval{r.op, r.target, r.decision.Rule})
			continue
		}
		if unsaved, ok := errors.AsType[*unsavedError](err); ok {
			c.submit(&unsaved.refusal)
			return status(unsaved.errno)
		}
		if errors.Is(err, unix.ESTALE) {
			c.expectRetry()
		}
		return status(err)
	}
}

func (c *call) attempt(op func() error) error {
	if c.exclusive {
		c.renames.Lock()
		defer c.renames.Unlock()
	} else {
		c.renames.RLock()
		defer c.renames.RUnlock()
	}
	if c.closed {
		return unix.ENOTCONN
	}
	defer c.giveBack(0)
	c.policy = c.Gate.Policy()
	return op()
}

// status passes an error on, unless the kernel would read more into it. After ENOSYS it stops sending that
// operation, be it OPEN or FSYNC. It discards a reply with one of its internal errors, which NFS lets out, and
// the request then waits for ever.
func status(err error) fuse.Status {
	const firstInternal = 512
	errno, ok := errors.AsType[unix.Errno](err)
	switch {
	case err == nil:
		return fuse.OK
	case !ok || errno >= firstInternal:
		return fuse.EIO
	case errno == unix.ENOSYS:
		return fuse.Status(unix.EOPNOTSUPP)
	}
	return fuse.Status(errno)
}

// submit hands a refusal to the gate, which logs and explains it, or asks.
func (c *call) submit(r *refusal) fuse.Status {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	if r.decision.Effect == policy.Ask {
		for _, n := range c.subjects {
			c.hold(n)
			defer func() { go c.unhold(n) }() // it may need the lock that this request holds
		}
		go c.stopWhenAbandoned(ctx, stop)
	}
	switch {
	case c.Gate.Admit(ctx, r.decision, audit.Event{Kind: audit.File, Step: c.step(), Op: r.op, Target: r.target, To: r.to}):
		return fuse.OK
	case ctx.Err() != nil:
		return fuse.EINTR
	}
	return fuse.EACCES
}

// stopWhenAbandoned withdraws a question whose process is being killed, for it cannot die until it has a reply.
// The kernel reports only the first signal, and harmless ones too, such as those of Go's scheduler.
func (c *call) stopWhenAbandoned(ctx context.Context, stop func()) {
	defer stop()
	signalled := c.cancel
	var again <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.done:
			return
		case <-signalled:
		case <-again:
		}
		if c.Proc != nil && toldToStop(c.Proc(), c.pid) {
			return
		}
		signalled, again = nil, time.After(50*time.Millisecond)
	}
}

// toldToStop reports whether a signal that asks it to end is waiting for a thread.
func toldToStop(proc int, pid uint32) bool {
	const stops = 1<<(unix.SIGHUP-1) | 1<<(unix.SIGINT-1) | 1<<(unix.SIGQUIT-1) | 1<<(unix.SIGKILL-1) | 1<<(unix.SIGTERM-1)
	fd, err := openAt(proc, fmt.Sprint(pid, "/status"), unix.O_RDONLY, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	buf := make([]byte, 8<<10)
	size, _ := unix.Read(fd, buf)
	_, signals, _ := strings.Cut(string(buf[:max(size, 0)]), "SigPnd:")
	var thread, process, blocked uint64
	_, err = fmt.Sscanf(signals, "%x\nShdPnd: %x\nSigBlk: %x", &thread, &process, &blocked)
	return err == nil && (thread|process)&^blocked&stops != 0
}

func (c *call) step() uint64 {
	if c.stepID == 0 && c.pid != 0 && c.Step != nil {
		c.stepID = c.Step(c.pid)
	}
	if c.stepID == 0 && c.handle != nil {
		return c.handle.openedIn // the kernel writes mapped pages back in nobody's name
	}
	return c.stepID
}

// record logs an operation once the call's locks are released.
func (c *call) record(op, path, to string) {
	e := audit.Event{Kind: audit.File, Step: c.step(), Op: op, Target: c.public(path), Decision: audit.Allow}
	if to != "" {
		e.To = c.public(to)
	}
	c.events = append(c.events, e)
}

// check turns a decision about a public path into nil or a refusal.
func (c *call) check(d policy.Decision, op, target, to string) error {
	if d.Effect == policy.Allow || d.Effect == policy.Ask && slices.Contains(c.approved, approval{op, target, d.Rule}) {
		return nil
	}
	return &refusal{d, op, target, to}
}

// need checks one permission on one entry.
func (c *call) need(e policy.Entry, perm policy.Perm) error {
	if c.reserved.forbids(e, perm) {
		return c.check(c.reserved.denial(e.Path), opOf(perm), e.Path, "")
	}
	return c.check(c.policy.File(e, perm), opOf(perm), e.Path, "")
}

// needNode checks one permission on every known name of n, so a hard link gets the strictest verdict.
func (c *call) needNode(n *node, perm policy.Perm) error {
	return c.eachEntry(n, func(e policy.Entry) error { return c.need(e, perm) })
}

// eachEntry runs a check on every known name of n, or else on its last. A denial comes before a question.
func (c *call) eachEntry(n *node, check func(policy.Entry) error) error {
	var space [2]string
	paths := space[:0]
	c.mu.Lock()
	for _, at := range n.names {
		path, _ := c.pathOf(at)
		paths = append(paths, path)
	}
	if len(paths) == 0 {
		paths = append(paths, n.former)
	}
	own := n.own
	c.mu.Unlock()
	var worst error
	for _, path := range paths {
		worst = stricter(worst, check(policy.Entry{Path: c.public(path), Dir: n.folder != nil, Own: own}))
	}
	return worst
}

// stricter picks the error to report, so that nobody is asked about an operation that would fail anyway.
func stricter(errs ...error) (worst error) {
	for _, err := range errs {
		if err != nil && !isQuestion(err) {
			return err
		}
		if worst == nil {
			worst = err
		}
	}
	return worst
}

func isQuestion(err error) bool {
	r, ok := errors.AsType[*refusal](err)
	return ok && r.decision.Effect == policy.Ask
}

func opOf(perm policy.Perm) string {
	switch perm {
	case policy.Read:
		return "read"
	case policy.Create:
		return "create"
	case policy.Delete:
		return "delete"
	}
	return "write"
}

// An unsavedError ends a call whose change the journal could not make undoable.
type unsavedError struct {
	refusal
	errno unix.Errno
}

// journaled passes on what the journal returned, making a failure to save into a denial that is explained.
func (c *call) journaled(err error, op, path string) error {
	failure, ok := errors.AsType[*journal.SaveError](err)
	if !ok {
		return err
	}
	d := policy.Decision{Effect: policy.Deny, Rule: "soft_delete", Reason: failure.Error(), Hint: failure.Hint}
	return &unsavedError{refusal{decision: d, op: op, target: c.public(path)}, failure.Errno}
}
