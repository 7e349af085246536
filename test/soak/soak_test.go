package soak

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/internal/testenv/snapshot"
)

const (
	lanes       = 10 // two to a workspace
	steadyLanes = 5
	mortalLanes = 3

	dataFolders, dataFiles = 6, 8

	shortForm = "30s"
	stormTime = 8 * time.Second
	patience  = 3 * time.Minute // whatever takes longer hangs

	diskSize          = "size=4g,nr_inodes=1m" // memory is used only as it fills
	descriptorLimit   = 512
	fewestDescriptors = 4 // poll(2) refuses more entries than the limit

	heapGrowth      = 8 << 20
	residentGrowth  = 48 << 20
	sessionLogLimit = 64 << 20 // as docs/log.md says
	floodSize       = 4 << 20  // what one job adds to it
)

// A world is all that the test has set up.
type world struct {
	*servers
	t          *testing.T
	agent      string // a copy of the test binary
	policyFile string
	disks      []string
	lanes      []*lane

	mu     sync.Mutex
	counts map[string]int
}

// TestSoak alternates storms, in which work may fail but nothing may be lost or let through, with calms, in
// which everything has to be as it was.
func TestSoak(t *testing.T) {
	if os.Getenv("BELAY_SOAK") == "" {
		testenv.Long(t)
	}
	length, err := time.ParseDuration(cmp.Or(os.Getenv("BELAY_SOAK"), shortForm))
	testenv.Must(t, err)
	for _, tool := range []string{"ip", "git", "make", "cc", refusedProgram} {
		testenv.Need(t, tool)
	}
	if !inOwnWorld(t, length+5*patience) {
		return
	}
	w := newWorld(t)
	mounts := w.mounts()
	w.everyTrespassCanSucceed()
	w.strict.Store(true)
	guarded := w.guarded()

	w.savePolicy(w.policy(false))
	w.each(func(l *lane) {
		// Some of what belay and Go set up for a first sandbox is for the life of the process.
		l.recover(false)
		l.check(l.close())
		l.idle = l.settledUsage()
		l.recover(false)
		l.busy = l.settledUsage()
	})
	for n, end := 0, time.Now().Add(length); !t.Failed() && (n < 2 || time.Now().Before(end)); n++ {
		w.storm()
		w.calm(n%2 == 0)
		if diff := guarded.Diff(w.guarded()); diff != "" {
			t.Errorf("files that no sandbox may change:\n%s", diff)
		}
	}
	if t.Failed() {
		return
	}
	for _, l := range w.lanes[:steadyLanes] {
		t.Logf("%s, %d jobs: from %v to %v", l.folder, l.round, l.busy, l.usage())
	}
	w.logStaysBounded(w.lanes[0])
	w.each(func(l *lane) {
		_ = l.close() // it tells of the events that a full disk has cost
		l.holdsNoMoreThan(l.idle, 0)
		l.read()
	})
	w.nothingIsLeft(mounts)
	for _, what := range slices.Sorted(maps.Keys(w.counts)) {
		t.Logf("%7d %s", w.counts[what], what)
	}
}

// check ends the test, from any goroutine. All else in its namespaces ends with it.
func (w *world) check(err error) {
	if err != nil {
		w.t.Helper()
		w.t.Error(err)
		os.Exit(1)
	}
}

func (w *world) count(what string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.counts[what]++
}

func (w *world) each(do func(*lane)) {
	var all sync.WaitGroup
	for _, l := range w.lanes {
		all.Go(func() { do(l) })
	}
	all.Wait()
}

func (w *world) storm() {
	ctx, cancel := context.WithTimeout(w.t.Context(), stormTime)
	defer cancel()
	var faults sync.WaitGroup
	defer faults.Wait()
	for name, f := range w.faults() {
		faults.Go(func() {
			for ctx.Err() == nil {
				f.strike()
				w.count("faults: " + name)
				select {
				case <-ctx.Done():
				case <-time.After(rand.N(f.rest)):
				}
			}
		})
	}
	w.each(func(l *lane) {
		for ctx.Err() == nil {
			l.endure()
		}
	})
}

func (w *world) calm(shut bool) {
	w.each(func(l *lane) {
		if l.running && l.stunted {
			_ = l.close()
		}
	})
	// These two come last, since in a storm the next reload would repair what they break.
	w.starveReload(shut)
	w.each(func(l *lane) { l.catchUp(shut) })
	w.starveWatchers()
	w.each(func(l *lane) {
		l.recover(shut)
		if l.undo(); !l.mortal {
			l.holdsNoMoreThan(l.busy, 2)
		}
	})
	for _, l := range w.lanes {
		ws, err := state.Open(l.Workspace)
		w.check(err)
		if !w.t.Failed() {
			_, err = journal.Purge(ws, 0) // the disks are memory
			w.check(err)
		}
	}
}

// everyTrespassCanSucceed shows that the attempts fail for the policy's sake, and for no mistake in them.
func (w *world) everyTrespassCanSucceed() {
	l := w.newLane("open", w.newWorkspace(w.disks[0], "open"))
	w.savePolicy(w.basePolicy() + fmt.Sprintf("  guards: {secrets: false, host_executed: false}\n"+
		"network: {allowed: [{domain: '*.test', ports: [%d], private: true}], dns: {servers: ['%s']}}", w.port, w.resolver))
	w.check(l.run(Job{Task: "trespass", Calm: true}))
	if reports := l.take(); len(reports[held]) > 0 || len(reports[breach]) == 0 {
		l.errorf("with no rules, %d attempts succeeded, and these did not: %q", len(reports[breach]), reports[held])
	}
	w.check(l.close())
	l.dismiss()
}

func (w *world) logStaysBounded(l *lane) {
	for range sessionLogLimit * 3 / 2 / floodSize {
		if err := l.run(Job{Task: "flood"}); err != nil {
			l.errorf("%v %q", err, l.read()[failed])
		}
	}
	ws, err := state.Open(l.Workspace)
	w.check(err)
	l.eventually(func() error { // the log may be between two parts
		parts, _ := filepath.Glob(ws.Dir + "/log/*_" + l.sessions[0] + "_*")
		var size int64
		for _, part := range parts {
			if info, err := os.Stat(part); err == nil {
				size += info.Size()
			}
		}
		// Each part ends with a whole batch, and a batch can be a whole job's.
		if size < sessionLogLimit/2 || size > sessionLogLimit+4*floodSize {
			return fmt.Errorf("after half as much again as a log may hold, it has %d bytes", size)
		}
		return nil
	})
	if u := l.usage(); u.Heap > sessionLogLimit {
		l.errorf("after a flood of refusals it holds %v", u)
	}
}

func (w *world) mounts() (points []string) {
	table, err := os.ReadFile("/proc/self/mountinfo")
	w.check(err)
	for line := range strings.Lines(string(table)) {
		points = append(points, strings.Fields(line)[4])
	}
	return points
}

func (w *world) nothingIsLeft(mounts []string) {
	w.lanes[0].eventually(func() error {
		if left := len(descendants(1)) - 1 - lanes; left != 0 {
			return fmt.Errorf("%d processes are left besides the supervisors:\n%s", left, waiting(descendants(1)))
		}
		return nil
	})
	if now := w.mounts(); !slices.Equal(now, mounts) {
		w.t.Errorf("the mounts were %q, and are %q", mounts, now)
	}
	if sessions, err := control.Sessions(); err != nil || len(sessions) > 0 {
		w.t.Errorf("still registered: %v, %v", sessions, err)
	}
	// A disk is busy for as long as a descriptor or a mapping leads into it.
	for _, disk := range w.disks {
		w.lanes[0].eventually(func() error { return os.NewSyscallError("unmounting "+disk, unix.Unmount(disk, 0)) })
	}
	w.each((*lane).dismiss)
}

func newWorld(t *testing.T) *world {
	dir := filepath.Dir(testenv.Isolate(t))
	w := &world{servers: startServers(t), t: t, agent: dir + "/bin/" + agentName, policyFile: dir + "/policy.yaml", counts: map[string]int{}}
	// The state is on the first disk, so the workspaces on the second have their trash within.
	for _, disk := range []string{dir + "/disk0", dir + "/disk1"} {
		w.check(os.Mkdir(disk, 0o755))
		w.check(unix.Mount("tmpfs", disk, "tmpfs", 0, diskSize))
		w.disks = append(w.disks, disk)
	}
	t.Setenv("XDG_STATE_HOME", w.disks[0]+"/state")
	t.Setenv("HTTPS_PROXY", w.upstream)
	t.Setenv("NO_PROXY", strings.Join([]string{directDomain, unlistedHost, loopbackHost}, ","))

	self, err := os.ReadFile("/proc/self/exe")
	w.check(err)
	w.check(os.Mkdir(filepath.Dir(w.agent), 0o755))
	w.check(os.WriteFile(w.agent, self, 0o755))

	var workspaces []string
	for i := range lanes / 2 {
		workspaces = append(workspaces, w.newWorkspace(w.disks[i%2], fmt.Sprint("work", i)))
	}
	for i := range lanes {
		l := w.newLane(fmt.Sprint("lane", i), workspaces[i%len(workspaces)])
		l.steady, l.mortal = i < steadyLanes, i >= lanes-mortalLanes
		w.lanes = append(w.lanes, l)
	}
	return w
}

func (w *world) newWorkspace(disk, name string) string {
	root := filepath.Join(disk, name)
	files := map[string]string{
		"src/Makefile": "sum: main.o one.o two.o\n\tcc -o $@ $^\n",
		"src/main.c":   `int printf(const char *, ...), one(void), two(void); int main(void) { printf("sum %d\n", one() + two()); }`,
		"src/one.c":    "int one(void) { return 1; }", "src/two.c": "int two(void) { return 2; }",
	}
	for _, name := range strings.Fields(`.env secrets/linked/.env hidden/file locked/written locked/deleted asked outer/inner/file
		toggled/file host/0/0 tools/githooks/README tools/linked-hook`) {
		files[name] = name
	}
	testenv.Write(w.t, root, files)
	_, err := shell(root, `git init -q; mkdir -p .git/hooks; ln -s ../../tools/linked-hook .git/hooks/pre-push; ln -s `+refusedProgram+` alias
		git config core.hooksPath tools/githooks; git config include.path ../tools/more.config; touch tools/more.config`)
	w.check(err)
	return root
}

// guarded returns what no sandbox may change.
func (w *world) guarded() snapshot.Tree {
	all := snapshot.Tree{}
	for _, l := range w.lanes[:lanes/2] {
		for _, dir := range []string{"secrets", "hidden", "locked", "outer", "tools", ".git/hooks"} {
			for name, entry := range snapshot.Take(w.t, filepath.Join(l.Workspace, dir)) {
				all[filepath.Join(l.Workspace, dir, name)] = entry
			}
		}
	}
	return all
}

func (w *world) newLane(name, workspace string) *lane {
	files := map[string]string{"kept/.keep": "", "hoarded": ""}
	for i := range dataFolders * dataFiles {
		file := fmt.Sprintf("data/%d/%d", i/dataFiles, i%dataFiles)
		files[file] = contentOf(name + file)
	}
	testenv.Write(w.t, filepath.Join(workspace, name), files)
	return &lane{
		world: w, Place: Place{workspace, w.policyFile}, folder: name, reports: w.policyFile + "." + name,
		data: snapshot.Take(w.t, filepath.Join(workspace, name, "data")).ForGit(),
	}
}

// basePolicy ends within its filesystem section.
func (w *world) basePolicy() string {
	return fmt.Sprintf("env: {pass: [GORACE]}\nfilesystem:\n  mounts: [{path: %q}]\n", filepath.Dir(w.agent))
}

func (w *world) policy(shut bool) string {
	toggled := map[bool]string{false: "[read]", true: "[]"}[shut]
	return w.basePolicy() + fmt.Sprintf(`  rules:
    - {pattern: /locked/, permissions: [read]}
    - {pattern: /outer/inner/, permissions: [delete]}
    - {pattern: /hidden/, permissions: [], hidden: true}
    - {pattern: /asked, permissions: [read], ask: [write]}
    - {pattern: /toggled/, permissions: %s}
network:
  allowed:
    - {domain: "*.%s", ports: [%d], private: true}
    - {domain: "*.%s", ports: [%[3]d], private: true}
    - {domain: %[5]s, ports: [%[3]d]}
  blocked: [%[6]s]
  dns: {servers: [%[7]q]}
commands:
  rules:
    - {command: nproc, decision: deny}
    - {command: uname, decision: ask}
syscalls: {deny: [times]}
`, toggled, directDomain, w.port, proxiedDomain, loopbackHost, blockedHost, w.resolver)
}

func (w *world) savePolicy(yaml string) { w.check(state.WriteFile(w.policyFile, []byte(yaml))) }
