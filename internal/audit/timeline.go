package audit

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/internal/text"
)

// Timeline is one session's events, gathered by step. Its zero value is empty.
type Timeline struct {
	Session string
	Command string // safe to print
	Started time.Time
	End     *Event // nil while it runs, or if it was killed

	steps map[uint64]*Step
}

// Step is one command that the agent ran, with all that came of it.
type Step struct {
	Number  uint64
	Started time.Time
	Tally

	command string
	agent   bool   // the step is what the agent did itself, between commands
	program string // the base name of what it ran
	status  *int
	ms      float64
	failure string // why the command could not start
}

// Add takes the next event of the session.
func (t *Timeline) Add(e *Event) {
	if t.steps == nil {
		t.Session, t.Started, t.steps = e.Session, e.Time, map[uint64]*Step{}
	}
	switch {
	case e.Kind == Session && e.Op == OpStart:
		t.Command = text.Safe(e.Target)
	case e.Kind == Session && e.Op == OpEnd:
		t.End = new(*e)
	default:
		step := t.steps[e.Step]
		if step == nil {
			step = &Step{Number: e.Step, Started: e.Time}
			t.steps[e.Step] = step
		}
		step.add(e)
	}
}

func (s *Step) add(e *Event) {
	s.Add(e)
	if e.Time.Before(s.Started) {
		s.Started = e.Time
	}
	if e.Titles() {
		s.command, s.agent = e.Target, e.Op == OpAgent
		if len(e.Args) > 0 {
			s.program = path.Base(e.Args[0])
		}
	} else if e.Kind == Exec && e.Op == OpEnd {
		s.status, s.ms, s.failure = e.Status, e.Milliseconds, e.Reason
	}
}

// Steps returns the steps in order. What belongs to no step comes last, as step 0.
func (t *Timeline) Steps() []*Step {
	return slices.SortedFunc(maps.Values(t.steps), func(a, b *Step) int { return cmp.Compare(a.Number-1, b.Number-1) })
}

// Forget drops all but the latest steps, so that a view of a long session has bounded memory.
func (t *Timeline) Forget(keep int) {
	if len(t.steps) > keep {
		for _, step := range t.Steps()[:len(t.steps)-keep] {
			delete(t.steps, step.Number)
		}
	}
}

// KeepDenials drops the steps that met no refusal.
func (t *Timeline) KeepDenials() {
	maps.DeleteFunc(t.steps, func(_ uint64, s *Step) bool { return s.Denials == 0 })
}

// withoutChores leaves out the git commands that an agent runs to draw its prompt, and counts them. The model's
// commands go through a shell, and a person's come from one, so both stay. So does any step with something to show.
func withoutChores(steps []*Step) ([]*Step, int) {
	all := len(steps)
	if slices.ContainsFunc(steps, func(s *Step) bool { return s.agent && !strings.HasSuffix(s.program, "sh") }) {
		steps = slices.DeleteFunc(steps, func(s *Step) bool {
			return s.program == "git" && !s.agent && s.status != nil && len(s.Rows(1)) == 0
		})
	}
	return steps, all - len(steps)
}

// Title returns the step's command, or what it stands for if it has none. It is safe to print.
func (s *Step) Title() string {
	switch {
	case s.Number == 0:
		return "(outside any step)"
	case s.command == "":
		return "(an unknown command)"
	case s.agent:
		return text.Safe(clip(s.command, 40)) + " (itself)" // its first step has it whole
	}
	return text.Safe(s.command)
}

// Outcome says how the step's command ended, if that is known.
func (s *Step) Outcome() string {
	var facts []string
	if s.status != nil {
		facts = append(facts, "exit "+strconv.Itoa(*s.status))
	}
	if s.failure != "" {
		facts = append(facts, text.Safe(s.failure))
	}
	if s.ms > 0 {
		facts = append(facts, duration(s.ms))
	}
	if s.commands > 1 {
		facts = append(facts, count(s.commands, "program"))
	}
	return strings.Join(facts, ", ")
}
