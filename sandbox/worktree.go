package sandbox

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/gitconfig"
	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/policy"
)

// A gitFolder holds the objects, config and hooks of the workspace's repository. For a linked worktree or a
// submodule it lies outside the workspace.
type gitFolder struct {
	path   string // on the host, free of symlinks
	target string // where git looks for it inside
	own    string // the part with the workspace's HEAD and index: path itself, or one of path/worktrees
}

// findGitFolder returns the zero value if the workspace has none that may be shown. The .git file is workspace
// content and could name any folder on the host, so that folder must name the workspace in return.
func (s *Sandbox) findGitFolder() gitFolder {
	root := s.workspace.Root
	pointer, ok := strings.CutPrefix(readLine(root+"/.git"), "gitdir: ")
	if !ok {
		return gitFolder{root + "/.git", s.mountAt + "/.git", root + "/.git"}
	}
	own := realPath(from(root, pointer))
	g := gitFolder{own, from(s.mountAt, pointer), own}
	var pointsBack bool
	if common := readLine(own + "/commondir"); common != "" {
		g.path, g.target = filepath.Dir(filepath.Dir(own)), filepath.Dir(filepath.Dir(g.target))
		pointsBack = filepath.Base(filepath.Dir(own)) == "worktrees" && realPath(from(own, common)) == g.path &&
			realPath(worktreeFile(own)) == root+"/.git"
	} else {
		entries, _ := gitconfig.Parse([]byte(readLine(own + "/config"))) // what git cannot read points nowhere
		pointsBack = slices.ContainsFunc(entries, func(e gitconfig.Entry) bool {
			return e.Key == "core.worktree" && realPath(from(own, e.Value)) == root
		})
	}
	switch {
	case hostexec.Within(g.path, root):
		return g
	case s.writable.Holds(own): // it could be forged, and is inside already if it is meant to be
	case !pointsBack || readLine(g.path+"/HEAD") == "":
		s.notice("git will not work inside: .git leads to " + own + ", which is not known to belong to this workspace " +
			"(after moving a worktree, run git worktree repair)")
	case s.mountAt != root && !filepath.IsAbs(pointer):
		s.notice("git will not work inside: .git holds a relative path, which filesystem.mount_at breaks")
	default:
		return g
	}
	return gitFolder{}
}

// outside reports whether the folder needs a mount of its own.
func (g gitFolder) outside(root string) bool { return g.path != "" && !hostexec.Within(g.path, root) }

// linked returns the folders that describe the repository's linked worktrees.
func (g gitFolder) linked() (folders []string) {
	if g.path == "" {
		return nil
	}
	entries, _ := os.ReadDir(g.path + "/worktrees") // most repositories have none
	for _, e := range entries {
		folders = append(folders, g.path+"/worktrees/"+e.Name())
	}
	return folders
}

// frozen returns the index and HEAD of each worktree whose files are not in the sandbox. git would take those files
// for deleted, and commit -a would record that. With them come the files by which the next session knows the worktree.
func (g gitFolder) frozen(root string) (files []string) {
	if g.path == "" {
		return nil
	}
	for _, folder := range append(g.linked(), g.path) {
		if folder != g.own && (folder == g.path || isElsewhere(folder, root)) {
			files = append(files, folder+"/index", folder+"/index.lock", folder+"/HEAD", folder+"/gitdir", folder+"/commondir")
		}
	}
	return files
}

// bind shows the folder without FUSE, where single files cannot be frozen. A linked worktree then gets only what a
// commit of its own needs as kind, and the rest read-only.
func (g gitFolder) bind(kind jail.Kind) []jail.Mount {
	if g.own == g.path {
		return []jail.Mount{{Kind: kind, Source: g.path, Target: g.target}}
	}
	mounts := []jail.Mount{{Kind: jail.ReadOnly, Source: g.path, Target: g.target}}
	for _, part := range []string{"/objects", "/refs", "/reftable", "/logs", "/lfs", strings.TrimPrefix(g.own, g.path)} {
		if info, err := os.Lstat(g.path + part); err == nil && info.IsDir() {
			mounts = append(mounts, jail.Mount{Kind: kind, Source: g.path + part, Target: g.target + part})
		}
	}
	return mounts
}

// isElsewhere reports whether a linked worktree really exists, outside the workspace.
func isElsewhere(folder, root string) bool {
	file := worktreeFile(folder)
	pointer, ok := strings.CutPrefix(readLine(file), "gitdir: ")
	return ok && !hostexec.Within(realPath(file), root) && realPath(from(filepath.Dir(file), pointer)) == folder
}

// warnOfStrays tells of the worktrees that are new since before and have no files on the host, because they were
// made in the sandbox's own home or /tmp.
func (s *Sandbox) warnOfStrays(g gitFolder, before []string) {
	for _, folder := range g.linked() {
		if slices.Contains(before, folder) {
			continue
		}
		if file := worktreeFile(folder); readLine(file) == "" && !hostexec.Within(file, s.mountAt) && !hostexec.Within(file, folder) {
			s.notice("the git worktree " + filepath.Dir(file) + " was made outside the workspace, so the host lacks its files and undo " +
				"does not cover them (its commits are safe: run git worktree prune, and make worktrees inside the workspace)")
		}
	}
}

// standIns puts an empty file where each absent worktree has its .git, since git gc and git worktree prune
// delete what they know of a worktree that seems to be gone.
func (s *Sandbox) standIns(g gitFolder, p *policy.Policy) (mounts []jail.Mount) {
	for _, folder := range g.linked() {
		file := worktreeFile(folder)
		absent := isElsewhere(folder, s.workspace.Root) || folder == g.own && s.mountAt != s.workspace.Root
		shown := hostexec.Within(file, g.target) || hostexec.Within(file, s.mountAt) ||
			folder != g.own && s.writable.Holds(realPath(file)) ||
			slices.ContainsFunc(p.Filesystem.Mounts, func(m policy.Mount) bool { return hostexec.Within(file, m.Path) })
		if absent && !shown {
			mounts = append(mounts, jail.Mount{Kind: jail.File, Target: file, Optional: true})
		}
	}
	return mounts
}

// worktreeFile returns the .git file of the linked worktree that folder describes.
func worktreeFile(folder string) string { return from(folder, readLine(folder+"/gitdir")) }

func from(dir, path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(dir, path)
}

// readLine returns a small regular file without its last newline, and nothing for anything else.
func readLine(path string) string {
	if info, err := os.Lstat(path); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return ""
	}
	defer file.Close()
	data, _ := io.ReadAll(io.LimitReader(file, policy.MaxJudged))
	return strings.TrimRight(string(data), "\r\n")
}
