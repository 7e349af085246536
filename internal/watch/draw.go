package watch

import (
	"fmt"
	"slices"
	"strings"
	"time"

	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/text"
)

// Styles, as SGR parameters. They use the terminal's own palette, so they suit its theme.
const (
	bold    = "1"
	faint   = "2"
	inverse = "7"
	red     = "31"
	green   = "32"
	yellow  = "33"
	cyan    = "36"
)

func (s *screen) paint(style, str string) string {
	if !s.colour || style == "" {
		return str
	}
	return "\x1b[" + style + "m" + str + "\x1b[0m"
}

func (s *screen) View() tea.View {
	body, keys := s.overview, s.keys("↑↓", "step", "←→", "session", "d", "diff", "u", "undo", "q", "quit")
	if s.sheet != nil {
		body, keys = s.drawSheet, s.sheetKeys()
	}
	foot := []string{keys}
	switch {
	case s.message.err != nil:
		foot = append(s.wrap(" ", red, explain(s.message.err), 3), keys)
	case s.message.Title != "":
		foot = append(s.wrap(" ", green, s.message.Title, 3), keys)
	case s.snap.Problem != "":
		foot = append(s.wrap(" ", red, s.snap.Problem, 1), keys)
	}
	room := max(0, s.height-len(foot))
	lines := append(fill(body(room), room), foot...)
	for i := range lines {
		lines[i] = ansi.Truncate(lines[i], s.width, "…")
	}
	view := tea.NewView(strings.Join(lines, "\n"))
	view.AltScreen = true
	return view
}

// fill cuts or pads lines to a height.
func fill(lines []string, height int) []string {
	height = max(0, height)
	return append(lines, make([]string, height)...)[:height]
}

// wrap breaks text into at most limit lines, and says so if that leaves some out.
func (s *screen) wrap(margin, style, str string, limit int) []string {
	lines := strings.Split(ansi.Wrap(str, max(10, s.width-4), ""), "\n")
	if len(lines) > limit {
		lines = lines[:limit]
		lines[limit-1] += "…"
	}
	for i := range lines {
		lines[i] = margin + s.paint(style, lines[i])
	}
	return lines
}

// spread puts left and right at the two ends of a line.
func (s *screen) spread(left, right string) string {
	room := max(0, s.width-ansi.StringWidth(right)-2)
	left = ansi.Truncate(left, room, "…")
	return left + strings.Repeat(" ", room-ansi.StringWidth(left)+1) + right
}

func (s *screen) keys(pairs ...string) string {
	var line string
	for pair := range slices.Chunk(pairs, 2) {
		line += " " + s.paint(bold+";"+cyan, pair[0]) + " " + pair[1] + " "
	}
	return line
}

func (s *screen) rule(title string) string {
	return s.paint(faint, "─ ") + s.paint(bold, title) + " " + s.paint(faint, strings.Repeat("─", max(0, s.width-len(title)-3)))
}

func (s *screen) row(r audit.Row) string {
	style := faint
	switch r.Label {
	case audit.LabelDenied:
		style = red
	case audit.LabelAsked:
		style = yellow
	}
	return s.paint(style, fmt.Sprintf("%-8s", r.Label)) + " " + r.Text
}

func (s *screen) overview(height int) []string {
	lines := s.drawQuestion()
	session, at, step := s.selected()
	if lines = append(lines, s.rule("Sessions")); session.ID == "" {
		return append(lines, "", "  Nothing is running. Start a sandbox with `belay run` and it will appear here.")
	}
	shown := max(2, height/8)
	first := max(0, at-shown+1)
	for i, v := range s.snap.Sessions[first:min(first+shown, len(s.snap.Sessions))] {
		state := s.paint(faint, "ended  ")
		if v.Running {
			state = s.paint(green, "running")
		}
		place := s.paint(faint, ansi.TruncateLeft(v.Workspace, ansi.StringWidth(v.Workspace)-s.width/3, "…"))
		lines = append(lines, s.spread(s.cursor(first+i == at, fmt.Sprintf("%-8s", v.Label))+"  "+state+"  "+v.Command, place))
	}
	if more := len(s.snap.Sessions) - shown; more > 0 {
		lines = append(lines, s.paint(faint, fmt.Sprintf("   and %d more", more)))
	}

	room := (height - len(lines) - 2) * 3 / 5
	lines = append(lines, s.rule("Steps"))
	lines = append(lines, fill(s.drawSteps(session.Steps, step, room), room)...)
	lines = append(lines, s.rule("Events"))
	for _, e := range session.Events[:max(0, min(len(session.Events), height-len(lines)))] {
		lines = append(lines, "   "+s.paint(faint, e.Time)+"  "+s.row(e.Row))
	}
	return lines
}

func (s *screen) cursor(selected bool, label string) string {
	if selected {
		return " ▸ " + s.paint(bold+";"+cyan, label)
	}
	return "   " + label
}

// drawSteps lists the steps around the selected one, which alone shows its details.
func (s *screen) drawSteps(steps []stepView, selected, height int) []string {
	if len(steps) == 0 {
		return nil
	}
	details := steps[selected].Rows[:max(0, min(len(steps[selected].Rows), height-1))]
	var lines []string
	for i := max(0, selected-max(0, height-len(details)-1)); i < len(steps) && len(lines) < height; i++ {
		v := steps[i]
		var marks []string
		if v.Denials > 0 {
			marks = append(marks, s.paint(red, fmt.Sprintf("%d denied", v.Denials)))
		}
		if v.Changed {
			marks = append(marks, s.paint(green, "changed"))
		}
		if s.width < 120 {
			v.Outcome, _, _ = strings.Cut(v.Outcome, ",") // only the status
		}
		if v.Outcome != "" {
			marks = append(marks, s.paint(faint, v.Outcome))
		}
		lines = append(lines, s.spread(s.cursor(i == selected, fmt.Sprintf("%-4d", v.Number))+" "+s.paint(faint, v.Time)+"  "+v.Title, strings.Join(marks, " · ")))
		for j := 0; i == selected && j < len(details); j++ {
			lines = append(lines, "        "+s.row(details[j]))
		}
	}
	return lines
}

func (s *screen) drawQuestion() []string {
	at := s.questionAt()
	if at < 0 {
		return []string{s.spread(" "+s.paint(bold, "belay watch"), s.paint(faint, "no questions"))}
	}
	const longest = 4
	q, bar := s.snap.Questions[at], " "+s.paint(yellow, "┃")+" "
	title := "Allow this?"
	if len(s.snap.Questions) > 1 {
		title += fmt.Sprintf(" (%d of %d; tab for the next)", at+1, len(s.snap.Questions))
	}
	left := max(0, time.Until(q.Deadline)).Round(time.Second).String() + " left"
	lines := []string{s.spread(bar+s.paint(bold+";"+yellow, title), s.paint(yellow, left))}
	lines = append(lines, s.wrap(bar, bold, q.What, longest)...)
	if len(s.wrap("", "", q.What, longest+1)) > longest {
		lines = append(lines, bar+s.paint(red, "This is not all of it: press v to read the rest."))
	}
	lines = append(lines, s.wrap(bar, faint, q.Context, 2)...)
	keys := s.keys("y", "once", "s", "this session", "a", "always", "n", "no", "N", "no, and stop asking")[1:]
	if s.typing != nil {
		keys = "Code from your authenticator app: " + s.paint(inverse, (s.typing.Answer.Code + "______")[:6]) + " " + s.keys("esc", "cancel")
	}
	return append(lines, bar+keys)
}

func (s *screen) drawSheet(height int) []string {
	sheet := s.sheet
	var lines []string
	for _, line := range sheet.Lines {
		style := lineStyle(line)
		if len(line) >= s.width {
			line = ansi.Hardwrap(line, max(10, s.width-1), true)
		}
		for part := range strings.SplitSeq(line, "\n") {
			lines = append(lines, " "+s.paint(style, part))
		}
	}
	sheet.top = max(0, min(sheet.top, len(lines)-height+1))
	var waiting string
	if n := len(s.snap.Questions); n > 0 {
		waiting = s.paint(yellow, text.Count(n, "question")+" waiting")
	}
	return append([]string{s.spread(" "+s.paint(bold, sheet.Title), waiting)}, lines[min(sheet.top, len(lines)):]...)
}

func lineStyle(line string) string {
	for _, s := range [][2]string{{"diff ", bold}, {"+++ ", bold}, {"--- ", bold}, {"@@", cyan}, {"+", green}, {"-", red}, {"! ", yellow}} {
		if strings.HasPrefix(line, s[0]) {
			return s[1]
		}
	}
	return ""
}

func (s *screen) sheetKeys() string {
	switch {
	case s.sheet.undo == nil:
		return s.keys("↑↓", "scroll", "space", "page", "q", "back")
	case s.sheet.Conflicts:
		return s.keys("f", "undo anyway", "n", "cancel", "↑↓", "scroll")
	}
	return s.keys("y", "undo", "n", "cancel", "↑↓", "scroll")
}
