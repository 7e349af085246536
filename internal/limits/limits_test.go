package limits

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/testenv"
)

// open makes real cgroups, beneath the one that the test runs in. test/kernel runs these tests on v2.
func open(t *testing.T, c Config) *Group {
	t.Helper()
	g, err := Open(c)
	if err != nil && os.Getuid() != 0 {
		t.Skipf("this user has no cgroups: %v", err)
	} else if err != nil {
		testenv.Lacks(t, fmt.Sprintf("writable cgroups (%v)", err))
	}
	t.Cleanup(func() { testenv.Must(t, g.Close()) })
	if len(g.cgroups) == 0 && len(g.asked(c)) > 0 {
		t.Skip("this user has only the rlimit")
	}
	return g
}

// command returns a shell that enters the group as the sandbox's init does.
func command(g *Group, script string) *exec.Cmd {
	for i := range g.Tasks() {
		script = fmt.Sprintf("echo 0 >&%d; %s", 3+i, script)
	}
	cmd := exec.Command("sh", "-ec", script)
	cmd.ExtraFiles = g.Tasks()
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if dir := g.Cgroup(); dir != nil {
		cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(dir.Fd())
	}
	return cmd
}

func run(g *Group, script string) error {
	cmd := command(g, script)
	err := cmd.Run()
	if cmd.Process != nil {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
	}
	return err
}

func keys(hits []Hit) string {
	var list []string
	for _, h := range hits {
		list = append(list, h.Key)
	}
	return strings.Join(list, " ")
}

func TestLimitStopsWhatALargerOneLetsThrough(t *testing.T) {
	for _, c := range []struct {
		key, script  string
		tight, loose Config
	}{
		{"memory", "dd if=/dev/zero of=/dev/null bs=48M count=1", Config{Memory: 24 << 20}, Config{Memory: 200 << 20}},
		{"pids", strings.Repeat("sleep 600 & ", 20), Config{Pids: 10}, Config{Pids: 1 << 40}},
	} {
		t.Run(c.key, func(t *testing.T) {
			g := open(t, c.loose)
			testenv.Must(t, run(g, c.script))
			if hits := g.Hits(nil); hits != nil {
				t.Errorf("under the larger limit: %v", hits)
			}
			g = open(t, c.tight)
			if run(g, c.script) == nil {
				t.Error("the limit did not hold")
			}
			if got := keys(g.Hits(nil)); got != c.key {
				t.Errorf("reported %q", got)
			}
			if again := g.Hits(nil); again != nil {
				t.Errorf("reported twice: %v", again)
			}
		})
	}
}

func TestCPULimitThrottlesAndIsCounted(t *testing.T) {
	g := open(t, Config{CPU: 0.05})
	cmd := command(g, "while :; do :; done")
	testenv.Must(t, cmd.Start())
	defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
	testenv.Eventually(t, "the loop is throttled", func() bool { return keys(g.Hits(nil)) == "cpu" })
	testenv.Eventually(t, "its time is counted", func() bool { return g.Usage(syscall.Rusage{}).CPU > 5*time.Millisecond })
}

func TestCPULimitAboveTheContainersIsLoweredToIt(t *testing.T) {
	container := open(t, Config{CPU: 0.5}).cgroups[0]
	if container.v2 {
		t.Skip("only cgroup v1 refuses it")
	}
	cg, err := create(container.hierarchy, filepath.Join(container.dir, inner))
	testenv.Must(t, err)
	defer func() { testenv.Must(t, cg.remove()) }()
	testenv.Must(t, cg.limitCPU(2))
	if quota := number(cg.dir, "cpu.cfs_quota_us", ""); quota != 50_000 {
		t.Errorf("the quota is %d, want the container's 50000", quota)
	}
}

func TestAContainersLimitIsNotBlamedOnThePolicy(t *testing.T) {
	for script, loose := range map[string]limit{
		"dd if=/dev/zero of=/dev/null bs=48M count=1": memoryLimit(200 << 20),
		strings.Repeat("sleep 600 & ", 20):            pidsLimit(100),
	} {
		container := open(t, Config{Memory: 24 << 20, Pids: 10})
		mounted := hierarchies()
		for i, h := range mounted {
			if at := slices.IndexFunc(container.cgroups, func(cg *cgroup) bool { return cg.mount == h.mount }); at >= 0 {
				if h.v2 {
					t.Skip("the test has no way to nest v2 cgroups")
				}
				mounted[i].own = filepath.Join(container.cgroups[at].dir, inner)
			}
		}
		if loose.Key == "pids" && !slices.ContainsFunc(container.cgroups, func(cg *cgroup) bool { return read(cg.dir, "pids.peak") != "" }) {
			continue // before Linux 6.1
		}
		g := new(Group)
		testenv.Must(t, g.enforce(mounted, loose, true))
		if run(g, script) == nil {
			t.Errorf("the container's %s limit did not hold", loose.Key)
		}
		if hits := g.Hits(nil); hits != nil {
			t.Errorf("reported %v", hits)
		}
		testenv.Must(t, g.Close())
	}
}

func TestPeakMemoryIsOfAllProcessesTogether(t *testing.T) {
	g := open(t, Config{Memory: 200 << 20})
	// The first holds its block until the second has taken all of it.
	testenv.Must(t, run(g, "dd if=/dev/zero bs=16M count=1 | dd of=/dev/null bs=16M iflag=fullblock"))
	if cg := g.cgroups[0]; cg.v2 && len(words(cg.dir, "memory.peak")) == 0 {
		t.Skip("this kernel keeps no peak")
	}
	if peak := g.Usage(syscall.Rusage{}).PeakMemory; peak < 30<<20 {
		t.Errorf("peak of %d bytes", peak)
	}
}

// A busy machine can only make the transfers slower, so the lower bounds cannot fail by chance.
func TestDiskRatesHoldOutsideTheWorkspace(t *testing.T) {
	dir := t.TempDir()
	var st syscall.Stat_t
	testenv.Must(t, syscall.Stat(dir, &st))
	if _, err := os.Stat(fmt.Sprintf("/sys/dev/block/%d:%d", st.Dev>>8&0xfff, st.Dev&0xff)); err != nil {
		t.Skip("the temporary folder is not on a disk")
	}
	g := open(t, Config{IORead: 1 << 20, IOWrite: 1 << 20})
	file := filepath.Join(dir, "file")
	for _, script := range []string{"dd if=/dev/zero of=%s oflag=direct bs=64k count=12", "dd if=%s of=/dev/null iflag=direct bs=64k"} {
		start := time.Now()
		testenv.Must(t, run(g, fmt.Sprintf(script, file)))
		if took := time.Since(start); took < 400*time.Millisecond {
			t.Errorf("%s: 768 KiB at 1 MiB/s took %v", script, took)
		}
	}
}

func TestWorkspaceRateIsReportedOnce(t *testing.T) {
	g := open(t, Config{IOWrite: 1 << 20})
	g.Read(1 << 30)
	if hits := g.Hits(nil); hits != nil {
		t.Errorf("reads have no limit, yet: %v", hits)
	}
	for _, want := range []string{"io_write", ""} {
		g.Write(120 << 10)
		if got := keys(g.Hits(nil)); got != want {
			t.Errorf("reported %q, want %q", got, want)
		}
	}
}

func TestCloseRemovesCgroupsAlsoThoseMadeInside(t *testing.T) {
	g := open(t, Config{Memory: 64 << 20, Pids: 64})
	testenv.Must(t, os.Mkdir(filepath.Join(g.cgroups[0].dir, inner, "nested"), 0o755))
	testenv.Must(t, run(g, "sleep 600 &"))
	testenv.Must(t, g.Close())
	for _, cg := range g.cgroups {
		if _, err := os.Stat(cg.dir); err == nil {
			t.Errorf("%s is left", cg.dir)
		}
	}
}

func TestNextStartClearsTheCgroupsOfTheDeadOnly(t *testing.T) {
	dead, living := open(t, Config{Pids: 64}).cgroups[0], open(t, Config{Pids: 64}).cgroups[0]
	testenv.Must(t, dead.lock.Close()) // all that kill -9 does
	testenv.Eventually(t, "the stale cgroup is gone", func() bool {
		testenv.Must(t, open(t, Config{Pids: 64}).Close())
		_, err := os.Stat(dead.dir)
		return err != nil
	})
	if _, err := os.Stat(filepath.Join(living.dir, inner)); err != nil {
		t.Errorf("an empty cgroup in use was cleared: %v", err)
	}
}

func TestStartsAtOnceDoNotSweepEachOther(t *testing.T) {
	open(t, Config{Pids: 64})
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			for range 20 {
				g, err := Open(Config{Pids: 64})
				if err != nil || len(g.cgroups) != 1 {
					t.Errorf("no cgroup: %v", err)
					return
				}
				if n := number(g.cgroups[0].dir, "pids.max", ""); n != 64 {
					t.Errorf("pids.max is %d", n)
				}
				_ = g.Close()
			}
		})
	}
	wg.Wait()
}

func TestUnenforceableLimitIsAnErrorWithAFix(t *testing.T) {
	var g Group
	memory := memoryLimit(1 << 30)
	if err := g.enforce(nil, memory, true); err == nil || hint.Of(err) == "" {
		t.Errorf("with no cgroups mounted: %v", err)
	}
	// No kernel takes a quota under a millisecond.
	_, err := Open(Config{CPU: 0.0001})
	if err == nil || !strings.Contains(err.Error(), "cannot enforce limits.cpu") || !strings.Contains(hint.Of(err), "remove limits.cpu") {
		t.Errorf("got %v, with hint %q", err, hint.Of(err))
	}
}

func TestDefaultPidsNeedNoCgroupWithoutRoot(t *testing.T) {
	g := open(t, Config{DefaultPids: 8192})
	if realRoot() {
		if g.Rlimit() != 0 {
			t.Error("root was given an rlimit, which it would ignore")
		}
	} else if g.Rlimit() != 8192 || len(g.cgroups) != 0 {
		t.Errorf("rlimit %d, %d cgroups", g.Rlimit(), len(g.cgroups))
	}
}

func TestRlimitIsReportedByCountingThreads(t *testing.T) {
	proc := os.DirFS("/proc")
	if got := keys((&Group{rlimit: 3}).Hits(proc)); got != "pids" {
		t.Errorf("this test alone has more than 3 threads, yet reported %q", got)
	}
	if hits := (&Group{rlimit: 1 << 30}).Hits(proc); hits != nil {
		t.Errorf("far below the limit: %v", hits)
	}
}

func BenchmarkDefault(b *testing.B) {
	for b.Loop() {
		g, err := Open(Config{DefaultPids: 8192})
		testenv.Must(b, err)
		g.Hits(nil)
		g.Usage(syscall.Rusage{})
		testenv.Must(b, g.Close())
	}
}
