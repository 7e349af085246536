package audit

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// story is a session in which two commands overlap.
func story() []Event {
	events := []Event{
		{Kind: Session, Op: OpStart, Target: "claude"},
		{Step: 1, Kind: Exec, Op: OpStep, Target: "npm install"},
		{Step: 2, Kind: Exec, Op: OpStep, Target: "cat .env"},
		{Step: 1, Kind: Syscall, Op: OpProbe, Target: "io_uring_setup", Decision: Deny},
		{Step: 2, Kind: File, Op: OpRead, Target: ".env", Decision: Deny, Reason: "it may hold secrets", Hint: "list it under except", Count: 2},
		{Step: 1, Kind: Net, Op: "connect", Target: "registry.test:443", Sent: 100, Received: 2048},
		{Step: 1, Kind: File, Op: OpCreate, Target: "tmp"},
		{Step: 1, Kind: File, Op: OpRename, Target: "tmp", To: "package.json"},
		{Step: 1, Kind: File, Op: OpDelete, Target: "old.js"},
		{Step: 1, Kind: File, Op: OpWrite, Target: ".git/index"},
		{Step: 1, Kind: Exec, Op: OpEnd, Target: "npm install", Status: new(0), Milliseconds: 3200},
		{Step: 1, Kind: Exec, Op: OpRun, Target: "node x.js", Status: new(9), Milliseconds: 9000},
		{Step: 3, Kind: Exec, Op: OpAgent, Target: "claude"},
		{Step: 3, Kind: LLM, Op: OpRequest, Target: "api.test:443", Model: "big", InputTokens: 12000, OutputTokens: 340},
	}
	for i := range 10 {
		events = append(events, Event{Step: 1, Kind: File, Op: OpCreate, Target: fmt.Sprint("m/", i)})
	}
	events = append(events, Event{
		Kind: Session, Op: OpEnd, Status: new(0), Milliseconds: 65000, CPUMilliseconds: 1500, PeakMemory: 1 << 20, BytesWritten: 1024,
	})
	for i := range events {
		events[i].Session, events[i].Time = "a1", time.Date(2030, 1, 2, 3, 4, i, 0, time.Local)
	}
	return events
}

func TestTheTimelineGathersEventsByStep(t *testing.T) {
	var timeline Timeline
	for _, e := range story() {
		timeline.Add(&e)
	}
	var got strings.Builder
	testenv.Must(t, Printer{}.Timeline(&got, &timeline))
	want := `session a1  2030-01-02 03:04:00  claude
  step 1   03:04:01  npm install  (exit 0, 3.2s, 2 programs)
      created  m/0, m/1, m/2, m/3, m/4, m/5, m/6, m/7 and 2 more
      changed  package.json
      deleted  old.js
      changed  git's own files
      reached  registry.test:443 (1 connection, 100 B sent, 2 KiB received)
  step 2   03:04:02  cat .env
      denied   read .env (2 times): it may hold secrets
  step 3   03:04:12  claude (itself)
      model    big: 12,000 tokens in, 340 out
  ended after 1m5s with status 0; 1.5s of CPU in 1m5s, 1 MiB peak memory, 0 B read, 1 KiB written
`
	if got.String() != want {
		t.Errorf("got\n%s", got.String())
	}
}

func TestAnAgentsOwnGitCommandsAreOnlyCounted(t *testing.T) {
	shown := func(p Printer, agent string) string {
		var timeline Timeline
		for i, command := range []string{"/bin/git remote", "git fetch", "bash -c 'git status'"} {
			timeline.Add(&Event{Step: uint64(i + 1), Kind: Exec, Op: OpStep, Target: command, Args: strings.Fields(command)})
			timeline.Add(&Event{Step: uint64(i + 1), Kind: Exec, Op: OpEnd, Status: new(0)})
		}
		timeline.Add(&Event{Step: 2, Kind: Net, Op: "connect", Target: "git.test:443"})
		timeline.Add(&Event{Step: 4, Kind: Exec, Op: OpAgent, Target: agent, Args: []string{agent}})
		var got strings.Builder
		testenv.Must(t, p.Timeline(&got, &timeline))
		return got.String()
	}
	got := shown(Printer{}, "claude")
	if strings.Contains(got, "git remote") || strings.Count(got, "  step ") != 3 || !strings.Contains(got, "and 1 git command of") {
		t.Errorf("got\n%s", got)
	}
	for _, got := range []string{shown(Printer{Full: true}, "claude"), shown(Printer{}, "bash")} {
		if !strings.Contains(got, "git remote") {
			t.Errorf("got\n%s", got)
		}
	}
}

func TestTheSummaryTellsWhatHappenedAndHowToUndoIt(t *testing.T) {
	l := open(t, workspace(t), "a1")
	for _, e := range story() {
		l.Record(e)
	}
	want := `belay: session a1: 12 files changed, 2 denials
  files    10 created, 1 changed, 1 deleted, changes in .git
  network  1 host: 1 connection, 100 B sent, 2 KiB received
  model    big: 12,000 tokens in, 340 out
  denied   read .env (2 times): it may hold secrets
  used     1.5s of CPU in 1m5s, 1 MiB peak memory, 0 B read, 1 KiB written
  hint     list it under except
  review   belay diff --session a1
  undo     belay undo --session a1
`
	if got := l.Summary(true); got != want {
		t.Errorf("got\n%s", got)
	}
	if got := l.Summary(false); strings.Contains(got, "undo") {
		t.Errorf("with no trash, got\n%s", got)
	}
}

func TestTheSummaryCountsNeitherFoldersNorGitsLocks(t *testing.T) {
	l := open(t, workspace(t), "a1")
	l.Record(file(OpCreate, ".git/index.lock"))
	l.Record(file(OpDelete, ".git/index.lock"))
	if got := l.Summary(true); got != "belay: session a1: 0 files changed, 0 denials\n" {
		t.Errorf("got\n%s", got)
	}
	for _, e := range []Event{
		file(OpCreate, "bin"), file(OpCreate, "bin/x"), file(OpCreate, "bin/x/belay"), file(OpDelete, "d/f"), file(OpDelete, "d"),
		{Kind: File, Op: OpRename, Target: ".git/index.lock", To: ".git/index"},
	} {
		l.Record(e)
	}
	if got := l.Summary(false); got != "belay: session a1: 2 files changed, 0 denials\n  files    1 created, 1 deleted, changes in .git\n" {
		t.Errorf("got\n%s", got)
	}
}

func TestASessionIsKnownByItsCommand(t *testing.T) {
	ws := workspace(t)
	l := open(t, ws, "a1")
	l.Record(story()[0])
	testenv.Must(t, l.Close())
	if got := CommandOf(ws, "a1") + CommandOf(ws, "b2"); got != "claude" {
		t.Error(got)
	}
}

func TestAStepSaysWhyItsCommandCouldNotStart(t *testing.T) {
	var step Step
	end := &Event{Kind: Exec, Op: OpEnd, Target: "absent", Status: new(127), Reason: "absent: command not found"}
	step.add(end)
	if step.Outcome() != "exit 127, absent: command not found" || !strings.HasSuffix(end.Describe(), ": command not found") {
		t.Error(step.Outcome(), end.Describe())
	}
}
