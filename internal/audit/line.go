package audit

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf16"
	"unicode/utf8"
)

// encoding/json defines the format, but takes most of a second over a long session. So the commonest lines
// are written and read directly, and the tests compare the two ways.

// appendLine appends an event to b as one line.
func appendLine(b []byte, e *Event) []byte {
	if !plainChange(e) {
		b, _ = AppendJSON(b, e) // fails only on a duration that is not a number
		return b
	}
	b = strconv.AppendInt(append(b, `{"v":`...), int64(e.V), 10)
	b = e.Time.AppendFormat(append(b, `,"time":"`...), time.RFC3339Nano)
	b = append(append(b, `","session":"`...), e.Session...)
	b = strconv.AppendUint(append(b, `","step":`...), e.Step, 10)
	b = append(append(b, `,"kind":"file","op":"`...), e.Op...)
	b = append(append(b, `","target":"`...), e.Target...)
	return append(b, `","decision":"allow"}`+"\n"...)
}

// plainChange reports whether e is an allowed file event with no optional field and nothing to escape.
func plainChange(e *Event) bool {
	return e.Kind == File && e.Decision == Allow && e.Count == 0 && e.To+e.Rule+e.Reason+e.Hint == "" &&
		!strings.ContainsFunc(e.Session+e.Op+e.Target, func(r rune) bool { return r < ' ' || r > '~' || r == '"' || r == '\\' })
}

// AppendJSON appends a value to b as one line that is safe to print as it is.
func AppendJSON(b []byte, v any) ([]byte, error) {
	buffer := bytes.NewBuffer(b)
	encoder := json.NewEncoder(buffer)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(v)
	return append(buffer.Bytes()[:len(b)], escapeUnprintable(buffer.Bytes()[len(b):])...), err
}

// escapeUnprintable escapes what JSON lets through and a terminal would act on, such as C1 controls and
// bidirectional overrides.
func escapeUnprintable(line []byte) []byte {
	if !slices.ContainsFunc(line, func(c byte) bool { return c > '~' }) {
		return line
	}
	var out []byte
	for _, r := range string(line) {
		if r <= '~' || strconv.IsGraphic(r) {
			out = utf8.AppendRune(out, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	return out
}

// decode parses one line.
func decode(line []byte, e *Event) bool {
	if *e = (Event{}); utf8.Valid(line) && (&scanner{rest: string(line)}).event(e) {
		return true
	}
	*e = Event{}
	return json.Unmarshal(line, e) == nil
}

// scanner reads the common fields, in the order in which they are written. It gives up on anything else.
type scanner struct {
	rest   string
	failed bool
}

func (s *scanner) event(e *Event) bool {
	var err error
	e.V = int(s.integer(`{"v":`))
	e.Time, err = time.Parse(time.RFC3339Nano, s.text(`,"time":`))
	e.Session, e.Step = s.text(`,"session":`), uint64(s.integer(`,"step":`))
	e.Kind, e.Op, e.Target = Kind(s.text(`,"kind":`)), s.text(`,"op":`), s.text(`,"target":`)
	e.Decision = Decision(s.text(`,"decision":`))
	if s.rest != "}\n" {
		s.optional(e)
	}
	return err == nil && !s.failed && s.rest == "}\n"
}

func (s *scanner) optional(e *Event) {
	e.Rule, e.Reason, e.Hint = s.text(`,"rule":`), s.text(`,"reason":`), s.text(`,"hint":`)
	e.Count = int(s.integer(`,"count":`))
	if digits := s.number(`,"duration_ms":`); digits != "" {
		var err error
		e.Milliseconds, err = strconv.ParseFloat(digits, 64)
		s.check(err)
	}
	e.To = s.text(`,"to":`)
	if s.skip(`,"args":[`) {
		e.Args = append(make([]string, 0, 8), s.text(""))
		for s.skip(",") {
			e.Args = append(e.Args, s.text(""))
		}
		s.failed = s.failed || !s.skip("]")
	}
	e.Dir = s.text(`,"dir":`)
	if s.skip(`,"status":`) {
		e.Status = new(int(s.integer("")))
	}
	e.Address = s.text(`,"address":`)
	e.Sent, e.Received = s.integer(`,"bytes_sent":`), s.integer(`,"bytes_received":`)
	e.Method, e.Path = s.text(`,"method":`), s.text(`,"path":`)
}

func (s *scanner) check(err error) { s.failed = s.failed || err != nil }

func (s *scanner) skip(prefix string) (found bool) {
	s.rest, found = strings.CutPrefix(s.rest, prefix)
	return found
}

// text returns the string that follows key, or "" if key is not next.
func (s *scanner) text(key string) string {
	if !s.skip(key) {
		return ""
	}
	if inner, ok := strings.CutPrefix(s.rest, `"`); ok {
		if end := strings.IndexByte(inner, '"'); end >= 0 && strings.IndexByte(inner[:end], '\\') < 0 {
			s.rest = inner[end+1:]
			return inner[:end]
		}
	}
	// Go reads JSON's escapes the same way, or refuses them (\/ and surrogates).
	quoted, err := strconv.QuotedPrefix(s.rest)
	s.check(err)
	s.rest = s.rest[len(quoted):]
	text, _ := strconv.Unquote(quoted)
	return text
}

func (s *scanner) number(key string) string {
	if !s.skip(key) {
		return ""
	}
	end := max(0, strings.IndexFunc(s.rest, func(r rune) bool { return (r < '0' || r > '9') && r != '.' }))
	digits := s.rest[:end]
	s.rest, s.failed = s.rest[end:], s.failed || end == 0
	return digits
}

func (s *scanner) integer(key string) int64 {
	digits := s.number(key)
	if digits == "" {
		return 0
	}
	n, err := strconv.ParseInt(digits, 10, 64)
	s.check(err)
	return n
}
