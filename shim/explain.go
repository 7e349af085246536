package shim

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

const (
	maxExplanations = 5 // for one step

	// patience is how long a refusal waits for its explanation to be written. The step's stderr may be a full
	// pipe, or the very file that the refused call holds locked.
	patience = 2 * time.Second
)

// explained is what an actor has been told.
type explained struct {
	sync.Mutex // held while writing, so that a repeat does not return before the first is explained
	causes     []string
	step       uint64
	lines      int
	stuck      bool
}

// Explain writes one line about a refusal to the stderr of its step. It returns once the line is there, or
// cannot be.
func (c *Commands) Explain(e audit.Event) {
	a, pids := c.steps.listeners(e.Step)
	if a == nil || !c.gate.Policy().Commands.Explain {
		return
	}
	told := &a.told
	told.Lock()
	defer told.Unlock()
	if told.step != e.Step {
		told.step, told.lines, told.stuck = e.Step, 0, false
	}
	cause := string(e.Kind) + " " + shorten(e.Target)
	if told.lines == maxExplanations || told.stuck || slices.Contains(told.causes, cause) {
		return
	}
	if c.mode != policy.GateExec { // a command can be refused something before Launch has learnt its pid
		pids[0] = cmp.Or(pids[0], c.steps.childTagged(c.jail.Pid(), a.tag))
	}
	// A pid that no longer has the step's tag is somebody else's by now.
	at := slices.IndexFunc(pids, func(pid int) bool { return pid != 0 && c.steps.tag(pid) == a.tag })
	if at < 0 {
		return
	}
	line := explanation(e)
	if told.lines == maxExplanations-1 {
		line += " (further refusals are only logged)"
	}
	heard := make(chan bool, 1)
	go func() { heard <- c.writeStderr(pids[at], line+"\n") }()
	select {
	case ok := <-heard:
		if ok {
			told.causes, told.lines = append(told.causes, cause), told.lines+1
		}
	case <-time.After(patience):
		told.stuck = true
	}
}

func explanation(e audit.Event) string {
	what := "to " + e.Op
	switch e.Kind {
	case audit.Net:
		what = "to connect to"
		if e.Method != "" {
			what, e.Target = "the request "+e.Method, e.Target+e.Path
		}
	case audit.DNS:
		what = "to look up"
	case audit.Syscall:
		what = "the system call"
	case audit.LLM:
		what = "a request to"
	}
	line := "belay: refused " + what + " " + shorten(e.Target)
	if e.Reason != "" {
		line += ": " + e.Reason
	}
	// A hint that names no command is about editing the policy: long, no use to an agent, and in the log.
	if strings.HasPrefix(e.Hint, "belay allow ") {
		line += "; the user can run `" + e.Hint + "`"
	} else if strings.Contains(e.Hint, "`") {
		line += "; " + e.Hint
	}
	return text.Safe(line)
}

func shorten(s string) string {
	const most = 200
	if len(s) <= most {
		return s
	}
	return strings.ToValidUTF8(s[:most], "") + "..."
}

// writeStderr does what it can: a process may close its stderr, or exit, at any moment. It reports false
// if nobody would have read the line there, so that a later refusal can try again.
func (c *Commands) writeStderr(pid int, line string) (tried bool) {
	target, err := readlinkAt(unix.AT_FDCWD, fmt.Sprintf("/proc/%d/fd/2", pid))
	if err != nil || target == "/dev/null" {
		return false
	}
	terminal := strings.HasPrefix(target, "/dev/pts/") || strings.HasPrefix(target, "/dev/tty")
	if !terminal && !strings.HasPrefix(target, "pipe:") && !strings.HasPrefix(target, "socket:") {
		// It may be a file in the workspace, which this process must not touch.
		_ = c.jail.WriteStderr(toInner(pid, c.jail.Pid()), line)
		return true
	}
	pidfd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return false
	}
	defer unix.Close(pidfd)
	fd, err := unix.PidfdGetfd(pidfd, 2, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	if terminal {
		// A full-screen program reads key by key.
		if modes, err := unix.IoctlGetTermios(fd, unix.TCGETS); err != nil || modes.Lflag&unix.ICANON == 0 {
			return false
		}
	}
	// The open file is shared with the step, so it cannot be made non-blocking.
	ready := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}
	for _, err = unix.Poll(ready, 100); errors.Is(err, unix.EINTR); {
		_, err = unix.Poll(ready, 100)
	}
	if ready[0].Revents == unix.POLLOUT {
		_, _ = unix.Write(fd, []byte(line))
	}
	return true
}
