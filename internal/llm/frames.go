package llm

import (
	"bufio"
	"bytes"
	"errors"
	"slices"
)

// maxFrame bounds one event or one whole reply. A larger one passes in pieces, unread.
const maxFrame = 16 << 20

// A frame is a piece of a reply that holds at most one JSON document.
type frame struct {
	raw  []byte
	data []byte
	wrap func(data []byte) []byte // returns raw with other data
}

// A framer returns the next frame as soon as it is whole. With an error, it returns what was left.
type framer func() (frame, error)

// events splits server-sent events, whose lines end with LF or CRLF.
func events(r *bufio.Reader) framer {
	var oversized, midLine bool
	return func() (f frame, err error) {
		skip := oversized
		for blank := false; !blank && err == nil; {
			if oversized = len(f.raw) > maxFrame; oversized {
				return f, nil
			}
			var line []byte
			line, err = r.ReadSlice('\n')
			f.raw = append(f.raw, line...)
			blank = !midLine && (string(line) == "\n" || string(line) == "\r\n")
			if midLine = errors.Is(err, bufio.ErrBufferFull); midLine {
				err = nil
			}
		}
		if skip {
			return f, err
		}
		var before, after []byte
		for line := range bytes.Lines(f.raw) {
			if data, ok := bytes.CutPrefix(line, []byte("data:")); ok {
				f.data = append(f.data, data...)
			} else if f.data == nil {
				before = append(before, line...)
			} else {
				after = append(after, line...)
			}
		}
		f.wrap = func(data []byte) []byte {
			out := before
			for line := range bytes.Lines(data) {
				out = append(append(out, "data:"...), line...)
			}
			return append(out, after...)
		}
		return f, err
	}
}

// objects splits JSON after each outermost object. That suits one object, an array of them that arrives
// slowly (Gemini without alt=sse), and JSON Lines.
func objects(r *bufio.Reader) framer {
	var depth int
	var quoted, escaped bool
	return func() (f frame, err error) {
		for start := -1; len(f.raw) <= maxFrame; {
			c, err := r.ReadByte()
			if err != nil {
				return f, err
			}
			f.raw = append(f.raw, c)
			switch {
			case escaped:
				escaped = false
			case quoted:
				quoted, escaped = c != '"', c == '\\'
			case c == '"':
				quoted = true
			case c == '{':
				if depth++; depth == 1 {
					start = len(f.raw) - 1
				}
			case c == '}' && depth > 0:
				if depth--; depth > 0 {
					continue
				}
				if start >= 0 {
					before := f.raw[:start]
					f.data, f.wrap = f.raw[start:], func(data []byte) []byte { return slices.Concat(before, data) }
				}
				return f, nil
			}
		}
		return f, nil
	}
}
