package undo

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/belay-sandbox/belay/internal/journal"
)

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
	edited   bool // it is not as the selection left it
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
		cameAndWent := !atEnd(n).exists && !n.at.exists && n.then != nil // a link that later steps made and deleted
		return !n.file.changed() || n.at.name == "" && n != t.top || cameAndWent
	})
	if len(paths) > 0 {
		nodes = limit(nodes, paths)
	}
	included := make(map[*node]bool, len(nodes))
	claimed := map[string]bool{}
	for _, n := range nodes {
		if included[n] = true; n.alive() && (n.moved || atEnd(n).exists) {
			claimed[pathOf(n.at, now)] = true
		}
	}
	target := func(n *node) spot {
		if included[n] {
			return origin(n)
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
		} else if p := pathOf(standIn(n), standIn); (n.left.exists || !n.moved) && !claimed[p] && (n.moved || n.file.livePath() == "") {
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
		it.conflict, it.edited = "changed since", true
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
