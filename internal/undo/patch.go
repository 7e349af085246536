package undo

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/zlib"
	"crypto/sha1" //nolint:gosec // git's names for objects, not a signature
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/rogpeppe/go-internal/diff"

	"github.com/belay-sandbox/belay/internal/text"
)

// A blob is one side of a filePatch. It has no path if the file does not exist on that side.
type blob struct {
	path string
	mode uint32
	data []byte
}

type filePatch struct {
	old, new blob
	binary   bool
	hunks    string
}

// finish works out the hunks, and reports whether there is any difference.
func (f *filePatch) finish() bool {
	if bytes.Equal(f.old.data, f.new.data) {
		f.old.data, f.new.data = nil, nil
		return f.old.path != f.new.path || f.old.mode != f.new.mode
	}
	if f.binary = bytes.IndexByte(f.old.data, 0) >= 0 || bytes.IndexByte(f.new.data, 0) >= 0; !f.binary {
		_, f.hunks, _ = strings.Cut(string(diff.Diff("a", f.old.data, "b", f.new.data)), "+++ b\n")
		f.old.data, f.new.data = nil, nil
	}
	return true
}

const (
	bold  = "\x1b[1m"
	red   = "\x1b[31m"
	green = "\x1b[32m"
	cyan  = "\x1b[36m"
	plain = "\x1b[m"
)

// A Style says whom a patch is written for.
type Style int

// A patch for a person has no binary data, and no control characters but its own colours.
const (
	ForGit Style = iota
	ForPerson
	InColour
)

func (s Style) paint(colour, line string) string {
	if s != InColour || colour == "" || line == "" {
		return line
	}
	return colour + line + plain
}

// Write writes the patch in git's format.
func (p *Patch) Write(out io.Writer, style Style) error {
	w := bufio.NewWriter(out)
	for _, f := range p.files {
		head := func(format string, args ...any) { fmt.Fprintln(w, style.paint(bold, fmt.Sprintf(format, args...))) }
		a, b := quote("a/"+cmp.Or(f.old.path, f.new.path)), quote("b/"+cmp.Or(f.new.path, f.old.path))
		head("diff --git %s %s", a, b)
		switch {
		case f.old.path == "":
			head("new file mode %o", f.new.mode)
			a = "/dev/null"
		case f.new.path == "":
			head("deleted file mode %o", f.old.mode)
			b = "/dev/null"
		case f.old.mode != f.new.mode:
			head("old mode %o", f.old.mode)
			head("new mode %o", f.new.mode)
		}
		if f.isRename() {
			head("rename from %s", quote(f.old.path))
			head("rename to %s", quote(f.new.path))
		}
		switch {
		case f.binary && style != ForGit:
			fmt.Fprintf(w, "Binary files %s and %s differ\n", a, b)
		case f.binary:
			fmt.Fprintf(w, "index %x..%x\nGIT binary patch\n", f.old.objectName(), f.new.objectName())
			writeLiteral(w, f.new.data)
			writeLiteral(w, f.old.data)
		case f.hunks != "":
			head("--- %s", endName(a))
			head("+++ %s", endName(b))
			writeHunks(w, f.hunks, style)
		}
	}
	return w.Flush()
}

func (f *filePatch) isRename() bool {
	return f.old.path != "" && f.new.path != "" && f.old.path != f.new.path
}

func writeHunks(w *bufio.Writer, hunks string, style Style) {
	if style == ForGit {
		_, _ = w.WriteString(hunks)
		return
	}
	colours := map[byte]string{'+': green, '-': red, '@': cyan}
	for line := range strings.Lines(hunks) {
		var safe strings.Builder
		_, _ = io.WriteString(escaper{&safe}, strings.TrimSuffix(line, "\n"))
		fmt.Fprintln(w, style.paint(colours[line[0]], safe.String()))
	}
}

// quote writes a name as git does, in plain ASCII.
func quote(name string) string {
	var b strings.Builder
	for _, c := range []byte(name) {
		switch {
		case c == '"' || c == '\\':
			b.WriteString(`\` + string(rune(c)))
		case c < ' ' || c > '~':
			fmt.Fprintf(&b, `\%03o`, c)
		default:
			b.WriteByte(c)
		}
	}
	if b.Len() == len(name) {
		return name
	}
	return `"` + b.String() + `"`
}

// endName adds the tab that shows where a name with a space in it ends.
func endName(name string) string {
	if strings.Contains(name, " ") {
		return name + "\t"
	}
	return name
}

func (b *blob) objectName() [sha1.Size]byte {
	if b.path == "" {
		return [sha1.Size]byte{}
	}
	return sha1.Sum(append(fmt.Appendf(nil, "blob %d\x00", len(b.data)), b.data...)) //nolint:gosec // see the import
}

// writeLiteral writes data as a hunk of a binary patch: deflated, then in git's base 85, 52 bytes to a line.
func writeLiteral(w *bufio.Writer, data []byte) {
	const (
		lengths = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
		digits  = "0123456789" + lengths + "!#$%&()*+-;<=>?@^_`{|}~"
	)
	var packed bytes.Buffer
	z := zlib.NewWriter(&packed)
	_, _ = z.Write(data)
	_ = z.Close()
	fmt.Fprintf(w, "literal %d\n", len(data))
	for line := range slices.Chunk(packed.Bytes(), len(lengths)) {
		_ = w.WriteByte(lengths[len(line)-1])
		for group := range slices.Chunk(line, 4) {
			var padded [4]byte
			var out [5]byte
			copy(padded[:], group)
			for i, n := 4, binary.BigEndian.Uint32(padded[:]); i >= 0; i, n = i-1, n/85 {
				out[i] = digits[n%85]
			}
			_, _ = w.Write(out[:])
		}
		_ = w.WriteByte('\n')
	}
	_ = w.WriteByte('\n')
}

// A FileStat counts what a patch does to one file.
type FileStat struct {
	Path    string `json:"path"`
	From    string `json:"from,omitempty"`
	Change  string `json:"change"` // created, deleted, renamed or modified
	Added   int    `json:"added"`
	Deleted int    `json:"deleted"`
	Binary  bool   `json:"binary,omitempty"`
}

// Stats returns the counts of each file.
func (p *Patch) Stats() []FileStat {
	stats := make([]FileStat, len(p.files))
	for i, f := range p.files {
		s := FileStat{cmp.Or(f.new.path, f.old.path), "", "modified", strings.Count(f.hunks, "\n+"), strings.Count(f.hunks, "\n-"), f.binary}
		switch {
		case f.isRename():
			s.From, s.Change = f.old.path, "renamed"
		case f.old.path == "":
			s.Change = "created"
		case f.new.path == "":
			s.Change = "deleted"
		}
		stats[i] = s
	}
	return stats
}

// WriteStat writes a line for each file, and the totals.
func (p *Patch) WriteStat(out io.Writer, style Style) error {
	const barWidth = 40
	rows := p.Stats()
	width, most, added, deleted := 0, barWidth, 0, 0
	for i := range rows {
		r := &rows[i]
		if r.From != "" {
			r.Path = r.From + " => " + r.Path
		}
		r.Path = text.Safe(r.Path)
		width, most = max(width, min(len(r.Path), 60)), max(most, r.Added+r.Deleted)
		added, deleted = added+r.Added, deleted+r.Deleted
	}
	w := bufio.NewWriter(out)
	bar := func(colour, sign string, n int) string {
		return style.paint(colour, strings.Repeat(sign, (n*barWidth+most-1)/most))
	}
	for i, r := range rows {
		change := fmt.Sprintf("%4d %s%s", r.Added+r.Deleted, bar(green, "+", r.Added), bar(red, "-", r.Deleted))
		if f := p.files[i]; f.binary {
			change = fmt.Sprintf(" Bin %d -> %d bytes", len(f.old.data), len(f.new.data))
		}
		fmt.Fprintf(w, " %-*s | %s\n", width, r.Path, strings.TrimRight(change, " "))
	}
	fmt.Fprintf(w, " %s changed, %s(+), %s(-)\n", text.Count(len(rows), "file"), text.Count(added, "insertion"), text.Count(deleted, "deletion"))
	return w.Flush()
}

// ForTerminal returns a writer that passes text on to w with every control character escaped, but for newlines and tabs.
func ForTerminal(w io.Writer) io.Writer { return escaper{w} }

type escaper struct{ w io.Writer }

func (e escaper) Write(p []byte) (int, error) {
	var out []byte
	for rest := p; len(rest) > 0; {
		end := bytes.IndexAny(rest, "\n\t")
		if end < 0 {
			out = append(out, text.Safe(string(rest))...)
			break
		}
		out, rest = append(append(out, text.Safe(string(rest[:end]))...), rest[end]), rest[end+1:]
	}
	_, err := e.w.Write(out)
	return len(p), err
}
