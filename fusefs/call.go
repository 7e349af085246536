package fusefs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/policy"
)

// A call is one request being served. Its memory is reused for the next.
type call struct {
	*fileSystem
	message
	worker *worker
	pid    uint32
	node   *node   // the one that the request names
	other  *node   // the second one, of a link or a rename
	handle *handle // the open file that it goes through, if any
	stepID uint64

	alone    bool // it changes paths, so no other call may run beside it
	policy   *policy.Policy
	approved []approval
	borrowed []*descriptor
	deferred []func()
}

// run serves a call. op must make all its checks before it changes anything: when one needs a person, op ends,
// the question is asked with no lock held, and after a yes op starts again on whatever is there by then.
func (c *call) run(op func() error) error {
	if c.node == nil {
		return unix.ESTALE
	}
	for {
		err := c.attempt(op)
		for _, do := range c.deferred {
			do()
		}
		c.deferred = c.deferred[:0]
		switch refused, ok := errors.AsType[*refusal](err); {
		case ok:
			if err := c.submit(refused); err != nil {
				return err
			}
		case errors.Is(err, errNotAlone):
			c.alone = true
		case errors.Is(err, unix.ESTALE):
			c.expectRetry()
			return err
		default:
			return err
		}
	}
}

func (c *call) attempt(op func() error) error {
	if c.alone {
		c.renames.Lock()
		defer c.renames.Unlock()
	} else {
		c.renames.RLock()
		defer c.renames.RUnlock()
	}
	if c.life.Err() != nil {
		return unix.ENOTCONN
	}
	defer c.giveBack(0)
	c.policy = c.Gate.Policy()
	return op()
}

// afterwards puts something off until the call's locks are released, which is still before its reply.
func (c *call) afterwards(do func()) { c.deferred = append(c.deferred, do) }

// record logs an operation that has happened.
func (c *call) record(op, path, to string) {
	step := c.step()
	c.afterwards(func() { c.Gate.Record(audit.Event{Kind: audit.File, Step: step, Op: op, Target: path, To: to}) })
}

// meter reports bytes moved to OnRead or OnWrite.
func (c *call) meter(report func(int), size int) {
	if report != nil && size > 0 {
		c.afterwards(func() { report(size) })
	}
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

// submit hands a refusal to the gate, which logs and explains it, or asks. A yes lasts as long as the call's handle.
func (c *call) submit(r *refusal) error {
	ctx, stop := context.WithCancel(c.life)
	defer stop()
	if r.decision.Effect == policy.Ask {
		for _, n := range []*node{c.node, c.other} { // the kernel keeps them locked meanwhile
			if f := c.fileSystem; n != nil {
				f.hold(n)
				defer func() { go f.unhold(n) }() // it may need the lock that this request holds
			}
		}
		if c.Proc != nil {
			go stopWhenAbandoned(ctx, stop, c.Proc, c.pid)
		}
	}
	if !c.Gate.Admit(ctx, r.decision, audit.Event{Kind: audit.File, Step: c.step(), Op: r.op, Target: r.target, To: r.to}) {
		if ctx.Err() != nil {
			return unix.EINTR
		}
		return r.errno
	}
	c.approved = append(slices.Clip(c.approved), approval{r.op, r.target, r.decision.Rule})
	if c.handle != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.handle.approved = c.approved
	}
	return nil
}

// stopWhenAbandoned withdraws a question whose process is being killed, for it cannot die until it has a reply.
// INTERRUPT does not tell: it comes only for the first signal, and for harmless ones too, such as Go's scheduler's.
func stopWhenAbandoned(ctx context.Context, stop func(), proc func() int, pid uint32) {
	for pause(ctx, 50*time.Millisecond) {
		if toldToStop(proc(), pid) {
			stop()
		}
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
