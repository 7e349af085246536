package undo

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/state"
)

const victimJob = "BELAY_TEST_VICTIM"

// killAfter has another process do a job in the workspace, and kills it after so many system calls.
// A kill by the clock would seldom fall between two particular ones.
func (m *monkey) killAfter(calls int, job string, n uint64) {
	m.Logf("%s %d, killed after %d calls", job, n, calls)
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
	// Each call stops twice. The victim marks its end with SIGUSR2.
	for stops := 2 * calls; wait() && stops > 0 && status.StopSignal() != unix.SIGUSR2; stops-- {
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
	if job == "work" {
		m.newSession()
	} else {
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
		}
		_, err := m.undoAsStep(Selection{Since: first}, false)
		m.must(err)
		m.anyFolderTime = true
		m.expect(m.before[first], "after recovery")
	})
}
