package watch

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/belay-sandbox/belay/internal/approve"
	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/internal/undo"
)

// What a view shows of a diff or of a plan to undo.
const (
	maxDiffBytes = 512 << 10
	maxPlanLines = 200
)

// order is what the user wants done about a question or a step.
type order struct {
	Session string         `json:"session"`
	Answer  approve.Answer `json:"answer"`
	Step    uint64         `json:"step"`
	Force   bool           `json:"force"`
}

// report is the result of an order, as text.
type report struct {
	Title     string   `json:"title"`
	Lines     []string `json:"lines"`
	Conflicts bool     `json:"conflicts"` // an undo would need force
}

// explain puts an error and its hint on one safe line.
func explain(err error) string {
	if h := hint.Of(err); h != "" {
		return text.Safe(err.Error() + ": " + h)
	}
	return text.Safe(err.Error())
}

func (b *Board) answer(o order) (report, error) {
	s, err := control.Find(o.Session)
	if err == nil {
		err = approve.Send(s, o.Answer)
	}
	return report{Title: o.Answer.String()}, err
}

// workspace returns where a step was run. Step 0 is refused: to undo, it would select a whole session.
func (b *Board) workspace(o order) (*state.Workspace, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if f := b.sessions[o.Session]; f != nil && o.Step > 0 && f.ws != nil && f.ws.Present() {
		return f.ws, nil
	}
	return nil, hint.Errorf("use `belay diff` and `belay undo`", "step %d of session %s is not on show", o.Step, o.Session)
}

func (b *Board) diff(o order) (report, error) {
	ws, err := b.workspace(o)
	if err != nil {
		return report{}, err
	}
	patch, err := undo.Diff(ws, undo.Selection{Step: o.Step}, nil)
	if err != nil {
		return report{}, err
	}
	var out cappedBuffer
	if err = patch.Write(&out, undo.ForPerson); errors.Is(err, errFull) {
		fmt.Fprintf(&out.kept, "\n… `belay diff %d` shows the rest", o.Step)
	} else if err != nil {
		return report{}, err
	}
	r := report{Title: fmt.Sprintf("Changes of step %d", o.Step)}
	for line := range strings.Lines(out.kept.String()) {
		r.add(strings.ReplaceAll(strings.TrimSuffix(line, "\n"), "\t", "    "))
	}
	if len(r.Lines) == 0 {
		r.add("Nothing to show: only folders, times or git's own files changed.")
	}
	r.add(patch.Warnings...)
	return r, nil
}

func (r *report) add(lines ...string) {
	for _, line := range lines {
		r.Lines = append(r.Lines, text.Safe(line))
	}
}

var errFull = errors.New("too long to show")

type cappedBuffer struct{ kept bytes.Buffer }

func (c *cappedBuffer) Write(p []byte) (int, error) {
	n, _ := c.kept.Write(p[:min(len(p), maxDiffBytes-c.kept.Len())])
	if n < len(p) {
		return n, errFull
	}
	return n, nil
}

func (b *Board) newPlan(o order) (*undo.Plan, error) {
	ws, err := b.workspace(o)
	if err != nil {
		return nil, err
	}
	return undo.NewPlan(ws, undo.Selection{Step: o.Step}, nil)
}

// plan says what undoing a step would do.
func (b *Board) plan(o order) (report, error) {
	plan, err := b.newPlan(o)
	if err != nil {
		return report{}, err
	}
	r := report{Title: fmt.Sprintf("Undo %s: %s?", plan.Title, plan.Summary()), Conflicts: len(plan.Conflicts) > 0}
	if r.Conflicts {
		r.add("These have changed since. If you go ahead, the newer versions go to the trash.")
	}
	for _, c := range plan.Conflicts {
		r.add("! " + c.Path + ": " + c.Reason)
	}
	if r.add(plan.Warnings...); plan.Empty() {
		return report{Title: "There is nothing left to undo in " + plan.Title}, nil
	}
	for _, c := range plan.Changes {
		if c.To != "" {
			c.Path += " to " + c.To
		}
		r.add(fmt.Sprintf("%-8s %s", c.Action, c.Path))
	}
	if more := len(r.Lines) - maxPlanLines; more > 0 {
		r.Lines = append(r.Lines[:maxPlanLines], fmt.Sprintf("… and %d more", more))
	}
	return r, nil
}

func (b *Board) undo(o order) (report, error) {
	plan, err := b.newPlan(o)
	if err != nil {
		return report{}, err
	}
	result, err := plan.Apply(o.Force)
	if result.Step == 0 {
		return report{Title: "There was nothing left to undo"}, err
	}
	return report{Title: fmt.Sprintf("Undid %s; `belay undo %d` takes that back", plan.Title, result.Step)}, err
}
