package journal

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// logAge is how long a log is written to. A log and its folder in the trash are
// pruned together, so a session that runs for weeks needs many, and one that has
// been idle for longer than this can be pruned under a running session.
const logAge = time.Hour

// A writer is the open end of a log.
type writer struct {
	name     string
	number   uint64
	file     *os.File
	marker   *os.File // locked for as long as this process lives
	trash    int      // the log's folder in the trash, or -1 until it is needed
	counters *counters
	started  time.Time
	purges   int64

	// Guarded by Recorder.mu.
	buf     []byte
	torn    bool
	alive   int64             // when the log's own time was last set
	touched map[string]uint64 // folder -> the step that has recorded its time
}

// begin makes sure that r.log is fit to be written to until r.end.
func (r *Recorder) begin() error {
	for {
		r.use.RLock()
		if r.log.fresh() {
			return nil
		}
		r.use.RUnlock()
		if err := r.retry(r.rotate); err != nil {
			return refusal(err)
		}
	}
}

func (r *Recorder) end() { r.use.RUnlock() }

func (w *writer) fresh() bool {
	// Round drops the monotonic clock, which stands still while a laptop sleeps.
	return w != nil && atomic.LoadInt64(&w.counters.purges) == w.purges && time.Since(w.started.Round(0)) < logAge
}

// retry runs f, and once more if the disk was full and something could be pruned.
func (r *Recorder) retry(f func() error) error {
	err := f()
	if isFull(err) && r.j.freeDisk() {
		return f()
	}
	return err
}

func (r *Recorder) rotate() error {
	r.use.Lock()
	defer r.use.Unlock()
	if r.closed {
		return errors.New("the session has ended")
	}
	if r.log.fresh() {
		return nil
	}
	next, err := r.startLog()
	if err != nil {
		return err
	}
	previous := r.log
	r.endLog()
	r.log = next
	if previous != nil {
		return r.note(&Record{Op: Resume, Ref: previous.number})
	}
	return nil
}

func (r *Recorder) startLog() (*writer, error) {
	c, err := r.j.shared()
	if err != nil {
		return nil, err
	}
	number, err := add(&c.seq, 1)
	if err != nil {
		return nil, err
	}
	root, err := r.j.nameRoot(r.root)
	if err != nil {
		return nil, err
	}
	w := &writer{
		name: fmt.Sprintf("%08d.%s.%s", number, root, r.j.cfg.Session), number: uint64(number), trash: -1,
		counters: c, started: time.Now(), purges: atomic.LoadInt64(&c.purges), touched: map[string]uint64{},
	}
	if w.marker, err = r.j.mark(w.name); err != nil {
		return nil, err
	}
	w.file, err = os.OpenFile(r.j.logPath(w.name), os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o600)
	if err == nil {
		if _, err = w.file.WriteString(header + "\n"); err == nil {
			return w, nil
		}
		_ = w.file.Close()
		_ = os.Remove(w.file.Name())
	}
	_ = w.marker.Close()
	return nil, err
}

// endLog leaves the marker if the log cannot be ended, so that it is recovered like one that crashed.
func (r *Recorder) endLog() {
	w := r.log
	if w == nil {
		return
	}
	// Ending a log that has been idle must not make it look recent.
	info, err := w.file.Stat()
	if end := (&Record{Op: End}); err == nil && r.number(end) == nil && w.append(end) == nil {
		_ = os.Chtimes(w.file.Name(), time.Time{}, info.ModTime())
		_ = os.Remove(w.marker.Name())
	}
	_ = w.file.Close()
	_ = w.marker.Close()
	if w.trash >= 0 {
		_ = unix.Close(w.trash)
	}
	r.log = nil
}

// number gives each record that lacks one its place in the workspace's order.
func (r *Recorder) number(records ...*Record) error {
	for _, rec := range records {
		if rec.Seq != 0 {
			continue
		}
		seq, err := add(&r.log.counters.seq, 1)
		if err != nil {
			return err
		}
		rec.Seq = uint64(seq)
	}
	return nil
}

// append writes the records with one system call.
func (w *writer) append(records ...*Record) error {
	w.buf = w.buf[:0]
	if w.torn {
		w.buf = append(w.buf, '\n')
	}
	w.alive = time.Now().UnixNano()
	for _, rec := range records {
		rec.Time = w.alive
		w.buf = rec.appendLine(w.buf)
	}
	n, err := w.file.Write(w.buf)
	if err != nil {
		if info, statErr := w.file.Stat(); n > 0 && (statErr != nil || w.file.Truncate(info.Size()-int64(n)) != nil) {
			w.torn = true
		}
		return err
	}
	w.torn = false
	_, _ = add(&w.counters.usage, int64(n))
	return nil
}

// write needs r.mu.
func (r *Recorder) write(records ...*Record) error {
	return r.retry(func() error {
		if err := r.number(records...); err != nil {
			return err
		}
		return r.log.append(records...)
	})
}

// note appends a record that no action waits for.
func (r *Recorder) note(rec *Record) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.write(rec)
}

// commit writes the records, the change itself last, and then makes the change.
// Both happen under one lock, so a crash leaves only a log's last line in doubt.
func (r *Recorder) commit(do func() error, records ...*Record) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.write(records...); err != nil {
		clear(r.log.touched)
		return refusal(err)
	}
	err := do()
	if err != nil {
		change := records[len(records)-1]
		if r.write(&Record{Op: Void, Step: change.Step, Ref: change.Seq}) != nil {
			// Better to cut the false lines off than to leave them standing.
			r.log.retract(records)
		}
	}
	return err
}

func (w *writer) retract(records []*Record) {
	var lines []byte
	for _, rec := range records {
		lines = rec.appendLine(lines)
	}
	if info, err := w.file.Stat(); err == nil && !w.torn {
		_ = w.file.Truncate(info.Size() - int64(len(lines)))
	}
}

// heartbeat keeps the log's time within a second of the session's last write to
// any file. After a crash, that tells the session's writes from later ones.
func (r *Recorder) heartbeat() {
	now := time.Now()
	r.mu.Lock()
	defer r.mu.Unlock()
	if now.UnixNano()-r.log.alive > int64(time.Second) {
		r.log.alive = now.UnixNano()
		_ = os.Chtimes(r.log.file.Name(), time.Time{}, now)
	}
}
