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
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/seccomp"
	"github.com/belay-sandbox/belay/internal/seccomp/notify"
	"github.com/belay-sandbox/belay/policy"
)

// Commands is the command gate of one sandbox.
type Commands struct {
	gate    *gate.Gate
	shared  bool
	mode    policy.Gate
	filter  *seccomp.Filter
	shell   *shellGate
	steps   steps
	exits   exits
	sockets sockets

	attached    atomic.Bool
	jail        *jail.Jail
	listener    *notify.Listener
	fuseDevices func() map[[2]uint32]bool

	launching sync.Mutex
	ctx       context.Context // ends at Close
	cancel    context.CancelFunc
	work      sync.WaitGroup
}

// New picks the gate that the policy asks for and the machine allows, and puts its filter and its mounts in spec. The
// caller builds the sandbox and then calls Attach. A shared one has no namespaces: it has no place for the shell
// shim, and is on the host's network.
func New(g *gate.Gate, nextStep func() (uint64, error), shared bool, spec *jail.Spec) (c *Commands, err error) {
	p := g.Policy()
	c = &Commands{gate: g, shared: shared, mode: p.Commands.Gate}
	noListener := notify.CanListen()
	if err := c.chooseGate(noListener); err != nil {
		return nil, err
	}
	c.filter, err = seccomp.New(seccomp.Options{
		Allow: p.Syscalls.Allow, Deny: p.Syscalls.Deny, Nested: p.Syscalls.NestedSandboxes,
		Kill: p.Syscalls.Action == policy.ActionKill, Exec: c.mode == policy.GateExec,
		Root: unix.Geteuid() == 0, HostNetwork: c.shared,
	})
	if err != nil {
		return nil, err
	}
	spec.Listen, spec.Nested = noListener == nil, c.filter.Mounts()
	spec.Filter = c.filter.Program(spec.Listen)
	if c.mode == policy.GateShell {
		if c.shell, err = newShellGate(spec); err != nil {
			return nil, fmt.Errorf("setting up the shell shim: %w", err)
		}
	}
	c.steps = steps{gate: c.gate, next: nextStep, byNumber: map[uint64]*actor{}, splitsForks: c.mode == policy.GateExec}
	c.exits = exits{record: c.gate.Record, watched: map[int]*process{}}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c, nil
}

func (c *Commands) chooseGate(noListener error) error {
	if c.mode == policy.GateShell && c.shared {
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
	case restricts(c.gate.Policy()):
		return hint.Errorf("set commands.gate: shell to judge shell scripts instead; it does not see programs started without a shell",
			"command rules cannot be enforced: %s", cause)
	case c.shared:
		c.mode, loss = policy.GateOff, "commands and "+loss
	default:
		c.mode, loss = policy.GateShell, "commands are seen through the shell shim, and "+loss
	}
	c.gate.Notice(cause + ": " + loss)
	return nil
}

// restricts reports whether a policy could refuse any command.
func restricts(p *policy.Policy) bool {
	return len(p.Commands.Rules) > 0 || p.Commands.Default != policy.Allow
}

// Attach starts serving a sandbox that has been built, and takes over its listener.
func (c *Commands) Attach(j *jail.Jail) (err error) {
	c.jail, c.fuseDevices = j, sync.OnceValue(func() map[[2]uint32]bool { return fuseDevices(j.Pid()) })
	if c.listener, err = notify.Listen(j.Listener()); err != nil {
		return fmt.Errorf("listening for system calls: %w", err)
	}
	if err = c.exits.start(); err == nil {
		err = c.steps.open(j.Pid(), j.Proc(), c.shared)
	}
	if err != nil {
		return fmt.Errorf("preparing to track steps: %w", err)
	}
	c.attached.Store(true)
	c.work.Go(c.serve)
	if c.shell != nil {
		c.shell.unlink()
		c.work.Go(c.acceptShells)
	}
	return nil
}

// Reload follows a change of the live policy. Rules are read at each exec, so it only has to speak up where
// new ones meet a gate that stands in for the one asked for.
func (c *Commands) Reload() {
	if p := c.gate.Policy(); restricts(p) && p.Commands.Gate == policy.GateExec && c.mode != policy.GateExec {
		c.gate.Notice(fmt.Sprintf("this session runs with commands.gate: %s, so the command rules do not see every program", c.mode))
	}
}

// Close logs the programs that were still running and releases everything. Call it once the sandbox has ended.
func (c *Commands) Close() {
	c.cancel()
	if c.shell != nil {
		c.shell.close()
	}
	if c.listener == nil {
		return
	}
	c.attached.Store(false)
	c.listener.Stop()
	c.work.Wait()
	c.listener.Close()
	c.exits.close()
	c.sockets.close()
	c.steps.close()
}
