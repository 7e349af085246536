package watch

import (
	"slices"
	"strings"
	"time"

	tea "charm.land/bubbletea/v2"

	"github.com/belay-sandbox/belay/internal/approve"
	"github.com/belay-sandbox/belay/policy"
)

const (
	refreshEvery = 250 * time.Millisecond
	messageTime  = 15 * time.Second // an error stays until the next key

	// A question takes no yes until it has been on the screen this long. The key was meant for the one before.
	readingTime = 400 * time.Millisecond
)

// Terminal runs the terminal view until the user leaves it.
func Terminal(b *Board, colour bool) error {
	_, err := tea.NewProgram(&screen{board: b, colour: colour}).Run()
	return err
}

// screen is the state of the terminal view. The selection is kept by id, since the lists move under it.
type screen struct {
	board         *Board
	colour        bool
	width, height int

	snap     snapshot
	session  string
	step     uint64 // 0: the newest
	question string
	shown    time.Time // when that question came up
	message  result
	told     time.Time // when the message came up

	typing *order // a yes that waits for its code
	sheet  *sheet
}

// sheet is a report that covers the screen.
type sheet struct {
	report
	top  int
	undo *order // what a yes confirms
}

// result is how an order went.
type result struct {
	report
	err  error
	undo *order
}

func (s *screen) Init() tea.Cmd { return func() tea.Msg { return s.board.look() } }

func (s *screen) Update(msg tea.Msg) (tea.Model, tea.Cmd) {
	switch msg := msg.(type) {
	case tea.WindowSizeMsg:
		s.width, s.height = msg.Width, msg.Height
	case snapshot:
		return s, tea.Batch(s.take(msg), tea.Tick(refreshEvery, func(time.Time) tea.Msg { return s.board.look() }))
	case result:
		if s.message, s.told = msg, time.Now(); msg.err == nil && len(msg.Lines) > 0 {
			s.sheet, s.message = &sheet{report: msg.report, undo: msg.undo}, result{}
		}
	case tea.PasteMsg:
		if s.typing != nil {
			return s, s.typeCode(msg.Content)
		}
	case tea.KeyPressMsg:
		s.message, s.told = result{}, time.Now()
		switch key := msg.String(); {
		case key == "ctrl+c":
			return s, tea.Quit
		case key == "ctrl+z":
			return s, tea.Suspend
		case s.typing != nil:
			return s, s.typeCode(key)
		case s.sheet != nil:
			return s, s.sheetKey(key)
		default:
			return s, s.key(key)
		}
	}
	return s, nil
}

// take shows a new snapshot, and rings when the first question comes.
func (s *screen) take(snap snapshot) tea.Cmd {
	ring := len(s.snap.Questions) == 0 && len(snap.Questions) > 0
	if s.snap = snap; s.message.err == nil && time.Since(s.told) > messageTime {
		s.message = result{}
	}
	if s.questionAt() < 0 {
		s.typing = nil
		s.selectQuestion(0)
	}
	if ring {
		return tea.Raw("\a")
	}
	return nil
}

func (s *screen) questionAt() int {
	return slices.IndexFunc(s.snap.Questions, func(q questionView) bool { return q.ID == s.question })
}

func (s *screen) selectQuestion(i int) {
	if s.question = ""; len(s.snap.Questions) > 0 {
		s.question, s.shown = s.snap.Questions[i%len(s.snap.Questions)].ID, time.Now()
	}
}

// selected returns the session on show, its index, and the index of the selected step.
func (s *screen) selected() (session sessionView, at, step int) {
	if len(s.snap.Sessions) == 0 {
		return session, 0, 0
	}
	at = max(0, slices.IndexFunc(s.snap.Sessions, func(v sessionView) bool { return v.ID == s.session }))
	session = s.snap.Sessions[at]
	step = slices.IndexFunc(session.Steps, func(v stepView) bool { return v.Number == s.step && s.step > 0 })
	return session, at, max(0, step)
}

func (s *screen) key(key string) tea.Cmd {
	session, at, step := s.selected()
	switch key {
	case "q":
		return tea.Quit
	case "left", "h", "right", "l":
		if n := len(s.snap.Sessions); n > 0 {
			s.session, s.step = s.snap.Sessions[(at+n+direction(key))%n].ID, 0
		}
	case "up", "k", "down", "j":
		if step += direction(key); step < 0 {
			s.step = 0
		} else if step < len(session.Steps) {
			s.session, s.step = session.ID, session.Steps[step].Number
		}
	case "d", "enter", "u":
		if len(session.Steps) == 0 || !session.Steps[step].Changed {
			s.message.Title = "That step changed no files"
			return nil
		}
		o := order{Session: session.ID, Step: session.Steps[step].Number}
		if key == "u" {
			return carryOut(s.board.plan, o, &o)
		}
		return carryOut(s.board.diff, o, nil)
	default:
		return s.questionKey(key)
	}
	return nil
}

func direction(key string) int {
	if slices.Contains([]string{"left", "h", "up", "k", "pgup", "b"}, key) {
		return -1
	}
	return 1
}

func (s *screen) questionKey(key string) tea.Cmd {
	at := s.questionAt()
	if at < 0 {
		return nil
	}
	q := s.snap.Questions[at]
	scope, answers := map[string]approve.Scope{
		"y": approve.Once, "s": approve.Session, "a": approve.Always, "n": approve.Once, "N": approve.Session,
	}[key]
	o := order{Session: q.Session, Answer: approve.Answer{ID: q.ID, Allow: !strings.EqualFold(key, "n"), Scope: scope}}
	switch {
	case key == "tab":
		s.selectQuestion(at + 1)
	case key == "v":
		s.sheet = &sheet{report: report{Title: "Request " + q.ID, Lines: []string{q.What, "", q.Context}}}
	case !answers, o.Answer.Allow && time.Since(s.shown) < readingTime:
	case o.Answer.Allow && q.Factor == policy.FactorTOTP:
		s.typing = &o
	default:
		return carryOut(s.board.answer, o, nil)
	}
	return nil
}

func (s *screen) typeCode(input string) tea.Cmd {
	const digits = 6
	code := &s.typing.Answer.Code
	switch input = strings.Join(strings.Fields(input), ""); {
	case input == "esc":
		s.typing = nil
	case input == "backspace":
		*code = (*code)[:max(0, len(*code)-1)]
	case strings.Trim(input, "0123456789") == "":
		if *code += input; len(*code) >= digits {
			o := *s.typing
			s.typing = nil
			return carryOut(s.board.answer, o, nil)
		}
	}
	return nil
}

func (s *screen) sheetKey(key string) tea.Cmd {
	switch sheet := s.sheet; key {
	case "q", "esc", "n":
		s.sheet, s.shown = nil, time.Now()
	case "up", "k", "down", "j":
		sheet.top += direction(key)
	case "pgup", "b", "pgdown", "space":
		sheet.top += direction(key) * (s.height - 3)
	case "y", "f":
		if sheet.undo != nil && sheet.Conflicts == (key == "f") {
			sheet.undo.Force = sheet.Conflicts
			s.sheet, s.shown, s.message.Title = nil, time.Now(), "Undoing…"
			return carryOut(s.board.undo, *sheet.undo, nil)
		}
	}
	return nil
}

func carryOut(action func(order) (report, error), o order, thenUndo *order) tea.Cmd {
	return func() tea.Msg {
		r, err := action(o)
		return result{r, err, thenUndo}
	}
}
