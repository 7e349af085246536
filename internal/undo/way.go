package undo

import (
	"cmp"
	"path"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/text"
)

func (it *item) leaves() bool { return !it.dropped && it.from != "" && (it.moves || it.to == "") }

func (it *item) arrives() bool { return !it.dropped && it.to != "" && (it.moves || it.from == "") }

// ordered returns the items that pass the test, each folder before what is in it.
func (r *rootPlan) ordered(test func(*item) bool, key func(*item) string) []*item {
	var items []*item
	for _, it := range r.items {
		if test(it) {
			items = append(items, it)
		}
	}
	slices.SortStableFunc(items, func(a, b *item) int { return strings.Compare(key(a), key(b)) })
	return items
}

func from(it *item) string { return it.from }

// to sorts the root first.
func to(it *item) string {
	if it.to == "." {
		return ""
	}
	return it.to
}

// leaving returns the paths that will be vacated. A created folder stays if someone else put something in it.
func (r *rootPlan) leaving() map[string]bool {
	gone := map[string]bool{}
	for _, it := range slices.Backward(r.ordered((*item).leaves, from)) {
		if it.to == "" && it.now.IsDir() {
			names, _ := r.live.names(it.from)
			if slices.ContainsFunc(names, func(name string) bool { return !gone[it.from+"/"+name] }) {
				continue
			}
		}
		gone[it.from] = true
	}
	return gone
}

// A way follows the arrivals of a plan, to find what is in their place now.
type way struct {
	*rootPlan
	gone    map[string]bool
	origins map[string]string // a path afterwards -> where what will be there is now, or ""
	taken   map[string]*item
}

// makeWay finds what stands in the way of the items that arrive somewhere.
func (r *rootPlan) makeWay() {
	w := &way{r, r.leaving(), map[string]string{".": "."}, map[string]*item{}}
	created := map[string]*item{}
	for _, it := range r.items {
		if it.to == "" {
			if created[it.from] = it; !w.gone[it.from] && it.now.IsDir() {
				it.drop()
			}
		}
	}
	for _, it := range r.ordered((*item).arrives, to) {
		if first := w.rival(it.to); first != nil {
			if !first.isDir() || !it.isDir() || it.from != "" {
				it.conflict = "someone else made another " + text.Safe(first.to) + " in between; only the earlier one would come back"
			}
			if it.dropped = it.from == ""; !it.dropped {
				it.to, it.evicts = "", true // its present name may be needed
			}
			continue
		}
		p, s := w.occupant(it.to)
		w.taken[it.to], w.origins[it.to] = it, it.from
		isObject := r.isObject(it.to)
		switch {
		case s.Mode == 0:
		case it.from == "" && s.IsDir() && it.isDir():
			w.origins[it.to], it.quiet, it.conflict = p, true, ""
		case isObject && (created[p] == nil || created[p].conflict != "" || !created[p].quiet):
			it.drop() // git has written it again
		case it.from == "" && !isObject && r.holds(p, &s, it):
			it.drop()
		default:
			w.evict(p, s, isObject, cmp.Or(it.conflict, "something else is in its place"))
		}
	}
}

// rival returns the item that has taken p, or that is no folder and has taken a path above it.
func (w *way) rival(p string) *item {
	for above := p; above != ""; above = parent(above) {
		if it := w.taken[above]; it != nil && (above == p || !it.isDir()) {
			return it
		}
	}
	return nil
}

// occupant returns what will be at p unless something is done about it, and its path now.
func (w *way) occupant(p string) (string, journal.State) {
	dir := w.folder(path.Dir(p))
	if p = path.Join(dir, path.Base(p)); dir == "" || w.gone[p] {
		return "", journal.State{}
	}
	s, _ := w.live.stat(p)
	return p, s
}

// folder returns the present path of the folder that will be at p, or "" if it has to be made.
func (w *way) folder(p string) string {
	origin, known := w.origins[p]
	if !known {
		var s journal.State
		if origin, s = w.occupant(p); s.Mode != 0 && !s.IsDir() {
			w.evict(origin, s, false, "no longer a folder")
			origin = ""
		}
		w.origins[p] = origin
	}
	return origin
}

func (w *way) evict(p string, s journal.State, silently bool, reason string) {
	if silently {
		reason = ""
	}
	w.gone[p] = true
	w.items = append(w.items, &item{from: p, now: s, evicts: true, conflict: reason})
}
