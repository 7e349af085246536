package undo

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
)

// A Plan is what an undo would do. Its paths are relative to the workspace, or absolute in another root.
type Plan struct {
	Title     string // of the selection
	Session   string // if that is a whole one
	Changes   []Change
	Conflicts []Conflict
	Warnings  []string

	ws      *state.Workspace
	op      string   // in the timeline
	targets []string // the steps that it undoes
	request request
	roots   []*rootPlan
	basis   *journal.History // nil for a restore, which asks nobody and never goes over an existing name
	made    time.Time
}

// An Action is what a plan does to one path.
type Action string

const (
	toRestore Action = "restore" // bring back what was deleted
	toRevert  Action = "revert"  // put back the earlier content, mode or time
	toRemove  Action = "remove"  // put what was created in the trash
	toMove    Action = "move"    // rename back to To
)

// A Change is one line of a plan.
type Change struct {
	Action Action `json:"action"`
	Path   string `json:"path"`
	To     string `json:"to,omitempty"`
	Dir    bool   `json:"dir,omitempty"`
}

// A Conflict is a reason not to go ahead without force.
type Conflict struct {
	Path   string `json:"path"`
	Reason string `json:"reason"`
}

// A ConflictError says that nothing was changed.
type ConflictError struct{ Conflicts []Conflict }

func (e *ConflictError) Error() string {
	lines := []string{"nothing was changed, because of " + text.Count(len(e.Conflicts), "conflict") + ":"}
	for _, c := range e.Conflicts {
		lines = append(lines, text.Safe(c.Path)+": "+c.Reason)
	}
	return strings.Join(lines, "\n")
}

// Hint says how to go ahead.
func (e *ConflictError) Hint() string {
	return "--force goes ahead, and keeps the newer versions in the trash"
}

// Empty reports whether there is nothing to do.
func (p *Plan) Empty() bool { return len(p.Changes) == 0 && len(p.Conflicts) == 0 }

// Summary counts the changes, as in "restore 3, remove 1".
func (p *Plan) Summary() string {
	counts := map[Action]int{}
	for _, c := range p.Changes {
		counts[c.Action]++
	}
	var parts []string
	for _, action := range []Action{toRestore, toRevert, toMove, toRemove} {
		if counts[action] > 0 {
			parts = append(parts, fmt.Sprintf("%s %d", action, counts[action]))
		}
	}
	return cmp.Or(strings.Join(parts, ", "), "nothing to do")
}

// Lines describes the changes to a person. With fold, one line stands for a whole
// folder that comes or goes, and one for all within a git folder.
func (p *Plan) Lines(fold bool) (lines []string) {
	whole, inside := map[string]Action{}, map[string]int{}
	var shown []Change
	for _, c := range p.Changes {
		if before, _, inGit := strings.Cut("/"+c.Path, "/.git/"); inGit && fold {
			if dir := (before + "/.git")[1:]; whole[dir] == "" {
				whole[dir], shown = toRevert, append(shown, Change{Action: toRevert, Path: dir, Dir: true})
			}
		}
		top := parent(c.Path)
		for top != "" && whole[top] != c.Action && (whole[top] == "" || path.Base(top) != ".git") {
			top = parent(top)
		}
		if top != "" {
			inside[top]++
			continue
		}
		if shown = append(shown, c); fold && c.Dir && (c.Action == toRestore || c.Action == toRemove) {
			whole[c.Path] = c.Action
		}
	}
	for _, c := range shown {
		line := fmt.Sprintf("%-8s %s", c.Action, text.Safe(c.Path))
		if c.Dir {
			line += "/"
		}
		if c.To != "" {
			line += " to " + text.Safe(c.To)
		}
		if n := inside[c.Path]; n > 0 && whole[c.Path] == c.Action {
			line += " (" + text.Count(n, "path") + " in it)"
		}
		lines = append(lines, line)
	}
	return lines
}

// NewPlan works out how to undo a selection, or only its changes beneath the given workspace-relative paths.
func NewPlan(ws *state.Workspace, sel Selection, paths []string) (*Plan, error) {
	h, candidates, err := choices(ws, sel)
	if err != nil {
		return nil, err
	}
	for c := range candidates {
		if p, err := h.plan(ws, c, paths); err != nil || !p.Empty() || sel != (Selection{}) {
			return p, err
		}
	}
	return nil, hint.Errorf("`belay log` shows the steps, and `belay undo last` takes back an undo",
		"%w%s left to undo%s", ErrNothing, pathNote(paths), damageNote(h))
}

func pathNote(paths []string) string {
	if len(paths) == 0 {
		return ""
	}
	return " in " + text.Safe(strings.Join(paths, ", "))
}

func damageNote(h *history) string {
	if len(h.Damage) == 0 {
		return ""
	}
	return "\n" + strings.Join(h.Damage, "\n")
}

func (h *history) plan(ws *state.Workspace, c choice, paths []string) (*Plan, error) {
	h.addIncomplete(c)
	p := &Plan{Title: c.title, Session: c.session, Warnings: h.warnings(c), ws: ws, op: "undo", basis: h.History, request: request{Title: c.title}}
	for key, asked := range c.steps {
		if p.targets = append(p.targets, key.String()); asked {
			p.request.Steps = append(p.request.Steps, key.String())
		}
	}
	for _, name := range paths {
		p.request.Paths = append(p.request.Paths, []byte(name))
	}
	if slices.Sort(p.targets); len(paths) > 0 {
		p.targets = append(p.targets, partly)
	}
	records, copies := h.withoutDetours(c)
	for _, t := range replay(records, func(rec *journal.Record) role { return h.roleOf(c, rec) }) {
		isGit := t.live.root != ws.Root
		if isGit && len(paths) > 0 {
			continue
		}
		r := &rootPlan{live: t.live, isGit: isGit, trashPath: h.TrashPath(ws, t.live.root)}
		t.findLinks(h.Logs, copies)
		r.collect(t, paths)
		r.spareGit()
		r.makeWay()
		if err := p.add(r); err != nil {
			return nil, err
		}
	}
	p.made = time.Now()
	return p, nil
}

// add describes the plan for one root.
func (p *Plan) add(r *rootPlan) error {
	name := func(rel string) string {
		if rel == "" || r.live.root == p.ws.Root {
			return rel
		}
		return path.Join(r.live.root, rel)
	}
	p.roots, p.Warnings = append(p.roots, r), append(p.Warnings, r.warnings...)
	// To remove a path and restore it is one change.
	removed, restored := map[string]bool{}, map[string]bool{}
	for _, it := range r.items {
		if it.to == "" && !it.dropped {
			removed[it.from] = true
		} else if it.from == "" && !it.dropped {
			restored[it.to] = true
		}
	}
	conflicts := map[string]string{}
	for _, it := range r.items {
		if it.conflict != "" {
			conflicts[name(cmp.Or(it.from, it.to))] = it.conflict
		}
		c := Change{toRevert, name(cmp.Or(it.from, it.to)), "", it.isDir()}
		switch {
		case it.dropped || it.quiet || it.to == "" && restored[it.from]:
			continue
		case it.to == "":
			c.Action = toRemove
		case it.from == "" && !removed[it.to]:
			c.Action = toRestore
		case it.from != "" && it.moves:
			c.Action, c.To = toMove, name(it.to)
		}
		p.Changes = append(p.Changes, c)
	}
	for _, rel := range slices.Sorted(maps.Keys(conflicts)) {
		p.Conflicts = append(p.Conflicts, Conflict{rel, conflicts[rel]})
	}
	slices.SortStableFunc(p.Changes, func(a, b Change) int { return strings.Compare(a.Path, b.Path) })
	return r.live.short
}
