package journal

import (
	"errors"
	"fmt"
	"os"
	"path"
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
	seq      uint64 // the number in its name
	file     *os.File
	marker   marker
	trash    int // the log's folder in the trash, or -1 until it is needed
	counters *counters
	started  time.Time
	purges   int64

	// Guarded by Recorder.mu.
	buf     []byte
	size    int64
	torn    bool              // the file ends within a line
	alive   int64             // when the log's own time was last set
	touched map[string]uint64 // folder -> the step that has recorded its time
}

// begin makes sure that r.log is fit to be written to until r.end.
func (r *Recorder) begin() error {
	for r.use.RLock(); !r.log.fresh(); r.use.RLock() {
		r.use.RUnlock()
		if err := r.retry(r.rotate); err != nil {
			return refusal(err)
		}
	}
	return nil
}

// beginAt is begin for a change to these entries. It records their folders' times, at the step's first change in each.
func (r *Recorder) beginAt(step uint64, entries ...At) error {
	if err := r.begin(); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, at := range entries {
		dir := path.Dir(at.Path)
		if last, ok := r.log.touched[dir]; ok && last == step {
			continue
		}
		st, err := Stat(at.Dir, "")
		if err == nil {
			err = r.write(&Record{Op: Touch, Step: step, Path: dir, State: st})
		}
		if err != nil {
			r.end()
			return err
		}
		if len(r.log.touched) > maxIdle {
			clear(r.log.touched)
		}
		r.log.touched[dir] = step
	}
	return nil
}

func (r *Recorder) end() { r.use.RUnlock() }

func (w *writer) fresh() bool {
	// Round drops the monotonic clock, which stands still while a laptop sleeps.
	return w != nil && w.counters.purges.Load() == w.purges && time.Since(w.started.Round(0)) < logAge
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
		return r.note(&Record{Op: Resume, Ref: previous.seq})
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
		name: fmt.Sprintf("%08d.%s.%s", number, root, r.j.cfg.Session), seq: uint64(number), trash: -1,
		counters: c, started: time.Now(), purges: c.purges.Load(), touched: map[string]uint64{},
	}
	if w.marker, err = r.j.mark(w.name); err != nil {
		return nil, err
	}
	w.file, err = os.OpenFile(r.j.logPath(w.name), os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o600)
	if err == nil {
		if err = w.append([]byte(header + "\n")); err == nil {
			return w, nil
		}
		_ = w.file.Close()
		_ = os.Remove(w.file.Name())
	}
	w.marker.release()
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
	if err == nil && w.write(&Record{Op: End}) == nil {
		_ = os.Chtimes(w.file.Name(), time.Time{}, info.ModTime())
		_ = os.Remove(w.marker.Name())
	}
	_ = w.file.Close()
	w.marker.release()
	if w.trash >= 0 {
		_ = unix.Close(w.trash)
	}
	r.log = nil
}

// number gives each record that lacks one its place in the workspace's order.
func (w *writer) number(records ...*Record) error {
	for _, rec := range records {
		if rec.Seq != 0 {
			continue
		}
		seq, err := add(&w.counters.seq, 1)
		if err != nil {
			return err
		}
		rec.Seq = uint64(seq)
	}
	return nil
}

// write writes the records with one system call.
func (w *writer) write(records ...*Record) error {
	if err := w.number(records...); err != nil {
		return err
	}
	w.buf = w.buf[:0]
	if w.torn {
		w.buf = append(w.buf, '\n')
	}
	w.alive = time.Now().UnixNano()
	for _, rec := range records {
		rec.Time = w.alive
		w.buf = rec.appendLine(w.buf)
	}
	return w.append(w.buf)
}

// append adds all of the lines, or none.
func (w *writer) append(lines []byte) error {
	n, err := w.file.Write(lines)
	if err != nil && (n == 0 || w.file.Truncate(w.size) == nil) {
		return err
	}
	w.size, w.torn = w.size+int64(n), err != nil
	_, _ = add(&w.counters.usage, int64(n))
	return err
}

// write needs r.mu.
func (r *Recorder) write(records ...*Record) error {
	return refusal(r.retry(func() error { return r.log.write(records...) }))
}

// note appends a record that no action waits for.
func (r *Recorder) note(rec *Record) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.write(rec)
}

// noteAfter records the state that a change left. If it cannot, that costs only the check for later changes.
func (r *Recorder) noteAfter(step, change uint64, left State) {
	_ = r.note(&Record{Op: After, Step: step, Ref: change, State: left})
}

// commit writes the records, the change itself last, and then makes the change.
// Both happen under one lock, so a crash leaves only a log's last line in doubt.
func (r *Recorder) commit(do func() error, records ...*Record) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	w, change := r.log, records[len(records)-1]
	size, torn := w.size, w.torn
	if err := r.write(records...); err != nil {
		return err
	}
	err := do()
	if err == nil {
		w.marker.confirm(change.Seq)
	} else if r.write(&Record{Op: Void, Step: change.Step, Ref: change.Seq}) != nil && w.file.Truncate(size) == nil {
		w.size, w.torn = size, torn // better to cut the false lines off than to leave them standing
	}
	return err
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
