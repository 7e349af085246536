package policy

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// globs match a whole text that has no folders: a program's name, an argument, a variable.
// They know *, ?, [a-z], {a,b} and the backslash, and work on bytes, as git does.
type globs []string

func compileGlobs(text string) (globs, error) {
	choices, err := expandBraces(text)
	for _, glob := range choices {
		err = cmp.Or(err, checkGlob(glob))
	}
	return choices, err
}

// globsOf joins checked globs.
func globsOf(texts ...string) (all globs) {
	for _, text := range texts {
		all = append(all, checked(compileGlobs(text))...)
	}
	return all
}

func (g globs) match(text string) bool {
	return slices.ContainsFunc(g, func(glob string) bool { return matchGlob(glob, text, false) })
}

const (
	maxChoices = 64
	maxGlob    = 4096
)

// expandBraces spells out {a,b}. Braces with no comma between them stand for themselves.
func expandBraces(text string) (done []string, _ error) {
	if len(text) > maxGlob {
		return nil, fmt.Errorf("a pattern cannot be longer than %d bytes", maxGlob)
	}
	for todo := []string{text}; len(todo) > 0; {
		text, todo = todo[0], todo[1:]
		marks := firstBraces(text)
		if marks == nil {
			done = append(done, text)
		}
		for i := 1; i < len(marks); i++ {
			todo = append(todo, text[:marks[0]]+text[marks[i-1]+1:marks[i]]+text[marks[len(marks)-1]+1:])
		}
		if len(done)+len(todo) > maxChoices {
			return nil, fmt.Errorf("the braces stand for more than %d patterns", maxChoices)
		}
	}
	return done, nil
}

// firstBraces returns the places of "{", each "," and "}" in the first list that closes.
func firstBraces(text string) []int {
	var open [][]int
	for i := 0; i < len(text); i++ {
		switch c, last := text[i], len(open)-1; {
		case c == '\\':
			i++
		case c == '[':
			_, width := matchClass(text[i:], 0)
			i += max(width-1, 0)
		case c == '{':
			open = append(open, []int{i})
		case c == ',' && last >= 0:
			open[last] = append(open[last], i)
		case c == '}' && last >= 0 && len(open[last]) > 1:
			return append(open[last], i)
		case c == '}' && last >= 0:
			open = open[:last]
		}
	}
	return nil
}

func checkGlob(glob string) error {
	for i := 0; i < len(glob); i++ {
		switch glob[i] {
		case '\\':
			if i++; i == len(glob) {
				return errors.New(`a backslash has nothing after it; write \\ for the character itself`)
			}
		case '[':
			_, width := matchClass(glob[i:], 0)
			if width == 0 {
				return errors.New(`a [ starts no valid set of characters; write \[ for the character itself`)
			}
			i += width - 1
		}
	}
	return nil
}

// matchGlob matches a checked glob, which with fold must be in lower case. It only ever goes back to the
// latest star, so it takes at most len(glob)*len(text) steps.
func matchGlob(glob, text string, fold bool) bool {
	g, star, resume := 0, -1, 0
	for t := 0; t < len(text); {
		c, ok, width := text[t], false, 1
		if fold && 'A' <= c && c <= 'Z' {
			c |= 0x20
		}
		if g < len(glob) {
			switch glob[g] {
			case '*':
				g++
				star, resume = g, t
				continue
			case '?':
				ok = true
			case '[':
				ok, width = matchClass(glob[g:], c)
			case '\\':
				ok, width = glob[g+1] == c, 2
			default:
				ok = glob[g] == c
			}
		}
		switch {
		case ok:
			g, t = g+width, t+1
		case star < 0:
			return false
		default:
			resume++
			g, t = star, resume
		}
	}
	for g < len(glob) && glob[g] == '*' {
		g++
	}
	return g == len(glob)
}

// matchClass matches c against the [set] that glob starts with. The set's width is 0 if it is malformed.
func matchClass(glob string, c byte) (ok bool, width int) {
	i, low := 1, -1
	negated := strings.HasPrefix(glob, "[!") || strings.HasPrefix(glob, "[^")
	if negated {
		i++
	}
	for first := i; i < len(glob); i++ {
		if glob[i] == ']' && i > first {
			return ok != negated, i + 1
		}
		if strings.HasPrefix(glob[i:], "[:") {
			if name, _, _ := strings.Cut(glob[i+2:], "]"); strings.HasSuffix(name, ":") {
				ranges := namedClass(name[:len(name)-1])
				if ranges == "" {
					return false, 0
				}
				for ; ranges != ""; ranges = ranges[2:] {
					ok = ok || ranges[0] <= c && c <= ranges[1]
				}
				i, low = i+len(name)+2, -1
				continue
			}
		}
		isRange := glob[i] == '-' && low >= 0 && i+1 < len(glob) && glob[i+1] != ']'
		if isRange {
			i++
		}
		if glob[i] == '\\' && i+1 < len(glob) {
			i++
		}
		if isRange {
			ok, low = ok || low <= int(c) && c <= glob[i], -1
		} else {
			ok, low = ok || c == glob[i], int(glob[i])
		}
	}
	return false, 0
}

// namedClass returns the first and last byte of each range in a class such as [:digit:].
func namedClass(name string) string {
	for _, class := range [...][2]string{
		{"alnum", "09AZaz"}, {"alpha", "AZaz"}, {"blank", "  \t\t"}, {"cntrl", "\x00\x1f\x7f\x7f"},
		{"digit", "09"}, {"graph", "!~"}, {"lower", "az"}, {"print", " ~"}, {"punct", "!/:@[`{~"},
		{"space", "  \t\n\r\r"}, {"upper", "AZ"}, {"xdigit", "09AFaf"},
	} {
		if class[0] == name {
			return class[1]
		}
	}
	return ""
}
