package shim

import (
	"sync"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/gate"
)

// An actor is what a tag stands for: an agent, or one step with all its descendants.
type actor struct {
	tag   uint64
	agent bool

	// Guarded by steps.mu.
	step     uint64  // for an agent, its own step; 0 until it next does something
	leader   int     // the first process; 0 until it is known
	latest   int     // the last process seen acting, in case the leader has gone
	program  program // the agent's, or for a step that of the agent which ran it
	title    *execution
	launched bool // judged by Launch, and not yet seen by the gate
	forked   bool // a step opened by a shell's child that has not yet said what it runs
	ran      bool // the agent has run a command

	told explained
}

// steps knows which step each process belongs to.
type steps struct {
	processes
	gate        *gate.Gate
	next        func() (uint64, error)
	splitsForks bool // every exec is seen, so an agent's child that still has the agent's tag has made none

	mu       sync.Mutex
	actors   []*actor // by tag, from 1
	byNumber map[uint64]*actor
}

// StepOfProcess returns the step of a thread, named as in the sandbox's pid namespace, or 0. It opens a step for an
// agent that has none, so call it only for something that will be recorded.
func (c *Commands) StepOfProcess(thread uint32) uint64 {
	if !c.attached.Load() {
		return 0
	}
	tag, pid := c.steps.innerTag(thread)
	return c.steps.blame(c.steps.tagged(tag), pid)
}

func (s *steps) of(pid int) *actor { return s.tagged(s.tag(pid)) }

func (s *steps) tagged(tag uint64) *actor {
	s.mu.Lock()
	defer s.mu.Unlock()
	if tag == 0 || tag > uint64(len(s.actors)) {
		return nil
	}
	return s.actors[tag-1]
}

// blame returns the step in which an actor's process is acting now. The pid is 0 if it is not known.
func (s *steps) blame(a *actor, pid int) uint64 {
	if a == nil {
		return 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if pid != 0 && s.splitsForks && a.agent && a.program.shell && !a.launched && pid != a.leader {
		// bash opens the file of `sort > out` between fork and exec, and that belongs to the command.
		child := s.split(pid, a, false, a.program)
		child.forked, child.title = true, a.title
		a = child
	}
	if pid != 0 {
		a.latest = pid
	}
	return s.current(a)
}

// current returns an actor's step, and opens one of its own if it has none.
func (s *steps) current(a *actor) uint64 {
	if a.step == 0 && a.title != nil {
		s.begin(a, a.title.event(audit.OpAgent))
	}
	return a.step
}

// begin logs that an actor's step begins, and numbers it if need be.
func (s *steps) begin(a *actor, e audit.Event) {
	if a.step == 0 {
		var err error
		if a.step, err = s.next(); err != nil {
			s.gate.Notice("cannot number a step, so what it does is logged under step 0: " + err.Error())
		}
		s.byNumber[a.step] = a
	}
	e.Step = a.step
	s.gate.Record(e)
}

// beginWith makes x the command of an actor's step.
func (s *steps) beginWith(a *actor, x *execution) {
	s.begin(a, x.event(audit.OpStep))
	x.step, x.first = a.step, true
}

// split gives a process, and so all that it starts, to a new actor.
func (s *steps) split(pid int, from *actor, agent bool, prog program) *actor {
	a := &actor{tag: uint64(len(s.actors) + 1), agent: agent, leader: pid, program: prog}
	s.actors = append(s.actors, a)
	if pid != 0 {
		_ = s.setTag(pid, a.tag) // if it lowered its own hard limit, it stays with its old step
	}
	if from != nil && from.agent && !agent {
		from.ran, from.step = true, 0 // what the agent does next comes after this command
	}
	return a
}

// launch opens the step of a command that init is about to start.
func (s *steps) launch(x *execution, prog program, agent bool) *actor {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := s.split(0, nil, agent || prog.named, prog)
	a.title = x
	s.beginWith(a, x)
	return a
}

// expect says whether init is starting an actor's command. Its exec is not judged again, so that must not be
// left open for a command that never starts.
func (s *steps) expect(a *actor, starting bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a.launched = starting
}

// adopt names the process of a launched command, where no exec will.
func (s *steps) adopt(a *actor, pid int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a.leader = pid
	a.launched = pid != 0 && a.program.shell // a shell has yet to report through the shim
}

// arrive reports whether this is the first that the gate sees of a launched command.
func (s *steps) arrive(a *actor, pid int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if a == nil || !a.launched || a.leader != 0 && a.leader != pid {
		return false
	}
	a.leader, a.launched = pid, false
	return true
}

// enter places a process that is about to run a program, and gives x the step that it is logged under.
func (s *steps) enter(pid int, a *actor, x *execution, prog program) {
	s.mu.Lock()
	defer s.mu.Unlock()
	own := a != nil && pid == a.leader
	switch {
	case a == nil: // it threw its tag away
		a = s.split(pid, nil, prog.named, prog)
		a.title = x

	case a.forked && own && !prog.named:
		a.forked, a.title = false, nil

	case !a.agent && prog.named && prog.real != a.program.real, a.agent && !own && a.program.continuedBy(prog):
		s.split(pid, a, true, prog).title = x
		x.step = s.current(a)
		return

	case !a.agent:
		x.step = s.current(a)
		return

	case own && (!a.program.inline || !a.ran || prog.named):
		// A launcher or an interpreter takes the agent's place. The exception is the last command of
		// `bash -c 'a; b'`, which bash runs without a fork.
		if !a.program.named {
			a.title = x
		}
		prog.named = prog.named || a.program.named
		a.program = prog
		x.step = s.current(a)
		return

	default:
		a = s.split(pid, a, false, a.program)
	}
	s.beginWith(a, x)
}

// listeners returns a step's actor and the processes whose stderr may be the step's, best first.
func (s *steps) listeners(step uint64) (*actor, []int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := s.byNumber[step]
	if a == nil || step == 0 {
		return nil, nil
	}
	return a, []int{a.leader, a.latest}
}

// sole returns the only actor that there has been, if so.
func (s *steps) sole() *actor {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.actors) != 1 {
		return nil
	}
	return s.actors[0]
}
