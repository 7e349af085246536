package undo

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/text"
)

// A Target is an entry and the absolute path at which to restore it.
type Target struct {
	Entry
	To string
}

// Restore brings entries back. Within their root that is a step, which first puts
// what is in the way in the trash if force is set. Anywhere else they are copied.
func (t *Trash) Restore(targets []Target, force bool) (Result, error) {
	p, err := t.plan(targets)
	if err != nil || p.Empty() {
		return Result{}, err
	}
	return p.Apply(force)
}

// plan copies out the targets that lie outside their root, and returns the plan for the others.
func (t *Trash) plan(targets []Target) (*Plan, error) {
	p := &Plan{ws: t.ws, op: "trash restore", targets: []string{partly}}
	roots, times := map[string]*rootPlan{}, t.folderTimes()
	var outside []*rootPlan
	for _, target := range targets {
		root := target.Log.Root
		top, inside := strings.CutPrefix(target.To, root+"/")
		r := roots[root]
		if !inside || !t.ws.Present() {
			r = &rootPlan{live: &liveRoot{root: filepath.Dir(target.To)}}
			top, outside = filepath.Base(target.To), append(outside, r)
		} else if p.request.addTarget(target); r == nil {
			r = &rootPlan{live: &liveRoot{root: root}, trashPath: t.history.TrashPath(t.ws, root)}
			roots[root] = r
		}
		for _, rec := range append([]*journal.Record{target.Record}, target.Members...) {
			it, err := t.item(rec, top+rec.Path[len(target.Path):])
			if err != nil {
				return nil, err
			}
			if mtime, ok := times[inStep{rec.State.ID, keyOf(rec)}]; ok && rec.State.IsDir() {
				it.want.Mtime = mtime
			}
			r.items = append(r.items, it)
		}
	}
	for _, r := range outside {
		r.shareInodes()
		if err := r.copyOut(); err != nil {
			return nil, err
		}
	}
	for _, r := range roots {
		r.shareInodes()
		r.makeWay()
		r.replaceExisting()
		if err := p.add(r); err != nil {
			return nil, err
		}
	}
	if len(targets) > 0 {
		p.Title = text.Safe(t.Name(targets[0].Record))
	}
	if len(targets) > 1 {
		p.Title += fmt.Sprintf(" and %d more", len(targets)-1)
	}
	p.request.Title = p.Title
	return p, nil
}

type inStep struct {
	id   journal.ID
	step stepKey
}

// folderTimes returns the time of each folder before a step changed it. Its own record has the time at which it was emptied.
func (t *Trash) folderTimes() map[inStep]int64 {
	times := map[inStep]int64{}
	for _, rec := range slices.Backward(t.history.Records) {
		if rec.Op == journal.Touch {
			times[inStep{rec.State.ID, keyOf(rec)}] = rec.State.Mtime
		}
	}
	return times
}

// item brings back what rec saved, at the path to.
func (t *Trash) item(rec *journal.Record, to string) (*item, error) {
	it := &item{to: to, want: new(rec.State), source: rec}
	if !rec.State.IsRegular() {
		return it, nil
	}
	switch it.content, it.linked = t.content(rec), rec.State.Links > 1; {
	case !it.content.lost:
		return it, nil
	case rec.Saved == journal.Whole:
		return nil, hint.Errorf("what is left of it is in "+text.Safe(rec.Copy()), "%s: its copy in the trash is incomplete", text.Safe(rec.Path))
	}
	return nil, fmt.Errorf("%s: only its overwritten parts were saved, and the rest has changed since", text.Safe(rec.Path))
}

// shareInodes marks the names of one inode. The last to be deleted had only one link by then.
func (r *rootPlan) shareInodes() {
	shared := map[journal.ID]bool{}
	for _, it := range r.items {
		if it.linked {
			shared[it.want.ID] = true
		}
	}
	for _, it := range r.items {
		it.linked = shared[it.want.ID]
	}
}

// replaceExisting names what is in the way as a conflict. A version that is made of ranges
// is written over the file that it needs, instead of evicting that.
func (r *rootPlan) replaceExisting() {
	for _, it := range r.items {
		if it.evicts {
			it.conflict = "exists"
		}
	}
	r.pairs(func(evict, restore *item) {
		if restore.content != nil && restore.content.base == nil && !restore.dropped {
			restore.from, restore.now, evict.dropped = evict.from, evict.now, true
		}
	})
}

// copyOut restores outside any root, where there is no journal, and so never over anything.
func (r *rootPlan) copyOut() error {
	if err := os.MkdirAll(r.live.root, 0o777); err != nil {
		return err
	}
	top := r.items[0].to
	if s, _ := r.live.stat(top); s.Mode != 0 {
		return hint.Errorf("outside the workspace there is no trash to keep it in: choose a new name with --to", "%s exists", text.Safe(path.Join(r.live.root, top)))
	}
	if err := r.apply(nil, 0); err != nil {
		return fmt.Errorf("in %s: %w", text.Safe(r.live.root), err)
	}
	return nil
}
