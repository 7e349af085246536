package audit

import (
	"cmp"
	"fmt"
	"sync"
	"time"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
)

const (
	version = 1

	// An event waits this long for others to share its write. It is all that kill -9 can lose, apart from
	// the counts of repeats.
	writeDelay = 50 * time.Millisecond
	maxQueued  = 1024 // this many do not wait: the goroutine that filled the queue writes it
)

// Log writes one session's events. Any goroutine may use it.
type Log struct {
	session string

	mu      sync.Mutex
	secrets []string
	tally   Tally
	repeats folder
	queue   []Event
	timer   *time.Timer   // the next write
	wait    time.Duration // what the timer was set to; zero if it is not set
	closed  bool

	writing sync.Mutex // taken before mu
	spare   []Event
	buffer  []byte
	store   *store
	copy    *appender // the policy's audit.path, if any
}

// Open starts the log of a session in the workspace's state folder. If path is not empty, every line is
// also appended to that file, which belay never shortens.
func Open(ws *state.Workspace, session, path string) (*Log, error) {
	l := &Log{session: session}
	var err error
	if path != "" {
		if l.copy, err = openAppender(path); err != nil {
			return nil, hint.Errorf("set audit.path to a file that you can write", "cannot open the audit log: %w", err)
		}
	}
	if l.store, err = openStore(ws, session); err != nil {
		_ = l.copy.close()
		return nil, fmt.Errorf("cannot start the audit log: %w", err)
	}
	l.timer = time.AfterFunc(time.Hour, l.flush)
	l.timer.Stop()
	return l, nil
}

// Conceal keeps these values out of every event recorded from now on.
func (l *Log) Conceal(values ...string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.secrets = withSecrets(l.secrets, values)
}

// Clean returns the event as Record would log it: stamped, free of secrets and of bounded size.
func (l *Log) Clean(e Event) Event {
	l.mu.Lock()
	secrets := l.secrets
	l.mu.Unlock()
	e.V, e.Session = version, l.session
	if e.Time.IsZero() {
		e.Time = time.Now()
	}
	if e.Decision == "" {
		e.Decision = Allow
	}
	scrub(&e, secrets)
	return e
}

// Record logs an event. It does no I/O unless events come faster than they are written.
func (l *Log) Record(e Event) {
	e = l.Clean(e)
	l.mu.Lock()
	if l.closed {
		l.mu.Unlock()
		return
	}
	l.tally.Add(&e)
	l.queue = l.repeats.add(l.queue, &e)
	l.schedule()
	full := len(l.queue) >= maxQueued
	l.mu.Unlock()
	if full {
		l.flush()
	}
}

// schedule sets the timer for whatever has to be written next. An idle session never wakes.
func (l *Log) schedule() {
	wait := writeDelay
	if len(l.queue) == 0 {
		wait = foldWindow
	}
	if l.wait == 0 || wait < l.wait {
		l.wait = wait
		l.timer.Reset(wait)
	}
}

// flush writes the events that are waiting.
func (l *Log) flush() {
	l.writing.Lock()
	defer l.writing.Unlock()
	l.mu.Lock()
	if l.closed || l.repeats.expired() {
		l.queue = l.repeats.drain(l.queue)
	}
	batch := l.queue
	l.queue, l.wait = l.spare[:0], 0
	if l.repeats.holding() {
		l.schedule()
	}
	l.mu.Unlock()

	l.write(batch)
	clear(batch)
	l.spare = batch
}

func (l *Log) write(batch []Event) {
	if len(batch) == 0 {
		return
	}
	lines := l.encode(batch)
	l.copy.append(lines)
	if l.store.append(lines) {
		l.store.append(l.encode([]Event{l.Clean(Event{
			Kind: Session, Op: opDropped, Reason: "the log is full, so some of the middle of this session was dropped",
		})}))
	}
}

// encode returns lines that are valid until its next call.
func (l *Log) encode(batch []Event) []byte {
	l.buffer = l.buffer[:0]
	for i := range batch {
		batch[i].Time = batch[i].Time.UTC()
		l.buffer = appendLine(l.buffer, &batch[i])
	}
	return l.buffer
}

// Summary returns the totals of the session so far, for its last words. With undo it says how to take the
// changes back.
func (l *Log) Summary(undo bool) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.tally.summary(l.session, undo)
}

// Denials returns how many operations were refused.
func (l *Log) Denials() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.tally.Denials
}

// Close writes what is left. Its error tells of any events that could not be written.
func (l *Log) Close() error {
	l.mu.Lock()
	again := l.closed
	l.closed = true
	l.timer.Stop()
	l.mu.Unlock()
	if again {
		return nil
	}
	l.flush()
	l.writing.Lock()
	defer l.writing.Unlock()
	return cmp.Or(l.copy.close(), l.store.close())
}
