package sandbox

import (
	"cmp"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/home"
	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/rootfs"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/policy"
)

// findWorkspace refuses the folders in which a sandbox would protect nothing.
func findWorkspace(dir, stateDir string) (root string, err error) {
	if dir == "" {
		root, err = state.Find(".")
	} else {
		root, err = state.Resolve(dir)
	}
	if err != nil {
		return "", err
	}
	what := ""
	switch {
	case hostexec.Within(rootfs.HostHome(), root):
		what = "it holds your home folder, with your keys and your shell's start-up files"
	case hostexec.Within(root, stateDir):
		what = "it is part of belay's own state"
	case rootfs.Reserved(root):
		what = "the system needs it"
	default:
		return root, nil
	}
	return "", hint.Errorf("change to a project's folder, or name one with -C", "%s cannot be the workspace: %s", root, what)
}

// outerPolicy returns the folder whose belay.yaml would apply but for a nested .git, which a sandbox can make.
func (s *Sandbox) outerPolicy() string {
	if s.config.Workspace != "" || s.config.Policy.File != "" {
		return ""
	}
	for dir, home := s.workspace.Root, rootfs.HostHome(); dir != home && dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Lstat(dir + "/belay.yaml"); err == nil {
			if dir == s.workspace.Root {
				break
			}
			return dir
		}
	}
	return ""
}

// private returns belay's own files on the host, which must not show inside.
func (s *Sandbox) private(p *policy.Policy) []string {
	paths := []string{s.stateDir}
	for _, path := range []string{p.Audit.Path, p.Filesystem.SoftDelete.TrashPath} {
		if path != "" {
			paths = append(paths, realPath(path))
		}
	}
	return paths
}

// closed returns the host paths that none of the policy's mounts may show.
func (s *Sandbox) closed(p *policy.Policy) []string { return append(s.private(p), s.workspace.Root) }

// kept returns what no writable mount may hold. A mount has no rules, and a cover in it could be renamed away.
func (s *Sandbox) kept(p *policy.Policy) []string {
	paths := s.closed(p)
	for _, file := range p.Files() {
		paths = append(paths, realPath(file))
	}
	if self, err := os.Executable(); err == nil && !hostexec.Within(self, s.workspace.Root) {
		paths = append(paths, self)
	}
	return paths
}

// realPath resolves the symlinks in as much of a path as exists.
func realPath(path string) string {
	real, err := hostexec.Real(path)
	if err != nil && path != filepath.Dir(path) {
		return filepath.Join(realPath(filepath.Dir(path)), filepath.Base(path))
	}
	return real
}

// planHost plans what of the host is visible whatever the policy says, and the private home.
func (s *Sandbox) planHost(p *policy.Policy) (*rootfs.Plan, error) {
	config := rootfs.Config{Workspace: s.workspace.Root, TmpSize: int64(p.Filesystem.TmpSize), Writable: s.writable}
	if command := s.config.Policy.Command; len(command) > 0 {
		config.Program = command[0]
	}
	var err error
	if config.Home, err = s.openHome(p.Filesystem.Home); err != nil {
		return nil, err
	}
	s.home = config.Home
	if s.config.Isolation == Minimal {
		if err := checkMinimal(p); err != nil {
			return nil, err
		}
		if config.Scratch, err = s.scratch("run"); err != nil {
			return nil, err
		}
	}
	return rootfs.New(config)
}

func (s *Sandbox) openHome(kind policy.Home) (string, error) {
	dir := home.OfWorkspace(s.workspace)
	if name, ok := kind.Shared(); ok {
		dir = home.Shared(s.stateDir, name)
	} else if kind == policy.HomeSession {
		return s.scratch("home")
	}
	held, err := home.Use(dir)
	if err == nil {
		s.later(held.Close)
	}
	return dir, err
}

// scratch makes a host folder that goes away with the session, or else when a later one needs scratch.
func (s *Sandbox) scratch(name string) (string, error) {
	dir := home.Scratch(s.stateDir, s.id+"-"+name)
	held, err := home.Use(dir)
	if err != nil {
		return "", err
	}
	s.later(func() error {
		_ = held.Close()
		for _, other := range home.Scratches(s.stateDir) {
			if _, err := home.Remove(other); other == dir && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, home.ErrInUse) && err != nil {
				return err
			}
		}
		return nil
	})
	return dir, nil
}

// environment is the host's, filtered, with what the mounts need, and last what the policy sets.
func environment(p *policy.Policy, planned []string, session string) []string {
	env := append(slices.Clone(planned), "BELAY_SESSION="+session)
	for _, name := range slices.Sorted(maps.Keys(p.Env.Set)) {
		env = append(env, name+"="+p.Env.Set[name])
	}
	defaults := []string{"PATH=" + cmp.Or(os.Getenv("PATH"), jail.SearchPath(nil)), "SHELL=" + rootfs.Shell()}
	return overlayEnv(overlayEnv(defaults, p.Environ(os.Environ())), env)
}

// overlayEnv returns base with each of upper's variables added or replaced.
func overlayEnv(base, upper []string) []string {
	env := slices.Clone(base)
	for _, variable := range upper {
		name, _, _ := strings.Cut(variable, "=")
		env = slices.DeleteFunc(env, func(v string) bool { return strings.HasPrefix(v, name) && strings.HasPrefix(v[len(name):], "=") })
		env = append(env, variable)
	}
	return env
}
