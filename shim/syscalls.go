package shim

import (
	"fmt"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/seccomp"
	"github.com/belay-sandbox/belay/internal/seccomp/notify"
	"github.com/belay-sandbox/belay/policy"
)

// refuse logs, explains and fails a call that the filter stopped.
func (c *Commands) refuse(call *notify.Call, r seccomp.Refusal) {
	thread := int(call.Thread)
	if r.Attach && tracesItself(thread, int(int32(call.Args[1]))) {
		c.listener.Answer(call, 0)
		return
	}
	e := audit.Event{Step: c.steps.blame(c.steps.of(thread), 0), Kind: audit.Syscall, Op: "call", Target: r.Target}
	if r.Probe {
		e.Op, e.Decision, e.Rule, e.Reason, e.Hint = audit.OpProbe, audit.Deny, r.Rule, r.Reason, r.Hint
		c.config.Gate.Record(e)
		c.listener.Answer(call, unix.ENOSYS)
		return
	}
	if r.Fatal {
		r.Reason += ", and syscalls.action is kill"
	}
	c.config.Gate.Admit(c.ctx, policy.Decision{Effect: policy.Deny, Rule: r.Rule, Reason: r.Reason, Hint: r.Hint}, e)
	if r.Fatal && c.listener.Waiting(call) {
		_ = unix.Kill(thread, unix.SIGKILL) // it can only have died already; SIGSYS could be caught
	}
	c.listener.Answer(call, unix.EPERM)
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
