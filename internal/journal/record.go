package journal

import (
	"hash/crc32"
	"path"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/text"
)

// header is the first line of every log. docs/undo.md describes what follows it.
const (
	headerPrefix = "belay journal "
	header       = headerPrefix + "1"
)

// checkFormat fails if a log starts with the header of another format.
func checkFormat(file, start string) error {
	first, _, _ := strings.Cut(start, "\n")
	if version, isHeader := strings.CutPrefix(first, headerPrefix); isHeader && first != header && version != "" && strings.Trim(version, "0123456789") == "" {
		return hint.Errorf("use the belay that wrote it, or a newer one", "%s has format %s, which this belay cannot read", text.Safe(file), version)
	}
	return nil
}

// An Op says what a record announces. Its State is the one before the change,
// except in After.
type Op string

// The operations of format 1.
const (
	Create  Op = "create"  // Path is new
	Link    Op = "link"    // Path is a new name of the file at To
	Remove  Op = "remove"  // Path is deleted
	Replace Op = "replace" // Path is deleted by the rename Ref
	Rename  Op = "rename"  // Path becomes To
	Swap    Op = "swap"    // Path and To change places
	Write   Op = "write"   // the content of Path changes
	Range   Op = "range"   // the bytes To ("offset+length") join the copy of the write Ref
	Attr    Op = "attr"    // the mode, owner or times of Path change
	Touch   Op = "touch"   // an entry of the folder Path changes, and so its time
	Restore Op = "restore" // Path comes back in this State, from the record Ref and as a link to To if those are set
	After   Op = "after"   // the change Ref left this State
	Void    Op = "void"    // the change Ref did not happen
	Resume  Op = "resume"  // this log continues the one numbered Ref
	Undo    Op = "undo"    // this step sets out to undo the steps listed in To
	Undone  Op = "undone"  // it has undone all that they did
	End     Op = "end"     // the log was closed, and its last change is certain
)

// Saved says what the trash got for a record.
type Saved string

// A regular file is saved whole, or as a sparse file that holds only the ranges
// which were overwritten. The record alone describes any other type.
const (
	Nothing Saved = ""
	Whole   Saved = "whole"
	Ranges  Saved = "ranges"
)

// An ID tells one inode from another that later got its number.
type ID struct {
	Inode uint64
	Birth int64
}

// State is the fingerprint of a file, and all that is needed to restore it apart
// from its content. Times are nanoseconds since 1970.
type State struct {
	ID
	Size, Mtime, Ctime    int64
	Mode, Links, UID, GID uint32
	Sum                   uint32 // CRC-32 of the content, or 0 where it was not free to compute
	Staged                uint32 // gitdir.Staged of a git index, or 0
	Target                string // of a symlink
}

// Type returns the S_IFMT bits, or 0 for the zero State.
func (s *State) Type() uint32 { return s.Mode & unix.S_IFMT }

// IsDir reports whether s describes a folder.
func (s *State) IsDir() bool { return s.Type() == unix.S_IFDIR }

// IsRegular reports whether s describes a regular file.
func (s *State) IsRegular() bool { return s.Type() == unix.S_IFREG }

// SameContent reports whether size and time say that nothing was written between s and t.
func (s *State) SameContent(t *State) bool { return s.Size == t.Size && s.Mtime == t.Mtime }

// A Record is one line of a log.
type Record struct {
	Seq, Step, Ref uint64
	Time           int64
	Op             Op
	Path, To       string
	Saved          Saved
	State          State

	Log     *Log // set by Load
	InTrash bool // set by Load: the trash still has what Saved announces
}

// copyName is the name in the trash of what r saved. It ends like the file's
// own, so that a person with ls can find it.
func (r *Record) copyName() string {
	kind := "-"
	if r.Saved == Ranges {
		kind = "-ranges-of-"
	}
	name := strconv.FormatUint(r.Seq, 10) + kind + path.Base(r.Path)
	return name[:min(len(name), unix.NAME_MAX)]
}

// Copy returns the absolute path of what r saved.
func (r *Record) Copy() string { return r.Log.Trash + "/" + r.copyName() }

// Span returns the bytes that a Range record names.
func (r *Record) Span() (offset, length int64) {
	a, b, _ := strings.Cut(r.To, "+")
	offset, _ = strconv.ParseInt(a, 10, 64)
	length, _ = strconv.ParseInt(b, 10, 64)
	return offset, length
}

// appendLine appends r as tab-separated columns, the last of them a checksum.
func (r *Record) appendLine(b []byte) []byte {
	start := len(b)
	b = append(strconv.AppendUint(b, r.Seq, 10), '\t')
	b = append(strconv.AppendInt(b, r.Time, 10), '\t')
	b = append(strconv.AppendUint(b, r.Step, 10), '\t')
	b = append(append(b, r.Op...), '\t')
	b = append(appendText(b, r.Path), '\t')
	b = append(appendText(b, r.To), '\t')
	b = append(strconv.AppendUint(b, r.Ref, 10), '\t')
	b = append(append(b, r.Saved...), '\t')
	if s := &r.State; s.Mode != 0 {
		b = strconv.AppendUint(b, uint64(s.Mode), 8)
		for _, n := range [...]int64{
			s.Size, s.Mtime, s.Ctime, int64(s.Inode), s.Birth,
			int64(s.Links), int64(s.UID), int64(s.GID), int64(s.Sum), int64(s.Staged),
		} {
			b = strconv.AppendInt(append(b, ' '), n, 10)
		}
	}
	b = appendText(append(b, '\t'), r.State.Target)
	sum := crc32.ChecksumIEEE(b[start:])
	return append(strconv.AppendUint(append(b, '\t'), uint64(sum), 16), '\n')
}

// appendText quotes s only if it must, which keeps the logs fit for grep.
func appendText(b []byte, s string) []byte {
	for i := range len(s) {
		if c := s[i]; c < ' ' || c > '~' || c == '"' {
			return strconv.AppendQuote(b, s)
		}
	}
	return append(b, s...)
}

// parse fills r from a line without its newline, and reports whether that is undamaged.
func (r *Record) parse(line string) bool {
	end := strings.LastIndexByte(line, '\t')
	sum, err := strconv.ParseUint(line[end+1:], 16, 32)
	if end < 0 || err != nil || uint32(sum) != crc32.ChecksumIEEE(unsafe.Slice(unsafe.StringData(line), end)) {
		return false
	}
	c := columns{rest: line[:end+1]}
	r.Seq, r.Time, r.Step = uint64(c.number(10)), c.number(10), uint64(c.number(10))
	r.Op, r.Path, r.To = Op(c.text()), c.text(), c.text()
	r.Ref, r.Saved = uint64(c.number(10)), Saved(c.text())
	s := &r.State
	if rest, empty := strings.CutPrefix(c.rest, "\t"); empty {
		c.rest = rest
	} else {
		s.Mode, s.Size, s.Mtime, s.Ctime = uint32(c.number(8)), c.number(10), c.number(10), c.number(10)
		s.Inode, s.Birth = uint64(c.number(10)), c.number(10)
		s.Links, s.UID, s.GID = uint32(c.number(10)), uint32(c.number(10)), uint32(c.number(10))
		s.Sum, s.Staged = uint32(c.number(10)), uint32(c.number(10))
	}
	s.Target = c.text()
	return !c.bad && c.rest == "" && staysInside(r.Path) && staysInside(r.To)
}

// staysInside reports whether p is empty, or a clean path that does not leave its root.
func staysInside(p string) bool {
	if p == "" || p[0] != '/' && p[0] != '.' && p[len(p)-1] != '/' && !strings.Contains(p, "/.") && !strings.Contains(p, "//") {
		return true // most paths, at a fraction of the cost
	}
	return p[0] != '/' && p != ".." && !strings.HasPrefix(p, "../") && path.Clean(p) == p
}

// columns consumes a line from the left. It takes a third of the time of
// strings.Split and strconv, which a listing of 100,000 entries would notice.
type columns struct {
	rest string
	bad  bool
}

func (c *columns) number(base int64) (n int64) {
	digits, negative := strings.CutPrefix(c.rest, "-")
	i := 0
	for ; i < len(digits) && digits[i]-'0' < byte(base); i++ {
		n = n*base + int64(digits[i]-'0')
	}
	if i == 0 || i == len(digits) || digits[i] != ' ' && digits[i] != '\t' {
		c.bad = true
		return 0
	}
	c.rest = digits[i+1:]
	if negative {
		return -n
	}
	return n
}

func (c *columns) text() string {
	s, rest, ok := strings.Cut(c.rest, "\t")
	c.rest = rest
	if ok && strings.HasPrefix(s, `"`) {
		var err error
		s, err = strconv.Unquote(s)
		ok = err == nil
	}
	c.bad = c.bad || !ok
	return s
}
