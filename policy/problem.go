package policy

import (
	"errors"
	"fmt"
	"strings"

	"github.com/belay-sandbox/belay/internal/text"
)

// A Problem is a mistake in a policy, or a warning about one. Cause and Fix are safe to print.
type Problem struct {
	Origin Origin
	Cause  string
	Fix    string
}

func problemf(at Origin, fix, format string, args ...any) Problem {
	return Problem{at, text.Safe(fmt.Sprintf(format, args...)), text.Safe(fix)}
}

// Error returns "file:line:column: cause".
func (p Problem) Error() string {
	place := text.Safe(p.Origin.String())
	if p.Origin.Column > 0 {
		place += fmt.Sprintf(":%d", p.Origin.Column)
	}
	return place + ": " + p.Cause
}

// Hint returns the fix.
func (p Problem) Hint() string { return p.Fix }

// Problems is the error of a policy that did not load: every mistake in it.
type Problems []Problem

// Error returns each problem on a line.
func (ps Problems) Error() string { return fmt.Sprint(errors.Join(ps.Unwrap()...)) }

// Unwrap returns the problems one by one.
func (ps Problems) Unwrap() []error {
	errs := make([]error, len(ps))
	for i, p := range ps {
		errs[i] = p
	}
	return errs
}

// choose returns the fix for a word that is not among the known ones.
func choose(word, plural string, known []string) string {
	list := known[0]
	if n := len(known) - 1; n > 0 {
		list = strings.Join(known[:n], ", ") + " and " + known[n]
	}
	if near := nearest(word, known); near != "" {
		return fmt.Sprintf("did you mean %q? The %s are %s.", near, plural, list)
	}
	return fmt.Sprintf("the %s are %s", plural, list)
}

// nearest returns the known word of which word may be a misspelling, or "".
func nearest(word string, known []string) string {
	if len(word) > 64 {
		return ""
	}
	word = strings.ToLower(word)
	best, least := "", 2+len(word)/5
	for _, k := range known {
		d := editDistance(word, k)
		if min(len(word), len(k)) >= 4 && (strings.HasPrefix(k, word) || strings.HasPrefix(word, k)) {
			d = min(d, 1)
		}
		if d < least {
			best, least = k, d
		}
	}
	return best
}

// editDistance counts insertions, deletions, replacements and swaps of neighbours.
func editDistance(a, b string) int {
	d := make([][]int, len(a)+1)
	for i := range d {
		d[i] = make([]int, len(b)+1)
		for j := range d[i] {
			if i == 0 || j == 0 {
				d[i][j] = i + j
				continue
			}
			d[i][j] = 1 + min(d[i-1][j], d[i][j-1], d[i-1][j-1])
			if a[i-1] == b[j-1] {
				d[i][j] = d[i-1][j-1]
			} else if i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1] {
				d[i][j] = min(d[i][j], d[i-2][j-2]+1)
			}
		}
	}
	return d[len(a)][len(b)]
}
