package sandbox

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/belay-sandbox/belay/fusefs"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/rootfs"
	"github.com/belay-sandbox/belay/policy"
)

// files is the workspace, as the sandbox has it.
type files struct {
	real    bool             // not a scratch folder
	journal *journal.Journal // nil without soft delete
	servers []*fusefs.Server
	built   atomic.Bool
	warmUp  *time.Timer
}

// planWorkspace returns the mounts that make up the workspace.
func (s *Sandbox) planWorkspace(p *policy.Policy) ([]jail.Mount, error) {
	s.mountAt = cmp.Or(p.Filesystem.MountAt, s.workspace.Root)
	if p.Filesystem.MountAt != "" && (rootfs.Reserved(s.mountAt) || hostexec.Within(rootfs.HostHome(), s.mountAt)) {
		return nil, hint.Errorf("choose a new name, such as /workspace", "filesystem.mount_at: the sandbox needs %s for itself", s.mountAt)
	}
	if p.Filesystem.Workspace == policy.AccessNone {
		dir, err := s.scratch("work")
		if s.config.Isolation == Minimal {
			s.mountAt = dir
		}
		return []jail.Mount{{Kind: jail.Writable, Source: dir, Target: s.mountAt}}, err
	}
	s.files.real = true
	s.finishUndo()
	git := s.findGitFolder()
	worktrees := git.linked()
	s.later(func() error {
		s.warnOfStrays(git, worktrees)
		return nil
	})
	if !s.config.Isolation.hasFuse() {
		return s.bindWorkspace(p, git)
	}
	if keep := p.Filesystem.SoftDelete; keep.Enabled {
		s.files.journal = journal.Open(s.workspace, journal.Config{
			Session: s.id, TrashPath: keep.TrashPath, Keep: keep.Keep, MaxSize: int64(keep.MaxSize), Notice: s.notice,
			Keeps: func(path string, dir bool) bool { return s.gate.Policy().Keeps(path, dir) },
		})
		go s.pruneTrash()
	}
	return s.serveWorkspace(p, git)
}

func (s *Sandbox) serveWorkspace(p *policy.Policy, git gitFolder) ([]jail.Mount, error) {
	root := s.workspace.Root
	config := fusefs.Config{Root: root, Hide: s.private(p), Freeze: git.frozen(root)}
	kept := append(s.private(p), root+"/.belay-trash")
	for _, file := range p.Files() {
		kept = append(kept, realPath(file))
	}
	unprotected, err := s.planUnprotected(p, kept)
	if err != nil {
		return nil, err
	}
	for _, m := range unprotected {
		config.Pin = append(config.Pin, m.Source)
	}
	mount, err := s.serveFolder(config, s.mountAt)
	mounts := slices.Concat([]jail.Mount{mount}, unprotected, s.standIns(git, p))
	if err != nil || !git.outside(root) {
		return mounts, err
	}
	// The worktrees of a bare repository may lie inside it.
	config.Root, config.Prefix, config.Pin = git.path, ".git", []string{root}
	for _, folder := range git.linked() {
		if tree := realPath(filepath.Dir(worktreeFile(folder))); folder != git.own && isElsewhere(folder, root) {
			config.Hide = append(config.Hide, tree)
		}
	}
	if s.mountAt != root {
		config.Hide = append(config.Hide, root)
	}
	mount, err = s.serveFolder(config, git.target)
	return append(mounts, mount), err
}

// serveFolder completes config, and plans its mount.
func (s *Sandbox) serveFolder(config fusefs.Config, target string) (jail.Mount, error) {
	config.Gate, config.AllIDs, config.Proc = s.gate, s.jail.MapsAllIDs(), s.jail.Proc
	config.Step, config.OnRead, config.OnWrite = s.commands.StepOfProcess, s.limits.Read, s.limits.Write
	config.Touch = func(path string) {
		if s.files.built.Load() {
			_ = s.jail.Touch(target, path, fusefs.TouchTime()) // it may be gone again
		}
	}
	if s.files.journal != nil {
		var err error
		if config.Journal, err = s.files.journal.Recorder(config.Root); err != nil {
			return jail.Mount{}, err
		}
		config.Hide = append(slices.Clip(config.Hide), config.Journal.Trash())
	}
	return jail.Mount{Kind: jail.Fuse, Target: target, Serve: func(fd int) error {
		server, err := fusefs.Serve(fd, config)
		if err != nil {
			return fmt.Errorf("serving the workspace: %w", err)
		}
		s.files.servers = append(s.files.servers, server)
		return nil
	}}, nil
}

// bindWorkspace shows the workspace without FUSE. All that can be kept of the policy is whether it is writable.
func (s *Sandbox) bindWorkspace(p *policy.Policy, git gitFolder) ([]jail.Mount, error) {
	root := s.workspace.Root
	mounts := []jail.Mount{{Kind: jail.Writable, Source: root, Target: s.mountAt}}
	if p.Filesystem.Workspace == policy.AccessRO || p.Filesystem.ReadOnly {
		mounts[0].Kind = jail.ReadOnly
	}
	if git.outside(root) {
		mounts = append(mounts, git.bind(mounts[0].Kind)...)
	}
	if hostexec.Within(s.stateDir, root) {
		return nil, hint.Errorf("set XDG_STATE_HOME to a folder outside it", "only the full sandbox can hide belay's state, which is in the workspace")
	}
	if s.config.Isolation == Minimal {
		return mounts, nil
	}
	mounts = append(mounts, rootfs.Hide(mounts, append(s.private(p), root+"/.belay-trash")...)...)
	for _, file := range slices.Compact(slices.Sorted(slices.Values(append(p.Files(), root+"/belay.yaml")))) {
		if info, err := os.Lstat(file); err == nil && info.Mode().IsRegular() && hostexec.Within(file, root) {
			mounts = append(mounts, jail.Mount{Kind: jail.ReadOnly, Source: file, Target: s.mountAt + strings.TrimPrefix(file, root)})
		}
	}
	return append(mounts, s.standIns(git, p)...), nil
}

// The warm-up fills the kernel's cache of names while the agent is still starting. It begins late enough not to
// delay the start, and stops before its memory counts, whatever the repository's size.
const (
	warmDelay   = 20 * time.Millisecond
	warmEntries = 15_000
	warmTime    = 2 * time.Second
)

// ready is called once the sandbox is built.
func (f *files) ready(s *Sandbox) {
	f.built.Store(true)
	if len(f.servers) > 0 {
		f.warmUp = time.AfterFunc(warmDelay, s.warm)
	}
}

func (s *Sandbox) warm() {
	if s.jail.Warm(s.mountAt, warmEntries, warmTime) != nil {
		return // it only saves time
	}
	// An idle sandbox would keep the garbage for minutes. A large program that embeds belay is spared the collection.
	var memory runtime.MemStats
	if runtime.ReadMemStats(&memory); memory.HeapAlloc < 32<<20 {
		debug.FreeOSMemory()
	}
}

func (f *files) reload() {
	for _, server := range f.servers {
		server.Reload()
	}
}

func (f *files) close() error {
	if f.warmUp != nil {
		f.warmUp.Stop()
	}
	for _, server := range f.servers {
		server.Close()
	}
	if f.journal == nil {
		return nil
	}
	return f.journal.Close()
}
