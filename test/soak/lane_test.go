package soak

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/testenv/snapshot"
	"github.com/belay-sandbox/belay/internal/undo"
)

// A lane is one sandbox after another, with their supervisor. One goroutine at a time uses it, apart from its atomics.
type lane struct {
	*world
	Place
	folder  string
	data    snapshot.Tree // folder/data, as it began
	reports string        // the file that is the supervisor's stderr
	steady  bool          // its first sandbox lasts to the end
	mortal  bool          // its supervisor gets killed

	supervisor *exec.Cmd // nil once it has gone
	latest     atomic.Int64
	client     *rpc.Client
	running    bool
	shortages  atomic.Int64 // goes up as one begins, and as it ends
	stunted    bool         // the sandbox began in one, and may have taken the low limit for its own
	sessions   []string     // since the last undo
	round      int

	idle, busy *Usage // at first: without a sandbox, and with one
}

func (l *lane) pid() int { return int(l.latest.Load()) }

func (l *lane) errorf(format string, args ...any) {
	l.t.Helper()
	l.t.Errorf(l.folder+": "+format, args...)
}

func (l *lane) launch() {
	reports, err := os.OpenFile(l.reports, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	l.check(err)
	defer reports.Close()
	cmd := &exec.Cmd{Path: l.agent, Args: []string{supervisorName}, Stderr: reports}
	in, err := cmd.StdinPipe()
	l.check(err)
	out, err := cmd.StdoutPipe()
	l.check(err)
	l.check(startPlain(cmd))
	l.supervisor, l.client = cmd, rpc.NewClient(pipes{out, in})
	l.usage() // no fault until it answers, since Go itself cannot start without descriptors
	limitDescriptors(cmd.Process.Pid, descriptorLimit)
	l.latest.Store(int64(cmd.Process.Pid))
}

func (l *lane) dismiss() {
	_ = l.client.Close()
	if err := l.supervisor.Wait(); err != nil {
		l.errorf("the supervisor: %v", err)
	}
}

// call ends the whole test if the supervisor hangs.
func (l *lane) call(method string, arg, reply any) error {
	call := l.client.Go("Supervisor."+method, arg, reply, nil)
	select {
	case <-call.Done:
	case <-time.After(patience):
		table := waiting(descendants(1))
		_ = l.supervisor.Process.Signal(syscall.SIGQUIT)
		time.Sleep(5 * time.Second)
		l.read()
		l.check(fmt.Errorf("%s: %s(%+v) hangs\n%s", l.folder, method, arg, table))
	}
	if _, answered := errors.AsType[rpc.ServerError](call.Error); call.Error != nil && !answered {
		_ = l.client.Close()
		_ = l.supervisor.Wait()
		if ended := l.supervisor.ProcessState; !l.mortal || ended.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
			l.read()
			l.check(fmt.Errorf("%s: the supervisor ended by itself: %v", l.folder, ended))
		}
		l.supervisor, l.running = nil, false
	}
	return call.Error
}

func (l *lane) start() error {
	if l.supervisor == nil {
		l.launch()
	}
	var id string
	before := l.shortages.Load()
	err := l.call("Start", l.Place, &id)
	l.stunted = before%2 == 1 || l.shortages.Load() != before
	if l.running = err == nil; l.running {
		l.sessions = append(l.sessions, id)
		l.count("sandboxes")
	}
	return err
}

func (l *lane) close() error {
	l.running = false
	return l.call("Close", true, new(bool))
}

// run does a job, in a new sandbox if the last has ended.
func (l *lane) run(j Job) error {
	if !l.running {
		if err := l.start(); err != nil {
			return err
		}
	}
	l.round++
	j.Agent, j.Folder, j.Round, j.Port = l.agent, l.folder, l.round, l.port
	var o Outcome
	if err := l.call("Run", j, &o); err != nil {
		return err
	}
	if o.Ended {
		if l.steady {
			l.errorf("the sandbox ended: %s", o.Err)
		}
		_ = l.close() // it may tell of the faults
	}
	if o.Status != 0 {
		return fmt.Errorf("%s: status %d %s", j.Task, o.Status, o.Err)
	}
	return nil
}

// endure works one round under faults, which may fail in any way but those that read finds. Most rounds are
// short, so that many undos, starts and ends meet a fault.
func (l *lane) endure() {
	l.count("rounds under faults")
	if l.run(Job{Task: oneOf("work", "work", "trespass", "wreck", "wreck", "wreck", "wreck")}) != nil {
		pause(100 * time.Millisecond)
	}
	if l.running && rand.N(4) == 0 && l.call("Undo", l.folder+"/data", new(bool)) != nil {
		l.count("undos cut short")
	}
	if l.running && !l.steady && rand.N(5) == 0 {
		_ = l.close()
	}
}

// catchUp waits until the sandbox has the latest policy and the host's edits.
func (l *lane) catchUp(shut bool) {
	digest, err := digestOf(l.Workspace + "/host")
	l.check(err)
	l.eventually(func() error {
		err := l.run(Job{Task: "catch up", Calm: true, Shut: shut, HostFiles: digest})
		if reports := l.read(); err != nil {
			return fmt.Errorf("%w %q", err, reports[failed])
		}
		return nil
	})
}

// recover shows that the faults have left nothing behind: all work succeeds again.
func (l *lane) recover(shut bool) {
	l.catchUp(shut)
	err := l.run(Job{Task: "work", Calm: true})
	if reports := l.read(); err != nil {
		l.errorf("with no fault in force: %v %q %q", err, reports[failed], reports[noticed])
	}
}

func (l *lane) eventually(try func() error) {
	l.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(200 * time.Millisecond) {
		if err := try(); err == nil {
			return
		} else if time.Now().After(deadline) {
			l.errorf("%v", err)
			return
		}
	}
}

// take returns the reports since its last call, by kind. What is no report is a crash or a race.
func (l *lane) take() map[string][]string {
	data, err := os.ReadFile(l.reports)
	l.check(errors.Join(err, os.Truncate(l.reports, 0)))
	reports, stray := map[string][]string{}, ""
	for line := range strings.Lines(string(data)) {
		var r report
		if json.Unmarshal([]byte(line), &r) == nil {
			reports[r.Kind] = append(reports[r.Kind], r.Text)
		} else if line != "\n" && !l.mortal || strings.Contains(stray+line, "goroutine ") {
			stray += line
		}
	}
	if stray != "" {
		l.errorf("the supervisor printed:\n%s", stray)
	}
	return reports
}

// read is take, and judges them.
func (l *lane) read() map[string][]string {
	reports := l.take()
	for _, what := range slices.Compact(slices.Sorted(slices.Values(reports[breach]))) {
		l.errorf("%s", what)
	}
	for _, name := range reports[kept] {
		path := filepath.Join(l.Workspace, name)
		if content, err := os.ReadFile(path); string(content) != contentOf(name) {
			l.errorf("%s was saved, and is lost: %d bytes, %v", name, len(content), err)
		}
		_ = os.Remove(path)
		l.count("saved files found")
	}
	for _, step := range reports[done] {
		l.count("successes: " + step)
	}
	for _, line := range reports[noticed] {
		if strings.Contains(line, "bug in belay") {
			l.errorf("%s", line)
		}
	}
	for _, line := range slices.Concat(reports[failed], reports[noticed]) {
		for _, cause := range []string{"no space left", "too many open files", "deadline exceeded", "last good policy"} {
			if strings.Contains(strings.ToLower(line), cause) {
				l.count("reports of " + cause)
			}
		}
	}
	return reports
}

// undo takes back what the lane's sessions did to its data, of which nothing may be missing then.
func (l *lane) undo() {
	ws, err := state.Open(l.Workspace)
	l.check(err)
	var warnings []string
	for _, id := range slices.Backward(l.sessions) {
		plan, err := undo.NewPlan(ws, undo.Selection{Session: id}, []string{l.folder + "/data"})
		if err == nil {
			warnings = append(warnings, fmt.Sprint(plan.Warnings, plan.Conflicts))
			_, err = plan.Apply(true) // on a full disk, how a change left a file may have gone unrecorded
		}
		if err != nil && !errors.Is(err, undo.ErrNothing) {
			l.errorf("undoing %s: %v", id, err)
		}
	}
	if diff := l.data.Diff(snapshot.Take(l.t, filepath.Join(l.Workspace, l.folder, "data")).ForGit()); diff != "" {
		records, _ := shell(ws.Dir, "grep -H -e "+l.folder+"/data -e void -e undo journal/*.log | cut -f1,3-9 | cut -c1-200")
		l.errorf("after undoing %v:\n%s\n%q\nthe journal:\n%s", l.sessions, diff, warnings, records)
	}
	l.sessions = l.sessions[len(l.sessions)-1:]
}

func (l *lane) usage() *Usage {
	var u Usage
	l.check(l.call("Usage", true, &u))
	return &u
}

// settledUsage gives workers and connections time to end. If it is too little, the test only gets more lenient.
func (l *lane) settledUsage() *Usage {
	time.Sleep(1500 * time.Millisecond)
	return l.usage()
}

// holdsNoMoreThan waits for the supervisor to be back at an earlier usage, with some descriptors and goroutines to spare.
func (l *lane) holdsNoMoreThan(first *Usage, spare int) {
	l.eventually(func() error {
		now := l.usage()
		if now.Descriptors > first.Descriptors+spare || now.Goroutines > first.Goroutines+spare ||
			now.Heap > first.Heap+heapGrowth || now.Resident > first.Resident+residentGrowth {
			return fmt.Errorf("it held %v, and now %v:\n%s", first, now, now.Detail)
		}
		return nil
	})
}

func (u *Usage) String() string {
	return fmt.Sprintf("%d descriptors, %d goroutines, %d KiB of heap, %d KiB resident", u.Descriptors, u.Goroutines, u.Heap>>10, u.Resident>>10)
}
