package audit

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"maps"
	"math"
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
}

// Add takes the next event of the session.
func (t *Timeline) Add(e *Event) {
	if t.steps == nil {
		t.Session, t.Started, t.steps = e.Session, e.Time, map[uint64]*Step{}
	}
	if e.Op == OpUndo && t.Command == "" {
		t.Command = "belay undo"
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
		s.status, s.ms = e.Status, e.Milliseconds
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
	case s.undo:
		return "undo " + text.Safe(s.command)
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
	if s.ms > 0 {
		facts = append(facts, duration(s.ms))
	}
	if s.commands > 1 {
		facts = append(facts, count(s.commands, "program"))
	}
	return strings.Join(facts, ", ")
}

// Printer writes timelines and events for people.
type Printer struct {
	Colour bool
	Full   bool // leave nothing out
	Hints  bool // say how each denial could be lifted
}

// Terminal colours (SGR parameters).
const (
	bold   = "1"
	faint  = "2"
	red    = "31"
	yellow = "33"
)

func (p Printer) paint(colour, s string) string {
	if !p.Colour || s == "" {
		return s
	}
	return "\x1b[" + colour + "m" + s + "\x1b[0m"
}

func (p Printer) fit(s string) string {
	if p.Full {
		return s
	}
	return shorten(s, 300)
}

// Timeline writes a session, step by step.
func (p Printer) Timeline(w io.Writer, t *Timeline) error {
	few := 8
	if p.Full || p.Hints {
		few = math.MaxInt32
	}
	out := bufio.NewWriter(w)
	fmt.Fprintf(out, "%s  %s  %s\n", p.paint(bold, "session "+text.Safe(t.Session)), t.Started.Local().Format(time.DateTime), p.fit(t.Command))
	steps, chores := t.Steps(), 0
	if !p.Full {
		steps, chores = withoutChores(steps)
	}
	for _, step := range steps {
		fmt.Fprintf(out, "  %s %s  %s", p.paint(bold, stepName(step.Number)), p.clock(step.Started), p.fit(step.Title()))
		if outcome := step.Outcome(); outcome != "" && !p.Hints {
			fmt.Fprint(out, "  ", p.paint(faint, "("+outcome+")"))
		}
		fmt.Fprintln(out)
		p.rows(out, step, few)
	}
	if chores > 0 {
		fmt.Fprintf(out, "  %s\n", p.paint(faint, "and "+count(chores, "git command")+" of the agent's own that changed nothing (see --full)"))
	}
	if e := t.End; e != nil && !p.Hints {
		line := "ended after " + duration(e.Milliseconds)
		if e.Status != nil {
			line += " with status " + strconv.Itoa(*e.Status)
		}
		for _, more := range []string{text.Safe(e.Reason), e.usage()} {
			if more != "" {
				line += "; " + more
			}
		}
		fmt.Fprintf(out, "  %s\n", p.paint(faint, line))
	}
	return out.Flush()
}

func (p Printer) rows(out io.Writer, step *Step, few int) {
	denied := step.refused
	for _, row := range step.Rows(few) {
		fmt.Fprintf(out, "      %s %s\n", p.label(row.Label), p.fit(row.Text))
		if row.Label == LabelDenied && p.Hints {
			if denied[0].Hint != "" {
				fmt.Fprintf(out, "      %s %s\n", p.label("hint"), text.Safe(denied[0].Hint))
			}
			denied = denied[1:]
		}
	}
}

// Event writes one event on one line.
func (p Printer) Event(w io.Writer, e *Event) error {
	_, err := fmt.Fprintf(w, "%s %s %s %s %s\n", p.clock(e.Time), p.paint(faint, text.Safe(e.Session)),
		p.paint(bold, stepName(e.Step)), p.label(e.Label()), p.fit(e.Describe()))
	return err
}

// Label sorts an event for a list of them.
func (e *Event) Label() string {
	switch {
	case e.Kind == Approval:
		return LabelAsked
	case e.Decision == Deny:
		return LabelDenied
	case e.Kind == Exec && e.Op == OpEnd:
		return "ended"
	case e.Kind == Exec && e.Op == OpRun:
		return "ran"
	case e.Kind == Exec:
		return "started"
	}
	return text.Safe(string(e.Kind))
}

func (p Printer) clock(t time.Time) string { return p.paint(faint, t.Local().Format(time.TimeOnly)) }

func (p Printer) label(label string) string {
	colour := faint
	switch label {
	case LabelDenied:
		colour = red
	case LabelAsked:
		colour = yellow
	}
	return p.paint(colour, label) + strings.Repeat(" ", max(0, 8-len(label)))
}

func stepName(number uint64) string {
	if number == 0 {
		return "step -  "
	}
	return fmt.Sprintf("step %-3d", number)
}
