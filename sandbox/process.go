package sandbox

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/stdio"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/shim"
)

// The statuses that Run gives for what is not the command's own doing.
const (
	statusTimeout = 124
	statusFailed  = 125
)

// Cmd is a command to run in a sandbox.
type Cmd struct {
	// Args is the program, which is looked up on the sandbox's PATH, and its arguments.
	Args []string
	// Dir is a folder of the workspace, relative to its root.
	Dir string
	// Env holds NAME=value pairs to add to the environment that the policy gives.
	Env []string

	// A nil stream is /dev/null. If one is a terminal, the command gets a terminal of the sandbox's own, joined to it.
	Stdin          io.Reader
	Stdout, Stderr io.Writer

	// Agent makes a step of each command that this one runs. Otherwise it is one step with all of them.
	Agent bool
	// Signals are passed on: those that a terminal would send, to the command's whole process group. SIGWINCH gives
	// its terminal the size of the caller's. While it waits for an approval, a signal calls it off.
	Signals <-chan os.Signal
	// Suspend, if set, lets Ctrl-Z stop the command. The whole sandbox then stands still until Suspend returns.
	// Only one command of a sandbox may have it.
	Suspend func()

	caller int // the `belay exec` whose streams these are
}

// A Process is a command that has started.
type Process struct {
	sandbox *Sandbox
	process *jail.Process
	streams *stdio.Streams
	began   time.Time
	done    chan struct{}
	status  int
	err     error
}

// Run runs a command to its end, and returns the status that `belay run` would exit with. A command that fails by
// itself is no error. There is one if it could not start (125), was refused (126) or not found (127), ran out of
// time (124), hit a limit, lost input or output on the way, or was killed because ctx or the sandbox ended.
func (s *Sandbox) Run(ctx context.Context, c Cmd) (status int, err error) {
	p, err := s.Spawn(ctx, c)
	if err != nil {
		return Status(err), err
	}
	return p.Wait()
}

// Status returns the exit status that stands for an error from Start or Spawn.
func Status(err error) int {
	if errors.Is(err, ErrTimeout) {
		return statusTimeout
	}
	return shim.Status(err)
}

// Spawn starts a command. If ctx ends first, the command is killed with its process group.
func (s *Sandbox) Spawn(ctx context.Context, c Cmd) (*Process, error) {
	if len(c.Args) == 0 {
		return nil, errors.New("the command is empty")
	}
	if c.Dir != "" && !filepath.IsLocal(c.Dir) {
		return nil, hint.Errorf("give it relative to the workspace's root", "%s is not a folder of the workspace", c.Dir)
	}
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	if err := s.life.enter(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	p := &Process{sandbox: s, began: time.Now(), done: make(chan struct{})}
	starting, callOff := context.WithCancel(ctx)
	defer callOff()
	started := make(chan struct{})
	go p.relaySignals(ctx, c.Signals, started, callOff)
	exited, err := p.start(starting, c, s.outputMeter(cancel))
	if err != nil {
		cancel(nil)
		if hit := s.reportLimits(p.began); hit != nil {
			err = errors.Join(hit, err)
		}
		s.life.leave()
		return nil, err
	}
	close(started)
	go func() {
		defer s.life.leave()
		defer close(p.done)
		defer cancel(nil)
		p.follow(ctx, c.Suspend)
		exited(p.status)
		lost := p.streams.Close()
		if p.conclude(ctx); lost != nil {
			p.status, p.err = cmp.Or(p.status, statusFailed), errors.Join(p.err, lost)
		}
		if c.Agent {
			s.agentStatus.Store(&p.status)
		}
	}()
	return p, nil
}

func (p *Process) start(ctx context.Context, c Cmd, meter func(int) int) (exited func(status int), err error) {
	s := p.sandbox
	p.streams, err = stdio.Connect(stdio.Config{
		In: c.Stdin, Out: c.Stdout, Err: c.Stderr, Terminal: s.jail.Terminal, Null: s.jail.Null, Caller: c.caller, Meter: meter,
	})
	if err != nil {
		return nil, err
	}
	if c.Agent {
		s.screen.Store(p.streams)
	}
	dir := filepath.Join(s.mountAt, c.Dir)
	if !s.files.real {
		dir = s.mountAt
	}
	env := overlayEnv(s.env, slices.Concat([]string{"PWD=" + dir}, c.Env))
	command := jail.Command{Argv: c.Args, Env: env, Dir: dir, Terminal: p.streams.Terminal, Job: c.Suspend != nil}
	p.process, exited, err = s.commands.Launch(ctx, command, p.streams.FDs, c.Agent)
	if err != nil {
		_ = p.streams.Close() // nothing was passed on
		if ended := s.Err(); ended != nil {
			return nil, ended
		}
		return nil, err
	}
	p.streams.Started()
	return exited, nil
}

// follow returns when the process has ended.
func (p *Process) follow(ctx context.Context, suspend func()) {
	j := p.sandbox.jail
	for cancelled := ctx.Done(); ; {
		select {
		case <-cancelled:
			cancelled = nil
			_ = j.Signal(-p.process.Pid, syscall.SIGKILL) // it may have ended just now
		case <-p.process.Stopped:
			if suspend == nil {
				continue
			}
			// If this process is stopped, nobody serves the workspace or minds the limits.
			_ = j.Signal(jail.Everyone, syscall.SIGSTOP)
			p.streams.Suspend()
			suspend()
			p.streams.Resume()
			_ = j.Signal(jail.Everyone, syscall.SIGCONT)
		case status := <-p.process.Ended:
			if p.status = status.ExitStatus(); status.Signaled() {
				p.status = 128 + int(status.Signal())
			}
			return
		}
	}
}

// conclude finds out whether something other than the command ended it.
func (p *Process) conclude(ctx context.Context) {
	s := p.sandbox
	switch ended := s.Err(); {
	case errors.Is(ended, ErrTimeout):
		p.status, p.err = statusTimeout, ended
	case errors.Is(context.Cause(ctx), errOutput):
		p.status, p.err = 128+int(syscall.SIGKILL), context.Cause(ctx) // even if it ended first: output was lost
		s.record(Event{Kind: audit.Session, Op: audit.OpLimit, Target: "limits.output", Decision: audit.Deny, Reason: p.err.Error()})
	case p.status == 0:
		_ = s.reportLimits(time.Time{})
	case ended != nil:
		p.err = errors.Join(s.reportLimits(p.began), ended) // the kernel may have picked init to kill
	case ctx.Err() != nil:
		p.err = context.Cause(ctx)
	default:
		p.err = s.reportLimits(p.began)
	}
}

var errOutput = errors.New("limits.output was reached")

// outputMeter returns what counts one command's output against limits.output, or nil.
func (s *Sandbox) outputMeter(kill context.CancelCauseFunc) func(int) int {
	limit := int64(s.gate.Policy().Limits.Output)
	if limit == 0 {
		return nil
	}
	var total atomic.Int64
	return func(n int) int {
		over := total.Add(int64(n)) - limit
		if over <= 0 {
			return n
		}
		kill(hint.Errorf("raise it, or send the output to a file", "%w: the command was stopped after %s", errOutput, text.Bytes(limit)))
		return int(max(int64(n)-over, 0))
	}
}

// Wait waits for the command to end, and returns what Run would.
func (p *Process) Wait() (status int, err error) {
	<-p.done
	return p.status, p.err
}

func (p *Process) relaySignals(ctx context.Context, signals <-chan os.Signal, started <-chan struct{}, callOff func()) {
	for {
		var sig os.Signal
		select {
		case <-ctx.Done():
			return
		case sig = <-signals:
		}
		if sig != nil && sig != syscall.SIGWINCH && sig != syscall.SIGTSTP {
			callOff() // which does nothing to a command that is past its approval
		}
		select {
		case <-ctx.Done():
			return
		case <-started:
		}
		switch number, _ := sig.(syscall.Signal); number {
		case 0: // the channel was closed
			return
		case syscall.SIGWINCH:
			p.streams.Resize()
		case syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTSTP, syscall.SIGCONT, syscall.SIGHUP:
			_ = p.sandbox.jail.Signal(-p.process.Pid, number) // it may have ended
		default:
			_ = p.sandbox.jail.Signal(p.process.Pid, number)
		}
	}
}
