// Package dlp finds private data in text, and swaps it for markers or for tokens that can be swapped back.
// The text comes from the sandbox and is not trusted. The detectors go by shape, so they stop accidents:
// a program that encodes its data first gets past them.
package dlp

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// credentialKind is the kind of a match that holds the real value of one of the session's credentials.
const credentialKind = "credential"

// minSecret is the length below which a credential's value would be found in ordinary text.
const minSecret = 8

// Match is a piece of private data at text[Start:End].
type Match struct {
	Start, End int
	Kind       string
}

// Pattern is a detector of the user's own.
type Pattern struct {
	Name  string
	Regex *regexp.Regexp
}

// Scanner finds private data. It is safe for concurrent use.
type Scanner struct {
	detectors []detector
	patterns  []Pattern
	secrets   []string
}

// A detector appends what it finds in s, in time linear in s.
type detector func(found []Match, s string) []Match

// NewScanner returns a scanner for the named built-in detectors, the patterns, and the literal secrets.
func NewScanner(detect []string, patterns []Pattern, secrets []string) (*Scanner, error) {
	sc := &Scanner{patterns: patterns}
	var numbers numberKinds
	for _, name := range detect {
		switch name {
		case "api_key":
			sc.detectors = append(sc.detectors, apiKeys())
		case "private_key":
			sc.detectors = append(sc.detectors, privateKeys)
		case "email":
			sc.detectors = append(sc.detectors, emails)
		case "phone":
			numbers.phone = true
		case "credit_card":
			numbers.card = true
		case "ssn":
			numbers.ssn = true
		default:
			return nil, fmt.Errorf("there is no detector called %q", name)
		}
	}
	if numbers != (numberKinds{}) {
		sc.detectors = append(sc.detectors, numbers.detector())
	}
	for _, secret := range secrets {
		if len(secret) >= minSecret {
			sc.secrets = append(sc.secrets, secret)
		}
	}
	return sc, nil
}

// HoldsCredential reports whether s contains one of the literal secrets.
func (sc *Scanner) HoldsCredential(s string) bool {
	return slices.ContainsFunc(sc.secrets, func(secret string) bool { return strings.Contains(s, secret) })
}

// Find returns the matches in s, in order. Matches that overlap become one, so that no part of either is left.
func (sc *Scanner) Find(s string) []Match { return sc.find(nil, s) }

// find is Find with matches that are known already.
func (sc *Scanner) find(found []Match, s string) []Match {
	for _, p := range sc.patterns {
		for _, at := range p.Regex.FindAllStringIndex(s, -1) {
			if at[0] < at[1] {
				found = append(found, Match{at[0], at[1], p.Name})
			}
		}
	}
	for _, detect := range sc.detectors {
		found = detect(found, s)
	}
	for _, secret := range sc.secrets {
		found = findLiteral(found, s, 0, credentialKind, secret)
	}
	slices.SortStableFunc(found, func(a, b Match) int { return cmp.Compare(a.Start, b.Start) })
	merged := found[:0]
	for _, m := range found {
		if len(merged) == 0 || m.Start >= merged[len(merged)-1].End {
			merged = append(merged, m)
			continue
		}
		last := &merged[len(merged)-1]
		last.End = max(last.End, m.End)
		if m.Kind == credentialKind { // or the credential could be restored as part of something else
			last.Kind = credentialKind
		}
	}
	return merged
}

func findLiteral(found []Match, s string, from int, kind, value string) []Match {
	for i := index(s, value, from); i >= 0; i = index(s, value, i+len(value)) {
		found = append(found, Match{i, i + len(value), kind})
	}
	return found
}

// Replace returns s with each match swapped for what with returns.
func Replace(s string, matches []Match, with func(kind, value string) string) string {
	var out strings.Builder
	out.Grow(len(s))
	done := 0
	for _, m := range matches {
		out.WriteString(s[done:m.Start])
		out.WriteString(with(m.Kind, s[m.Start:m.End]))
		done = m.End
	}
	out.WriteString(s[done:])
	return out.String()
}

// Redact returns the marker that stands for a value which is gone for good.
func Redact(kind, _ string) string { return "[REDACTED:" + kind + "]" }

// index is strings.Index from an offset.
func index(s, sub string, from int) int {
	if i := strings.Index(s[from:], sub); i >= 0 {
		return from + i
	}
	return -1
}

// at returns s[i], or 0 beyond either end.
func at(s string, i int) byte {
	if i < 0 || i >= len(s) {
		return 0
	}
	return s[i]
}

// span returns the end of the run of bytes from i on that are in a class.
func span(s string, i int, in func(byte) bool) int {
	for i < len(s) && in(s[i]) {
		i++
	}
	return i
}

// A byteSet has a bit for each byte in it.
type byteSet [4]uint64

func setOf(in func(byte) bool) (set byteSet) {
	for c := range byte(128) {
		if in(c) {
			set.add(c)
		}
	}
	return set
}

func (set *byteSet) add(c byte) { set[c/64] |= 1 << (c % 64) }

func (set *byteSet) has(c byte) bool { return set[c/64]>>(c%64)&1 != 0 }

// nextRun returns the first run of at least length bytes of the set in s[from:], or an empty one.
// It looks at the far end of each window first, and so skips most text unread.
func (set *byteSet) nextRun(s string, from, length int) (start, end int) {
	for start = from; start+length <= len(s); {
		i := start + length - 1
		for i >= start && set.has(s[i]) {
			i--
		}
		if i < start {
			for end = start + length; end < len(s) && set.has(s[end]); end++ {
			}
			return start, end
		}
		start = i + 1
	}
	return len(s), len(s)
}

// isEscape reports whether s[i] is the letter of a \n, \r or \t. Agents read source code and JSON files,
// where these part words as white space does.
func isEscape(s string, i int) bool {
	c := at(s, i)
	return at(s, i-1) == '\\' && (c == 'n' || c == 'r' || c == 't')
}

// startsWord reports whether no letter or digit comes right before s[i].
func startsWord(s string, i int) bool { return !isAlnum(at(s, i-1)) || isEscape(s, i-1) }

func isDigit(c byte) bool  { return c-'0' < 10 }
func isUpper(c byte) bool  { return c-'A' < 26 }
func isLower(c byte) bool  { return c-'a' < 26 }
func isLetter(c byte) bool { return isLower(c | 0x20) }
func isAlnum(c byte) bool  { return isLetter(c) || isDigit(c) }
func isWord(c byte) bool   { return isAlnum(c) || c == '_' }
func isKey(c byte) bool    { return isWord(c) || c == '-' }
func isDotted(c byte) bool { return isKey(c) || c == '.' }
func isBase64(c byte) bool { return isAlnum(c) || c == '+' || c == '/' || c == '=' }
