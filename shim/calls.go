package shim

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/seccomp"
	"github.com/belay-sandbox/belay/internal/seccomp/notify"
	"github.com/belay-sandbox/belay/policy"
)

// serve answers the calls that the filter reports, and between them logs the processes that have ended.
//
// A signal fails a call that has not been received yet, so this must come back quickly. Whatever has to wait calls
// hold first. That leaves this goroutine to the one call, and starts another in its place.
func (c *Commands) serve() {
	for held := false; !held; {
		call, ok := c.listener.Receive()
		if !ok {
			return
		}
		ctx, cancel := context.WithCancel(c.ctx)
		hold := func() {
			if !held {
				held = true
				c.work.Go(c.serve)
				c.work.Go(func() { c.cancelIfAbandoned(ctx, cancel, call) })
			}
		}
		if r, refused := c.filter.Refusal(call); refused {
			hold()
			c.listener.Answer(call, c.refuse(call, r))
		} else {
			c.listener.Answer(call, c.exec(ctx, call, hold))
		}
		cancel()
	}
}

// cancelIfAbandoned withdraws a question whose caller has died or given up. The kernel does not announce that.
func (c *Commands) cancelIfAbandoned(ctx context.Context, cancel func(), call *notify.Call) {
	for c.listener.Waiting(call) {
		select {
		case <-ctx.Done():
			return
		case <-time.After(250 * time.Millisecond):
		}
	}
	cancel()
}

// refuse logs and explains a call that the filter stopped, and returns what it fails with.
func (c *Commands) refuse(call *notify.Call, r seccomp.Refusal) unix.Errno {
	thread := int(call.Thread)
	if r.Attach && tracesItself(thread, int(int32(call.Args[1]))) {
		return 0
	}
	e := audit.Event{Step: c.steps.blame(c.steps.of(thread), 0), Kind: audit.Syscall, Op: "call", Target: r.Target}
	if r.Probe {
		e.Op, e.Decision, e.Rule, e.Reason, e.Hint = audit.OpProbe, audit.Deny, r.Rule, r.Reason, r.Hint
		c.gate.Record(e)
		return unix.ENOSYS
	}
	if r.Fatal {
		r.Reason += ", and syscalls.action is kill"
	}
	c.gate.Admit(c.ctx, policy.Decision{Effect: policy.Deny, Rule: r.Rule, Reason: r.Reason, Hint: r.Hint}, e)
	if r.Fatal && c.listener.Waiting(call) {
		_ = unix.Kill(thread, unix.SIGKILL) // it can only have died already; SIGSYS could be caught
	}
	return unix.EPERM
}

// tracesItself reports whether a ptrace attach aims at a thread of the caller's parent, whose memory the caller
// shares. That is how LeakSanitizer stops a program to look for leaks, and it gives the caller nothing new.
func tracesItself(tracer, target int) bool {
	const kcmpVM = 1
	parent := statusOf(tracer, "PPid")
	if len(parent) != 1 {
		return false
	}
	if order, _, errno := unix.Syscall(unix.SYS_KCMP, uintptr(tracer), uintptr(parent[0]), kcmpVM); errno != 0 || order != 0 {
		return false
	}
	// The target is a number in the tracer's own pid namespace, which is the last of its ids.
	depth := len(statusOf(tracer, "NSpid"))
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", parent[0]))
	return slices.ContainsFunc(threads, func(entry os.DirEntry) bool {
		thread, _ := strconv.Atoi(entry.Name())
		ids := statusOf(thread, "NSpid")
		return depth > 0 && len(ids) == depth && ids[depth-1] == target
	})
}
