package audit

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/internal/text"
)

// Row is a labelled line about a step or a session. Its text is safe to print.
type Row struct {
	Label string `json:"label"`
	Text  string `json:"text"`
}

// The labels that views set apart.
const (
	LabelDenied = "denied"
	LabelAsked  = "asked"
)

// What says what an event is about, in the words of `belay policy explain`: "read .env". It is safe to print.
func (e *Event) What() string {
	what := e.Op + " " + e.Target
	switch {
	case e.Op == OpRequest && e.Method != "":
		what = e.Method + " " + e.Target + e.Path
	case e.To != "":
		what += " to " + e.To
	}
	return text.Safe(strings.TrimSpace(what))
}

// Label sorts an event for a list of them.
func (e *Event) Label() string {
	switch {
	case e.Kind == Approval:
		return LabelAsked
	case e.Decision == Deny:
		return LabelDenied
	case e.Kind == Exec && e.Op == OpEnd:
		return "ended"
	case e.Kind == Exec && e.Op == OpRun:
		return "ran"
	case e.Kind == Exec:
		return "started"
	}
	return text.Safe(string(e.Kind))
}

// Describe is What, with how it went.
func (e *Event) Describe() string {
	var facts []string
	if e.Status != nil {
		facts = append(facts, "status "+strconv.Itoa(*e.Status))
	}
	if e.Milliseconds > 0 {
		facts = append(facts, duration(e.Milliseconds))
	}
	if e.Sent+e.Received > 0 {
		facts = append(facts, moved(e.Sent, e.Received))
	}
	if e.InputTokens+e.OutputTokens > 0 {
		facts = append(facts, text.Safe(e.Model)+": "+tokens{e.InputTokens, e.OutputTokens}.String())
	}
	if e.Times() > 1 {
		facts = append(facts, number(e.Times())+" times")
	}
	line := e.What()
	switch {
	case e.Kind == Session && (e.Op == OpReload || e.Op == OpLimit):
		return text.Safe(e.Reason)
	case e.Kind == Approval, e.Kind == Exec && e.Decision != Deny: // Label and the reason stand for the op
		line = text.Safe(e.Target)
	}
	if len(facts) > 0 {
		line += " (" + strings.Join(facts, ", ") + ")"
	}
	if e.Reason != "" && (e.Decision == Deny || e.Kind == Session || e.Kind == Approval || e.Kind == LLM || e.Kind == Exec && e.Op == OpEnd) {
		line += ": " + text.Safe(e.Reason)
	}
	return line
}

func (t tokens) String() string {
	return fmt.Sprintf("%s tokens in, %s out", number(t.Input), number(t.Output))
}

// Rows describes a tally, naming at most few things of each sort.
func (t *Tally) Rows(few int) []Row {
	var rows []Row
	for _, change := range []fate{created, changed, deleted} {
		total, paths := t.changes[change], t.paths(change, few)
		list := strings.Join(paths, ", ")
		if total > len(paths) {
			list += " and " + number(total-len(paths)) + " more"
		}
		if total > 0 {
			rows = append(rows, Row{change.String(), list})
		}
	}
	if t.moreFiles {
		rows = append(rows, Row{changed.String(), "more files than can be listed"})
	}
	if t.git {
		rows = append(rows, Row{changed.String(), "git's own files"})
	}
	if t.reads > 0 {
		rows = append(rows, Row{"read", count(t.reads, "time")})
	}
	hosts := slices.Sorted(maps.Keys(t.hosts))
	rows = some(rows, "reached", len(hosts), few, func(i int) string {
		return text.Safe(hosts[i]) + " (" + t.hosts[hosts[i]].String() + ")"
	})
	rows = t.modelRows(rows, few)
	for _, e := range t.notes[:min(few, len(t.notes))] {
		label := "note"
		if e.Kind == Approval {
			label = LabelAsked
		}
		rows = append(rows, Row{label, e.Describe()})
	}
	if more := len(t.notes) - few; more > 0 {
		rows = append(rows, Row{"note", "and " + number(more) + " more"})
	}
	return t.deniedRows(rows, few)
}

func (t *Tally) modelRows(rows []Row, few int) []Row {
	models := slices.Sorted(maps.Keys(t.models))
	return some(rows, "model", len(models), few, func(i int) string {
		return text.Safe(models[i]) + ": " + t.models[models[i]].String()
	})
}

func (t *Tally) deniedRows(rows []Row, few int) []Row {
	return some(rows, LabelDenied, len(t.refused), few, func(i int) string { return t.refused[i].Describe() })
}

// some appends a row for each of the first few of total things, and one that counts the rest.
func some(rows []Row, label string, total, few int, describe func(int) string) []Row {
	for i := range min(total, few) {
		rows = append(rows, Row{label, describe(i)})
	}
	if total > few {
		rows = append(rows, Row{label, "and " + number(total-few) + " more"})
	}
	return rows
}

func (t traffic) String() string {
	var facts []string
	if t.Connections > 0 {
		facts = append(facts, count(t.Connections, "connection"))
	}
	if t.Requests > 0 {
		facts = append(facts, count(t.Requests, "request"))
	}
	if t.Sent+t.Received > 0 {
		facts = append(facts, moved(t.Sent, t.Received))
	}
	return strings.Join(facts, ", ")
}

// summary is what `belay run` says at the end.
func (t *Tally) summary(session string, undo bool) string {
	const few = 5
	var rows []Row
	headline, detail := t.describeFiles()
	if detail != "" {
		rows = append(rows, Row{"files", detail})
	}
	if len(t.hosts) > 0 {
		var all traffic
		for _, h := range t.hosts {
			all = traffic{all.Connections + h.Connections, 0, all.Sent + h.Sent, all.Received + h.Received}
		}
		rows = append(rows, Row{"network", count(len(t.hosts), "host") + ": " + all.String()})
	}
	rows = t.deniedRows(t.modelRows(rows, few), few)
	for _, e := range t.notes {
		if row := (Row{"limit", e.Describe()}); e.Op == OpLimit && !slices.Contains(rows, row) {
			rows = append(rows, row)
		}
	}
	if t.end != nil && t.end.usage() != "" {
		rows = append(rows, Row{"used", t.end.usage()})
	}
	if t.Denials > 0 {
		if hint := t.refused[0].Hint; hint != "" && len(t.refused) == 1 {
			rows = append(rows, Row{"hint", text.Safe(hint)})
		} else {
			rows = append(rows, Row{"why", "belay log --denied --session " + session})
		}
	}
	if undo && t.ChangedFiles() {
		rows = append(rows, Row{"review", "belay diff --session " + session}, Row{"undo", "belay undo --session " + session})
	}

	var b strings.Builder
	fmt.Fprintf(&b, "belay: session %s: %s, %s\n", session, headline, count(t.Denials, "denial"))
	for _, row := range rows {
		fmt.Fprintf(&b, "  %-8s %s\n", row.Label, shorten(row.Text, 300))
	}
	return b.String()
}

// describeFiles counts the changed files, in all and by what became of them.
func (t *Tally) describeFiles() (headline, detail string) {
	var parts []string
	counts, total := t.fileCounts(), 0
	for _, change := range []fate{created, changed, deleted} {
		if n := counts[change]; n > 0 {
			parts, total = append(parts, number(n)+" "+change.String()), total+n
		}
	}
	if t.git {
		parts = append(parts, "changes in .git")
	}
	switch headline = count(total, "file") + " changed"; {
	case t.moreFiles:
		headline = "over " + headline
	case total == 0 && t.git:
		headline = "only git's own files changed"
	}
	return headline, strings.Join(parts, ", ")
}

// usage says what a session consumed, given its last event.
func (e *Event) usage() string {
	var facts []string
	if e.CPUMilliseconds > 0 {
		facts = append(facts, duration(e.CPUMilliseconds)+" of CPU in "+duration(e.Milliseconds))
	}
	if e.PeakMemory > 0 {
		facts = append(facts, text.Bytes(e.PeakMemory)+" peak memory")
	}
	if e.BytesRead+e.BytesWritten > 0 {
		facts = append(facts, text.Bytes(e.BytesRead)+" read", text.Bytes(e.BytesWritten)+" written")
	}
	return strings.Join(facts, ", ")
}

func moved(sent, received int64) string {
	return text.Bytes(sent) + " sent, " + text.Bytes(received) + " received"
}

func duration(ms float64) string {
	switch {
	case ms < 1:
		return "<1ms"
	case ms < 1000:
		return strconv.Itoa(int(ms)) + "ms"
	case ms < 60_000:
		return strconv.FormatFloat(ms/1000, 'f', 1, 64) + "s"
	}
	return (time.Duration(ms/1000) * time.Second).String()
}

// number writes n with commas between its thousands.
func number[N int | int64](n N) string {
	s := strconv.FormatInt(int64(n), 10)
	for i := len(s) - 3; i > 0 && s[i-1] != '-'; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return number(n) + " " + noun + "s"
}

// shorten cuts the middle out of a long line, which keeps the verdict at its end.
func shorten(s string, limit int) string {
	if len(s) <= limit {
		return s
	}
	return clip(s, limit*2/3) + strings.ToValidUTF8(s[len(s)-limit/3:], "")
}
