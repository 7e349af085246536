package undo

import (
	"os"
	"time"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/state"
)

// A Result names the step that a plan became. It is zero if there was nothing to do.
type Result struct {
	Session  string
	Step     uint64
	Warnings []string
}

// planLife is how long a plan is carried out without a second look, which would double the cost of a large undo.
const planLife = 20 * time.Millisecond

// Apply carries the plan out. With conflicts and without force it changes
// nothing, and returns a *ConflictError. If it is interrupted, a new plan for the
// same selection is what remains, and Finish carries that out.
func (p *Plan) Apply(force bool) (Result, error) {
	unlock, err := journal.Lock(p.ws)
	if err != nil {
		return Result{}, err
	}
	defer unlock()
	// The workspace may have changed while a person read the plan, or another undo held the lock.
	if p.basis != nil && (time.Since(p.made) > planLife || !p.basis.IsCurrent(p.ws)) {
		loaded, err := journal.Load(p.ws)
		if err != nil {
			return Result{}, err
		}
		fresh, err := p.request.plan(p.ws, summarise(loaded))
		if err != nil {
			return Result{}, err
		}
		*p = *fresh
	}
	return p.apply(force)
}

// apply needs the journal's lock.
func (p *Plan) apply(force bool) (Result, error) {
	p.made = time.Time{}
	if len(p.Conflicts) > 0 && !force {
		return Result{}, &ConflictError{p.Conflicts}
	}
	if p.Empty() {
		return Result{}, nil
	}
	step, err := p.ws.NextStep()
	if err != nil {
		return Result{}, err
	}
	result := Result{Session: state.NewSession(), Step: step}
	var recorders []*journal.Recorder
	for _, r := range p.roots {
		j := journal.Open(p.ws, journal.Config{Session: result.Session, TrashPath: r.trashPath})
		defer j.Close()
		recorder, err := j.Recorder(r.live.root)
		if err != nil {
			return Result{}, err
		}
		recorders = append(recorders, recorder)
	}
	p.request.Step, p.request.Force = step, force
	if err := p.request.save(p.ws); err != nil {
		return Result{}, err
	}
	defer os.Remove(requestFile(p.ws))
	if err := recorders[0].Mark(step, journal.Undo, p.targets); err != nil {
		return Result{}, err
	}
	if err := p.log(result); err != nil {
		result.Warnings = []string{"`belay log` will not show this step: " + err.Error()}
	}
	for i, r := range p.roots {
		if err := r.apply(recorders[i], step); err != nil {
			return result, hint.Errorf("nothing is lost: fix that, and run the same command again to finish", "step %d stopped half-way: %w", step, err)
		}
	}
	return result, recorders[0].Mark(step, journal.Undone, nil)
}

// log puts the step in the timeline. The journal is the record that matters, so a failure is only a warning.
func (p *Plan) log(result Result) error {
	log, err := audit.Open(p.ws, result.Session, "")
	if err != nil {
		return err
	}
	record := func(kind audit.Kind, op, target, to string) {
		log.Record(audit.Event{Time: time.Now(), Session: result.Session, Step: result.Step, Kind: kind, Op: op, Target: target, To: to, Decision: audit.Allow})
	}
	command := "belay " + p.op + " (" + p.Title + ")"
	record(audit.Session, audit.OpStart, command, "")
	record(audit.Exec, audit.OpStep, command, "")
	ops := map[Action]string{toRestore: audit.OpCreate, toRevert: audit.OpWrite, toRemove: audit.OpDelete, toMove: audit.OpRename}
	for _, c := range p.Changes {
		record(audit.File, ops[c.Action], c.Path, c.To)
	}
	record(audit.Session, audit.OpEnd, command, "")
	return log.Close()
}
