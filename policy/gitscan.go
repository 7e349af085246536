package policy

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/belay-sandbox/belay/internal/gitconfig"
	"github.com/belay-sandbox/belay/internal/hostexec"
)

// A repository is what the host_executed guard must learn from the disk, once, when a policy is loaded.
type repository struct {
	workspace string
	folder    string // the host path of the git folder that holds the config and the hooks
	outside   bool   // that folder is not in the workspace, as with a linked worktree
	obeyed    paths  // what git runs or includes, outside that folder
	husky     bool   // it keeps hooks in .husky
	visited   int
	err       error // the scan is incomplete
}

// scan looks at the workspace's repository. What cannot be read, git cannot obey either.
func (r *repository) scan(workspace string) {
	r.workspace = workspace
	own := filepath.Join(workspace, ".git")
	if target, ok := strings.CutPrefix(r.read(own), "gitdir: "); ok {
		own = r.resolve(workspace, target)
	}
	r.folder = r.resolve(own, r.read(own+"/commondir"))
	r.outside, r.husky = !hostexec.Within(r.folder, workspace), exists(workspace+"/.husky")
	xdg := cmp.Or(os.Getenv("XDG_CONFIG_HOME"), "~/.config")
	for _, config := range []string{xdg + "/git/config", "~/.gitconfig", r.folder + "/config", own + "/config.worktree"} {
		r.config(r.resolve(workspace, config))
	}
	r.hooks(r.folder + "/hooks")
}

func (r *repository) resolve(dir, path string) string {
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		return filepath.Join("/", os.Getenv("HOME"), rest)
	} else if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(dir, path)
}

func (r *repository) config(path string) {
	const maxIncludes = 64 // they may form a cycle
	if r.visited++; r.visited > maxIncludes {
		return
	}
	r.obey(path)
	entries, _ := gitconfig.Parse([]byte(r.read(path)))
	for _, e := range entries {
		if e.Key == "core.hookspath" {
			r.hooks(r.resolve(r.workspace, e.Value))
		} else if (globs{"include.path", "includeif.*.path"}).match(e.Key) {
			r.config(r.resolve(filepath.Dir(path), e.Value))
		}
	}
}

func (r *repository) hooks(dir string) {
	r.obey(dir)
	entries, err := os.ReadDir(dir)
	r.failed(err)
	for _, e := range entries {
		if e.Type() == os.ModeSymlink {
			r.obey(filepath.Join(dir, e.Name()))
		}
	}
}

// obey notes a path, its symlinks and where they lead, if they are in the workspace. None of them need exist yet.
func (r *repository) obey(path string) {
	for _, rel := range slices.Compact(pathsIn(r.workspace, append(linksTo(path), path)...)) {
		if gitRoleOf(rel) < gitConfig {
			r.obeyed = append(r.obeyed, rel)
		}
	}
}

// failed notes an error that git need not meet: a guard must not go because belay was short of descriptors.
func (r *repository) failed(err error) {
	switch errno, _ := errors.AsType[syscall.Errno](err); errno {
	case syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.EIO:
		r.err = fmt.Errorf("cannot find out which files git on the host obeys: %w", err)
	}
}

// read returns the start of a file without its last newline.
func (r *repository) read(path string) string {
	data, err := readRegular(path)
	r.failed(err)
	return strings.TrimRight(string(data), "\r\n")
}
