package audit

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// A Tally names at most this many of each thing, so that a flood of events costs bounded memory.
const (
	maxPaths = 100_000
	maxNames = 1000
)

// Change is what became of a path.
type Change string

// The changes. A path that was made and removed again has none.
const (
	Created Change = "created"
	Changed Change = "changed"
	Deleted Change = "deleted"
)

// Tally adds up the events of a step or a session. Its zero value is empty.
type Tally struct {
	Files     map[string]Change // outside git's own folders
	MoreFiles bool              // Files is full
	Git       bool              // something changed in a .git folder
	Undo      bool              // files were put back; the journal knows which
	Reads     int
	Commands  int
	Hosts     map[string]Traffic
	Tokens    map[string]Tokens // by model
	Denials   int
	Refused   []Event // each different denial, with its Count
	Notes     []Event // approvals, limits and the like
	End       *Event  // the end of the session

	refused map[[4]string]int // index in Refused
}

// Traffic is what went to and from a host.
type Traffic struct {
	Connections, Requests int
	Sent, Received        int64
}

// Tokens is what a model was sent and produced.
type Tokens struct{ Input, Output int64 }

// Add counts an event.
func (t *Tally) Add(e *Event) {
	switch {
	case e.Kind == Session && e.Op == OpEnd:
		t.End = new(*e)
	case e.Kind == Session && e.Op == OpStart:
	case e.Kind == Session || e.Kind == Approval: // a question answered with no is followed by the denial itself
		t.note(e)
	case e.Refusal():
		t.deny(e)
	case e.Kind == File:
		t.file(e)
	case e.Kind == Exec && (e.Op == OpStep || e.Op == OpRun):
		t.Commands += e.Times()
	case e.Kind == Net:
		t.traffic(e)
	case e.Kind == LLM:
		t.tokens(e)
	}
}

func (t *Tally) note(e *Event) {
	if len(t.Notes) < maxNames {
		t.Notes = append(t.Notes, *e)
	}
}

func (t *Tally) deny(e *Event) {
	t.Denials += e.Times()
	key := [4]string{string(e.Kind), e.Op, e.Target, e.Method + " " + e.Path}
	if i, ok := t.refused[key]; ok {
		t.Refused[i].Count = t.Refused[i].Times() + e.Times()
	} else if len(t.Refused) < maxNames {
		if t.refused == nil {
			t.refused = map[[4]string]int{}
		}
		t.refused[key] = len(t.Refused)
		t.Refused = append(t.Refused, *e)
	}
}

func (t *Tally) file(e *Event) {
	switch e.Op {
	case OpUndo:
		t.Undo = true
	case OpRead:
		t.Reads += e.Times()
	case OpCreate, "mkdir", "symlink", "mknod":
		t.change(e.Target, Created)
	case OpDelete, "rmdir":
		t.change(e.Target, Deleted)
	case OpLink:
		t.change(cmp.Or(e.To, e.Target), Created)
	case OpRename:
		// The event does not say whether the new name was taken. A file made for the purpose is how editors save.
		arrival := Created
		if t.Files[e.Target] == Created {
			arrival = Changed
		}
		t.change(e.Target, Deleted)
		t.change(e.To, arrival)
	default:
		t.change(e.Target, Changed)
		t.change(e.To, Changed)
	}
}

func (t *Tally) change(path string, now Change) {
	if path == "" {
		return
	}
	if inGit(path) {
		t.Git = true
		return
	}
	if t.Files == nil {
		t.Files = map[string]Change{}
	}
	switch before, known := t.Files[path]; {
	case !known && len(t.Files) >= maxPaths:
		t.MoreFiles = true
	case before == Created && now == Deleted:
		delete(t.Files, path)
	case !known || now == Deleted:
		t.Files[path] = now
	case before == Deleted:
		t.Files[path] = Changed
	}
}

func inGit(path string) bool {
	path = strings.TrimSuffix(path, "/.git")
	return path == ".git" || strings.HasPrefix(path, ".git/") || strings.Contains(path, "/.git/")
}

func (t *Tally) traffic(e *Event) {
	if t.Hosts == nil {
		t.Hosts = map[string]Traffic{}
	}
	host := nameIn(t.Hosts, e.Target)
	traffic := t.Hosts[host]
	if e.Op == OpRequest {
		traffic.Requests += e.Times()
	} else {
		traffic.Connections += e.Times()
	}
	traffic.Sent += e.Sent
	traffic.Received += e.Received
	t.Hosts[host] = traffic
}

func (t *Tally) tokens(e *Event) {
	if e.InputTokens == 0 && e.OutputTokens == 0 {
		if e.Reason != "" {
			t.note(e)
		}
		return
	}
	if t.Tokens == nil {
		t.Tokens = map[string]Tokens{}
	}
	model := nameIn(t.Tokens, cmp.Or(e.Model, e.Target))
	sum := t.Tokens[model]
	t.Tokens[model] = Tokens{sum.Input + e.InputTokens, sum.Output + e.OutputTokens}
}

// nameIn returns the key to count name under: itself, until the map is full.
func nameIn[V Traffic | Tokens](m map[string]V, name string) string {
	if _, known := m[name]; !known && len(m) >= maxNames {
		return "others"
	}
	return name
}

// ChangedFiles reports whether anything in the workspace was changed.
func (t *Tally) ChangedFiles() bool { return len(t.Files) > 0 || t.Git || t.Undo }

// paths returns how many paths had this change, and the first few in order.
func (t *Tally) paths(change Change, few int) (int, []string) {
	var total int
	var first []string
	for path, c := range t.Files {
		if c != change {
			continue
		}
		if total++; few > 0 && (len(first) < 2*few || few >= len(t.Files)) {
			first = append(first, path)
		} else if few > 0 {
			slices.Sort(first)
			first = append(first[:few], path)
		}
	}
	slices.Sort(first)
	return total, first[:min(few, len(first))]
}

func sortedKeys[V Traffic | Tokens](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }
