package policy

import (
	"errors"
	"fmt"
	"math/bits"
	"path/filepath"
	"slices"
	"strings"
)

// A pattern matches paths as lines of .gitignore do. It has one choice for each way to read its braces, and
// patterns are joined by appending them.
type pattern []choice

// A choice is a pattern with no braces.
type choice struct {
	needs   signature
	parts   []string // a glob for each name, or anyFolders
	skips   uint64   // a bit for each part that is anyFolders
	rule    int      // which of several joined patterns this came from
	dirOnly bool
	exact   bool // it does not cover what is beneath a match
	fold    bool // it ignores the case of ASCII letters
}

const (
	anyFolders = "**"
	maxParts   = 62 // each needs a bit
)

func compilePattern(text string) (p pattern, _ error) {
	if strings.HasPrefix(text, "!") {
		return nil, errors.New(`a pattern cannot start with "!": the first matching rule wins, so put a rule for the exception first`)
	}
	for strings.HasSuffix(text, " ") && !strings.HasSuffix(text, `\ `) {
		text = text[:len(text)-1]
	}
	texts, err := expandBraces(text)
	if err != nil {
		return nil, err
	}
	for _, text := range texts {
		text, dirOnly := strings.CutSuffix(text, "/")
		parts := strings.Split(text, "/")
		if len(parts) == 1 {
			parts = []string{anyFolders, text}
		} else if parts[0] == "" || parts[0] == "." {
			parts = parts[1:]
		}
		if last := len(parts) - 1; isAnyFolders(parts[last]) {
			parts[last] = "*" // what is in the folder, and not the folder
		}
		if slices.ContainsFunc(parts, func(part string) bool { return part == "" || part == "." || part == ".." }) {
			return nil, errors.New(`a pattern cannot hold an empty name, "." or ".."; write "**" for the whole workspace`)
		}
		c, err := newChoice(parts)
		if err != nil {
			return nil, err
		}
		c.dirOnly = dirOnly
		p = append(p, c)
	}
	return p, nil
}

func isAnyFolders(part string) bool { return len(part) > 1 && strings.Trim(part, "*") == "" }

func newChoice(parts []string) (c choice, _ error) {
	c.parts = make([]string, 0, len(parts))
	for _, part := range parts {
		if err := checkGlob(part); err != nil {
			return c, err
		}
		if n := len(c.parts); !isAnyFolders(part) {
			c.needs.addGlob(part)
			c.parts = append(c.parts, part)
		} else if n == 0 || c.parts[n-1] != anyFolders {
			c.parts, c.skips = append(c.parts, anyFolders), c.skips|1<<n
		}
	}
	if len(c.parts) > maxParts {
		return c, fmt.Errorf("a pattern cannot be more than %d folders deep", maxParts)
	}
	return c, nil
}

// patternOf joins checked patterns.
func patternOf(texts ...string) pattern {
	all := make(pattern, 0, len(texts))
	for i, text := range texts {
		for _, c := range checked(compilePattern(text)) {
			c.rule = i
			all = append(all, c)
		}
	}
	return all
}

// A signature has a bit for each pair of neighbouring bytes in a path. A pattern can match only a path that has
// all the pairs which it spells out, and that rules out nearly every pattern in a few instructions.
type signature [4]uint64

func (s *signature) add(a, b byte) {
	bit := (uint32(a|0x20)<<8 | uint32(b|0x20)) * 0x9e3779b1 >> 24
	s[bit>>6] |= 1 << (bit & 63)
}

func (s *signature) within(other *signature) bool {
	return s[0]&^other[0]|s[1]&^other[1]|s[2]&^other[2]|s[3]&^other[3] == 0
}

func (s *signature) addGlob(glob string) {
	last := byte('/')
	for i := range len(glob) {
		c := glob[i]
		if c == '[' || c == '\\' {
			return
		} else if c == '*' || c == '?' {
			c = 0
		} else if last != 0 {
			s.add(last, c)
		}
		last = c
	}
	if last != 0 {
		s.add(last, '/')
	}
}

// A subject is a path that is ready for matching.
type subject struct {
	path string
	dir  bool
	has  signature
}

func subjectOf(path string, dir bool) subject {
	if path == "." {
		path = ""
	}
	s, last := subject{path: path, dir: dir}, byte('/')
	for i := range len(path) {
		s.has.add(last, path[i])
		last = path[i]
	}
	s.has.add(last, '/')
	return s
}

// first returns the number of the first joined pattern that matches, or -1.
func (p pattern) first(s *subject) int {
	for p = p.skip(&s.has); len(p) > 0; p = p[1:].skip(&s.has) {
		if p[0].matches(s) {
			return p[0].rule
		}
	}
	return -1
}

// skip drops the leading choices that a signature rules out. Most of a decision's time goes here, so the loop
// calls nothing and stays in registers.
//
//go:noinline
func (p pattern) skip(has *signature) pattern {
	a, b, c, d := ^has[0], ^has[1], ^has[2], ^has[3]
	for i := range p {
		if n := &p[i].needs; n[0]&a|n[1]&b == 0 && n[2]&c|n[3]&d == 0 {
			return p[i:]
		}
	}
	return nil
}

func (p pattern) matches(s *subject) bool { return len(p) > 0 && p.first(s) >= 0 }

func (c *choice) matches(s *subject) bool {
	path := s.path
	if c.dirOnly && !s.dir {
		path = path[:max(strings.LastIndexByte(path, '/'), 0)]
	}
	return c.progress(path)>>len(c.parts) != 0
}

// progress returns a bit for each number of parts that can have been used up by the end of path. Following all
// of them at once needs no backtracking. Zero means that nothing at or beneath path matches.
func (c *choice) progress(path string) uint64 {
	done, at := uint64(1)<<len(c.parts), 1|c.skips&1<<1
	for path != "" && at != 0 {
		name := path
		if i := strings.IndexByte(path, '/'); i >= 0 {
			name, path = path[:i], path[i+1:]
		} else {
			path = ""
		}
		next := at & c.skips
		for rest := at &^ (c.skips | done); rest != 0; rest &= rest - 1 {
			if i := bits.TrailingZeros64(rest); matchGlob(c.parts[i], name, c.fold) {
				next |= 2 << i
			}
		}
		if at = next | next&c.skips<<1; at&done != 0 && !c.exact {
			return done
		}
	}
	return at
}

// sameBeneath reports whether p treats whatever is beneath one folder like its namesake beneath the other.
func (p pattern) sameBeneath(a, b string) bool {
	return !slices.ContainsFunc(p, func(c choice) bool { return c.progress(a) != c.progress(b) })
}

// reaches reports whether p may match something beneath a folder.
func (p pattern) reaches(dir string) bool {
	return slices.ContainsFunc(p, func(c choice) bool { return c.progress(dir) != 0 })
}

// paths stand for themselves and for what is beneath them. They start at the workspace root, and ignore case.
type paths []string

// pathsIn keeps those of the host's paths that lie below the workspace root.
func pathsIn(workspace string, onHost ...string) (inside paths) {
	for _, path := range onHost {
		if rel, ok := beneath(workspace, path); ok && rel != "." {
			inside = append(inside, rel)
		}
	}
	return inside
}

func (ps paths) hold(path string) bool {
	return slices.ContainsFunc(ps, func(dir string) bool { return withinFold(path, dir) })
}

// reach reports whether they hold something beneath a folder.
func (ps paths) reach(dir string) bool {
	return slices.ContainsFunc(ps, func(path string) bool { return withinFold(path, dir) || withinFold(dir, path) })
}

func withinFold(path, dir string) bool {
	n := len(dir)
	return (len(path) == n || len(path) > n && path[n] == '/') && strings.EqualFold(path[:n], dir)
}

// beneath returns path as seen from root, if it is root or lies in it.
func beneath(root, path string) (string, bool) {
	rest, err := filepath.Rel(root, path)
	return rest, root != "" && err == nil && filepath.IsLocal(rest)
}
