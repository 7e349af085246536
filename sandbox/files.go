package sandbox

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"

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
}

// closed returns the host folders that only the workspace's own mounts may show.
func (f *files) closed(s *Sandbox) hostexec.Writable {
	return hostexec.Writable{s.workspace.Root, s.stateDir}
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
	if !s.config.Isolation.hasFuse() {
		return s.bindWorkspace(p)
	}
	if keep := p.Filesystem.SoftDelete; keep.Enabled {
		s.files.journal = journal.Open(s.workspace, journal.Config{
			Session: s.id, TrashPath: keep.TrashPath, Keep: keep.Keep, MaxSize: int64(keep.MaxSize), Notice: s.notice,
			Keeps: func(path string, dir bool) bool { return s.gate.Policy().Keeps(path, dir) },
		})
	}
	mount, err := s.serveFolder(p, s.workspace.Root, s.mountAt, "")
	return []jail.Mount{mount}, err
}

// serveFolder plans a FUSE mount of a host folder, which the policy knows as prefix.
func (s *Sandbox) serveFolder(p *policy.Policy, root, target, prefix string) (jail.Mount, error) {
	config := fusefs.Config{
		Root: root, Prefix: prefix, Gate: s.gate, AllIDs: s.jail.MapsAllIDs(), Hide: s.private(p),
		Step: s.commands.OfProcess, Proc: s.jail.Proc, OnRead: s.limits.Read, OnWrite: s.limits.Write,
		Touch: func(path string) {
			if s.files.built.Load() {
				_ = s.jail.Touch(filepath.Join(target, path), fusefs.TouchTime()) // it may be gone again
			}
		},
	}
	if s.files.journal != nil {
		var err error
		if config.Journal, err = s.files.journal.Recorder(root); err != nil {
			return jail.Mount{}, err
		}
		config.Hide = append(config.Hide, config.Journal.Trash())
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
func (s *Sandbox) bindWorkspace(p *policy.Policy) ([]jail.Mount, error) {
	root := s.workspace.Root
	mounts := []jail.Mount{{Kind: jail.Writable, Source: root, Target: s.mountAt}}
	if p.Filesystem.Workspace == policy.AccessRO || p.Filesystem.ReadOnly {
		mounts[0].Kind = jail.ReadOnly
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
	return mounts, nil
}

// ready is called once the sandbox is built.
func (f *files) ready(*Sandbox) { f.built.Store(true) }

func (f *files) reload() {
	for _, server := range f.servers {
		server.Reload()
	}
}

func (f *files) close() error {
	for _, server := range f.servers {
		server.Close()
	}
	if f.journal == nil {
		return nil
	}
	return f.journal.Close()
}
