package llm

import (
	"encoding/json"
	"errors"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

const (
	maxValues = 1 << 20
	maxDepth  = 200
)

// A document is JSON text with an index of its values. It is edited in place, so the order of keys, duplicate
// keys and the spelling of all that is not edited reach the other side as they were.
type document struct {
	source string
	spans  []span         // every key and value, in order
	edits  map[int]string // JSON text, by index in spans
}

// A span is source[start:end]. The spans before next are inside it.
type span struct{ start, end, next int32 }

// A value is a place in a document. The zero value is one that is absent.
type value struct {
	doc *document
	i   int
}

// parse returns the root of a document.
func parse(data []byte) (value, error) {
	d := &document{source: string(data)}
	if !valid(d.source) {
		return value{}, errors.New("it is not JSON")
	}
	var open []int
	for s, i := d.source, 0; i < len(s); {
		start := i
		i++
		switch s[start] {
		case ' ', '\t', '\r', '\n', ',', ':':
			continue
		case '}', ']':
			last := &d.spans[open[len(open)-1]]
			last.end, last.next, open = int32(i), int32(len(d.spans)), open[:len(open)-1]
			continue
		case '{', '[':
			open = append(open, len(d.spans))
		case '"':
			for escaped := true; escaped; i++ {
				i += strings.IndexByte(s[i:], '"')
				escaped = (i-len(strings.TrimRight(s[:i], `\`)))%2 == 1
			}
		default:
			for i < len(s) && strings.IndexByte(" \t\r\n,]}", s[i]) < 0 {
				i++
			}
		}
		if len(d.spans) == maxValues || len(open) > maxDepth {
			return value{}, errors.New("its JSON has too many values or levels")
		}
		d.spans = append(d.spans, span{int32(start), int32(i), int32(len(d.spans) + 1)})
	}
	return value{d, 0}, nil
}

// valid is json.Valid, several times as fast on a request, which is nearly all strings: it checks those itself.
func valid(s string) bool {
	var emptied []byte
	for {
		before, rest, found := strings.Cut(s, `"`)
		if emptied = append(emptied, before...); !found {
			return json.Valid(emptied)
		}
		i := plainEnd(rest, 0)
		for ; i+1 < len(rest) && rest[i] == '\\'; i = plainEnd(rest, i+2) {
			if rest[i+1] == 'u' && i+6 <= len(rest) && strings.Trim(rest[i+2:i+6], "0123456789abcdefABCDEF") == "" {
				i += 4
			} else if strings.IndexByte(escapeLetters, rest[i+1]) < 0 {
				return false
			}
		}
		if i == len(rest) || rest[i] != '"' {
			return false
		}
		emptied, s = append(emptied, `""`...), rest[i+1:]
	}
}

// plainEnd returns the end of the bytes from s[i] on that stand for themselves in a JSON string.
func plainEnd(s string, i int) int {
	for i < len(s) && s[i] >= ' ' && s[i] != '"' && s[i] != '\\' {
		i++
	}
	return i
}

// raw returns v as it was written, or "" if it is absent.
func (v value) raw() string {
	if v.doc == nil {
		return ""
	}
	return v.doc.source[v.doc.spans[v.i].start:v.doc.spans[v.i].end]
}

func (v value) isString() bool { return strings.HasPrefix(v.raw(), `"`) }
func (v value) isObject() bool { return strings.HasPrefix(v.raw(), "{") }

// count returns v as a number of tokens, small enough that no sum of them overflows.
func (v value) count() int64 {
	n, _ := strconv.ParseUint(v.raw(), 10, 32)
	return int64(n)
}

// children yields an object's keys and values, or an array's values with absent keys.
func (v value) children() iter.Seq2[value, value] {
	return func(yield func(key, child value) bool) {
		if v.doc == nil {
			return
		}
		for i, spans := v.i+1, v.doc.spans; i < int(spans[v.i].next); i = int(spans[i].next) {
			var key value
			if v.isObject() {
				key = value{v.doc, i}
				i++
			}
			if !yield(key, value{v.doc, i}) {
				return
			}
		}
	}
}

// get returns the last member of an object that has one of the names, as the providers' parsers would.
func (v value) get(names ...string) (found value) {
	if v.isObject() {
		for key, child := range v.children() {
			if slices.Contains(names, key.text()) {
				found = child
			}
		}
	}
	return found
}

// text returns a string decoded, or "" for anything else.
func (v value) text() string {
	if !v.isString() {
		return ""
	}
	s := v.raw()
	s = s[1 : len(s)-1]
	i := strings.IndexByte(s, '\\')
	if i < 0 {
		return s
	}
	var out strings.Builder
	out.Grow(len(s))
	for ; i >= 0; i = strings.IndexByte(s, '\\') {
		out.WriteString(s[:i])
		if s[i+1] != 'u' {
			out.WriteByte(escapedBytes[strings.IndexByte(escapeLetters, s[i+1])])
			s = s[i+2:]
			continue
		}
		r := hexRune(s[i+2:])
		if s = s[i+6:]; utf16.IsSurrogate(r) && strings.HasPrefix(s, `\u`) {
			if pair := utf16.DecodeRune(r, hexRune(s[2:])); pair != utf8.RuneError {
				r, s = pair, s[6:]
			}
		}
		out.WriteRune(r)
	}
	out.WriteString(s)
	return out.String()
}

const escapeLetters, escapedBytes = `nt"\rbf/`, "\n\t\"\\\r\b\f/"

func hexRune(s string) rune {
	n, _ := strconv.ParseUint(s[:4], 16, 16)
	return rune(n)
}

// escape returns s as it is written between the quotes of a JSON string.
func escape(s string) string {
	out := make([]byte, 0, len(s)+len(s)/8)
	for {
		end := plainEnd(s, 0)
		if out = append(out, s[:end]...); end == len(s) {
			return string(out)
		}
		if c, i := s[end], strings.IndexByte(escapedBytes, s[end]); i >= 0 {
			out = append(out, '\\', escapeLetters[i])
		} else {
			out = append(out, '\\', 'u', '0', '0', '0'+c/16, "0123456789abcdef"[c%16])
		}
		s = s[end+1:]
	}
}

func quote(s string) string { return `"` + escape(s) + `"` }

// set replaces v with JSON text. No edit may lie inside another.
func (v value) set(raw string) {
	if v.doc.edits == nil {
		v.doc.edits = map[int]string{}
	}
	v.doc.edits[v.i] = raw
}

func (v value) edited() bool { return v.doc != nil && len(v.doc.edits) > 0 }

// render returns the whole of v's document, with its edits.
func (v value) render() []byte {
	d, done := v.doc, int32(0)
	out := make([]byte, 0, len(d.source))
	for _, i := range slices.Sorted(maps.Keys(d.edits)) {
		out = append(append(out, d.source[done:d.spans[i].start]...), d.edits[i]...)
		done = d.spans[i].end
	}
	return append(out, d.source[done:]...)
}
