package audit

import (
	"encoding/json"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// decode parses one line. encoding/json alone would take most of a second over a long session, so lines as
// a Log writes them go through a scanner that knows the common fields, and that gives up on anything else.
func decode(line []byte, e *Event) bool {
	if *e = (Event{}); utf8.Valid(line) && (&scanner{rest: string(line)}).event(e) {
		return true
	}
	*e = Event{}
	return json.Unmarshal(line, e) == nil
}

type scanner struct {
	rest   string
	failed bool
}

func (s *scanner) event(e *Event) bool {
	for more := s.skip('{'); more && !s.failed; more = s.skip(',') {
		key := s.text()
		if !s.skip(':') {
			return false
		}
		s.field(e, key)
	}
	return !s.failed && e.V != 0 && s.rest == "}\n"
}

func (s *scanner) field(e *Event, key string) {
	switch key {
	case "v":
		e.V = int(s.integer())
	case "time":
		var err error
		e.Time, err = time.Parse(time.RFC3339Nano, s.text())
		s.check(err)
	case "session":
		e.Session = s.text()
	case "step":
		e.Step = uint64(s.integer())
	case "kind":
		e.Kind = Kind(s.text())
	case "op":
		e.Op = s.text()
	case "target":
		e.Target = s.text()
	case "decision":
		e.Decision = Decision(s.text())
	case "rule":
		e.Rule = s.text()
	case "reason":
		e.Reason = s.text()
	case "hint":
		e.Hint = s.text()
	case "count":
		e.Count = int(s.integer())
	case "duration_ms":
		var err error
		e.Milliseconds, err = strconv.ParseFloat(s.number(), 64)
		s.check(err)
	case "to":
		e.To = s.text()
	case "args":
		e.Args = s.texts()
	case "dir":
		e.Dir = s.text()
	case "status":
		e.Status = new(int(s.integer()))
	case "address":
		e.Address = s.text()
	case "bytes_sent":
		e.Sent = s.integer()
	case "bytes_received":
		e.Received = s.integer()
	case "method":
		e.Method = s.text()
	case "path":
		e.Path = s.text()
	default:
		s.failed = true
	}
}

func (s *scanner) check(err error) { s.failed = s.failed || err != nil }

func (s *scanner) skip(c byte) bool {
	if s.rest == "" || s.rest[0] != c {
		return false
	}
	s.rest = s.rest[1:]
	return true
}

func (s *scanner) text() string {
	quoted, escaped := s.rest, false
	if s.skip('"') {
		for i := 1; i < len(quoted) && quoted[i] >= ' '; i++ {
			switch quoted[i] {
			case '\\':
				escaped = true
				i++
			case '"':
				if s.rest = quoted[i+1:]; !escaped {
					return quoted[1:i]
				}
				// Go reads JSON's escapes the same way, or refuses them (\/ and surrogates).
				text, err := strconv.Unquote(quoted[:i+1])
				s.check(err)
				return text
			}
		}
	}
	s.failed = true
	return ""
}

func (s *scanner) texts() []string {
	var texts []string
	for more := s.skip('['); more && !s.failed; more = s.skip(',') {
		texts = append(texts, s.text())
	}
	s.failed = s.failed || texts == nil || !s.skip(']')
	return texts
}

func (s *scanner) number() string {
	end := max(0, strings.IndexFunc(s.rest, func(r rune) bool { return (r < '0' || r > '9') && r != '.' }))
	number := s.rest[:end]
	s.rest = s.rest[end:]
	return number
}

func (s *scanner) integer() int64 {
	n, err := strconv.ParseInt(s.number(), 10, 64)
	s.check(err)
	return n
}
