package sandbox

import (
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/policy"
)

// Isolation says how much of the sandbox to build. belay never chooses less than Full by itself.
type Isolation string

// The levels of isolation. The empty one is Full.
const (
	Full    Isolation = "full"
	Partial Isolation = "partial" // no FUSE: the workspace is bound directly
	Minimal Isolation = "minimal" // no namespaces either: only Landlock and seccomp
)

func (i Isolation) check() error {
	if i != "" && i != Full && i != Partial && i != Minimal {
		return hint.Errorf("the levels are full, partial and minimal", "unknown isolation %q", string(i))
	}
	return nil
}

func (i Isolation) hasFuse() bool { return i == "" || i == Full }

func (s *Sandbox) tellWhatIsLost(p *policy.Policy) {
	level := s.config.Isolation
	if level.hasFuse() {
		return
	}
	lost := []string{"file rules and both guards: the command can read .env and plant git hooks", "the trash, undo and the log of changed files"}
	if level == Minimal {
		lost = append(lost, "the protection of belay.yaml, which is still checked for trust",
			"hiding: the names, times and modes of the host's files can be seen, and those of your own changed",
			"a private process list and /tmp (TMPDIR is private)", "a private network: a server listens on the host's",
			"the capture of programs that ignore proxy variables")
		abi := jail.Landlock()
		for _, wall := range []struct {
			since int
			what  string
		}{
			{3, "the protection of files outside the workspace from truncation"},
			{4, "the allowlist, for programs that connect directly"},
			{6, "the protection of your other processes from signals"},
			{9, "the wall around the host's unix sockets"},
			{10, "the wall around UDP, and so around DNS"},
		} {
			if abi < wall.since {
				lost = append(lost, wall.what)
			}
		}
		if abi >= 4 && p.Network.Mode != policy.ModeOpen {
			lost = append(lost, "the allowlist, for direct connections to another host on the proxy's own port numbers")
		}
	}
	s.notice("with --isolation " + string(level) + " you lose:")
	for _, what := range lost {
		s.notice("  - " + what)
	}
}

// checkMinimal refuses the keys that only a mount namespace can honour.
func checkMinimal(p *policy.Policy) error {
	f := p.Filesystem
	for _, m := range f.Mounts {
		if m.Access == policy.AccessOverlay || m.Access == policy.AccessTmpfs {
			return errNeedsNamespaces("filesystem.mounts with access: " + string(m.Access))
		}
	}
	switch {
	case f.MountAt != "":
		return errNeedsNamespaces("filesystem.mount_at")
	case f.TmpSize != 0:
		return errNeedsNamespaces("filesystem.tmp_size")
	case p.Syscalls.NestedSandboxes:
		return errNeedsNamespaces("syscalls.nested_sandboxes")
	}
	return nil
}

func errNeedsNamespaces(what string) error {
	return hint.Errorf("do without it, or use more isolation", "%s needs namespaces, which --isolation minimal lacks", what)
}
