// Package shim is the command gate. It judges and logs the programs that a sandbox starts, answers the system
// calls that its filter refuses, knows which step each process belongs to, and tells a step why it was refused.
//
// It trusts the kernel to say who is calling. Arguments and step tags are the sandbox's own word, and a
// determined program can change them: command rules and steps are guard rails, while files and network are
// the boundary.
package shim

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/seccomp"
	"github.com/belay-sandbox/belay/internal/seccomp/notify"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

// Config is what the gate needs before there is a sandbox.
type Config struct {
	Gate     *gate.Gate
	NextStep func() (uint64, error)
	Shared   bool // the sandbox has no namespaces: no place for the shell shim, and the host's network
}

// Commands is the command gate of one sandbox.
type Commands struct {
	config  Config
	mode    policy.Gate
	filter  *seccomp.Filter
	listens bool
	shell   *shellGate
	steps   steps
	exits   exits
	sockets sockets

	jail     *jail.Jail
	listener *notify.Listener
	attached chan struct{}

	fuseDevices func() map[[2]uint32]bool

	launching sync.Mutex
	ctx       context.Context
	cancel    context.CancelFunc
	work      sync.WaitGroup
}

// New picks the gate that the policy asks for and the machine allows. The caller builds the sandbox with Filter
// and Mounts, and then calls Attach.
func New(config Config) (*Commands, error) {
	p := config.Gate.Policy()
	c := &Commands{config: config, mode: p.Commands.Gate, attached: make(chan struct{})}
	noListener := notify.CanListen()
	c.listens = noListener == nil
	if err := c.chooseGate(noListener); err != nil {
		return nil, err
	}
	var err error
	c.filter, err = seccomp.New(seccomp.Options{
		Allow: p.Syscalls.Allow, Deny: p.Syscalls.Deny, Nested: p.Syscalls.NestedSandboxes,
		Kill: p.Syscalls.Action == policy.ActionKill, Exec: c.mode == policy.GateExec,
		Root: unix.Geteuid() == 0, HostNetwork: config.Shared,
	})
	if err != nil {
		return nil, err
	}
	if c.mode == policy.GateShell {
		if c.shell, err = newShellGate(); err != nil {
			return nil, fmt.Errorf("setting up the shell shim: %w", err)
		}
	}
	c.steps = steps{next: c.nextStep, record: c.record, byNumber: map[uint64]*actor{}, splitsForks: c.mode == policy.GateExec}
	c.exits.record = c.record
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c, nil
}

func (c *Commands) chooseGate(noListener error) error {
	if c.mode == policy.GateShell && c.config.Shared {
		return hint.Errorf("use commands.gate: exec, or more isolation", "the shell shim needs a mount namespace")
	}
	if noListener == nil {
		return nil
	}
	cause := fmt.Sprintf("the kernel gives no seccomp listener (%v)", noListener)
	if errors.Is(noListener, unix.EBUSY) {
		cause = "another program, such as WSL2 or an outer sandbox, holds the one seccomp listener"
	}
	loss := "refused system calls are not logged"
	switch {
	case c.mode != policy.GateExec:
	case restricts(c.config.Gate.Policy()):
		return hint.Errorf("set commands.gate: shell to judge shell scripts instead; it does not see programs started without a shell",
			"command rules cannot be enforced: %s", cause)
	case c.config.Shared:
		c.mode, loss = policy.GateOff, "commands and "+loss
	default:
		c.mode, loss = policy.GateShell, "commands are seen through the shell shim, and "+loss
	}
	c.config.Gate.Notice(cause + ": " + loss)
	return nil
}

// restricts reports whether a policy could refuse any command.
func restricts(p *policy.Policy) bool {
	return len(p.Commands.Rules) > 0 || p.Commands.Default != policy.Allow
}

// Filter returns the seccomp program for every command, and whether to install it with a listener.
func (c *Commands) Filter() (program []unix.SockFilter, listen bool) {
	return c.filter.Program(c.listens), c.listens
}

// Nests reports whether commands may mount, which Landlock's file rules would forbid.
func (c *Commands) Nests() bool { return c.filter.Mounts() }

// Attach starts serving a sandbox that has been built, and takes over its listener.
func (c *Commands) Attach(j *jail.Jail) error {
	c.jail = j
	c.fuseDevices = sync.OnceValue(func() map[[2]uint32]bool { return fuseDevices(j.Pid()) })
	if err := c.steps.processes.open(j.Pid(), j.Proc(), c.config.Shared); err != nil {
		return fmt.Errorf("preparing to track steps: %w", err)
	}
	close(c.attached)
	if c.listens {
		var err error
		if c.listener, err = notify.Listen(j.Listener()); err != nil {
			return fmt.Errorf("listening for system calls: %w", err)
		}
		c.work.Go(c.receive)
	}
	if c.shell != nil {
		c.shell.unlink()
		c.work.Go(c.acceptShells)
	}
	return nil
}

func (c *Commands) isAttached() bool {
	select {
	case <-c.attached:
		return true
	default:
		return false
	}
}

// Reload follows a change of the live policy. Rules are read at each exec, so it only has to speak up where
// new ones meet a gate that stands in for the one asked for.
func (c *Commands) Reload() {
	if p := c.config.Gate.Policy(); restricts(p) && p.Commands.Gate == policy.GateExec && c.mode != policy.GateExec {
		c.config.Gate.Notice(fmt.Sprintf("this session runs with commands.gate: %s, so the command rules do not see every program", c.mode))
	}
}

// Close logs the programs that were still running and releases everything. Call it once the sandbox has ended.
func (c *Commands) Close() {
	c.cancel()
	if c.listener != nil {
		c.listener.Stop()
	}
	if c.shell != nil {
		c.shell.close()
	}
	c.work.Wait()
	if c.listener != nil {
		c.listener.Close()
	}
	c.exits.close()
	c.sockets.close()
	c.steps.processes.close()
}

// A Command is one that the sandbox's init is about to start.
type Command struct {
	Argv, Env []string
	Dir       string
	Agent     bool // each command that it runs is a step; otherwise it is one step with all of them
}

// ErrRefused is what Launch wraps when the policy or a person says no.
var ErrRefused = errors.New("refused")

// Launch judges a command, opens its step, and calls start, which returns once init has started it. The caller
// reports the command's status to exited.
//
// The verdict comes before the fork, because init cannot do anything else while a child of its waits in exec.
func (c *Commands) Launch(ctx context.Context, cmd Command, start func() error) (exited func(status int), err error) {
	p := c.config.Gate.Policy()
	x := &execution{Exec: policy.Exec{Argv: cmd.Argv, Path: cmd.Argv[0]}, dir: cmd.Dir, began: time.Now()}
	if restricts(p) || len(p.Commands.Agents) > 0 {
		if err := c.lookPath(x, cmd.Env); err != nil && restricts(p) {
			return nil, fmt.Errorf("finding %s: %w", shorten(text.Safe(x.Path)), err)
		}
	}
	prog, _ := c.identify(x, c.jail.Pid(), true)
	a, step := c.steps.launch(x, prog, cmd.Agent)
	exited = func(status int) { c.record(x.ended(audit.OpEnd, step, time.Now(), &status)) }

	if d := p.Command(x.Exec); c.mode != policy.GateOff && !c.admit(ctx, d, x, step) {
		exited(statusRefused)
		what := shorten(text.Command(cmd.Argv))
		if d.Effect == policy.Ask {
			return nil, hint.Errorf("answer with `belay approve` while it waits", "%w to run %s: it was not approved", ErrRefused, what)
		}
		return nil, hint.Errorf(d.Hint, "%w to run %s: %s", ErrRefused, what, text.Safe(d.Reason))
	}

	c.launching.Lock()
	defer c.launching.Unlock()
	procs := &c.steps.processes
	if err := procs.setTag(c.jail.Pid(), a.tag); err != nil {
		return nil, fmt.Errorf("tagging the command's step: %w", err)
	}
	c.steps.expect(a, true)
	err = start()
	_ = procs.setTag(c.jail.Pid(), 0) // fails only if init has gone
	if err != nil {
		c.steps.expect(a, false)
		c.record(x.ended(audit.OpEnd, step, time.Now(), nil))
		return nil, err
	}
	if c.mode != policy.GateExec {
		c.steps.adopt(a, procs.childTagged(c.jail.Pid(), a.tag))
	}
	return exited, nil
}

// lookPath finds the program as init will. That there is none is for init to say.
func (c *Commands) lookPath(x *execution, env []string) error {
	dirs := []string{""}
	for _, v := range env {
		if list, ok := strings.CutPrefix(v, "PATH="); ok && !strings.Contains(x.Path, "/") {
			dirs = filepath.SplitList(list)
		}
	}
	for _, dir := range dirs {
		path := filepath.Join(dir, x.Path)
		if real, err := c.resolve(c.jail.Pid(), absolute(x.dir, path), true); err == nil {
			x.Path, x.Resolved = path, real
			return nil
		} else if passing(err) {
			return err
		}
	}
	return nil
}

func (c *Commands) admit(ctx context.Context, d policy.Decision, x *execution, step uint64) bool {
	if d.Effect == policy.Allow {
		return true
	}
	return c.config.Gate.Admit(ctx, d, audit.Event{
		Step: step, Kind: audit.Exec, Op: audit.OpRun, Target: text.Command(x.Argv), Args: x.Argv, Dir: x.dir,
	})
}

// record logs an allowed exec event.
func (c *Commands) record(e audit.Event) {
	if e.Kind = audit.Exec; e.Op == audit.OpStep {
		e.Target = titleOf(e.Args)
	} else {
		e.Target = text.Command(e.Args)
	}
	c.config.Gate.Record(e)
}

func (c *Commands) nextStep() uint64 {
	step, err := c.config.NextStep()
	if err != nil {
		c.config.Gate.Notice("cannot number a step, so what it does is logged under step 0: " + err.Error())
	}
	return step
}
