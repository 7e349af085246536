package undo

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/internal/testenv/snapshot"
)

func TestRepeatedUndoGoesFurtherBack(t *testing.T) {
	w := newWorld(t, map[string]string{"f": "0"})
	for _, version := range []string{"1", "2"} {
		w.must(w.write("f", version))
		w.newSession()
	}
	for _, want := range []string{"1", "0"} {
		w.mustUndo(Selection{})
		w.has("f", want)
	}
	if _, err := w.undo(Selection{}, false); !errors.Is(err, ErrNothing) {
		t.Fatal(err)
	}
	w.mustUndo(Selection{Last: true})
	w.has("f", "1")
	w.mustUndo(Selection{})
	w.has("f", "0")
}

func TestStepsCanBeUndoneOneByOne(t *testing.T) {
	forSeeds(t, 30, func(m *monkey) {
		var steps []uint64
		for range 5 {
			m.steps(1)
			steps = append(steps, m.step)
		}
		for _, step := range slices.Backward(steps) {
			_, err := m.undoAsStep(Selection{Step: step}, false)
			m.must(err)
			m.expect(m.before[step], "after undoing the latest remaining step")
		}
	})
}

func TestConflictChangesNothingAndForceKeepsTheNewerVersion(t *testing.T) {
	w := newWorld(t, map[string]string{"edited": "old", "later": "old", "other": "old", "gone": "old"})
	before, first := w.snap(), w.step
	w.must(errors.Join(w.write("edited", "agent"), w.write("later", "agent"), w.write("other", "agent"), w.remove("gone")))
	w.next()
	w.must(w.write("later", "next step"))
	// The same size and time: only the checksum tells.
	info, err := os.Stat(w.abs("edited"))
	w.must(err)
	testenv.Eventually(t, "the change time moves on", func() bool {
		old, _ := journal.Stat(unix.AT_FDCWD, w.abs("edited"))
		testenv.Write(t, w.root, map[string]string{"edited": "human", "gone": "made again"})
		w.must(os.Chtimes(w.abs("edited"), info.ModTime(), info.ModTime()))
		now, _ := journal.Stat(unix.AT_FDCWD, w.abs("edited"))
		return now.Ctime != old.Ctime
	})
	newer := w.snap()

	_, err = w.undo(Selection{Step: first}, false)
	w.conflicts(err, "edited", "gone", "later")
	w.expect(newer, "after a conflict")
	_, err = w.undo(Selection{Step: first}, true)
	w.must(err)
	w.expect(before, "after force")
	for name, want := range map[string]string{"edited": "human", "later": "next step", "gone": "made again"} {
		w.must(w.restore(name, w.abs("kept-"+name), false))
		w.has("kept-"+name, want)
	}
}

func TestChangeWhileAPersonReadsThePlanIsAConflict(t *testing.T) {
	w := newWorld(t, map[string]string{"f": "old"})
	w.must(w.write("f", "agent"))
	plan, err := NewPlan(w.ws, Selection{}, nil)
	w.must(err)
	testenv.Write(t, w.root, map[string]string{"f": "the user's"})
	time.Sleep(2 * planLife)
	_, err = plan.Apply(false)
	w.conflicts(err, "f")
}

func TestTwoUndosAtOnceDoItOnce(t *testing.T) {
	w := newWorld(t, map[string]string{"f": "old"})
	before := w.snap()
	w.must(errors.Join(w.write("new", "agent"), w.rename("new", "f", 0)))
	plan, err := NewPlan(w.ws, Selection{}, nil)
	w.must(err)
	w.mustUndo(Selection{})
	plan.made = time.Now()
	if result, err := plan.Apply(false); err != nil || result.Step != 0 {
		t.Fatal(result, err)
	}
	w.expect(before, "after both")
}

func TestCreatedFolderStaysForWhatTheUserPutInIt(t *testing.T) {
	w := newWorld(t, nil)
	w.must(errors.Join(w.mkdir("d"), w.write("d/agent", "x")))
	testenv.Write(t, w.root, map[string]string{"d/mine": "mine"})
	w.mustUndo(Selection{})
	if tree := w.snap(); len(tree) != 2 {
		t.Fatal(tree)
	}
	w.has("d/mine", "mine")
}

func TestUndoOfSomePathsLeavesTheRestForLater(t *testing.T) {
	w := newWorld(t, map[string]string{"d/a": "a", "d/b": "b", "c": "c"})
	before := w.snap()
	w.must(errors.Join(w.remove("d"), w.write("c", "changed")))
	w.mustUndo(Selection{}, "d/a")
	w.has("d/a", "a")
	w.has("c", "changed")
	if _, err := os.Stat(w.abs("d/b")); err == nil {
		t.Fatal("d/b came back too")
	}
	w.mustUndo(Selection{})
	w.expect(before, "after the rest")
}

func TestRestoringNeverFollowsASymlinkOut(t *testing.T) {
	for name, attempt := range map[string]func(w *world, force bool) error{
		"undo": func(w *world, force bool) error {
			_, err := w.undo(Selection{Step: 1}, force)
			return err
		},
		"restore": func(w *world, force bool) error {
			return errors.Join(w.restore("d/deleted", w.abs("d/deleted"), force), w.restore("f", w.abs("f"), force))
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, map[string]string{"d/deleted": "1", "d/written": "2", "f": "3"})
			outside := testenv.Scratch(t)
			testenv.Write(t, outside, map[string]string{"written": "outside", "f": "outside"})
			before := snapshot.Take(t, outside)
			w.must(errors.Join(w.remove("d/deleted"), w.write("d/written", "x"), w.write("f", "x")))
			w.next()
			w.must(errors.Join(w.remove("d"), w.remove("f"), w.symlink(outside, "d"), w.symlink(outside+"/f", "f")))
			if attempt(w, false) == nil {
				t.Fatal("no conflict")
			}
			w.must(attempt(w, true))
			if diff := before.Diff(snapshot.Take(t, outside)); diff != "" {
				t.Fatal(diff)
			}
			w.has("d/deleted", "1")
		})
	}
}

func TestLargeFileCostsAboutWhatChanged(t *testing.T) {
	const size = 1 << 30
	w := newWorld(t, map[string]string{"log": "start"})
	w.must(os.Truncate(w.abs("log"), size))
	before, first := w.snap(), w.step
	for i := range int64(3) {
		w.must(errors.Join(w.writeAt("log", "line\n", size+5*i), w.writeAt("log", "x", i)))
		w.next()
	}
	if used := journal.Usage(w.ws); used > 1<<20 {
		t.Errorf("the trash holds %d bytes", used)
	}
	edited := w.snap()
	w.must(w.write("log", ""))
	w.mustUndo(Selection{Last: true})
	w.expect(edited, "after undoing the truncation")
	w.mustUndo(Selection{Since: first})
	w.expect(before, "after undoing everything")
	if used := journal.Usage(w.ws); used > 2<<20 {
		t.Errorf("holes were filled: the trash holds %d bytes", used)
	}
}

func TestVersionByRangesCanBeRestored(t *testing.T) {
	w := newWorld(t, map[string]string{"db": "start"})
	w.must(os.Truncate(w.abs("db"), 65<<20))
	before := w.snap()["db"]
	w.must(w.writeAt("db", "XX", 1))
	w.must(w.restore("db", w.abs("db.old"), false))
	w.conflicts(w.restore("db", w.abs("db"), false), "db")
	w.must(w.restore("db", w.abs("db"), true))
	if now := w.snap(); now["db"] != before || now["db.old"] != before {
		t.Fatal(before, now)
	}
}

func TestDeletedTreeIsOneEntryAndComesBackWhole(t *testing.T) {
	w := newWorld(t, map[string]string{"d/a": "a", "d/sub/b": "b", "d/\x1b[2J\n\xff": "odd"})
	w.must(errors.Join(os.Symlink("../nowhere", w.abs("d/link")), os.Link(w.abs("d/a"), w.abs("d/sub/same")),
		os.Chmod(w.abs("d/sub/b"), 0o400), os.Chmod(w.abs("d/sub"), 0o750), os.Mkdir(w.abs("d/empty"), 0o700)))
	before := w.snap()
	w.must(w.remove("d"))
	if entries := w.openTrash().Entries; len(entries) != 1 || entries[0].Path != "d" {
		t.Fatal(entries)
	}
	outside := testenv.Scratch(t)
	w.must(w.restore("d", outside+"/d", false))
	if diff := before.Diff(snapshot.Take(t, outside)); diff != "" {
		t.Errorf("outside the workspace:\n%s", diff)
	}
	if w.restore("d", outside+"/d", true) == nil {
		t.Error("it went over something that has no trash")
	}
	w.must(w.restore("d", w.abs("d"), false))
	w.expect(before, "after the restore")
	if entries := w.openTrash().Entries; len(entries) != 0 {
		t.Fatal(entries)
	}
}

func TestRestoreTakesTheNewestVersionAndTrashesWhatIsInTheWay(t *testing.T) {
	w := newWorld(t, map[string]string{"f": "1"})
	for _, version := range []string{"2", "3"} {
		w.must(w.write("f", version))
		w.next()
	}
	w.conflicts(w.restore("f", w.abs("f"), false), "f")
	for _, want := range []string{"2", "3"} {
		w.must(w.restore("f", w.abs("f"), true))
		w.has("f", want)
	}
}

func TestOldDeletionOfAFolderDoesNotHideNewOnesInIt(t *testing.T) {
	w := newWorld(t, map[string]string{"d/old": "old"})
	w.must(errors.Join(w.remove("d"), w.mkdir("d"), w.write("d/new", "new")))
	w.next()
	w.must(w.remove("d/new"))
	if found, err := w.openTrash().Find("d", "d"); err != nil || len(found) != 1 || found[0].Path != "d/new" {
		t.Error(found, err)
	}
}

func TestWriterCannotChangeWhatAnUndoPutInTheTrash(t *testing.T) {
	w := newWorld(t, nil)
	h, err := w.openFile("f")
	w.must(err)
	defer h.close()
	_, err = h.Write(w.step, "f", h.fd, []byte("first"), 0)
	w.must(err)
	undone := w.mustUndo(Selection{})
	_, err = h.Write(w.step, "", h.fd, []byte("LATER"), 0)
	w.must(err)
	w.mustUndo(Selection{Step: undone.Step})
	w.has("f", "first")
}

func TestDamagedLineCostsThatLineOnly(t *testing.T) {
	w := newWorld(t, map[string]string{"a": "a", "b": "b", "c": "c"})
	w.must(errors.Join(w.remove("a"), w.remove("b"), w.remove("c"), w.journal.Close()))
	logs, _ := filepath.Glob(w.ws.Dir + "/journal/*.log")
	data, err := os.ReadFile(logs[0])
	w.must(err)
	data = bytes.Replace(data, []byte("remove\tb"), []byte("remove\tB"), 1)
	w.must(os.WriteFile(logs[0], append(data, "99\t12"...), 0o600))

	plan, err := NewPlan(w.ws, Selection{}, nil)
	w.must(err)
	if len(plan.Warnings) != 2 || !strings.Contains(plan.Warnings[0], logs[0]+":4:") {
		t.Errorf("warnings: %q", plan.Warnings)
	}
	_, err = plan.Apply(false)
	w.must(err)
	w.has("a", "a")
	w.has("c", "c")
	if copies, _ := filepath.Glob(w.ws.Dir + "/trash/*/*-b"); len(copies) != 1 {
		t.Errorf("the copy of b is gone")
	}
}

func TestCopyThatAPowerCutLeftShortIsNotRestored(t *testing.T) {
	w := newWorld(t, map[string]string{"f": "the old content"})
	w.must(w.write("f", "new"))
	w.must(os.Truncate(w.openTrash().Entries[0].Copy(), 3))
	_, err := w.undo(Selection{}, false)
	w.conflicts(err, "f")
	w.has("f", "new")
	_, err = w.undo(Selection{}, true)
	w.must(err)
	if err := w.restore("f", w.abs("f"), true); err == nil || !strings.Contains(err.Error(), "incomplete") {
		t.Error(err)
	}
	w.has("f", "new")
}

func TestFolderMovedToWhereAllIsExcludedStaysProtected(t *testing.T) {
	w := newWorld(t, map[string]string{"src/a": "a"})
	w.cfg.Keeps = func(p string, _ bool) bool { return !strings.HasPrefix(p, "out/") }
	w.newSession()
	before := w.snap()
	w.must(errors.Join(w.rename("src", "out", 0), w.remove("out")))
	w.mustUndo(Selection{})
	w.expect(before, "after the undo")
}

func TestHistoryFollowsAMovedWorkspace(t *testing.T) {
	w := newWorld(t, map[string]string{"f": "kept"})
	if s, _ := journal.Stat(unix.AT_FDCWD, w.root); s.Birth == 0 {
		t.Skip("needs a filesystem with birth times")
	}
	w.must(errors.Join(w.remove("f"), w.journal.Close(), os.Rename(w.root, w.root+"-moved")))
	var err error
	w.root += "-moved"
	w.ws, err = state.Open(w.root)
	w.must(err)
	w.mustUndo(Selection{})
	w.has("f", "kept")
}

func TestWhatIsMovedToAnExcludedNameStaysProtected(t *testing.T) {
	w := newWorld(t, map[string]string{"src/a": "a", "b": "b", "c": "c", "d": "d"})
	w.must(os.Link(w.abs("d"), w.abs("d.tmp")))
	w.cfg.Keeps = func(p string, _ bool) bool { return !strings.Contains(p, ".tmp") }
	w.newSession()
	before := w.snap()
	w.must(errors.Join(w.rename("src", "x.tmp", 0), w.remove("x.tmp"), w.write("b.tmp", "new"), w.rename("b.tmp", "b", 0)))
	w.must(errors.Join(w.link("c", "c.tmp"), w.write("c.tmp", "new"), w.remove("c.tmp"), w.write("d.tmp", "new")))
	w.must(errors.Join(w.write("scratch.tmp", "x"), w.remove("scratch.tmp")))
	if found := w.openTrash().Beneath("scratch.tmp"); len(found) > 0 {
		t.Error("an excluded file was saved")
	}
	w.mustUndo(Selection{})
	w.expect(before, "after the undo")
}

func TestUndoOpensUpWhatAStepLocked(t *testing.T) {
	w := newWorld(t, map[string]string{"d/e/f": "old", "g": "old"})
	before := w.snap()
	w.must(errors.Join(w.write("d/e/f", "new"), w.write("d/e/made", "new"), w.write("g", "new"), w.mkdir("m"), w.write("m/x", "x")))
	w.must(errors.Join(w.chmod("d/e", 0), w.chmod("d", 0), w.chmod("g", 0), w.chmod("m", 0)))
	w.mustUndo(Selection{})
	w.expect(before, "after the undo")
}

func TestPatchForAPersonHasNoControlCharacters(t *testing.T) {
	w := newWorld(t, nil)
	w.must(errors.Join(w.write("a\x1b]0;x\a", "\x1b[2J\ttext\r\n"), w.write("bin", "\x00\x1b")))
	patch, err := Diff(w.ws, Selection{}, nil)
	w.must(err)
	var out strings.Builder
	w.must(errors.Join(patch.Write(&out, ForPerson), patch.WriteStat(&out, ForPerson)))
	if s := out.String(); strings.ContainsAny(s, "\x1b\a\r\x00") || !strings.Contains(s, "+\\x1b[2J\ttext") {
		t.Errorf("%q", s)
	}
}

func TestFoldedPlan(t *testing.T) {
	w := newWorld(t, map[string]string{"d/a": "", "d/e/b": "", "d.txt": "", ".git/HEAD": "a", ".git/config": "a"})
	w.must(errors.Join(w.remove("d"), w.rename("d.txt", "x", 0), w.write(".git/HEAD", "b"), w.remove(".git/config")))
	plan, err := NewPlan(w.ws, Selection{}, nil)
	w.must(err)
	want := []string{"revert   .git/ (2 paths in it)", "restore  d/ (3 paths in it)", "move     x to d.txt"}
	if got := plan.Lines(true); !slices.Equal(got, want) || len(plan.Lines(false)) != 7 {
		t.Errorf("%q\n%q", got, plan.Lines(false))
	}
}

func TestFileInATrashWithinTheWorkspaceIsNoOtherNameOfIt(t *testing.T) {
	w := newWorld(t, map[string]string{"f": "first"})
	w.trashInside()
	first := w.step
	w.must(w.write("f", "second"))
	second := w.next()
	w.must(errors.Join(w.link("f", "link"), w.write("f", "third"), w.remove("f")))
	w.next()
	w.mustUndo(Selection{Step: second}, "f", "link")
	w.has("f", "second")
	w.mustUndo(Selection{Step: first}, "f", "link")
	w.has("f", "first")
}

func TestUndoChangesNothingInATrashThatItsSelectionDidNotUse(t *testing.T) {
	for name, change := range map[string]func(*world) error{
		"chmod": func(w *world) error { return w.chmod("f", 0o600) },
		"write": func(w *world) error { return w.write("f", "second") },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, map[string]string{"f": "first"})
			w.must(os.Link(w.abs("f"), w.abs("g")))
			before := w.snap()
			w.must(change(w))
			w.trashInside()
			w.must(errors.Join(w.write("f", "third"), w.remove("f"), w.remove("g")))
			w.newSession()
			w.mustUndo(Selection{})
			saved := snapshot.Take(t, w.cfg.TrashPath)
			w.mustUndo(Selection{})
			w.expect(before, "after both undos")
			if lost := saved.Lost(w.trash()); lost != nil {
				t.Errorf("the trash lost %q", lost)
			}
		})
	}
}
