package undo

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
)

// A request is what a plan was made from. It is on disk while the plan is carried out, so one
// that is found without the journal's lock held belongs to a process that was killed.
// Paths are bytes, because a JSON string holds only UTF-8.
type request struct {
	Step     uint64    `json:"step"`
	Title    string    `json:"title"`
	Force    bool      `json:"force,omitempty"`
	Steps    []string  `json:"steps,omitempty"`
	Paths    [][]byte  `json:"paths,omitempty"`
	Restores []restore `json:"restores,omitempty"`
}

// A restore is a Target: the records of an entry, its own first.
type restore struct {
	Records []uint64 `json:"records"`
	To      []byte   `json:"to"`
}

func requestFile(ws *state.Workspace) string { return filepath.Join(ws.Dir, "journal", "unfinished") }

func (r *request) save(ws *state.Workspace) error {
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return state.WriteFile(requestFile(ws), data)
}

func (r *request) addTarget(t Target) {
	records := []uint64{t.Seq}
	for _, rec := range t.Members {
		records = append(records, rec.Seq)
	}
	r.Restores = append(r.Restores, restore{records, []byte(t.To)})
}

// Finish completes an undo or a restore whose process was killed, and returns a line for the user if it
// found one. It tries once, and forces only what the killed command would have: nobody has agreed to give
// up what was changed since.
// As a rule it costs one system call.
func Finish(ws *state.Workspace) (line string, finished bool) {
	info, err := os.Lstat(requestFile(ws))
	if err != nil {
		return "", false
	}
	unlock, err := journal.TryLock(ws)
	if err != nil {
		return "", false // it is still at work
	}
	defer unlock()
	data, err := os.ReadFile(requestFile(ws))
	if err != nil {
		return "", false // it has just ended
	}
	defer os.Remove(requestFile(ws))
	var r request
	if json.Unmarshal(data, &r) != nil {
		return "an undo or restore was interrupted; run it again to finish it", false
	}
	op := "undo"
	if r.Restores != nil {
		op = "restore"
	}
	what := fmt.Sprintf("step %d, the interrupted %s of %s", r.Step, op, r.Title)
	err = r.finish(ws, info.ModTime().UnixNano())
	if conflict, ok := errors.AsType[*ConflictError](err); ok {
		err = fmt.Errorf("%s: %s", conflict.Conflicts[0].Path, conflict.Conflicts[0].Reason)
	}
	if err != nil {
		return text.Safe(fmt.Sprintf("cannot finish %s (%v); nothing is lost: run it again, with --force if need be", what, err)), false
	}
	return text.Safe("finished " + what), true
}

// plan makes an undo's plan anew.
func (r *request) plan(ws *state.Workspace, h *history) (*Plan, error) {
	var paths []string
	for _, p := range r.Paths {
		paths = append(paths, string(p))
	}
	return h.plan(ws, h.choose(r.Title, func(s *step) bool { return slices.Contains(r.Steps, s.key.String()) }), paths)
}

// finish does what is left of a request that was made at the time asked.
func (r *request) finish(ws *state.Workspace, asked int64) error {
	trash, err := OpenTrash(ws)
	if err != nil {
		return err
	}
	h := summarise(trash.history)
	killed := h.steps[stepKey{step: r.Step}]
	if killed != nil && killed.ended {
		return nil
	}
	for _, word := range r.Steps {
		if s := h.steps[parseKey(word)]; s != nil && killed != nil && s.last > killed.began {
			return fmt.Errorf("step %s has changed more since", word)
		}
	}
	var p *Plan
	if r.Restores != nil {
		p, err = trash.plan(r.targets(h.Records))
	} else {
		p, err = r.plan(ws, h)
	}
	if err != nil {
		return err
	}
	result, err := p.apply(r.Force && !p.hasConflictAfter(asked, r.Step, h))
	if err != nil || result.Step != 0 || killed == nil {
		return err
	}
	// It had done all but say so.
	j := journal.Open(ws, journal.Config{Session: killed.session, TrashPath: h.TrashPath(ws, ws.Root)})
	defer j.Close()
	recorder, err := j.Recorder(ws.Root)
	if err != nil {
		return err
	}
	return recorder.Mark(r.Step, journal.Undone, nil)
}

// hasConflictAfter reports whether a conflict is over a file that anyone but step has changed after a time.
func (p *Plan) hasConflictAfter(time int64, step uint64, h *history) (found bool) {
	handled := map[journal.ID]*journal.State{} // as step last saw it
	for _, rec := range h.Records {
		if rec.Step == step {
			handled[rec.State.ID] = &rec.State
		}
	}
	// What is in the way has no item that says whether it was edited, and a folder goes with all that it holds.
	inTheWay := func(_ string, s *journal.State) {
		seen := handled[s.ID]
		found = found || s.Ctime > time && (seen == nil || !s.IsDir() && !s.SameContent(seen))
	}
	for _, r := range p.roots {
		for _, it := range r.items {
			if it.conflict == "" {
				continue
			}
			found = found || it.now.Ctime > time && (it.edited || handled[it.now.ID] == nil)
			if it.evicts {
				inTheWay(it.from, &it.now)
				r.live.walk(it.from, nil, inTheWay)
			}
		}
	}
	return found
}

// targets returns what is left to restore. A file that has left the trash is back already.
func (r *request) targets(records []*journal.Record) (targets []Target) {
	left := map[uint64]*journal.Record{}
	for _, rec := range records {
		if rec.InTrash || !rec.State.IsRegular() {
			left[rec.Seq] = rec
		}
	}
	for _, wanted := range r.Restores {
		if len(wanted.Records) == 0 || left[wanted.Records[0]] == nil {
			continue
		}
		t := Target{Entry{Record: left[wanted.Records[0]]}, string(wanted.To)}
		for _, seq := range wanted.Records[1:] {
			if rec := left[seq]; rec != nil {
				t.Members = append(t.Members, rec)
			}
		}
		targets = append(targets, t)
	}
	return targets
}
