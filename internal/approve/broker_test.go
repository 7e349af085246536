package approve

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/saved"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

// session is a broker and what it has done.
type session struct {
	*Broker
	t         *testing.T
	policy    atomic.Pointer[policy.Policy]
	announced atomic.Int32
	saveErr   error

	mu     sync.Mutex
	logged []string
	saved  []saved.Approval
}

func newSession(t *testing.T, yaml string) *session {
	t.Helper()
	testenv.Isolate(t)
	s := &session{t: t}
	s.Broker = NewBroker(Config{
		Policy:   s.policy.Load,
		Announce: func(context.Context, Question) { s.announced.Add(1) },
		Record: func(e audit.Event) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.logged = append(s.logged, fmt.Sprint(e.Decision, " ", e.Op, " ", e.Target))
		},
		Save: func(a saved.Approval) error {
			s.saved = append(s.saved, a)
			return s.saveErr
		},
	})
	s.load(yaml)
	t.Cleanup(s.Close)
	return s
}

func (s *session) load(yaml string) {
	s.t.Helper()
	p, err := policy.Parse([]byte(yaml))
	testenv.Must(s.t, err)
	s.policy.Store(p)
	s.Reload()
}

// start asks in the background. The channel gets "yes", or the reason for a no.
func (s *session) start(ctx context.Context, e audit.Event) <-chan string {
	result := make(chan string, 1)
	go func() {
		allow, why := s.Ask(ctx, e)
		if allow {
			why = "yes"
		}
		result <- why
	}()
	return result
}

// hold asks, and waits for the question to be open with this many operations.
func (s *session) hold(e audit.Event, waiting int) (q Question, result <-chan string) {
	s.t.Helper()
	result = s.start(s.t.Context(), e)
	testenv.Eventually(s.t, "it is asked", func() bool {
		for _, q = range s.Pending() {
			if q.Event.Target == e.Target && q.Event.Dir == e.Dir && q.Waiting == waiting {
				return true
			}
		}
		return false
	})
	return q, result
}

func expect(t *testing.T, result <-chan string, want string) {
	t.Helper()
	if got := <-result; !strings.Contains(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

const asking = "network: {mode: ask}\n"

func connect(host string) audit.Event {
	return audit.Event{Kind: audit.Net, Op: "connect", Target: host + ":443"}
}

func run(dir string, argv ...string) audit.Event {
	return audit.Event{Kind: audit.Exec, Op: audit.OpRun, Target: strings.Join(argv, " "), Args: argv, Dir: dir}
}

func TestIdenticalRequestsShareOneQuestionAndOthersDoNot(t *testing.T) {
	s := newSession(t, asking)
	_, first := s.hold(connect("a.test"), 1)
	q, second := s.hold(connect("a.test"), 2)
	other, third := s.hold(connect("b.test"), 1)
	testenv.Must(t, s.Answer(Answer{ID: q.ID, Allow: true, Scope: Once}))
	expect(t, first, "yes")
	expect(t, second, "yes")
	testenv.Must(t, s.Answer(Answer{ID: other.ID, Scope: Once}))
	expect(t, third, "said no")
	testenv.Eventually(t, "two were announced", func() bool { return s.announced.Load() == 2 })
	if got := strings.Join(s.logged, "; "); got != "allow approved connect a.test:443; deny rejected connect b.test:443" {
		t.Errorf("logged %s", got)
	}
	if s.Answer(Answer{ID: q.ID, Allow: true, Scope: Once}) == nil {
		t.Error("a question was answered twice")
	}
	s.hold(connect("a.test"), 1) // once means once
}

func TestAnAnswerForTheSessionIsRemembered(t *testing.T) {
	for allow, want := range map[bool]string{true: "yes", false: "no for this session"} {
		s := newSession(t, "commands: {default: ask}")
		q, here := s.hold(run("/a", "make", "clean"), 1)
		_, there := s.hold(run("/b", "make", "clean"), 1)
		testenv.Must(t, s.Answer(Answer{ID: q.ID, Allow: allow, Scope: Session}))
		expect(t, here, want)
		expect(t, there, want)
		expect(t, s.start(t.Context(), run("/c", "make", "clean")), want)
		s.hold(run("/a", "make clean"), 1) // reads the same, but is another command
	}
}

func TestAlwaysSavesJustWhatWasAskedAndKeepsNoCopy(t *testing.T) {
	s := newSession(t, asking)
	for _, e := range []audit.Event{connect("a.test"), run("/", "npm", "publish"), {Kind: audit.File, Op: "write", Target: "go.mod"}} {
		q, result := s.hold(e, 1)
		testenv.Must(t, s.Answer(Answer{ID: q.ID, Allow: true, Scope: Always}))
		expect(t, result, "yes")
	}
	want := []saved.Approval{{Host: "a.test:443"}, {Argv: []string{"npm", "publish"}}, {Path: "go.mod", Perm: policy.Write}}
	if fmt.Sprint(s.saved) != fmt.Sprint(want) {
		t.Errorf("saved %v", s.saved)
	}

	s.saveErr = errors.New("disk full")
	q, result := s.hold(connect("a.test"), 1)
	if err := s.Answer(Answer{ID: q.ID, Allow: true, Scope: Always}); err == nil || !strings.Contains(err.Error(), "once only: disk full") {
		t.Errorf("got %v", err)
	}
	expect(t, result, "yes")
}

func TestARenameIsKnownByBothNamesAndCannotBeSaved(t *testing.T) {
	s := newSession(t, "")
	q, result := s.hold(audit.Event{Kind: audit.File, Op: audit.OpRename, Target: "a", To: "b"}, 1)
	if s.Answer(Answer{ID: q.ID, Allow: true, Scope: Always}) == nil {
		t.Error("it was taken for always")
	}
	testenv.Must(t, s.Answer(Answer{ID: q.ID, Allow: true, Scope: Session}))
	expect(t, result, "yes")
	s.hold(audit.Event{Kind: audit.File, Op: audit.OpRename, Target: "a", To: "c"}, 1)
}

func TestAnImmediateRetryGetsTheSameNo(t *testing.T) {
	s := newSession(t, asking)
	e := connect("a.test")
	q, result := s.hold(e, 1)
	testenv.Must(t, s.Answer(Answer{ID: q.ID, Scope: Once}))
	expect(t, result, "said no")
	s.refusedAt = time.Now().Add(time.Hour)
	expect(t, s.start(t.Context(), e), "said no")
	later := e
	later.Step++
	q, _ = s.hold(later, 1)
	testenv.Must(t, s.Answer(Answer{ID: q.ID, Scope: Once}))
	s.refusedAt = time.Now().Add(-retryTime)
	s.hold(later, 1)
}

func TestMalformedAnswersSettleNothing(t *testing.T) {
	s := newSession(t, asking)
	q, _ := s.hold(connect("a.test"), 1)
	for _, a := range []Answer{{ID: q.ID, Allow: true}, {ID: q.ID, Scope: Always}, {Allow: true, Scope: Once}} {
		if s.Answer(a) == nil || len(s.Pending()) != 1 {
			t.Errorf("%+v was taken", a)
		}
	}
}

func TestNoAnswerMeansNo(t *testing.T) {
	s := newSession(t, asking+"approvals: {timeout: 10ms}")
	expect(t, s.start(t.Context(), connect("a.test")), "nobody answered within 10ms")

	s.load(asking)
	_, result := s.hold(connect("b.test"), 1)
	s.Close()
	expect(t, result, "ending")
	expect(t, s.start(t.Context(), connect("b.test")), "ending")

	s = newSession(t, asking)
	s.config.NoAsk = true
	expect(t, s.start(t.Context(), connect("a.test")), "--no-ask")
}

func TestAQuestionGoesWhenItsLastAskerDoes(t *testing.T) {
	s := newSession(t, asking)
	ctx, leave := context.WithCancel(t.Context())
	first := s.start(ctx, connect("a.test"))
	testenv.Eventually(t, "it is asked", func() bool { return len(s.Pending()) == 1 })
	q, second := s.hold(connect("a.test"), 2)
	leave()
	expect(t, first, "stopped waiting")
	testenv.Must(t, s.Answer(Answer{ID: q.ID, Allow: true, Scope: Once}))
	expect(t, second, "yes")

	expect(t, s.start(ctx, connect("b.test")), "stopped waiting")
	if left := s.Pending(); len(left) != 0 {
		t.Errorf("left %v", left)
	}
}

func TestPendingQuestionsAreBounded(t *testing.T) {
	s := newSession(t, asking)
	for i := range maxPending {
		s.start(t.Context(), connect(fmt.Sprint("h", i, ".test")))
	}
	testenv.Eventually(t, "it is full", func() bool { return len(s.Pending()) == maxPending })
	expect(t, s.start(t.Context(), connect("more.test")), "too many")
	s.hold(connect("h0.test"), 2)
}

func TestANewPolicySettlesWhatItAnswers(t *testing.T) {
	s := newSession(t, asking+"commands: {default: ask}")
	_, allowed := s.hold(connect("a.test"), 1)
	_, blocked := s.hold(connect("b.test"), 1)
	_, command := s.hold(run("/", "make"), 1)
	s.hold(connect("c.test"), 1)
	// The workspace server can know more than the event says, such as a file's other names.
	s.hold(audit.Event{Kind: audit.File, Op: "write", Target: "link"}, 1)
	s.load("network: {mode: ask, allowed: [a.test], blocked: [b.test]}\ncommands: {default: deny}")
	expect(t, allowed, "yes")
	expect(t, blocked, "now denies")
	expect(t, command, "now denies")
	if left := s.Pending(); len(left) != 2 {
		t.Errorf("left %v", left)
	}
}
