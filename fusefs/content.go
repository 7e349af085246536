package fusefs

import (
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/policy"
)

// A few files, such as git's config, may be changed only in harmless ways. The host can read one at any
// moment, so every state that it passes through is judged, however the content gets there.

func (f *fileSystem) judgesContent(n *node) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	judged := func(path string) bool { return n.folder == nil && f.Gate.Policy().JudgesContent(f.public(path)) }
	for _, at := range n.names {
		if path, _ := f.pathOf(at); judged(path) {
			return true
		}
	}
	return len(n.names) == 0 && !n.removed && judged(n.former) // the host may only have moved it
}

// judgeEdit judges a change made in place. The file is first extended to size, or with cut also shortened to
// it, and then edit is applied. It needs node.change.
func (c *call) judgeEdit(h *handle, size int64, cut bool, edit func(content []byte)) error {
	if !c.judgesContent(h.node) {
		return nil
	}
	if size > policy.MaxJudged {
		return unix.EFBIG
	}
	current, err := readJudged(h.fd)
	if err != nil {
		return err
	}
	if !cut {
		size = max(size, int64(len(current)))
	}
	after := make([]byte, size)
	copy(after, current)
	edit(after)
	return c.eachEntry(h.node, func(e policy.Entry) error {
		if !c.policy.JudgesContent(e.Path) {
			return nil
		}
		// A file can be truncated and written again as it was, but what passed under one name proves nothing under another.
		if e.Path == h.originalPath {
			return c.judgeContent(e.Path, h.original, after)
		}
		return c.judgeContent(e.Path, current, after)
	})
}

// judgeContent judges a change of the file at a public path.
func (c *call) judgeContent(path string, before, after []byte) error {
	if err := c.check(c.policy.Content(path, before, after), "write", path, ""); err != nil {
		return err
	}
	return c.secureRoute(path, after)
}

// secureRoute checks that a .git file leads to its git folder past no symlink, and has mayDivert keep it so.
func (c *call) secureRoute(path string, content []byte) error {
	folder := c.policy.LeadsThrough(path, content)
	if folder == "" {
		return nil
	}
	fd, err := journal.OpenBeneath(c.root.folder.descriptor.fd, folder, unix.O_PATH|unix.O_DIRECTORY)
	if err == nil {
		unix.Close(fd)
	}
	if err != nil || c.Prefix != "" {
		return diversion("write", path)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for ; folder != "."; folder = filepath.Dir(folder) {
		c.routes[folder] = true
	}
	return nil
}

func (f *fileSystem) onRoute(path string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.routes[path]
}

// mayDivert refuses a symlink in place of a folder that a .git file leads through.
func (f *fileSystem) mayDivert(e policy.Entry) error {
	if e.Link != "" && f.onRoute(e.Path) {
		return diversion("create", e.Path)
	}
	return nil
}

func diversion(op, path string) error {
	return &refusal{op: op, target: path, decision: policy.Decision{
		Effect: policy.Deny,
		Rule:   "guards.host_executed",
		Reason: "a .git file must lead git on the host through real folders only",
		Hint:   "do it outside the sandbox, or add the .git file to filesystem.guards.host_executed.except",
	}}
}

// judgeArrival judges a file that is renamed onto a name.
func (c *call) judgeArrival(from, to *end) error {
	path := to.entry.Path
	if !c.policy.JudgesContent(path) {
		return nil
	}
	if !judgeable(&from.st) {
		return c.unjudgeable("write", to.Path)
	}
	after, err := readJudgedAt(from.Dir, from.Name)
	if err != nil {
		return err
	}
	var before []byte
	if to.exists && to.st.Mode&unix.S_IFMT == unix.S_IFREG {
		if before, err = readJudgedAt(to.Dir, to.Name); err != nil {
			return err
		}
	}
	return c.judgeContent(path, before, after)
}

// judgeCarried judges a file that gets a new public path because a folder above it is renamed.
func (c *call) judgeCarried(dir int, base string, st *unix.Statx_t, from, to string) error {
	if !c.policy.JudgesContent(to) {
		return nil
	}
	judgedBefore := c.policy.JudgesContent(from)
	if !judgeable(st) && (!judgedBefore || st.Mode&unix.S_IFMT != unix.S_IFREG) {
		return &refusal{decision: notPlain(), op: "create", target: to}
	}
	content, err := readJudgedAt(dir, base)
	if err != nil {
		return err
	}
	if err := c.check(c.policy.CarriedContent(from, to, content), "create", to, ""); err != nil || judgedBefore {
		return err
	}
	return c.secureRoute(to, content)
}

// judgeable reports whether a file's content can change only through its one name.
func judgeable(st *unix.Statx_t) bool { return st.Mode&unix.S_IFMT == unix.S_IFREG && st.Nlink == 1 }

func (c *call) unjudgeable(op, path string) error {
	return &refusal{decision: notPlain(), op: op, target: c.public(path)}
}

func notPlain() policy.Decision {
	return policy.Decision{
		Effect: policy.Deny,
		Rule:   "guards.host_executed",
		Reason: "git on the host obeys this file, so it must be a plain file with no other name",
		Hint:   "copy the file instead of linking it",
	}
}

func readJudgedAt(dir int, base string) ([]byte, error) {
	fd, err := openAt(dir, base, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	return readJudged(fd)
}

// readJudged reads a file to just past the size that the policy accepts. fd may be open only for writing.
func readJudged(fd int) ([]byte, error) {
	readable, err := reopen(fd, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(readable), "")
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, policy.MaxJudged+1))
}
