package fusefs

import (
	"io"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/policy"
)

// A few files, such as git's config, may be changed only in harmless ways. The host can read one at any
// moment, so every state that it passes through is judged, however the content gets there.

// judgesContent holds also for a file that has lost its name to the host, which may only have moved it.
func (c *call) judgesContent(n *node) bool {
	judged := func(e policy.Entry) bool { return c.policy.JudgesContent(e.Path) }
	return slices.ContainsFunc(c.entries(n), judged) && !c.isRemoved(n)
}

// judgeEdit judges the writing of data at offset or, with no data, making that the size. It needs node.change.
func (c *call) judgeEdit(h *handle, offset int64, data []byte) (worst error) {
	size := offset + int64(len(data))
	switch {
	case !c.judgesContent(h.node):
		return nil
	case !c.alone:
		return errNotAlone
	case size > policy.MaxJudged:
		return unix.EFBIG
	}
	current, err := readJudged(h.fd)
	if err != nil {
		return err
	}
	if data != nil {
		size = max(size, int64(len(current)))
	}
	after := make([]byte, size)
	copy(after, current)
	copy(after[offset:], data)
	for _, e := range c.entries(h.node) {
		// A file can be truncated and written again as it was, but what passed under one name proves nothing under another.
		before := current
		if e.Path == h.originalPath {
			before = h.original
		}
		if c.policy.JudgesContent(e.Path) {
			worst = stricter(worst, c.judgeContent(e.Path, before, after))
		}
	}
	return worst
}

// judgeArrival judges a file that is renamed onto a name.
func (c *call) judgeArrival(from, to *end) error {
	if !c.policy.JudgesContent(to.path) {
		return nil
	}
	if kindOf(&from.st) != unix.S_IFREG || from.st.Nlink != 1 {
		return c.unjudgeable("write", to.path)
	}
	after, err := from.content()
	if err != nil {
		return err
	}
	before, err := to.content()
	if err != nil {
		return err
	}
	return c.judgeContent(to.path, before, after)
}

// judgeCarried judges a file that gets a new path because a folder above it is renamed.
func (c *call) judgeCarried(from *end, to string) error {
	if !c.policy.JudgesContent(to) {
		return nil
	}
	judgedBefore := c.policy.JudgesContent(from.path)
	if kindOf(&from.st) != unix.S_IFREG || from.st.Nlink != 1 && !judgedBefore {
		return c.unjudgeable("create", to)
	}
	content, err := from.content()
	if err != nil {
		return err
	}
	if err := c.check(c.policy.CarriedContent(from.path, to, content), "create", to, ""); err != nil || judgedBefore {
		return err
	}
	return c.secureRoute(to, content)
}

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
	fd, err := journal.OpenBeneath(c.rootFD(), folder, unix.O_PATH|unix.O_DIRECTORY)
	if err == nil {
		unix.Close(fd)
	}
	if err != nil || c.Prefix != "" {
		return c.diversion("write", path)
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
func (c *call) mayDivert(e policy.Entry) error {
	if e.Link != "" && c.onRoute(e.Path) {
		return c.diversion("create", e.Path)
	}
	return nil
}

func (c *call) diversion(op, path string) error {
	return c.check(denial("guards.host_executed", "a .git file must lead git on the host through real folders only",
		"do it outside the sandbox, or add the .git file to filesystem.guards.host_executed.except"), op, path, "")
}

// unjudgeable refuses a file whose content could change other than through its one name.
func (c *call) unjudgeable(op, path string) error {
	return c.check(denial("guards.host_executed", "git on the host obeys this file, so it must be a plain file with no other name",
		"copy the file instead of linking it"), op, path, "")
}

// content is readJudged for a regular file, and nothing for anything else.
func (e *end) content() ([]byte, error) {
	if !e.exists || kindOf(&e.st) != unix.S_IFREG {
		return nil, nil
	}
	fd, err := e.open(unix.O_PATH, 0)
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
