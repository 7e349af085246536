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
// found one. It tries once and never forces: nobody has agreed to give up what was changed since.
// As a rule it costs one system call.
func Finish(ws *state.Workspace) (line string, finished bool) {
	if _, err := os.Lstat(requestFile(ws)); err != nil {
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
	what := fmt.Sprintf("step %d, the interrupted undo of %s", r.Step, r.Title)
	if r.Restores != nil {
		what = fmt.Sprintf("step %d, the interrupted restore of %s", r.Step, r.Title)
	}
	err = r.finish(ws)
	if conflict, ok := errors.AsType[*ConflictError](err); ok {
		err = fmt.Errorf("%s: %s", conflict.Conflicts[0].Path, conflict.Conflicts[0].Reason)
	}
	if err != nil {
		return text.Safe(fmt.Sprintf("cannot finish %s (%v); nothing is lost: run it again, with --force if need be", what, err)), false
	}
	return text.Safe("finished " + what), true
}

func (r *request) finish(ws *state.Workspace) error {
	trash, err := OpenTrash(ws)
	if err != nil {
		return err
	}
	h := summarise(trash.history)
	killed := h.steps[stepKey{step: r.Step}]
	if killed != nil && killed.ended {
		return nil
	}
	var result Result
	if r.Restores != nil {
		result, err = trash.restore(r.targets(h.Records), func(p *Plan) (Result, error) { return p.apply(false) })
	} else {
		c := h.choose(r.Title, func(s *step) bool { return slices.Contains(r.Steps, s.key.String()) })
		for key := range c.steps {
			if killed != nil && h.steps[key].last > killed.began {
				return fmt.Errorf("step %s has changed more since", key)
			}
		}
		var paths []string
		for _, p := range r.Paths {
			paths = append(paths, string(p))
		}
		result, err = h.plan(ws, c, paths).apply(false)
	}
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
