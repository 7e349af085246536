package audit

import (
	"slices"
	"time"
)

const (
	foldWindow = 5 * time.Second
	maxFolded  = 4096 // subjects remembered at once
)

// folder folds repeats. The first of a run of equal events is logged at once; the rest become one line,
// with their count and the time of the last, when the window ends.
type folder struct {
	since time.Time
	seen  map[subject][]repeat
	held  int // repeats that have not been logged
}

type subject struct {
	step   uint64
	kind   Kind
	target string
}

// repeat is one thing that happened to a subject. Its last is nil until it happens again.
type repeat struct {
	op, to, rule, method, path string
	decision                   Decision
	last                       *Event
}

// foldable leaves out events that carry measurements of their own, such as a connection's bytes.
func foldable(e *Event) bool {
	return e.Decision == Deny || e.Kind == File || e.Kind == DNS || e.Kind == Syscall
}

// add appends to queue whatever has to be logged now that e has happened.
func (f *folder) add(queue []Event, e *Event) []Event {
	if e.Kind == Session && e.Op == OpEnd || len(f.seen) >= maxFolded || f.expired() {
		queue = f.drain(queue)
	}
	if !foldable(e) {
		return append(queue, *e)
	}
	if f.seen == nil {
		f.seen = map[subject][]repeat{}
	}
	if len(f.seen) == 0 {
		f.since = time.Now()
	}
	key := subject{e.Step, e.Kind, e.Target}
	next := repeat{e.Op, e.To, e.Rule, e.Method, e.Path, e.Decision, nil}
	known := f.seen[key]
	for i, r := range known {
		if r.last = nil; r == next {
			f.count(&known[i], e)
			return queue
		}
	}
	// The lines about one file stay in order, so that its last line tells how it was left.
	queue = f.release(queue, known)
	if e.To != "" {
		queue = f.release(queue, f.seen[subject{e.Step, e.Kind, e.To}])
	}
	const maxRepeats = 8
	if len(known) == maxRepeats {
		known = known[:0]
	}
	f.seen[key] = append(known, next)
	return append(queue, *e)
}

func (f *folder) count(r *repeat, e *Event) {
	if r.last == nil {
		last := *e
		r.last, last.Count = &last, 0
		f.held++
	}
	r.last.Time = e.Time
	r.last.Count += e.Times()
}

func (f *folder) release(queue []Event, repeats []repeat) []Event {
	start := len(queue)
	for i, r := range repeats {
		if r.last != nil {
			queue, repeats[i].last = append(queue, *r.last), nil
			f.held--
		}
	}
	sortByTime(queue[start:])
	return queue
}

func (f *folder) holding() bool { return f.held > 0 }
func (f *folder) expired() bool { return len(f.seen) > 0 && time.Since(f.since) >= foldWindow }

// drain ends the window.
func (f *folder) drain(queue []Event) []Event {
	start := len(queue)
	for _, repeats := range f.seen {
		queue = f.release(queue, repeats)
	}
	sortByTime(queue[start:])
	clear(f.seen)
	return queue
}

func sortByTime(events []Event) {
	slices.SortStableFunc(events, func(a, b Event) int { return a.Time.Compare(b.Time) })
}
