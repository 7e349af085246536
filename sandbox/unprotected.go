package sandbox

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/policy"
)

// planUnprotected returns the mounts that put the host's own folders over parts of the workspace. None may overlap
// a path in kept, which nothing would guard there.
func (s *Sandbox) planUnprotected(p *policy.Policy, kept []string) (mounts []jail.Mount, err error) {
	kind := jail.Writable
	if p.Filesystem.ReadOnly {
		kind = jail.ReadOnly
	}
	for _, folder := range p.Filesystem.Unprotected {
		source := filepath.Join(s.workspace.Root, folder)
		overlaps := func(path string) bool { return hostexec.Within(path, source) || hostexec.Within(source, path) }
		if i := slices.IndexFunc(kept, overlaps); i >= 0 {
			return nil, hint.Errorf("move one of them", "filesystem.unprotected: %s holds or lies in %s, which must stay protected", folder, kept[i])
		}
		if err := s.makeFolder(folder); err != nil {
			return nil, hint.Errorf("it must be a real folder, with no symlink on the way", "filesystem.unprotected: %s: %w", folder, err)
		}
		mounts = append(mounts, jail.Mount{Kind: kind, Source: source, Target: filepath.Join(s.mountAt, folder)})
	}
	return mounts, nil
}

// makeFolder makes what is missing of a path in the workspace, and has Close remove what then is still empty.
func (s *Sandbox) makeFolder(path string) error {
	root, err := os.Open(s.workspace.Root)
	if err != nil {
		return err
	}
	s.later(root.Close)
	in := func(parent string, do func(dir int) error) error {
		dir, err := journal.OpenBeneath(int(root.Fd()), parent, unix.O_PATH|unix.O_DIRECTORY)
		if err != nil {
			return err
		}
		defer unix.Close(dir)
		return do(dir)
	}
	above := "."
	for name := range strings.SplitSeq(path, "/") {
		parent := above
		if err := in(parent, func(dir int) error { return unix.Mkdirat(dir, name, 0o777) }); err == nil {
			s.later(func() error {
				_ = in(parent, func(dir int) error { return unix.Unlinkat(dir, name, unix.AT_REMOVEDIR) }) // it may be in use
				return nil
			})
		} else if !errors.Is(err, unix.EEXIST) {
			return err
		}
		above = filepath.Join(parent, name)
	}
	return in(above, func(int) error { return nil })
}
