// Package undo reads the journal to show what steps changed, and to take it back.
// Every change that it makes goes through the journal too, as a step of its own.
//
// It trusts the journal. It does not trust the workspace, in which a sandbox
// may still be at work, and follows no symlink there.
package undo

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
)

// ErrNothing says that the journal holds no change for a selection.
var ErrNothing = errors.New("no recorded changes")

// A Selection names steps; at most one field is set. The zero value is the
// latest session that changed files and is not yet undone.
type Selection struct {
	Step    uint64
	Since   uint64 // this step and all later ones
	Session string // an ID, or enough of its start
	Last    bool   // the last step that changed files
}

// partly joins the steps that an undo lists if it was limited to some paths.
const partly = "partly"

// A stepKey names a step in the journal's marks. The changes of a session whose
// step is unknown count as one step.
type stepKey struct {
	step    uint64
	session string
}

func keyOf(rec *journal.Record) stepKey {
	if rec.Step == 0 {
		return stepKey{session: rec.Log.Session}
	}
	return stepKey{step: rec.Step}
}

func (k stepKey) String() string {
	if k.step == 0 {
		return "session:" + k.session
	}
	return strconv.FormatUint(k.step, 10)
}

func parseKey(word string) stepKey {
	if session, ok := strings.CutPrefix(word, "session:"); ok {
		return stepKey{session: session}
	}
	step, _ := strconv.ParseUint(word, 10, 64)
	return stepKey{step: step}
}

// A step summarises the records of one step.
type step struct {
	key         stepKey
	session     string
	first, last uint64 // its changes; both 0 if it made none

	// For a step that is an undo, or a restore from the trash.
	isUndo, partial bool
	ended, finished bool // finished: and was not partial
	began           uint64
	targets         []stepKey

	undoneBy *step // as far as it had got by then
}

func (s *step) isUndone() bool { return s.undoneBy != nil && s.last < s.undoneBy.began }

type history struct {
	*journal.History
	steps  map[stepKey]*step
	latest []*step // those that changed something, the last to do so first
}

func isChange(rec *journal.Record) bool {
	switch rec.Op {
	case journal.Create, journal.Link, journal.Remove, journal.Replace, journal.Rename, journal.Swap, journal.Write, journal.Attr, journal.Restore:
		return true
	}
	return false
}

func summarise(loaded *journal.History) *history {
	h := &history{History: loaded, steps: map[stepKey]*step{}}
	var undos []*step
	for _, rec := range h.Records {
		s := h.steps[keyOf(rec)]
		if s == nil {
			s = &step{key: keyOf(rec), session: rec.Log.Session}
			h.steps[s.key] = s
		}
		switch {
		case isChange(rec):
			if s.last = rec.Seq; s.first == 0 {
				s.first = rec.Seq
				h.latest = append(h.latest, s)
			}
		case rec.Op == journal.Undo:
			s.isUndo, s.began = true, rec.Seq
			for word := range strings.FieldsSeq(rec.To) {
				if word == partly {
					s.partial = true
				} else {
					s.targets = append(s.targets, parseKey(word))
				}
			}
			undos = append(undos, s)
		case rec.Op == journal.Undone:
			s.ended, s.finished = true, !s.partial
		}
	}
	// An undo that was itself undone no longer counts.
	for _, u := range slices.Backward(undos) {
		for _, key := range u.targets {
			if s := h.steps[key]; s != nil && s.undoneBy == nil && u.finished && !u.isUndone() {
				s.undoneBy = u
			}
		}
	}
	slices.SortFunc(h.latest, func(a, b *step) int { return cmp.Compare(b.last, a.last) })
	return h
}

// A choice is a Selection resolved against the journal.
type choice struct {
	title   string
	session string           // if it is a whole one
	steps   map[stepKey]bool // true: asked for. false: an incomplete undo of those, taken along
}

func (h *history) choose(title string, wanted func(*step) bool) choice {
	c := choice{title: title, steps: map[stepKey]bool{}}
	for _, s := range h.latest {
		if wanted(s) {
			c.steps[s.key] = true
		}
	}
	return c
}

func (h *history) session(id string) choice {
	c := h.choose("session "+id, func(s *step) bool { return s.session == id })
	c.session = id
	return c
}

// choices reads the journal, and returns it with the selection's candidates.
func choices(ws *state.Workspace, sel Selection) (*history, iter.Seq[choice], error) {
	loaded, err := journal.Load(ws)
	if err != nil {
		return nil, nil, err
	}
	h := summarise(loaded)
	candidates, err := h.candidates(sel)
	return h, candidates, err
}

// candidates yields what a selection may mean, best first. Only the zero Selection has several.
func (h *history) candidates(sel Selection) (iter.Seq[choice], error) {
	var c choice
	switch {
	case sel == Selection{}:
		return h.notUndone, nil
	case sel.Session != "":
		ids := map[string]bool{}
		for _, s := range h.latest {
			if strings.HasPrefix(s.session, sel.Session) {
				ids[s.session] = true
			}
		}
		id := sel.Session
		if matches := slices.Sorted(maps.Keys(ids)); len(matches) == 1 {
			id = matches[0]
		} else if len(matches) > 1 && !ids[id] {
			return nil, hint.Errorf("give more of the ID", "%s could be any of the sessions %s", text.Safe(id), strings.Join(matches, ", "))
		}
		c = h.session(id)
	case sel.Since != 0:
		start := ^uint64(0)
		for _, s := range h.latest {
			if s.key.step >= sel.Since {
				start = min(start, s.first)
			}
		}
		c = h.choose(fmt.Sprintf("the steps since %d", sel.Since), func(s *step) bool {
			return s.key.step >= sel.Since || s.key.step == 0 && s.first > start
		})
	case sel.Last && len(h.latest) == 0:
		c.title = "this workspace"
	default:
		key := stepKey{step: sel.Step}
		if sel.Last {
			key = h.latest[0].key
		}
		c = h.choose("step "+key.String(), func(s *step) bool { return s.key == key })
	}
	if len(c.steps) == 0 {
		return nil, hint.Errorf("`belay log` shows the steps; the journal keeps them for filesystem.soft_delete.keep", "%w for %s", ErrNothing, text.Safe(c.title))
	}
	return slices.Values([]choice{c}), nil
}

// notUndone yields the sessions from the latest back. An undo that was cut short stands for what it set out to do.
func (h *history) notUndone(yield func(choice) bool) {
	seen := map[string]bool{}
	for _, s := range h.latest {
		if seen[s.session] || s.isUndone() || s.isUndo && (s.finished || s.partial) {
			continue
		}
		seen[s.session] = true
		c := h.session(s.session)
		if s.isUndo {
			c = h.choose("what the interrupted step "+s.key.String()+" was undoing", func(t *step) bool { return slices.Contains(s.targets, t.key) })
		}
		if !yield(c) {
			return
		}
	}
}

// addIncomplete takes along the undos that did a part of c's work, so that the plan is what remains.
func (h *history) addIncomplete(c choice) {
	for _, u := range slices.Backward(h.latest) {
		outside := slices.ContainsFunc(u.targets, func(key stepKey) bool {
			_, chosen := c.steps[key]
			return !chosen && h.steps[key] != nil && h.steps[key].first != 0
		})
		if len(u.targets) > 0 && !u.finished && !u.isUndone() && !outside && !c.steps[u.key] {
			c.steps[u.key] = false
		}
	}
}

// withoutDetours returns the records, but for other steps that were undone before
// anything else happened, and their undos. An undo takes the shortest way back,
// on which the journal can lose sight of which file is which. copies maps
// the files that those undos made anew to the ones that they stand for.
func (h *history) withoutDetours(c choice) (records []*journal.Record, copies map[journal.ID]journal.ID) {
	skipped := map[stepKey]bool{}
	for _, u := range slices.Backward(h.latest) {
		if !u.finished || u.isUndone() {
			continue
		}
		detour, start := map[stepKey]bool{u.key: true}, u.first
		for _, key := range u.targets {
			// To undo an undo is no detour: the content has changed places in the trash.
			if s := h.steps[key]; s != nil && s.undoneBy == u && s.isUndone() && !s.isUndo {
				detour[key], start = true, min(start, s.first)
			} else {
				start = 0
			}
		}
		if start != 0 && !slices.ContainsFunc(h.latest, func(s *step) bool {
			if detour[s.key] {
				_, chosen := c.steps[s.key]
				return chosen
			}
			return !skipped[s.key] && s.last > start && s.first < u.last
		}) {
			maps.Copy(skipped, detour)
		}
	}
	copies = map[journal.ID]journal.ID{}
	var last *journal.Record
	for _, rec := range h.Records {
		switch {
		case !skipped[keyOf(rec)]:
			records = append(records, rec)
		case rec.Op == journal.Restore:
			last = rec
		case rec.Op == journal.After && last != nil && rec.Ref == last.Seq:
			copies[rec.State.ID] = cmp.Or(copies[last.State.ID], last.State.ID)
		}
	}
	return records, copies
}

// roleOf selects the records that belong to c and have not been undone by a step outside it.
func (h *history) roleOf(c choice, rec *journal.Record) role {
	asked, chosen := c.steps[keyOf(rec)]
	if !chosen {
		return role{}
	}
	s := h.steps[keyOf(rec)]
	return role{s.undoneBy == nil || rec.Seq > s.undoneBy.began || c.steps[s.undoneBy.key], asked, s.isUndo && !s.ended}
}

// warnings returns what is known to be missing from the record of c.
func (h *history) warnings(c choice) []string {
	lines := slices.Clone(h.Damage)
	if len(h.latest) > 0 {
		if s := h.latest[0]; s.isUndo && !s.ended {
			lines = append(lines, "step "+s.key.String()+" was cut short; running the same undo or restore again finishes it")
		}
	}
	for _, rec := range h.Records {
		if rec.Op != journal.Resume || slices.ContainsFunc(h.Logs, func(l *journal.Log) bool { return l.Number == rec.Ref }) {
			continue
		}
		for key := range c.steps {
			if h.steps[key].session == rec.Log.Session {
				return append(lines, "the earliest changes of session "+rec.Log.Session+" have been pruned, and are not included")
			}
		}
	}
	return lines
}
