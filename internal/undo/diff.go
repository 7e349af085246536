package undo

import (
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/gitdir"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
)

// maxDiffed is the size of the largest file whose content a patch shows.
const maxDiffed = 64 << 20

// A Patch is the net change that a selection made to the workspace's files and symlinks.
type Patch struct {
	Title    string
	Warnings []string
	files    []filePatch
}

// Empty reports whether the patch changes nothing.
func (p *Patch) Empty() bool { return len(p.files) == 0 }

// A side is a file before or after the selection.
type side struct {
	path    string
	node    *node
	state   journal.State
	content *version // nil for a symlink
}

// Diff returns the changes of a selection, or only those beneath the given workspace-relative paths.
func Diff(ws *state.Workspace, sel Selection, paths []string) (*Patch, error) {
	h, candidates, err := choices(ws, sel)
	if err != nil {
		return nil, err
	}
	for c := range candidates {
		// With no selection, it is the session that a bare undo would take.
		if sel == (Selection{}) {
			if plan, err := h.plan(ws, c, paths); err == nil && plan.Empty() {
				continue
			}
		}
		p := &Patch{Title: c.title, Warnings: h.warnings(c)}
		for _, t := range replay(h.Records, func(rec *journal.Record) role {
			return role{selected: rec.Log.Root == ws.Root && c.steps[keyOf(rec)], asked: true}
		}) {
			t.findLinks(h.Logs, nil)
			p.compare(t, paths)
		}
		return p, nil
	}
	return nil, hint.Errorf("`belay log` shows the steps", "%w%s that are not undone%s", ErrNothing, pathNote(paths), damageNote(h))
}

// sides returns the files that the selection touched, by path, before and after.
func (t *tree) sides() (before, after map[string]*side) {
	// A folder's rename is one record, but a patch has to name every file in it.
	for _, n := range t.nodes {
		if n.moved && n.was.exists && n.left.exists && n.was != n.left && n.alive() {
			t.live.walk(pathOf(n.at, now), nil, func(p string, s *journal.State) { t.find(p, s, t.end+1) })
		}
	}
	before, after = map[string]*side{}, map[string]*side{}
	for _, n := range t.nodes {
		f := n.file
		old, current := &side{path: visiblePath(n, atStart), node: n}, &side{path: visiblePath(n, atEnd), node: n}
		if old.path == current.path && !n.moved && !f.written && !f.chmod || old.path+current.path == "" || f.kind == unix.S_IFDIR {
			continue
		}
		since := t.end + 1
		if f.last != nil {
			since = f.last.Seq
			if f.last.Op == journal.Write || f.last.Op == journal.Create {
				since++
			}
		}
		current.content, current.state = t.versionAt(f, since), f.after
		if f.pending || f.after.Mode == 0 {
			current.state, _ = t.live.stat(f.livePath())
			if i := slices.IndexFunc(f.saves, func(rec *journal.Record) bool { return rec.Seq >= since }); i >= 0 {
				current.state = f.saves[i].State
			}
		}
		old.content, old.state = current.content, current.state
		if f.first != nil {
			if old.state = f.first.State; f.written || current.path == "" {
				old.content = t.versionAt(f, f.first.Seq)
			}
		}
		for s, into := range map[*side]map[string]*side{old: before, current: after} {
			if _, _, inGit := gitdir.Split(s.path+"/", false); s.path != "" && !inGit && into[s.path] == nil && (s.state.IsRegular() || s.state.Type() == unix.S_IFLNK) {
				into[s.path] = s
			}
		}
	}
	return before, after
}

// visiblePath returns where n is when each node is where says, or "" if it does not exist then.
func visiblePath(n *node, where func(*node) spot) string {
	if !where(n).exists {
		return ""
	}
	return pathOf(where(n), where)
}

func (p *Patch) compare(t *tree, paths []string) {
	before, after := t.sides()
	wanted := map[string]bool{".": len(paths) == 0}
	for _, name := range paths {
		wanted[name] = true
	}
	// A rename is shown as one where neither of its names is in use on the other side.
	renamed := map[*node]*side{}
	for name, s := range after {
		if before[name] == nil {
			renamed[s.node] = s
		}
	}
	pairs := map[string][2]*side{}
	for name, old := range before {
		if s := renamed[old.node]; s != nil && after[name] == nil {
			pairs[s.path] = [2]*side{old, s}
		} else {
			pairs[name] = [2]*side{old, after[name]}
		}
	}
	for name, s := range after {
		if _, ok := pairs[name]; !ok {
			pairs[name] = [2]*side{nil, s}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(pairs)) {
		switch old, current := pairs[name][0], pairs[name][1]; {
		case !under(name, wanted) && (old == nil || !under(old.path, wanted)):
		case old != nil && current != nil && old.state.Type() != current.state.Type():
			p.add(t, old, nil)
			p.add(t, nil, current)
		default:
			p.add(t, old, current)
		}
	}
}

// add reads both sides, and adds them to the patch if they differ.
func (p *Patch) add(t *tree, old, current *side) {
	var f filePatch
	sameContent := old != nil && current != nil && old.content == current.content
	for s, into := range map[*side]*blob{old: &f.old, current: &f.new} {
		if s == nil {
			continue
		}
		*into = blob{path: s.path, mode: gitMode(s.state.Mode), data: []byte(s.state.Target)}
		if sameContent || !s.state.IsRegular() {
			continue
		}
		if max(s.state.Size, s.content.size) > maxDiffed {
			p.Warnings = append(p.Warnings, text.Safe(s.path)+" is left out: it is larger than "+text.Bytes(maxDiffed))
			return
		}
		var err error
		if into.data, err = s.content.bytes(); err != nil {
			p.Warnings = append(p.Warnings, text.Safe(s.path)+" is left out: "+text.Safe(err.Error()))
			return
		}
	}
	if current != nil && !sameContent && current.state.IsRegular() && !t.isAsLeft(current) {
		p.Warnings = append(p.Warnings, text.Safe(current.path)+" was changed outside the sandbox since, and the patch includes that")
	}
	if f.finish() {
		p.files = append(p.files, f)
	}
}

// isAsLeft reports whether the content of s is the one that its state describes.
func (t *tree) isAsLeft(s *side) bool {
	f := s.node.file
	if f.pending || len(s.content.patches) > 0 {
		return true
	}
	got, _ := t.live.stat(f.livePath())
	if s.content.base != nil {
		got = s.content.base.State
	}
	got.Mode = s.state.Mode
	return matches(&s.state, &got, s.content.openBase)
}

func gitMode(mode uint32) uint32 {
	switch {
	case mode&unix.S_IFMT == unix.S_IFLNK:
		return 0o120000
	case mode&0o100 != 0:
		return 0o100755
	}
	return 0o100644
}
