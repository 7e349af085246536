package undo

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/testenv/snapshot"
)

// everyName is all that a monkey makes at the top. An undo that is limited to them counts as partial.
func everyName() []string {
	return []string{"a", "b", "c", "d", "a.new", "b.new", "c.new", "d.new"}
}

// liveSession works in steps, and now and then undoes itself while it runs. Any of that may fail.
func (m *monkey) liveSession(id string) {
	m.faulty, m.cfg.Session = true, id
	Finish(m.ws)
	var err error
	m.journal = journal.Open(m.ws, m.cfg)
	if m.recorder, err = m.journal.Recorder(m.root); err != nil {
		return
	}
	for range 1 + m.rand.IntN(4) {
		m.step, _ = m.ws.NextStep()
		for range 1 + m.rand.IntN(8) {
			m.operate()
		}
		if m.letGo(); m.rand.IntN(3) == 0 {
			_, err := m.undo(Selection{Session: id}, true, everyName()...)
			m.Log("  undo:", err)
		}
	}
}

// undoEach takes the sessions back from the last, and expects the files of want.
func (m *monkey) undoEach(sessions []string, want snapshot.Tree) {
	for _, id := range slices.Backward(sessions) {
		if _, err := m.undo(Selection{Session: id}, true, everyName()...); !errors.Is(err, ErrNothing) {
			m.must(err)
		}
	}
	if diff := want.Diff(m.snap().ForGit()); diff != "" {
		m.Fatalf("%s\nthe journal:\n%s", diff, m.records())
	}
}

func (m *monkey) records() (lines string) {
	h, err := journal.Load(m.ws)
	m.must(err)
	for _, r := range h.Records {
		if r.Op != journal.Touch && r.Op != journal.After {
			lines += fmt.Sprintln(r.Seq, r.Log.Session, r.Step, r.Op, r.Path, r.To, r.Ref, r.Saved, "inode", r.State.Inode, r.State.Links)
		}
	}
	return lines
}

func TestSessionsCanBeUndoneOneByOneAndByPath(t *testing.T) {
	forSeeds(t, 60, func(m *monkey) {
		before, sessions := m.snap().ForGit(), []string{"s1", "s2", "s3"}
		for _, id := range sessions {
			m.must(m.journal.Close())
			m.Log("session", id)
			m.liveSession(id)
		}
		m.undoEach(sessions, before)
	})
}

func TestSessionsCanBeUndoneAfterKillsAndAFullDisk(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("it knows the registers of amd64 only")
	}
	forSeeds(t, 15, func(m *monkey) {
		if m.large = m.rand.IntN(5) == 0; m.large {
			m.onHost(10)
		}
		before := m.snap().ForGit()
		var sessions []string
		for range 3 {
			seed := m.rand.Uint64()
			disk := fullDisk{after: m.rand.IntN(60), failures: []int{0, 1, 2, 5, 1000}[m.rand.IntN(5)]}
			stops := m.rand.IntN(2500)
			m.Logf("session %d, %+v, killed after %d stops", seed, disk, stops)
			m.killWhen(func(thread int) bool {
				m.must(disk.atStop(thread))
				stops--
				return stops < 0
			}, "session", seed)
			sessions = append(sessions, fmt.Sprintf("s%x", seed))
		}
		m.undoEach(sessions, before)
	})
}

// A fullDisk lets so many of a traced thread's calls that need space pass, and then fails so many.
type fullDisk struct {
	after, failures int
	failing         bool // the call that the thread is in
}

// The offsets of amd64's registers in struct user.
const (
	regResult = 10 * 8
	regThird  = 12 * 8
	regCall   = 15 * 8
)

func (d *fullDisk) atStop(thread int) error {
	get := func(offset uintptr) int64 {
		var word [8]byte
		_, _ = unix.PtracePeekUser(thread, offset, word[:])
		return int64(binary.NativeEndian.Uint64(word[:]))
	}
	set := func(offset uintptr, value int64) error {
		_, err := unix.PtracePokeUser(thread, offset, binary.NativeEndian.AppendUint64(nil, uint64(value)))
		return err
	}
	if d.failing {
		d.failing = false
		return set(regResult, -int64(unix.ENOSPC))
	}
	if entering := get(regResult) == -int64(unix.ENOSYS); !entering || !needsSpace(get(regCall), get(regThird)) {
		return nil
	}
	if d.after--; d.after >= 0 || d.failures == 0 {
		return nil
	}
	d.failing, d.failures = true, d.failures-1
	return set(regCall, -1)
}

func needsSpace(call, third int64) bool {
	switch call {
	case unix.SYS_OPENAT:
		return third&unix.O_CREAT != 0 || third&unix.O_TMPFILE == unix.O_TMPFILE
	case unix.SYS_WRITE:
		return third != 8 // that is the runtime, waking its poller
	case unix.SYS_PWRITE64, unix.SYS_COPY_FILE_RANGE, unix.SYS_MKDIRAT, unix.SYS_MKNODAT, unix.SYS_SYMLINKAT,
		unix.SYS_LINKAT, unix.SYS_RENAMEAT, unix.SYS_RENAMEAT2:
		return true
	}
	return false
}

func TestWantOfDescriptorsIsNotTakenForAbsence(t *testing.T) {
	w := newWorld(t, nil)
	w.must(w.write("made", "x"))
	h, candidates, err := choices(w.ws, Selection{Last: true})
	w.must(err)
	var usual unix.Rlimit
	w.must(unix.Getrlimit(unix.RLIMIT_NOFILE, &usual))
	w.must(unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: usual.Max}))
	plan, err := h.plan(w.ws, slices.Collect(candidates)[0], nil)
	if w.must(unix.Setrlimit(unix.RLIMIT_NOFILE, &usual)); !errors.Is(err, unix.EMFILE) {
		t.Errorf("got %+v, %v", plan, err)
	}
}

func TestStepsCanBeUndoneOneByOneAndByPath(t *testing.T) {
	forSeeds(t, 30, func(m *monkey) {
		m.large = m.rand.IntN(5) == 0
		m.steps(6)
		m.letGo()
		for _, step := range slices.Backward(slices.Sorted(maps.Keys(m.before))) {
			if _, err := m.undo(Selection{Step: step}, false, everyName()...); !errors.Is(err, ErrNothing) {
				m.must(err)
			}
			if diff := m.before[step].ForGit().Diff(m.snap().ForGit()); diff != "" {
				m.Fatalf("step %d: %s\nthe journal:\n%s", step, diff, m.records())
			}
		}
	})
}
