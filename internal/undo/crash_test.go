package undo

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/testenv"
)

const victimJob = "BELAY_TEST_VICTIM"

// killAfter has another process do a job in the workspace, and kills it after so many system calls.
// A kill by the clock would seldom fall between two particular ones.
func (m *monkey) killAfter(calls int, job string, n uint64) {
	m.Logf("%s %d, killed after %d calls", job, n, calls)
	stops := 2 * calls // each call stops twice
	m.killWhen(func(int) bool { stops--; return stops < 0 }, job, n)
}

// killWhen asks due before and after each system call of the job.
func (m *monkey) killWhen(due func(thread int) bool, job string, n uint64) {
	runtime.LockOSThread() // a tracer is a thread
	defer runtime.UnlockOSThread()
	self, err := os.Executable()
	m.must(err)
	cmd := exec.Command(self, "-test.run=^TestKillBetweenAnyTwoSystemCalls$")
	cmd.Dir, cmd.Env = m.root, append(os.Environ(), fmt.Sprintf("%s=%s %d %v %q", victimJob, job, n, m.large, m.cfg.TrashPath))
	cmd.Stderr = os.Stderr
	out, err := cmd.StdoutPipe()
	m.must(err)
	start, err := cmd.StdinPipe()
	m.must(err)
	m.must(cmd.Start())
	defer cmd.Wait() //nolint:errcheck // it was killed
	var thread int
	_, err = fmt.Fscan(out, &thread)
	m.must(err)
	if err := errors.Join(unix.PtraceAttach(thread), start.Close()); err != nil {
		m.Skip("needs ptrace: ", err)
	}
	var status unix.WaitStatus
	wait := func() bool {
		_, err := unix.Wait4(thread, &status, unix.WALL, nil)
		return err == nil && status.Stopped()
	}
	// The victim marks its end with SIGUSR2.
	for wait() && !due(thread) && status.StopSignal() != unix.SIGUSR2 {
		m.must(unix.PtraceSyscall(thread, 0))
	}
	_ = cmd.Process.Kill()
	for thread != cmd.Process.Pid && wait() {
	}
}

// beVictim does the job of killAfter.
func beVictim(t *testing.T) {
	var job string
	var n uint64
	m := &monkey{world: &world{T: t}}
	_, err := fmt.Sscanf(os.Getenv(victimJob), "%s %d %t %q", &job, &n, &m.large, &m.cfg.TrashPath)
	m.must(err)
	m.ws, err = state.Open(".")
	m.must(err)
	m.root, m.rand = m.ws.Root, rand.New(rand.NewPCG(n, 0))
	work := func() {
		for range 30 {
			m.operate()
		}
	}
	switch job {
	case "work":
		m.newSession()
	case "session":
		work = func() { m.liveSession(fmt.Sprintf("s%x", n)) }
	case "restore":
		work = func() { _ = m.restore("d", m.abs("d"), false) }
	case "force-restore":
		work = func() { _ = m.restore("a", m.abs("a"), true) }
	case "force":
		work = func() { _, _ = m.undo(Selection{}, true) }
	case "undo-d":
		work = func() { _, _ = m.undo(Selection{}, false, "d") }
	default:
		plan, err := NewPlan(m.ws, Selection{Since: n}, nil)
		work = func() {
			if err == nil {
				_, _ = plan.Apply(false)
			}
		}
	}
	runtime.LockOSThread()
	fmt.Println(unix.Gettid())
	_, _ = os.Stdin.Read(make([]byte, 1))
	work()
	m.must(unix.Tgkill(os.Getpid(), unix.Gettid(), unix.SIGUSR2))
}

func TestKillBetweenAnyTwoSystemCalls(t *testing.T) {
	if os.Getenv(victimJob) != "" {
		beVictim(t)
		return
	}
	forSeeds(t, 12, func(m *monkey) {
		if m.large = m.rand.IntN(5) == 0; m.large {
			m.onHost(10)
		}
		m.steps(1)
		first := m.step
		m.steps(m.rand.IntN(4))
		m.letGo()
		m.must(m.journal.Close())
		m.killAfter(m.rand.IntN(400), "work", m.rand.Uint64())
		for range 2 {
			before := m.snap()
			m.killAfter(m.rand.IntN(300), "undo", first)
			if lost := before.Lost(m.snap(), m.trash()); lost != nil && !m.large {
				m.Fatalf("lost %q", lost)
			}
			if m.rand.IntN(2) == 0 {
				continue
			}
			if line, finished := Finish(m.ws); finished {
				m.anyFolderTime = true
				m.expect(m.before[first], "after Finish")
			} else if line != "" {
				m.Fatal(line)
			}
		}
		_, err := m.undoAsStep(Selection{Since: first}, false)
		m.must(err)
		m.anyFolderTime = true
		m.expect(m.before[first], "after recovery")
	})
}

// killHalfWay deletes the folder d, and kills a job that brings it back once it has begun to.
func killHalfWay(t *testing.T, job string) *monkey {
	files := map[string]string{"other": "old"}
	for i := range 40 {
		files[fmt.Sprintf("d/%d\xff", i)] = fmt.Sprint(i)
	}
	m := &monkey{world: newWorld(t, files), anyFolderTime: true}
	m.must(errors.Join(m.write("other", "agent"), m.remove("d"), m.journal.Close()))
	m.killWhen(func(int) bool {
		back, _ := os.ReadDir(m.abs("d"))
		return len(back) >= 10
	}, job, 0)
	if back, _ := os.ReadDir(m.abs("d")); len(back) != 10 {
		t.Fatalf("%d files are back", len(back))
	}
	return m
}

func TestKilledUndoOrRestoreIsFinishedAsItWasAskedFor(t *testing.T) {
	for _, job := range []string{"undo-d", "restore"} {
		t.Run(job, func(t *testing.T) {
			m := killHalfWay(t, job)
			if line, finished := Finish(m.ws); !finished {
				t.Fatal(line)
			}
			for i := range 40 {
				m.has(fmt.Sprintf("d/%d\xff", i), fmt.Sprint(i))
			}
			m.has("other", "agent")
			if line, _ := Finish(m.ws); line != "" {
				t.Error("a second time:", line)
			}
		})
	}
}

func TestFinishingForcesNothing(t *testing.T) {
	m := killHalfWay(t, "undo-d")
	for i := range 40 {
		testenv.Write(t, m.root, map[string]string{fmt.Sprintf("d/%d\xff", i): "the user's"})
	}
	before := m.snap()
	if line, finished := Finish(m.ws); finished || !strings.Contains(line, "--force") {
		t.Error(line)
	}
	m.world.expect(before, "after Finish")
}

func TestFinishingForcesWhatWasAgreedToAndNoMore(t *testing.T) {
	for _, editedAfterKill := range []bool{false, true} {
		m := &monkey{world: newWorld(t, map[string]string{"a": "old", "b": "old", "c": "old"})}
		m.must(errors.Join(m.write("a", "agent"), m.write("b", "agent"), m.write("c", "agent"), m.journal.Close()))
		testenv.Write(t, m.root, map[string]string{"a": "the user's", "b": "the user's", "c": "the user's"})
		m.killWhen(func(int) bool { return m.read("b") == "" }, "force", 0)
		want := "old"
		if editedAfterKill {
			want = "the user's latest"
			m.editAfterKill("c", want)
		}
		if line, finished := Finish(m.ws); finished == editedAfterKill {
			t.Error(line)
		}
		m.has("c", want)
	}
}

// editAfterKill writes a file on the host, measurably later than the killed command began.
func (m *monkey) editAfterKill(name, content string) {
	testenv.Eventually(m.T, "the change time moves on", func() bool {
		testenv.Write(m.T, m.root, map[string]string{name: content})
		file, _ := journal.Stat(unix.AT_FDCWD, m.abs(name))
		request, _ := journal.Stat(unix.AT_FDCWD, requestFile(m.ws))
		return file.Ctime > request.Mtime
	})
}

func TestFinishingLooksIntoAFolderThatIsInTheWay(t *testing.T) {
	for _, editedAfterKill := range []bool{false, true} {
		m := &monkey{world: newWorld(t, map[string]string{"a": "old"})}
		m.must(errors.Join(m.remove("a"), m.journal.Close()))
		testenv.Write(t, m.root, map[string]string{"a/deep/1": "the user's", "a/deep/2": "the user's"})
		var left []os.DirEntry
		m.killWhen(func(int) bool {
			left, _ = os.ReadDir(m.abs("a/deep"))
			return len(left) == 1
		}, "force", 0)
		name, want := "a", "old"
		if editedAfterKill {
			name, want = "a/deep/"+left[0].Name(), "the user's latest"
			m.editAfterKill(name, want)
		}
		if line, finished := Finish(m.ws); finished == editedAfterKill {
			t.Fatal(line)
		}
		m.has(name, want)
	}
}

func TestFinishingKeepsAnEditToWhatWasRestoredAlready(t *testing.T) {
	m := &monkey{world: newWorld(t, map[string]string{"a": "old"})}
	m.must(errors.Join(m.write("a", "agent"), m.journal.Close()))
	m.killWhen(func(int) bool {
		if data, _ := os.ReadFile(m.abs("a")); string(data) != "old" {
			return false
		}
		h, err := journal.Load(m.ws)
		return err == nil && h.Records[len(h.Records)-1].Op == journal.After
	}, "force-restore", 0)
	m.editAfterKill("a", "the user's latest")
	if line, finished := Finish(m.ws); finished {
		t.Error(line)
	}
	m.has("a", "the user's latest")
}
