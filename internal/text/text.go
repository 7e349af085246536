// Package text formats values for people. It trusts none of its input: names and arguments come from the
// sandbox, and must not be able to move the cursor, retitle the terminal or reorder a line.
package text

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Safe returns s on one line, with whatever is not printable written as a Go escape.
func Safe(s string) string {
	if utf8.ValidString(s) && !strings.ContainsFunc(s, func(r rune) bool { return (r < ' ' || r > '~') && !strconv.IsGraphic(r) }) {
		return s
	}
	var b strings.Builder
	for len(s) > 0 {
		r, n := utf8.DecodeRuneInString(s)
		if strconv.IsGraphic(r) && (r != utf8.RuneError || n > 1) {
			b.WriteString(s[:n])
		} else {
			q := strconv.QuoteToASCII(s[:n])
			b.WriteString(q[1 : len(q)-1])
		}
		s = s[n:]
	}
	return b.String()
}

// Quote returns s as one shell word, for a command that the user may paste.
func Quote(s string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%"
	switch {
	case s != "" && strings.Trim(s, plain) == "":
		return s
	case Safe(s) == s:
		return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
	}
	// \047 rather than \', so that a shell without $'...' still sees one quoted word.
	return "$'" + Safe(strings.ReplaceAll(strings.ReplaceAll(s, `\`, `\\`), "'", `\047`)) + "'"
}

// Command returns argv as a shell would take it.
func Command(argv []string) string {
	words := make([]string, len(argv))
	for i, a := range argv {
		words[i] = Quote(a)
	}
	return strings.Join(words, " ")
}

// Bytes returns a size in binary units: "512 B", "1.5 MiB".
func Bytes(n int64) string {
	if n < 1024 {
		return strconv.FormatInt(n, 10) + " B"
	}
	size, unit := float64(n)/1024, 0
	for ; size >= 1024; unit++ {
		size /= 1024
	}
	return strings.TrimSuffix(strconv.FormatFloat(size, 'f', 1, 64), ".0") + " " + "KMGTPE"[unit:unit+1] + "iB"
}

// Count returns "1 file" or "3 files", for a noun with a regular plural.
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}
