package audit

import (
	"bufio"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/internal/text"
)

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
