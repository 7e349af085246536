package audit

import (
	"cmp"
	"path"
	"strings"

	"github.com/belay-sandbox/belay/internal/text"
)

// A Tally names at most this many of each thing, so that a flood of events costs bounded memory.
const (
	maxPaths = 100_000
	maxNames = 1000
)

// fate is what became of a path.
type fate uint8

const (
	unchanged fate = iota // also a path that was made and removed again
	created
	changed
	deleted
)

func (c fate) String() string { return [...]string{"unchanged", "created", "changed", "deleted"}[c] }

// Tally adds up the events of a step or a session. Its zero value is empty.
type Tally struct {
	Denials int

	files     map[string]fate // outside git's own folders
	order     []string        // of their first changes
	changes   [deleted + 1]int
	moreFiles bool // files is full
	git       bool // something changed in a .git folder
	reads     int
	commands  int
	hosts     map[string]*traffic
	models    map[string]*tokens
	refused   []Event           // each different denial, with its Count
	refusedAt map[[4]string]int // index in refused
	notes     []Event           // approvals, limits and the like
	end       *Event
}

// traffic is what went to and from a host.
type traffic struct {
	Connections, Requests int
	Sent, Received        int64
}

// tokens is what a model was sent and produced.
type tokens struct{ Input, Output int64 }

// Add counts an event.
func (t *Tally) Add(e *Event) {
	switch {
	case e.Kind == Session && e.Op == OpEnd:
		t.end = new(*e)
	case e.Kind == Session && e.Op == OpStart:
	case e.Kind == Session || e.Kind == Approval: // a question answered with no is followed by the denial itself
		t.note(e)
	case e.Refusal():
		t.deny(e)
	case e.Kind == File:
		t.file(e)
	case e.Kind == Exec && (e.Op == OpStep || e.Op == OpRun):
		t.commands += e.Times()
	case e.Kind == Net:
		t.network(e)
	case e.Kind == LLM:
		t.model(e)
	}
}

func (t *Tally) note(e *Event) {
	if len(t.notes) < maxNames {
		t.notes = append(t.notes, *e)
	}
}

func (t *Tally) deny(e *Event) {
	t.Denials += e.Times()
	key := [4]string{string(e.Kind), e.Op, e.Target, e.Method + " " + e.Path}
	if i, ok := t.refusedAt[key]; ok {
		t.refused[i].Count = t.refused[i].Times() + e.Times()
	} else if len(t.refused) < maxNames {
		if t.refusedAt == nil {
			t.refusedAt = map[[4]string]int{}
		}
		t.refusedAt[key] = len(t.refused)
		t.refused = append(t.refused, *e)
	}
}

func (t *Tally) file(e *Event) {
	switch e.Op {
	case OpRead:
		t.reads += e.Times()
	case OpCreate:
		t.change(e.Target, created)
	case OpDelete:
		t.change(e.Target, deleted)
	case opLink:
		t.change(e.To, created)
	case OpRename:
		// The event does not say whether the new name was taken. A file made for the purpose is how editors save.
		arrival := created
		if t.files[e.Target] == created {
			arrival = changed
		}
		t.change(e.Target, deleted)
		t.change(e.To, arrival)
	default:
		t.change(e.Target, changed)
	}
}

func (t *Tally) change(path string, now fate) {
	if inGit(path) {
		t.git = t.git || !strings.HasSuffix(path, ".lock") // even `git status` makes and removes one
		return
	}
	if t.files == nil {
		t.files = map[string]fate{}
	}
	before, known := t.files[path]
	switch {
	case !known && len(t.files) >= maxPaths:
		t.moreFiles = true
		return
	case !known:
		t.order = append(t.order, path)
	case before == created && now == deleted:
		now = unchanged
	case before == deleted && now != deleted:
		now = changed
	case before != unchanged && now != deleted:
		return
	}
	t.files[path] = now
	t.changes[before]--
	t.changes[now]++
}

func inGit(path string) bool {
	path = strings.TrimSuffix(path, "/.git")
	return path == ".git" || strings.HasPrefix(path, ".git/") || strings.Contains(path, "/.git/")
}

func (t *Tally) network(e *Event) {
	sum := totalOf(&t.hosts, e.Target)
	if e.Op == OpRequest {
		sum.Requests += e.Times()
	} else {
		sum.Connections += e.Times()
	}
	sum.Sent += e.Sent
	sum.Received += e.Received
}

func (t *Tally) model(e *Event) {
	if e.InputTokens == 0 && e.OutputTokens == 0 {
		if e.Reason != "" {
			t.note(e)
		}
		return
	}
	sum := totalOf(&t.models, cmp.Or(e.Model, e.Target))
	sum.Input += e.InputTokens
	sum.Output += e.OutputTokens
}

// totalOf returns the total that name counts towards: its own, until the map is full.
func totalOf[T traffic | tokens](totals *map[string]*T, name string) *T {
	if *totals == nil {
		*totals = map[string]*T{}
	}
	if (*totals)[name] == nil && len(*totals) >= maxNames {
		name = "others"
	}
	if (*totals)[name] == nil {
		(*totals)[name] = new(T)
	}
	return (*totals)[name]
}

// ChangedFiles reports whether anything in the workspace was changed.
func (t *Tally) ChangedFiles() bool {
	return t.changes[created]+t.changes[changed]+t.changes[deleted] > 0 || t.git
}

// fileCounts is changes without the folders. An event does not say what is one, but another path within it does.
func (t *Tally) fileCounts() [deleted + 1]int {
	counts, folders := t.changes, map[string]bool{}
	for _, p := range t.order {
		if dir := path.Dir(p); !folders[dir] {
			folders[dir] = true
			counts[t.files[dir]]--
		}
	}
	return counts
}

// paths returns the first few paths that had this change.
func (t *Tally) paths(change fate, few int) []string {
	var first []string
	for _, path := range t.order {
		if len(first) == min(few, t.changes[change]) {
			break
		}
		if t.files[path] == change {
			first = append(first, text.Safe(path))
		}
	}
	return first
}
