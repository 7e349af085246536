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
	Changes   []Change
	Conflicts []Conflict
	Warnings  []string

	ws      *state.Workspace
	op      string   // in the timeline
	targets []string // the steps that it undoes
	request request
	roots   []*rootPlan
	basis   *journal.History
	made    time.Time
	again   func() (*Plan, error)
}

// An Action is what a plan does to one path.
type Action string

// The actions.
const (
	Restore Action = "restore" // bring back what was deleted
	Revert  Action = "revert"  // put back the earlier content, mode or time
	Remove  Action = "remove"  // put what was created in the trash
	Move    Action = "move"    // rename back to To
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
	for _, action := range []Action{Restore, Revert, Move, Remove} {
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
				whole[dir], shown = Revert, append(shown, Change{Action: Revert, Path: dir, Dir: true})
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
		if shown = append(shown, c); fold && c.Dir && (c.Action == Restore || c.Action == Remove) {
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
		if p := h.plan(ws, c, paths); !p.Empty() || sel != (Selection{}) {
			return p, nil
		}
	}
	return nil, hint.Errorf("`belay log` shows the steps, and `belay undo last` takes back an undo", "%w left to undo%s", ErrNothing, damageNote(h))
}

func damageNote(h *history) string {
	if len(h.Damage) == 0 {
		return ""
	}
	return "\n" + strings.Join(h.Damage, "\n")
}

func (h *history) plan(ws *state.Workspace, c choice, paths []string) *Plan {
	h.addIncomplete(c)
	p := &Plan{Title: c.title, Warnings: h.warnings(c), ws: ws, op: "undo", basis: h.History}
	p.again = func() (*Plan, error) {
		loaded, err := journal.Load(ws)
		if err != nil {
			return nil, err
		}
		h := summarise(loaded)
		return h.plan(ws, h.choose(c.title, func(s *step) bool { return c.steps[s.key] }), paths), nil
	}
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
		if isWorkspace := t.live.root == ws.Root; isWorkspace || len(paths) == 0 {
			r := &rootPlan{live: t.live, isGit: !isWorkspace, trashPath: h.TrashPath(ws, t.live.root)}
			t.findLinks(copies)
			r.collect(t, paths)
			r.spareGit()
			r.makeWay()
			p.add(r)
		}
		t.live.close()
	}
	p.made = time.Now()
	return p
}

// add describes the plan for one root.
func (p *Plan) add(r *rootPlan) {
	name := func(rel string) string {
		if rel == "" || r.live.root == p.ws.Root {
			return rel
		}
		return path.Join(r.live.root, rel)
	}
	p.roots, p.Warnings = append(p.roots, r), append(p.Warnings, r.warnings...)
	replaced := map[string]bool{}
	for _, it := range r.items {
		if it.from == "" && !it.dropped {
			replaced[it.to] = false
		}
	}
	for _, it := range r.items {
		if _, ok := replaced[it.from]; ok && it.to == "" && !it.dropped {
			replaced[it.from] = true
		}
	}
	conflicts := map[string]string{}
	for _, it := range r.items {
		if it.conflict != "" {
			conflicts[name(cmp.Or(it.from, it.to))] = it.conflict
		}
		c := Change{Revert, name(cmp.Or(it.from, it.to)), "", it.isDir()}
		switch {
		case it.dropped || it.quiet || it.to == "" && replaced[it.from]:
			continue
		case it.to == "":
			c.Action = Remove
		case it.from == "" && !replaced[it.to]:
			c.Action = Restore
		case it.from != "" && it.moves:
			c.Action, c.To = Move, name(it.to)
		}
		p.Changes = append(p.Changes, c)
	}
	for _, rel := range slices.Sorted(maps.Keys(conflicts)) {
		p.Conflicts = append(p.Conflicts, Conflict{rel, conflicts[rel]})
	}
	slices.SortStableFunc(p.Changes, func(a, b Change) int { return strings.Compare(a.Path, b.Path) })
}

// A rootPlan is the net effect of the selection on one root, reversed.
type rootPlan struct {
	live      *liveRoot
	isGit     bool // the root is a linked worktree's git folder
	trashPath string
	items     []*item
	warnings  []string
}

// An item puts one entry back as it was.
type item struct {
	from, to string // where it is and where it belongs; "" for nowhere
	moves    bool   // it has to leave from, and not only go along with its folder
	now      journal.State
	want     *journal.State  // nil: leave mode and times alone
	content  *version        // to write, if not nil
	source   *journal.Record // what an item without a from comes back from
	sibling  string          // where another name of its inode will be
	linked   bool            // its inode has had several names
	after    journal.State   // as the selection left it

	conflict string
	evicts   bool // it is in the way, and goes with all that it holds
	quiet    bool // not worth an undo, or a line in the plan
	dropped  bool
}

func (it *item) isDir() bool { return it.now.IsDir() || it.want != nil && it.want.IsDir() }

// collect makes an item for each entry that differs from how the selection found it.
func (r *rootPlan) collect(t *tree, paths []string) {
	nodes := slices.DeleteFunc(slices.Clone(t.nodes), func(n *node) bool {
		if n.moved {
			return n.evicted || !n.was.exists && !n.left.exists
		}
		cameAndWent := !n.atEnd().exists && !n.at.exists && n.then != nil // a link that later steps made and deleted
		return !n.file.changed() || n.at.name == "" && n != t.top || cameAndWent
	})
	if len(paths) > 0 {
		nodes = limit(nodes, paths)
	}
	included := make(map[*node]bool, len(nodes))
	claimed := map[string]bool{}
	for _, n := range nodes {
		if included[n] = true; n.alive() && (n.moved || n.atEnd().exists) {
			claimed[pathOf(n.at, now)] = true
		}
	}
	target := func(n *node) spot {
		if included[n] && n.moved && n.was.exists {
			return n.was
		}
		return n.at
	}
	for _, n := range nodes {
		it := &item{after: n.file.after, linked: n.file.linked, moves: n.moved && n.was != n.at}
		if !n.moved || n.was.exists {
			if it.to = pathOf(target(n), target); it.to == "" {
				r.items = append(r.items, &item{from: pathOf(n.at, now), dropped: true, conflict: "a later step moved its old folder into it"})
				continue
			}
		}
		if n.alive() {
			it.from = pathOf(n.at, now)
		} else if p := pathOf(n.standIn(), (*node).standIn); (n.left.exists || !n.moved) && !claimed[p] && (n.moved || n.file.livePath() == "") {
			// A later step deleted it, but may have put an equal in its place.
			it.from, claimed[p] = p, true
			it.moves = n.moved && n.was != n.left
		}
		if r.examine(t, n, it) {
			if i := slices.IndexFunc(n.file.nodes, func(s *node) bool { return s.alive() && (!included[s] || !s.moved || s.was.exists) }); i >= 0 {
				it.sibling = pathOf(target(n.file.nodes[i]), target)
			}
			r.items = append(r.items, it)
		}
	}
	r.dropEqualPairs()
}

// limit keeps the nodes beneath the paths, both ends of their renames, and the deleted folders above them.
func limit(nodes []*node, paths []string) []*node {
	wanted, kept := map[string]bool{}, map[*node]bool{}
	for _, p := range paths {
		wanted[p] = true
	}
	origin := func(n *node) spot {
		if n.moved && n.was.exists {
			return n.was
		}
		return n.at
	}
	for more := true; more; {
		more = false
		for _, n := range nodes {
			from, to := pathOf(n.at, now), pathOf(origin(n), origin)
			if kept[n] || !under(from, wanted) && !under(to, wanted) {
				continue
			}
			if kept[n] = true; n.moved && n.was.exists && n.at.exists && n.was != n.at {
				wanted[from], wanted[to], more = true, true, true
			}
		}
	}
	for n := range maps.Clone(kept) {
		for above := origin(n).parent; origin(n).exists && above != nil && !above.at.exists && !kept[above]; above = origin(above).parent {
			kept[above] = true
		}
	}
	return slices.DeleteFunc(nodes, func(n *node) bool { return !kept[n] })
}

// examine compares an entry with what the selection left, and reports whether there is anything to do.
func (r *rootPlan) examine(t *tree, n *node, it *item) bool {
	f := n.file
	expected := it.from != ""
	var visible bool
	if it.now, visible = r.live.stat(it.from); !visible {
		// Undoing the chmod that hides it will let the rest go ahead.
		it.now, it.now.Mtime = f.after, -1
		it.now.Mode = cmp.Or(it.now.Mode, f.kind)
	}
	if it.now.Mode == 0 || f.kind != 0 && it.now.Type() != f.kind && it.to != "" {
		it.from, it.now = "", journal.State{}
	}
	if it.to != "" && f.first != nil && !f.created && (f.changed() || it.from == "") {
		if it.want = new(f.first.State); it.want.IsRegular() && (f.written || it.from == "") {
			it.content = t.versionAt(f, f.first.Seq)
		}
	}
	if it.from == "" {
		return it.to != "" && r.examineAbsent(n, it, expected)
	}
	if it.now.IsDir() && it.want != nil && !f.chmod {
		it.want.Mode, it.want.UID, it.want.GID = it.now.Mode, it.now.UID, it.now.GID
	}
	if it.want != nil && visible && r.holds(it.from, &it.now, it) {
		// It is as it was, but perhaps for its time.
		it.content = nil
		if !it.moves {
			timeSetSince := it.now.Mtime != it.after.Mtime && (!f.pending || it.now.IsDir()) // pending: a write was cut short
			it.quiet = timeSetSince || it.now.IsDir() && (f.touched || !f.chmod)
			return it.now.Mtime != it.want.Mtime || it.now.IsDir()
		}
	} else if visible && r.changedSince(f, it) {
		it.conflict = "changed since"
	} else if f.meddled {
		it.conflict = "also changed by someone else in between"
	}
	if it.moves && n.at.exists && n.at != n.left {
		it.conflict = "moved or restored since"
	}
	if it.content != nil && it.content.lost {
		it.conflict, it.content, it.want = errLost.Error()+", so it would stay as it is", nil, nil
		it.dropped = !it.moves
	} else if it.conflict != "" && it.content != nil && it.content.base == nil {
		it.conflict += "; only the overwritten parts of so large a file were saved"
	}
	if it.want == nil && !it.moves && it.to != "" && !it.dropped {
		return false
	}
	it.quiet = it.from == it.to && it.moves && it.want == nil
	return true
}

func (r *rootPlan) examineAbsent(n *node, it *item, expected bool) bool {
	f := n.file
	if !n.moved && (!f.written || f.livePath() != "" && !n.alive()) {
		return false
	}
	if expected || !n.moved || n.left.exists {
		it.conflict = "deleted or replaced since"
	}
	it.source = cmp.Or(n.removal, f.first)
	if it.content != nil && it.content.base == nil && n.alive() {
		it.content.lost = true
	}
	// A folder can be made again, but not what it held.
	if it.want == nil || it.content != nil && it.content.lost || it.want.IsDir() && n.removal == nil {
		it.conflict, it.dropped = errLost.Error()+", so it cannot come back", true
		if n.removal == nil {
			it.conflict = "moved or deleted outside the sandbox since, so it cannot come back"
		}
	}
	return true
}

// holds reports whether the entry at p, whose state is s, has the content and mode that it wants.
func (r *rootPlan) holds(p string, s *journal.State, it *item) bool {
	if s.Mode != it.want.Mode || s.Target != it.want.Target || s.UID != it.want.UID || s.GID != it.want.GID {
		return false
	}
	return !s.IsRegular() || s.Size == it.want.Size && (it.content == nil && (s.Mtime == it.want.Mtime || s.Mtime == it.after.Mtime) ||
		it.content != nil && it.content.equals(r.live.opener(p)))
}

func (r *rootPlan) changedSince(f *file, it *item) bool {
	switch {
	case it.now.IsDir() && (f.kind == 0 || f.kind == it.now.Type()):
		return f.chmod && !f.pending && it.to != "" && it.now.Mode != f.after.Mode
	case f.pending:
		// The log's time follows the session's writes, so anything much later is not the session's.
		limit := f.last.Log.Modified.Add(2 * time.Second).UnixNano()
		overwritten := slices.ContainsFunc(f.saves, func(rec *journal.Record) bool { return rec.Op == journal.Write && rec.Seq > f.last.Seq })
		return overwritten || it.now.Mtime > limit && it.now.Ctime > limit
	}
	return f.after.Mode != 0 && !matches(&f.after, &it.now, r.live.opener(it.from))
}

// pairs calls visit for each file that the selection replaced with another, as editors and git do.
func (r *rootPlan) pairs(visit func(remove, restore *item)) {
	removals := map[string]*item{}
	for _, it := range r.items {
		if it.to == "" && !it.isDir() {
			removals[it.from] = it
		}
	}
	for _, it := range r.items {
		if remove := removals[it.to]; remove != nil && it.from == "" && it.want != nil {
			visit(remove, it)
		}
	}
}

func (r *rootPlan) dropEqualPairs() {
	r.pairs(func(remove, restore *item) {
		if restore.dropped {
			remove.dropped = true // the newer version is better than none
		} else if remove.conflict != "" && r.holds(remove.from, &remove.now, restore) {
			remove.drop()
			restore.drop()
		}
	})
}

func (it *item) drop() { it.dropped, it.conflict = true, "" }
