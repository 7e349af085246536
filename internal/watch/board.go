// Package watch shows running sessions, their events and their questions, in a terminal or on a web page,
// and passes the user's answers and undos on. Whatever it shows may come from a sandbox, and is made plain
// text before either view gets it.
package watch

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/belay-sandbox/belay/internal/approve"
	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

// How much of the past the views hold. `belay log` has the rest.
const (
	keptSessions = 8 // that have ended
	keptSteps    = 200
	keptEvents   = 100
)

// snapshot is everything that a view shows.
type snapshot struct {
	Sessions  []sessionView  `json:"sessions"` // running ones first, then the newest
	Questions []questionView `json:"questions"`
	Problem   string         `json:"problem"`
}

type sessionView struct {
	ID        string              `json:"id"`
	Label     string              `json:"label"`
	Command   string              `json:"command"`
	Workspace string              `json:"workspace"`
	Running   bool                `json:"running"`
	Factor    policy.SecondFactor `json:"factor"`
	Steps     []stepView          `json:"steps"`  // newest first
	Events    []eventView         `json:"events"` // likewise
}

type stepView struct {
	Number  uint64      `json:"number"`
	Time    string      `json:"time"`
	Title   string      `json:"title"`
	Outcome string      `json:"outcome"`
	Rows    []audit.Row `json:"rows"`
	Changed bool        `json:"changed"` // it has a diff, and can be undone
	Denials int         `json:"denials"`
}

type eventView struct {
	audit.Row
	Time string `json:"time"`
}

type questionView struct {
	ID        string              `json:"id"`
	Session   string              `json:"session"`
	What      string              `json:"what"`
	Context   string              `json:"context"`
	Deadline  time.Time           `json:"deadline"`
	Factor    policy.SecondFactor `json:"factor"`
	Challenge string              `json:"challenge"`
}

// Board follows every running session, and the latest ones of a workspace.
type Board struct {
	home *state.Workspace

	mu       sync.Mutex
	sessions map[string]*followed
	dropped  map[string]bool
}

type followed struct {
	control.Session
	ws       *state.Workspace // nil, as is log, if it has gone
	log      *audit.Reader
	timeline audit.Timeline
	events   []audit.Event
	steps    map[uint64]stepView // those that have not changed since they were described

	running, asking bool
	status          approve.Status
	unreachable     error
}

// NewBoard returns a board that has not looked yet. home may be nil.
func NewBoard(home *state.Workspace) *Board {
	return &Board{home: home, sessions: map[string]*followed{}, dropped: map[string]bool{}}
}

func (b *Board) follow(id string, ws *state.Workspace) *followed {
	f := b.sessions[id]
	if f == nil {
		f = &followed{Session: control.Session{ID: id}, ws: ws, steps: map[uint64]stepView{}}
		if b.sessions[id] = f; ws != nil {
			f.Workspace, f.log = ws.Root, audit.NewReader(ws, id)
		}
	}
	return f
}

// look brings the board up to date.
func (b *Board) look() snapshot {
	answered, err := b.discover()
	select {
	case <-answered:
	case <-time.After(300 * time.Millisecond): // a suspended session must not freeze the view
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	all := slices.Collect(maps.Values(b.sessions))
	for _, f := range all {
		if err = cmp.Or(err, f.unreachable); f.log != nil {
			err = cmp.Or(err, f.log.Read(f.add))
		}
	}
	slices.SortFunc(all, func(x, y *followed) int { return y.timeline.Started.Compare(x.timeline.Started) })
	var snap snapshot
	var ended []sessionView
	for _, f := range all {
		switch {
		case f.running:
			snap.Sessions = append(snap.Sessions, f.view())
			snap.Questions = append(snap.Questions, f.questions()...)
		case len(ended) < keptSessions:
			ended = append(ended, f.view())
		default:
			delete(b.sessions, f.ID)
			b.dropped[f.ID] = true
		}
	}
	snap.Sessions = append(snap.Sessions, ended...)
	slices.SortFunc(snap.Questions, func(x, y questionView) int { return x.Deadline.Compare(y.Deadline) })
	if err != nil {
		snap.Problem = explain(err)
	}
	return snap
}

// discover finds new sessions and asks the running ones for their questions. The channel closes when they
// have all answered.
func (b *Board) discover() (<-chan struct{}, error) {
	running, err := control.Sessions()
	var past []string
	var pastErr error
	if b.home != nil {
		past, pastErr = audit.Sessions(b.home)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, id := range past[max(0, len(past)-keptSessions):] {
		if !b.dropped[id] {
			b.follow(id, b.home)
		}
	}
	for _, f := range b.sessions {
		f.running = false
	}
	var asked sync.WaitGroup
	for _, s := range running {
		f := b.sessions[s.ID]
		if f == nil {
			ws, _ := state.Open(s.Workspace) // if it has gone, the questions still count
			f = b.follow(s.ID, ws)
		}
		if f.Session, f.running = s, true; !f.asking {
			f.asking = true
			asked.Go(func() { b.ask(f, s) })
		}
	}
	answered := make(chan struct{})
	go func() { asked.Wait(); close(answered) }()
	return answered, cmp.Or(err, pastErr)
}

func (b *Board) ask(f *followed, s control.Session) {
	status, err := approve.StatusOf(s)
	if err != nil && !control.Running(s.ID) {
		err = nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	f.status, f.unreachable, f.asking = status, err, false
}

func (f *followed) add(e *audit.Event, _ []byte) {
	f.timeline.Add(e)
	delete(f.steps, e.Step)
	if f.events = append(f.events, *e); len(f.events) == 2*keptEvents {
		f.events = slices.Delete(f.events, 0, keptEvents)
	}
}

func (f *followed) view() sessionView {
	v := sessionView{
		ID: f.ID, Label: text.Safe(f.Label()), Command: f.timeline.Command, Workspace: text.Safe(f.Workspace),
		Running: f.running, Factor: f.status.Factor,
	}
	f.timeline.Forget(keptSteps)
	described := map[uint64]stepView{}
	for _, s := range slices.Backward(f.timeline.Steps()) {
		step, ok := f.steps[s.Number]
		if !ok {
			step = stepView{s.Number, clock(s.Started), s.Title(), s.Outcome(), s.Rows(6), s.ChangedFiles() && s.Number > 0, s.Denials}
		}
		described[s.Number] = step
		v.Steps = append(v.Steps, step)
	}
	f.steps = described
	for _, e := range slices.Backward(f.events[max(0, len(f.events)-keptEvents):]) {
		v.Events = append(v.Events, eventView{audit.Row{Label: e.Label(), Text: e.Describe()}, clock(e.Time)})
	}
	return v
}

func (f *followed) questions() []questionView {
	var views []questionView
	for _, q := range f.status.Questions {
		context := approve.Request{Question: q, From: f.Session}.Context()
		views = append(views, questionView{q.ID, f.ID, q.What(), strings.Join(context, " · "), q.Deadline, q.Factor, q.Challenge})
	}
	return views
}

func clock(t time.Time) string { return t.Local().Format(time.TimeOnly) }
