package journal

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
)

const fallbackTrash = ".belay-trash"

// chooseTrash returns where the trash of root goes. A delete is a rename only within one mount.
func (j *Journal) chooseTrash(root string) (string, error) {
	trash := j.cfg.TrashPath
	switch _, inside := beneath(j.ws.Root, trash); {
	case trash == "" && sameMount(root, j.ws.Dir):
		return j.ownTrash(), nil
	case trash == "":
		trash = filepath.Join(root, fallbackTrash)
	case !inside:
		// One trash_path may serve many workspaces.
		trash = filepath.Join(trash, filepath.Base(j.ws.Dir))
	}
	if _, err := os.Lstat(trash); errors.Is(err, fs.ErrNotExist) {
		return trash, nil
	}
	fd, err := j.adopt(root, trash, false)
	if err != nil {
		return "", err
	}
	return trash, unix.Close(fd)
}

// TrashPath returns the Config.TrashPath under which the latest copies from root were saved.
func (h *History) TrashPath(ws *state.Workspace, root string) string {
	for _, l := range slices.Backward(h.Logs) {
		trash := filepath.Dir(l.Trash)
		switch _, inside := beneath(ws.Root, trash); {
		case l.Root != root || l.Trash == "":
		case trash == store{ws}.ownTrash() || trash == filepath.Join(root, fallbackTrash) && !inside:
			return ""
		case inside:
			return trash
		default:
			return filepath.Dir(trash)
		}
	}
	return ""
}

func (s store) ownTrash() string { return filepath.Join(s.ws.Dir, "trash") }

// beneath returns p relative to dir, if it is inside it.
func beneath(dir, p string) (string, bool) { return strings.CutPrefix(p, dir+"/") }

func sameMount(a, b string) bool {
	var x, y unix.Statx_t
	return unix.Statx(unix.AT_FDCWD, a, 0, unix.STATX_MNT_ID, &x) == nil &&
		unix.Statx(unix.AT_FDCWD, b, 0, unix.STATX_MNT_ID, &y) == nil &&
		x.Mnt_id == y.Mnt_id && x.Dev_major == y.Dev_major && x.Dev_minor == y.Dev_minor
}

// openFolder opens the folder dir, after making it if create is set. Within
// root, which a sandbox or a stranger has written, it follows no symlink.
func openFolder(root, dir string, create bool) (int, error) {
	const flags = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC
	rest, inside := beneath(root, dir)
	if !inside {
		if root, rest = filepath.Split(dir); create {
			_ = os.MkdirAll(root, 0o700) // the open reports what went wrong
		}
	}
	fd, err := unix.Open(root, flags, 0)
	for name := range strings.SplitSeq(rest, "/") {
		if err != nil {
			break
		}
		parent := fd
		if create {
			if err = unix.Mkdirat(parent, name, 0o700); errors.Is(err, unix.EEXIST) {
				err = nil
			}
		}
		if err == nil {
			fd, err = OpenBeneath(parent, name, flags)
		}
		_ = unix.Close(parent)
	}
	return fd, err
}

func trashKey(id ID) string { return fmt.Sprintf("%d-%d", id.Inode, id.Birth) }

// adopt opens a trash outside the state folder. It must be one that belay made,
// going by the list in the state folder, or empty. With create, it joins that list.
func (s store) adopt(root, trash string, create bool) (int, error) {
	foreign := hint.Errorf("move it away, or choose another filesystem.soft_delete.trash_path",
		"%s is in the trash's place, and belay did not make it for this workspace", text.Safe(trash))
	fd, err := openFolder(root, trash, create)
	if errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENOTDIR) {
		return -1, foreign
	}
	if err != nil {
		return -1, fmt.Errorf("trash %s: %w", text.Safe(trash), err)
	}
	st, err := Stat(fd, "")
	entry := s.path("trashes", trashKey(st.ID))
	unlisted := func() bool { _, err := os.Lstat(entry); return err != nil }
	if err == nil && unlisted() {
		// Another session may list it meanwhile, and does so before it puts anything in.
		var content []string
		if content, err = list(FdPath(fd)); len(content) > 0 && unlisted() {
			err = foreign
		} else if err == nil && create {
			// A relative path follows a workspace that moves.
			relative, _ := beneath(s.ws.Root, trash)
			if err = os.Symlink(relative, entry); errors.Is(err, fs.ErrExist) {
				err = nil
			}
		}
	}
	if err == nil && create {
		err = ignoreInGit(fd)
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

func ignoreInGit(trash int) error {
	if st, err := Stat(trash, ".gitignore"); err == nil && st.Size > 0 {
		return nil
	}
	return os.WriteFile(FdPath(trash)+"/.gitignore", []byte("*\n"), 0o600)
}

// openTrash makes the folder that takes the copies of the current log.
func (r *Recorder) openTrash() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.log.trash >= 0 {
		return nil
	}
	return r.retry(func() error {
		var trash int
		var err error
		if r.trash == r.j.ownTrash() {
			trash, err = openFolder(r.j.ws.Dir, r.trash, true)
		} else {
			trash, err = r.j.adopt(r.root, r.trash, true)
		}
		if err != nil {
			return err
		}
		defer unix.Close(trash)
		if err := unix.Mkdirat(trash, r.log.name, 0o700); err != nil && !errors.Is(err, unix.EEXIST) {
			return err
		}
		if r.log.trash, err = OpenBeneath(trash, r.log.name, unix.O_PATH|unix.O_DIRECTORY); err != nil {
			r.log.trash = -1
			return err
		}
		if _, inside := beneath(r.root, r.trash); inside && r.j.cfg.Notice != nil {
			r.j.cfg.Notice("the trash is in " + text.Safe(r.trash) + ", where `git clean -fdx` outside the sandbox would destroy it")
		}
		return nil
	})
}

// trashes returns the trash folders that belay made and that are still in their place.
func (s store) trashes() ([]string, error) {
	found := []string{s.ownTrash()}
	keys, err := list(s.path("trashes"))
	for _, key := range keys {
		trash, err := os.Readlink(s.path("trashes", key))
		if !filepath.IsAbs(trash) {
			trash = filepath.Join(s.ws.Root, trash)
		}
		if st, statErr := Stat(unix.AT_FDCWD, trash); err == nil && statErr == nil && st.IsDir() && trashKey(st.ID) == key {
			found = append(found, trash)
		}
	}
	return found, err
}

// workspaceRoot stands for the workspace in a log's name, wherever it has moved.
const workspaceRoot = "ws"

// nameRoot returns the word for root in the names of its logs.
func (s store) nameRoot(root string) (string, error) {
	if root == s.ws.Root {
		return workspaceRoot, nil
	}
	sum := sha256.Sum256([]byte(root))
	name := fmt.Sprintf("%x", sum[:6])
	if err := os.Symlink(root, s.path("roots", name)); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	return name, nil
}
