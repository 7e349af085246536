package undo

import (
	"errors"
	"io"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/belay-sandbox/belay/internal/gitdir"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/state"
)

// ErrNotInTrash says that no entry has the path or ID.
var ErrNotInTrash = errors.New("not in the trash")

// A Trash is what can be restored of a workspace.
type Trash struct {
	Entries []Entry // newest first
	Damage  []string

	ws      *state.Workspace
	history *journal.History
}

// An Entry is a deleted file or tree, or an overwritten version. Its ID is its Seq.
type Entry struct {
	*journal.Record
	Members []*journal.Record // all that was deleted with a folder
}

// Deleted tells a deleted entry from an overwritten one.
func (e Entry) Deleted() bool { return e.Op == journal.Remove }

// Totals returns the number of entries other than folders, and the size of their content.
func (e Entry) Totals() (files int, size int64) {
	count := func(rec *journal.Record) {
		if !rec.State.IsDir() {
			files, size = files+1, size+rec.State.Size
		}
	}
	count(e.Record)
	for _, rec := range e.Members {
		count(rec)
	}
	return files, size
}

// IsGitChurn reports whether e is one of the lock files and old versions that every git command leaves.
func (t *Trash) IsGitChurn(e Entry) bool {
	_, rest, inGit := gitdir.Split(e.Path, e.Log.Root != t.ws.Root)
	return inGit && (!e.Deleted() || strings.HasSuffix(rest, ".lock") || strings.HasPrefix(path.Base(rest), "tmp_") || path.Dir(rest) == "." && !e.State.IsDir() && rest != "HEAD" && rest != "index" && rest != "config")
}

// Name returns a record's path as it is shown: relative to the workspace, or absolute in another root.
func (t *Trash) Name(rec *journal.Record) string {
	if rec.Log.Root == t.ws.Root {
		return rec.Path
	}
	return path.Join(rec.Log.Root, rec.Path)
}

// OpenTrash reads the trash of a workspace, which need not exist any more.
func OpenTrash(ws *state.Workspace) (*Trash, error) {
	h, err := journal.Load(ws)
	if err != nil {
		return nil, err
	}
	t := &Trash{Damage: h.Damage, ws: ws, history: h, Entries: make([]Entry, 0, len(h.Records))}
	// Going back in time, a deleted folder takes in what its step deleted in it
	// before, back to where that name last appeared.
	folders, earlier := map[string]int{}, map[string]bool{}
	restored := map[uint64]bool{}
	for _, rec := range slices.Backward(h.Records) {
		switch rec.Op {
		case journal.Create, journal.Link, journal.Restore, journal.Rename:
			name := rec.Path
			switch rec.Op {
			case journal.Rename:
				name = rec.To
			case journal.Restore:
				restored[rec.Ref] = true
			}
			if _, open := folders[parent(name)]; open {
				earlier[name] = true
			}
			delete(folders, name)
			continue
		case journal.Remove, journal.Replace, journal.Write:
		default:
			continue
		}
		if rec.State.IsRegular() && !rec.InTrash || rec.Op != journal.Write && restored[rec.Seq] || rec.Path == "" {
			continue
		}
		i, open := folders[parent(rec.Path)]
		if open && rec.Op == journal.Remove && !earlier[rec.Path] && t.Entries[i].Step == rec.Step &&
			t.Entries[i].Log.Session == rec.Log.Session && t.Entries[i].Log.Root == rec.Log.Root {
			t.Entries[i].Members = append(t.Entries[i].Members, rec)
		} else {
			i, t.Entries = len(t.Entries), append(t.Entries, Entry{Record: rec})
		}
		if rec.State.IsDir() && rec.Op == journal.Remove {
			folders[rec.Path] = i
			if len(earlier) > 0 && t.Entries[i].Record == rec {
				maps.DeleteFunc(earlier, func(p string, _ bool) bool { return isBeneath(p, rec.Path) })
			}
		}
	}
	return t, nil
}

// parent is path.Dir for a clean path, at a fraction of the cost.
func parent(p string) string { return p[:max(strings.LastIndexByte(p, '/'), 0)] }

func isBeneath(p, dir string) bool {
	return dir == "." || len(p) > len(dir) && p[len(dir)] == '/' && p[:len(dir)] == dir
}

// part returns what e holds at name: itself, or one of its members with what was in that.
func (t *Trash) part(e Entry, name string) (Entry, bool) {
	if top := t.Name(e.Record); top == name || !isBeneath(name, top) {
		return e, top == name
	}
	var found Entry
	for _, rec := range e.Members {
		if p := t.Name(rec); p == name {
			found.Record = rec
		} else if isBeneath(p, name) {
			found.Members = append(found.Members, rec)
		}
	}
	return found, found.Record != nil
}

// Beneath returns the entries at or beneath name, newest first. It looks inside deleted trees.
func (t *Trash) Beneath(name string) []Entry {
	var found []Entry
	for _, e := range t.Entries {
		if part, ok := t.part(e, name); ok {
			found = append(found, part)
		} else if isBeneath(t.Name(e.Record), name) {
			found = append(found, e)
		}
	}
	return found
}

// Find returns what an argument means: the newest entry at name, which is the
// argument as a path; else the entry with that ID; else all that was deleted in
// the folder name and is still missing. That last also goes before an older entry at name.
func (t *Trash) Find(arg, name string) ([]Entry, error) {
	beneath := t.Beneath(name)
	if i := slices.IndexFunc(beneath, func(e Entry) bool { return t.Name(e.Record) == name }); i >= 0 {
		// An old deletion of the folder must not hide what was deleted in its successor.
		if missing := t.missing(beneath[:i]); len(missing) > 0 {
			return missing, nil
		}
		return beneath[i : i+1], nil
	}
	if id, err := strconv.ParseUint(strings.TrimPrefix(arg, "@"), 10, 64); err == nil {
		for _, e := range t.Entries {
			if i := slices.IndexFunc(e.Members, func(rec *journal.Record) bool { return rec.Seq == id }); i >= 0 {
				e, _ = t.part(e, t.Name(e.Members[i]))
			}
			if e.Seq == id {
				return []Entry{e}, nil
			}
		}
	}
	if beneath = t.missing(beneath); len(beneath) == 0 {
		return nil, hint.Errorf("`belay trash list` shows what is", "%q is %w", arg, ErrNotInTrash)
	}
	return beneath, nil
}

// missing returns the newest deletion of each path at which nothing is now.
func (t *Trash) missing(entries []Entry) []Entry {
	live, seen := liveRoot{root: t.ws.Root}, map[string]bool{}
	return slices.DeleteFunc(slices.Clone(entries), func(e Entry) bool {
		if !e.Deleted() || t.IsGitChurn(e) || e.Log.Root != t.ws.Root || under(e.Path, seen) {
			return true
		}
		seen[e.Path] = true
		s, _ := live.stat(e.Path)
		return s.Mode != 0
	})
}

// content returns the version that rec saved.
func (t *Trash) content(rec *journal.Record) *version {
	if rec.Saved == journal.Whole {
		return &version{size: rec.State.Size, base: rec, lost: isCutShort(rec)}
	}
	tree := replay(t.history.Records, func(r *journal.Record) role { return role{selected: r == rec, asked: true} })[0]
	tree.findLinks(t.history.Logs, nil)
	i := slices.IndexFunc(tree.nodes, func(n *node) bool { return n.file.first == rec })
	if i < 0 {
		return &version{lost: true}
	}
	f := tree.nodes[i].file
	v := tree.versionAt(f, rec.Seq)
	// The ranges fit only the file as the journal last saw it.
	if last := t.lastSeen(rec); v.base == nil && last != nil {
		s, _ := tree.live.stat(f.livePath())
		v.lost = v.lost || !last.SameContent(&s)
	}
	return v
}

// lastSeen returns the state in which the journal last saw the file of rec, or nil if it is still being written.
func (t *Trash) lastSeen(rec *journal.Record) *journal.State {
	for _, later := range slices.Backward(t.history.Records) {
		if later.State.ID == rec.State.ID && later.Op == journal.After {
			return &later.State
		} else if later.State.ID == rec.State.ID && later.Op == journal.Write {
			break
		}
	}
	return nil
}

// WriteContent writes the content of an entry that is a regular file.
func (t *Trash) WriteContent(w io.Writer, e Entry) error { return t.content(e.Record).writeTo(w) }
