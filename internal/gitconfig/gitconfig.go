// Package gitconfig reads git's configuration format as git does, without
// running git or following includes. It trusts nothing that it reads.
package gitconfig

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
)

// An Entry is one setting. Key is spelt as by `git config --list`: in lower
// case, except for the subsection. A key given with no value has the value "true".
type Entry struct{ Key, Value string }

// Parse returns the entries in order. With an error it returns those before it.
func Parse(data []byte) ([]Entry, error) {
	if bytes.IndexByte(data, 0) >= 0 {
		return nil, errors.New("it holds a NUL byte") // git would cut a key short there
	}
	s := scanner{text: strings.ReplaceAll(strings.TrimPrefix(string(data), "\ufeff"), "\r\n", "\n")}
	var entries []Entry
	for section := ""; s.at < len(s.text); {
		ok := true
		switch c := s.next(); {
		case isSpace(c):
		case c == '#' || c == ';':
			s.skipLine()
		case c == '[':
			section, ok = s.header()
		case isLetter(c):
			s.at--
			e := Entry{Key: section + s.name("")}
			if e.Value, ok = s.value(); ok {
				entries = append(entries, e)
			}
		default:
			ok = false
		}
		if !ok {
			return entries, fmt.Errorf("line %d is malformed", 1+strings.Count(s.text[:s.at-1], "\n"))
		}
	}
	return entries, nil
}

type scanner struct {
	text string
	at   int
}

// next returns a byte, and newlines after the last.
func (s *scanner) next() byte {
	if s.at == len(s.text) {
		return '\n'
	}
	s.at++
	return s.text[s.at-1]
}

func (s *scanner) skipLine() {
	for c := s.next(); c != '\n'; {
		c = s.next()
	}
}

// after returns the first byte that is not one of blanks.
func (s *scanner) after(blanks string) byte {
	for {
		if c := s.next(); strings.IndexByte(blanks, c) < 0 {
			return c
		}
	}
}

func (s *scanner) name(extra string) string {
	start := s.at
	for ; s.at < len(s.text); s.at++ {
		if c := s.text[s.at]; !isLetter(c) && (c < '0' || c > '9') && c != '-' && strings.IndexByte(extra, c) < 0 {
			break
		}
	}
	return strings.ToLower(s.text[start:s.at])
}

// header reads what follows a "[", and returns the start of the keys below it.
func (s *scanner) header() (string, bool) {
	name := s.name(".") + "."
	if c := s.next(); c == ']' {
		return name, name != "."
	} else if c == '\n' || !isSpace(c) || s.after(" \t\r") != '"' {
		return "", false
	}
	var sub []byte
	for c := s.next(); c != '"'; c = s.next() {
		if c == '\\' {
			c = s.next()
		}
		if c == '\n' {
			return "", false
		}
		sub = append(sub, c)
	}
	return name + string(sub) + ".", s.next() == ']'
}

// value reads what follows a key, to the end of its last line.
func (s *scanner) value() (string, bool) {
	if c := s.after(" \t"); c != '=' {
		return "true", c == '\n'
	}
	var value []byte
	kept, quoted := 0, false // kept leaves out trailing blanks
	for {
		switch c := s.next(); {
		case c == '\n':
			return string(value[:kept]), !quoted
		case !quoted && isSpace(c):
			if len(value) > 0 {
				value = append(value, c)
			}
			continue
		case !quoted && (c == '#' || c == ';'):
			s.skipLine()
			return string(value[:kept]), true
		case c == '"':
			quoted = !quoted
		case c != '\\':
			value = append(value, c)
		default:
			c = s.next()
			if i := strings.IndexByte(`tbn\"`, c); i >= 0 {
				value = append(value, "\t\b\n\\\""[i])
			} else if c != '\n' {
				return "", false
			}
		}
		kept = len(value)
	}
}

func isSpace(c byte) bool  { return c == ' ' || c == '\t' || c == '\n' || c == '\r' }
func isLetter(c byte) bool { return 'a' <= c|0x20 && c|0x20 <= 'z' }
