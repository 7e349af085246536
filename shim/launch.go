package shim

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

// The statuses of a command that never ran.
const (
	statusFailed   = 125
	statusRefused  = 126
	statusNotFound = 127
)

// notStarted is an error of Launch that has a status of its own.
type notStarted struct {
	error
	status int
}

func (e notStarted) Unwrap() error { return e.error }

// Status returns the exit status that stands for an error from Launch.
func Status(err error) int {
	if e, ok := errors.AsType[notStarted](err); ok {
		return e.status
	}
	return statusFailed
}

// Launch opens a command's step, judges it, and has init start it with the three streams. Each command that an agent
// runs is a step; any other command is one step with all that it runs. The caller reports the status to exited.
//
// The verdict comes before the fork, because init cannot do anything else while a child of its waits in exec.
func (c *Commands) Launch(ctx context.Context, cmd jail.Command, streams [3]int, agent bool) (_ *jail.Process, exited func(status int), err error) {
	x := &execution{Exec: policy.Exec{Argv: cmd.Argv, Path: cmd.Argv[0]}, dir: cmd.Dir, began: time.Now()}
	if p := c.gate.Policy(); restricts(p) || len(p.Commands.Agents) > 0 {
		x.Exec, err = locate(cmd.Argv, jail.SearchPath(cmd.Env), func(path string) (string, error) { return c.resolve(x, c.jail.Pid(), path) })
		if err != nil && restricts(p) {
			return nil, nil, fmt.Errorf("finding %s: %w", shorten(text.Safe(x.Path)), err)
		}
	}
	a := c.steps.launch(x, c.identify(x, c.jail.Pid()), agent)
	exited = func(status int) { c.gate.Record(x.ended(time.Now(), &status)) }

	if d, ok := c.judge(ctx, x, nil); !ok {
		exited(statusRefused)
		if d.Effect == policy.Ask {
			d.Reason, d.Hint = "it was not approved", "answer with `belay approve` while it waits"
		}
		err = hint.Errorf(d.Hint, "refused to run %s: %s", shorten(text.Command(cmd.Argv)), text.Safe(d.Reason))
		return nil, nil, notStarted{err, statusRefused}
	}
	process, err := c.start(a, cmd, streams)
	if err != nil {
		e := x.ended(time.Now(), new(Status(err)))
		e.Reason, e.Hint = err.Error(), hint.Of(err)
		c.gate.Record(e)
		return nil, nil, err
	}
	return process, exited, nil
}

// start lends init an actor's tag for the one fork.
func (c *Commands) start(a *actor, cmd jail.Command, streams [3]int) (*jail.Process, error) {
	c.launching.Lock()
	defer c.launching.Unlock()
	if err := c.steps.setTag(c.jail.Pid(), a.tag); err != nil {
		return nil, fmt.Errorf("tagging the command's step: %w", err)
	}
	c.steps.expect(a, true)
	process, err := c.jail.Spawn(cmd, streams)
	_ = c.steps.setTag(c.jail.Pid(), 0) // fails only if init has gone
	if err != nil {
		c.steps.expect(a, false)
	} else if c.mode != policy.GateExec {
		c.steps.adopt(a, c.steps.childTagged(c.jail.Pid(), a.tag))
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = notStarted{err, statusNotFound}
	case errors.Is(err, fs.ErrPermission):
		err = notStarted{err, statusRefused}
	}
	return process, err
}
