package watch

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/charmbracelet/x/ansi"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/testenv"
)

func busyScreen(t *testing.T) *screen {
	t.Helper()
	board := newBoard(t)
	for i := range keptSessions + 2 {
		log, err := audit.Open(board.home, fmt.Sprint("a", i), "")
		testenv.Must(t, err)
		for step := range uint64(keptSteps + 10) {
			log.Record(audit.Event{Step: step, Kind: audit.Exec, Op: audit.OpStep, Target: strings.Repeat("長い\x1b[2J ", 20)})
			log.Record(audit.Event{Step: step, Kind: audit.File, Op: audit.OpWrite, Target: "a\nb"})
		}
		testenv.Must(t, log.Close())
	}
	s, snap := &screen{board: board}, board.look()
	snap.Questions = []questionView{{ID: "q1", What: strings.Repeat("long ", 500)}, {ID: "q2", What: "short"}}
	s.take(snap)
	return s
}

func TestTheViewIsBoundedAndFitsAnyTerminal(t *testing.T) {
	s := busyScreen(t)
	if v := s.snap.Sessions; len(v) != keptSessions || len(v[0].Steps) != keptSteps || len(v[0].Events) != keptEvents {
		t.Errorf("%d sessions, %d steps, %d events", len(v), len(v[0].Steps), len(v[0].Events))
	}
	for _, key := range []string{"", "down", "left", "v"} {
		s.key(key)
		for _, s.width = range []int{0, 1, 20, 80, 200} {
			for _, s.height = range []int{1, 2, 10, 24, 100} {
				content := s.View().Content
				lines := strings.Split(content, "\n")
				if len(lines) != s.height || strings.Contains(content, "\x1b") {
					t.Fatalf("%d by %d without colour:\n%q", s.width, s.height, content)
				}
				for _, line := range lines {
					if ansi.StringWidth(line) > s.width {
						t.Fatalf("wider than %d: %s", s.width, line)
					}
				}
			}
		}
	}
}

func TestAYesIsNotTakenForAQuestionThatJustAppeared(t *testing.T) {
	s := busyScreen(t)
	s.width, s.height = 80, 24
	if !strings.Contains(s.View().Content, "not all of it") {
		t.Error("a long request was cut without a word")
	}
	s.shown = time.Time{}
	if s.key("y") == nil {
		t.Error("a yes was ignored after the question had been read")
	}
	s.take(snapshot{Questions: s.snap.Questions[1:]})
	if s.shown.IsZero() {
		t.Error("the next question counts as read")
	}
	if s.shown = time.Now().Add(time.Hour); s.key("y") != nil || s.key("n") == nil {
		t.Error("too early for a yes, but never for a no")
	}
}
