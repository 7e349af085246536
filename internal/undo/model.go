package undo

import (
	"cmp"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/journal"
)

// A tree is what the journal says of one root, from the first selected record
// until now. It holds only the entries that a record names. The host's changes
// are not in the journal, so it accepts any record, whatever it believed before.
type tree struct {
	live  *liveRoot
	top   *node
	nodes []*node
	end   uint64 // the last selected record

	files    map[journal.ID]*file
	opened   map[uint64]opening // by the record that an After will refer to
	removed  map[uint64]*node
	restored map[uint64]bool
	spans    map[uint64][]*journal.Record // the Range records of a write
}

type opening struct {
	node     *node
	selected bool
}

// A spot is a name in a folder, so it follows when a folder above it is renamed.
// For something that does not exist, it is where that last was or first will be.
type spot struct {
	parent *node
	name   string
	exists bool
}

// A node is a directory entry, followed through its renames.
type node struct {
	file     *file
	children map[string]*node
	removal  *journal.Record // the latest

	at        spot  // now
	then      *spot // at tree.end, if it has moved since
	moved     bool  // the selection made, renamed or deleted it
	was, left spot  // before it did, and after
	evicted   bool  // only by an incomplete undo, so it is not wanted back
}

// A file is an inode, which its hard links share.
type file struct {
	nodes  []*node
	id     journal.ID
	kind   uint32 // S_IFMT, once known
	fresh  bool   // a record made it
	linked bool   // it has had several names
	saves  []*journal.Record

	// What the selection did to it.
	created, written, chmod, touched bool
	first                            *journal.Record // holds the state before
	last                             *journal.Record
	after                            journal.State // zero if unknown
	pending                          bool          // last has no After: the file is still open, or belay was killed
	meddled                          bool          // someone else changed it between two selected records
}

func (f *file) changed() bool { return !f.created && (f.written || f.chmod || f.touched) }

// A role is the part that a record has in a selection.
type role struct {
	selected bool
	asked    bool // and not only taken along
	cutShort bool // by an undo that was killed or failed
}

// replay builds the trees of the roots that have a selected record.
func replay(records []*journal.Record, roleOf func(*journal.Record) role) (trees []*tree) {
	byRoot := map[string]*tree{}
	for _, rec := range records {
		if roleOf(rec).selected && (isChange(rec) || rec.Op == journal.After) {
			t := byRoot[rec.Log.Root]
			if t == nil {
				t = newTree(rec.Log.Root)
				byRoot[rec.Log.Root], trees = t, append(trees, t)
			}
			t.end = rec.Seq
		}
	}
	started := false
	for _, rec := range records {
		r := roleOf(rec)
		if started = started || r.selected; started && byRoot[rec.Log.Root] != nil && isPossible(rec) {
			byRoot[rec.Log.Root].apply(rec, r)
		}
	}
	return trees
}

// isPossible reports whether the kernel could have done what rec says.
func isPossible(rec *journal.Record) bool {
	named := func(p string) bool { return p != "" && p != "." }
	switch rec.Op {
	case journal.Rename, journal.Swap:
		return named(rec.Path) && named(rec.To) && rec.Path != rec.To && !isBeneath(rec.To, rec.Path) && !isBeneath(rec.Path, rec.To)
	case journal.Create, journal.Restore, journal.Link, journal.Remove, journal.Replace:
		return named(rec.Path)
	}
	return true
}

func newTree(root string) *tree {
	t := &tree{
		live: &liveRoot{root: root}, files: map[journal.ID]*file{}, opened: map[uint64]opening{},
		removed: map[uint64]*node{}, restored: map[uint64]bool{}, spans: map[uint64][]*journal.Record{},
	}
	t.top = t.newNode(spot{exists: true}, &file{kind: unix.S_IFDIR})
	return t
}

func (t *tree) newNode(at spot, f *file) *node {
	n := &node{at: at, file: f}
	f.nodes = append(f.nodes, n)
	t.nodes = append(t.nodes, n)
	return n
}

func (t *tree) apply(rec *journal.Record, r role) {
	selected := r.selected
	move := func(n *node, to spot) {
		if selected && !n.moved {
			n.moved, n.was, n.evicted = true, n.at, !r.asked && !to.exists && !n.file.changed()
		}
		if t.move(n, to, rec.Seq); selected {
			n.left = to
		}
	}
	var n *node
	switch rec.Op {
	case journal.Range:
		t.spans[rec.Ref] = append(t.spans[rec.Ref], rec)
		return
	case journal.After:
		t.settle(rec)
		return
	case journal.Create, journal.Restore:
		to := t.spot(rec.Path, rec.Seq)
		switch n = t.removed[rec.Ref]; {
		case rec.To != "":
			n = t.newNode(to.vacant(), t.find(rec.To, &journal.State{}, rec.Seq).file)
			n.file.linked = true
		case n == nil || n.at.exists || n.removal.State.Links > 1 && !n.removal.State.IsDir():
			// A copy of a file that lives on under another name is not that file.
			n = t.newNode(to.vacant(), &file{fresh: rec.Op == journal.Create, created: selected && rec.Op == journal.Create})
		default:
			t.restored[rec.Ref] = true
			if selected && r.cutShort { // it may not have its mode and time yet
				n.file.chmod, n.file.touched = true, true
			}
		}
		move(n, to)
	case journal.Link:
		to := t.spot(rec.Path, rec.Seq)
		n = t.newNode(to.vacant(), t.find(rec.To, &rec.State, rec.Seq).file)
		n.file.linked = true
		move(n, to)
	case journal.Remove, journal.Replace:
		n = t.find(rec.Path, &rec.State, rec.Seq)
		n.removal, t.removed[rec.Seq] = rec, n
		n.file.saves = append(n.file.saves, rec)
		move(n, n.at.vacant())
	case journal.Rename:
		n = t.find(rec.Path, &rec.State, rec.Seq)
		move(n, t.spot(rec.To, rec.Seq))
	case journal.Swap:
		n = t.find(rec.Path, &rec.State, rec.Seq)
		other := t.find(rec.To, &journal.State{}, rec.Seq)
		a, b := n.at, other.at
		move(other, b.vacant())
		move(n, b)
		move(other, a)
		other.evicted = false
	case journal.Write, journal.Attr, journal.Touch:
		n = t.find(rec.Path, &rec.State, rec.Seq)
		if rec.Op == journal.Write {
			n.file.saves = append(n.file.saves, rec)
		}
	default:
		return
	}
	opens := rec.Op == journal.Create || rec.Op == journal.Restore || rec.Op == journal.Write || rec.Op == journal.Attr
	if opens {
		t.opened[rec.Seq] = opening{n, selected}
	}
	if selected {
		n.file.note(rec, opens)
	}
}

// note adds a selected record to what is known of f.
func (f *file) note(rec *journal.Record, opens bool) {
	f.written = f.written || rec.Op == journal.Write
	f.chmod = f.chmod || rec.Op == journal.Attr
	f.touched = f.touched || rec.Op == journal.Touch
	if rec.State.Mode != 0 && rec.Op != journal.Restore {
		if f.first == nil {
			f.first = rec
		}
		if f.after.Mode != 0 && !f.pending && !rec.State.IsDir() && !matches(&f.after, &rec.State, copyOpener(rec)) {
			f.meddled = true
		}
		if !f.pending {
			f.leave(rec.State, rec.Op != journal.Write)
		}
	}
	if opens || !f.pending {
		f.last, f.pending = rec, opens
	}
}

// leave sets the state after. Only an After that ends a write has checksums, so they are carried on.
func (f *file) leave(s journal.State, sameBytes bool) {
	if sameBytes && s.Size == f.after.Size {
		s.Sum, s.Staged = f.after.Sum, f.after.Staged
	}
	f.after = s
}

func (t *tree) settle(rec *journal.Record) {
	o, ok := t.opened[rec.Ref]
	if !ok {
		return
	}
	delete(t.opened, rec.Ref)
	last := o.node.file.last
	t.identify(o.node, &rec.State)
	if f := o.node.file; o.selected && last != nil && last.Seq == rec.Ref {
		f.leave(rec.State, last.Op == journal.Attr && !f.meddled)
		f.last, f.pending = last, false
	}
}

func (s spot) vacant() spot {
	s.exists = false
	return s
}

func (t *tree) move(n *node, to spot, seq uint64) {
	if seq > t.end && n.then == nil {
		n.then = new(n.at)
	}
	if n.at.exists {
		delete(n.at.parent.children, n.at.name)
	}
	if to.exists {
		if old := to.parent.children[to.name]; old != nil {
			t.move(old, to.vacant(), seq) // the host must have deleted it
		}
		to.parent.adopt(to.name, n)
	}
	n.at = to
}

func (n *node) adopt(name string, child *node) {
	if n.children == nil {
		n.children = map[string]*node{}
	}
	n.children[name] = child
}

// spot returns the place that p names.
func (t *tree) spot(p string, seq uint64) spot {
	parent := t.top
	for {
		name, rest, more := strings.Cut(p, "/")
		if !more {
			return spot{parent, name, true}
		}
		parent, p = t.child(spot{parent, name, true}, unix.S_IFDIR, seq), rest
	}
}

// child returns the node at a spot, which a record shows to be of the given type (0: any).
func (t *tree) child(at spot, kind uint32, seq uint64) *node {
	n := at.parent.children[at.name]
	if n != nil && kind != 0 && n.file.kind != 0 && n.file.kind != kind {
		t.move(n, at.vacant(), seq)
		n = nil
	}
	if n == nil {
		n = t.newNode(at, &file{})
		at.parent.adopt(at.name, n)
	}
	if kind != 0 {
		n.file.kind = kind
	}
	return n
}

// find returns the node that a record with this path and state is about.
func (t *tree) find(p string, s *journal.State, seq uint64) *node {
	var n *node
	switch p {
	case ".":
		return t.top
	case "": // written through a name that is gone, while another remains
		n = t.newNode(spot{parent: t.top}, &file{})
		s = new(*s)
		s.Links++
	default:
		n = t.child(t.spot(p, seq), s.Type(), seq)
	}
	t.identify(n, s)
	return n
}

// identify joins n to the other names of its inode. Inode numbers are reused, so
// they are believed only for files that are known to have had several names.
func (t *tree) identify(n *node, s *journal.State) {
	if s.Mode == 0 {
		return
	}
	f := n.file
	if known := t.files[s.ID]; known != nil && f.id == (journal.ID{}) && !f.fresh && (known.linked || s.Links > 1) && !s.IsDir() {
		f, n.file, known.nodes = known, known, append(known.nodes, n)
	}
	f.id, f.kind, f.linked = s.ID, s.Type(), f.linked || s.Links > 1 && !s.IsDir()
	t.files[s.ID] = f
}

// pathOf joins the names from the top to s, with where saying where each folder is.
// It returns "" if that puts a folder inside itself.
func pathOf(s spot, where func(*node) spot) string {
	var names []string
	for ; s.parent != nil; s = where(s.parent) {
		if names = append(names, s.name); len(names) > unix.PathMax {
			return ""
		}
	}
	slices.Reverse(names)
	if len(names) == 0 {
		return "."
	}
	return strings.Join(names, "/")
}

func now(n *node) spot { return n.at }

// atEnd returns where the selection left n.
func atEnd(n *node) spot {
	if n.moved {
		return n.left
	}
	return *cmp.Or(n.then, &n.at)
}

func atStart(n *node) spot {
	if n.moved {
		return n.was
	}
	return atEnd(n)
}

// origin returns where the selection found n, or where it is if the selection made it or did not move it.
func origin(n *node) spot {
	if n.moved && n.was.exists {
		return n.was
	}
	return n.at
}

// standIn returns where n is or, if a later step deleted it, where the selection left it. That is where
// an undo of the later step has put its copy, wherever n itself had been moved to by then.
func standIn(n *node) spot {
	if n.at.exists {
		return n.at
	}
	return atEnd(n)
}

// alive reports whether n exists now, as far as the journal knows.
func (n *node) alive() bool {
	for ; n != nil; n = n.at.parent {
		if !n.at.exists {
			return false
		}
	}
	return true
}

// livePath returns a path at which f is now, or "".
func (f *file) livePath() string {
	if i := slices.IndexFunc(f.nodes, (*node).alive); i >= 0 {
		return pathOf(f.nodes[i].at, now)
	}
	return ""
}

// findLinks looks for the other names of the selection's files. It is the only
// search of the whole tree, and only hard links can cause it.
func (t *tree) findLinks(logs []*journal.Log, copies map[journal.ID]journal.ID) {
	wanted := map[journal.ID]bool{}
	for id, f := range t.files {
		if f.linked && f.first != nil && !f.created && f.id == id {
			wanted[id] = true
		}
	}
	if len(wanted) == 0 {
		return
	}
	trashes := map[string]bool{} // a deleted file keeps its inode there
	for _, l := range logs {
		if dir, inside := strings.CutPrefix(path.Dir(l.Trash), t.live.root+"/"); inside {
			trashes[dir] = true
		}
	}
	t.live.walk(".", trashes, func(p string, s *journal.State) {
		if !wanted[s.ID] {
			if s.ID = copies[s.ID]; !wanted[s.ID] {
				return
			}
		}
		if n := t.child(t.spot(p, 0), 0, 0); n.file.id == (journal.ID{}) {
			t.identify(n, s)
		}
	})
}

// under reports whether p is one of the paths or beneath one.
func under(p string, paths map[string]bool) bool {
	for ; p != "" && p != "."; p = path.Dir(p) {
		if paths[p] {
			return true
		}
	}
	return p == "." && paths["."]
}
