package journal

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/testenv"
)

// A fixture is a flat workspace, and its latest session.
type fixture struct {
	*testing.T
	*Recorder
	ws   *state.Workspace
	dir  int
	step uint64
}

func newFixture(t *testing.T, files map[string]string) *fixture {
	root := testenv.Isolate(t)
	testenv.Write(t, root, files)
	ws, err := state.Open(root)
	testenv.Must(t, err)
	dir, err := unix.Open(root, unix.O_PATH|unix.O_CLOEXEC, 0)
	testenv.Must(t, err)
	t.Cleanup(func() { _ = unix.Close(dir) })
	return (&fixture{T: t, ws: ws, dir: dir}).session(Config{})
}

func (f *fixture) must(err error) {
	f.Helper()
	testenv.Must(f.T, err)
}

func (f *fixture) session(cfg Config) *fixture {
	if f.Recorder != nil {
		f.must(f.j.Close())
	}
	cfg.Session = state.NewSession()
	j := Open(f.ws, cfg)
	f.Cleanup(func() { _ = j.Close() })
	var err error
	f.Recorder, err = j.Recorder(f.ws.Root)
	f.must(err)
	f.step++
	return f
}

func (f *fixture) at(name string) At { return At{f.dir, name, name} }

func (f *fixture) remove(name string) error { return f.Remove(f.step, f.at(name), false) }

func (f *fixture) build(name string, size int) {
	var fd int
	file, err := f.CreateFile(f.step, f.at(name), func() (_ int, err error) {
		fd, err = unix.Openat(f.dir, name, unix.O_CREAT|unix.O_EXCL|unix.O_WRONLY|unix.O_CLOEXEC, 0o644)
		return fd, err
	})
	f.must(err)
	_, err = file.Write(f.step, name, fd, []byte(filler(size)), 0)
	file.Close()
	f.must(errors.Join(err, unix.Close(fd)))
}

func filler(size int) string { return strings.Repeat("x", size) }

// age ends the session, and makes its log look old.
func (f *fixture) age(by time.Duration) {
	log, then := f.log.file.Name(), time.Now().Add(-by)
	f.must(errors.Join(f.j.Close(), os.Chtimes(log, then, then)))
}

func (f *fixture) load() *History {
	h, err := Load(f.ws)
	f.must(err)
	return h
}

func (f *fixture) inTrash(want ...string) {
	f.Helper()
	var got []string
	for _, rec := range f.load().Records {
		if rec.InTrash {
			got = append(got, rec.Path)
		}
	}
	if !slices.Equal(got, want) {
		f.Fatalf("the trash holds %q, want %q", got, want)
	}
}

func (f *fixture) inode(p string) uint64 {
	s, err := Stat(f.dir, p)
	f.must(err)
	return s.Inode
}

func TestSessionThatChangesNothingLeavesNothing(t *testing.T) {
	f := newFixture(t, nil)
	f.must(errors.Join(f.j.Prune(), f.j.Close()))
	if left := names(f.ws.Dir); !slices.Equal(left, []string{"workspace"}) {
		t.Error(left)
	}
}

func TestDeleteIsARenameUnlessTheFileHasOtherNames(t *testing.T) {
	f := newFixture(t, map[string]string{"alone": "a", "linked": "b"})
	f.must(unix.Linkat(f.dir, "linked", f.dir, "other", 0))
	alone := f.inode("alone")
	f.must(errors.Join(f.remove("alone"), f.remove("linked")))
	records := f.load().Records
	if f.inode(records[1].Copy()) != alone || f.inode(records[2].Copy()) == f.inode("other") {
		t.Error("want the first moved and the second copied")
	}
}

func TestFailedChangeLeavesNoRecord(t *testing.T) {
	f := newFixture(t, map[string]string{"full/x": "", "file": ""})
	if f.Remove(1, f.at("full"), true) == nil || f.Rename(1, f.at("full"), f.at("file"), 0) == nil {
		t.Fatal("they succeeded")
	}
	if records := f.load().Records; len(records) != 1 || records[0].Op != Touch || len(names(FdPath(f.log.trash))) > 0 {
		t.Error(records)
	}
}

func TestChangeThatAKillPreventedIsForgotten(t *testing.T) {
	for _, made := range []bool{false, true} {
		f := newFixture(t, map[string]string{"a": "a"})
		f.must(f.begin())
		s, _ := Stat(f.dir, "a")
		f.must(f.note(&Record{Op: Rename, Step: 1, Path: "a", To: "b", State: s}))
		f.end()
		if made {
			f.must(unix.Renameat(f.dir, "a", f.dir, "b"))
		}
		if len(f.load().Records) != 1 {
			t.Fatal("a running log was recovered")
		}
		f.log.marker.release() // as the kernel does at a kill
		if got := len(f.load().Records) == 1; got != made || len(names(f.j.path("running"))) > 0 {
			t.Errorf("made: %v, but recorded: %v", made, got)
		}
	}
}

func TestChangeThatWasReversedBeforeAKillIsRemembered(t *testing.T) {
	f := newFixture(t, map[string]string{"a": "a"})
	f.must(errors.Join(f.Rename(1, f.at("a"), f.at("b"), 0), unix.Renameat(f.dir, "b", f.dir, "a")))
	f.log.marker.release()
	if records := f.load().Records; records[len(records)-1].Op != Rename || len(names(f.j.path("running"))) > 0 {
		t.Error(records)
	}
}

func TestNameInUseIsNeverRecordedAsNew(t *testing.T) {
	f := newFixture(t, map[string]string{"a": "a"})
	err := f.Create(1, f.at("a"), func() error {
		t.Error("a kill at this moment would leave", f.load().Records)
		return unix.EEXIST
	})
	if !errors.Is(err, unix.EEXIST) {
		t.Error(err)
	}
}

func TestLostCountersAreDerivedAgain(t *testing.T) {
	f := newFixture(t, map[string]string{"a": "a", "b": "b"})
	f.must(errors.Join(f.remove("a"), f.j.Close(), os.Truncate(f.j.path("counters"), 0)))
	f.must(f.session(Config{}).remove("b"))
	f.inTrash("a", "b")
}

func TestNewerFormatIsRefused(t *testing.T) {
	f := newFixture(t, nil)
	// In format 1 this would be a change that a kill prevented.
	log := headerPrefix + "2\n" + string((&Record{Seq: 2, Op: Create, Path: "absent"}).appendLine(nil))
	testenv.Write(t, f.ws.Dir, map[string]string{"journal/00000001.ws.a0000000.log": log, "journal/running/00000001.ws.a0000000": ""})
	if _, err := Load(f.ws); err == nil || !strings.Contains(err.Error(), "format 2") {
		t.Error(err)
	}
	if data, _ := os.ReadFile(f.j.logPath("00000001.ws.a0000000")); string(data) != log || len(names(f.j.path("running"))) != 1 {
		t.Errorf("it was recovered as format 1: %q", data)
	}
}

func TestKeepPrunesOldSessions(t *testing.T) {
	f := newFixture(t, map[string]string{"old": "x", "new": "x"})
	f.must(f.remove("old"))
	f.age(15 * 24 * time.Hour)
	f.must(f.session(Config{}).remove("new"))
	f.age(13 * 24 * time.Hour)
	f.must(f.session(Config{Keep: 14 * 24 * time.Hour}).j.Prune())
	f.inTrash("new")
}

func TestMaxSizePrunesOldSessionsThenBuildOutputThenRefuses(t *testing.T) {
	const k = 1 << 10
	f := newFixture(t, map[string]string{"old": filler(300 * k), "a": filler(250 * k), "b": filler(300 * k), "c": filler(300 * k), "d": filler(300 * k)})
	f.must(f.remove("old"))
	f.age(25 * time.Hour)
	f.session(Config{MaxSize: 1000 * k})
	f.build("output", 300*k)
	f.must(errors.Join(f.remove("output"), f.remove("a")))
	f.inTrash("old", "output", "a")
	f.must(f.remove("b"))
	f.inTrash("output", "a", "b")
	f.must(f.remove("c"))
	f.inTrash("a", "b", "c")

	refusal, _ := errors.AsType[*SaveError](f.remove("d"))
	if refusal == nil || refusal.Errno != unix.ENOSPC || !strings.Contains(refusal.Hint, "belay trash purge") {
		t.Fatal(refusal)
	}
	f.inode("d")
	// A build goes on although the trash is full.
	f.build("output", 2000*k)
	f.must(f.remove("output"))
	f.inTrash("a", "b", "c")

	_, err := Purge(f.ws, 0)
	f.must(errors.Join(err, f.remove("d")))
	f.inTrash("d")
}

func TestOutputThatTheUserEditedIsNotPruned(t *testing.T) {
	f := newFixture(t, map[string]string{"mine": filler(600 << 10)}).session(Config{MaxSize: 1 << 20})
	f.build("report", 1<<10)
	testenv.Write(t, f.ws.Root, map[string]string{"report": filler(600 << 10)})
	f.must(f.remove("report"))
	if f.remove("mine") == nil {
		t.Error("room was made")
	}
	f.inTrash("report")
}

func TestPurgeOlderThan(t *testing.T) {
	f := newFixture(t, map[string]string{"old": "x", "new": "x"})
	f.must(f.remove("old"))
	f.age(2 * time.Hour)
	f.must(f.session(Config{}).remove("new"))
	if freed, err := Purge(f.ws, time.Hour); freed == 0 || err != nil {
		t.Fatal(freed, err)
	}
	f.inTrash("new")
}

func TestOnlyATrashThatBelayMadeIsUsed(t *testing.T) {
	f := newFixture(t, map[string]string{"a": "a", "theirs/file": "x"})
	f.must(os.Symlink(testenv.Scratch(t), f.ws.Root+"/link"))
	for _, name := range []string{"theirs", "link", "link/sub", "a"} {
		j := Open(f.ws, Config{TrashPath: filepath.Join(f.ws.Root, name)})
		r, err := j.Recorder(f.ws.Root)
		if err == nil {
			err = r.Remove(1, f.at("a"), false)
		}
		if f.must(j.Close()); err == nil {
			t.Errorf("%s was used", name)
		}
	}
	var notice string
	f.must(f.session(Config{TrashPath: f.ws.Root + "/.trash", Notice: func(line string) { notice = line }}).remove("a"))
	f.inTrash("a")
	if f.inode(".trash/.gitignore"); !strings.Contains(notice, "git clean -fdx") {
		t.Errorf("notice: %q", notice)
	}
	f.must(f.j.Close())
	if _, err := Purge(f.ws, 0); err != nil || slices.Contains(names(f.ws.Root), ".trash") {
		t.Error("the empty trash was left in the workspace", err)
	}
}

func FuzzRecordRoundTrip(f *testing.F) {
	f.Add("dir/a\tb", "\"x\n", uint32(0o120777), int64(-1), uint64(1<<63))
	f.Fuzz(func(t *testing.T, path, target string, mode uint32, n int64, u uint64) {
		want := Record{Seq: u, Time: n, Op: Remove, Path: path, Saved: Whole, State: State{Target: target}}
		if mode != 0 {
			want.State = State{ID: ID{u, n}, Mode: mode, Mtime: n, Sum: mode, Target: target}
		}
		line := want.appendLine(nil)
		line = line[:len(line)-1]
		var got Record
		if ok := got.parse(string(line)); ok != staysInside(path) || ok && got != want || slices.Contains(line, '\n') {
			t.Fatalf("%q: %+v, %v", line, got, ok)
		}
	})
}
