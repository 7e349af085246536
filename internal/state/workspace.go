package state

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
)

// A workspace's state folder holds a file named "workspace" of three lines: this header, the identity, the root.
const header = "belay workspace 1"

// Workspace is a folder that belay has been run in.
type Workspace struct {
	Root string // the folder on the host, free of symlinks
	Dir  string // its state folder
	id   string
}

// identify names the folder itself rather than its path, so that state follows a move, and a new clone at
// an old path inherits nothing. Inode numbers are reused, so without a birth time the path has to serve.
func identify(root string) (string, error) {
	var st unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, root, 0, unix.STATX_TYPE|unix.STATX_INO|unix.STATX_BTIME, &st); err != nil {
		return "", fmt.Errorf("cannot open the workspace %s: %w", root, err)
	}
	if st.Mode&unix.S_IFMT != unix.S_IFDIR {
		return "", hint.Errorf("name a folder with -C", "the workspace %s is not a folder", root)
	}
	if st.Mask&unix.STATX_BTIME == 0 || st.Btime.Sec == 0 {
		return fmt.Sprintf("inode %d at %s", st.Ino, digest(root)), nil
	}
	return fmt.Sprintf("inode %d born %d.%09d", st.Ino, st.Btime.Sec, st.Btime.Nsec), nil
}

func digest(s string) string {
	sum := sha256.Sum256([]byte(s))
	return fmt.Sprintf("%x", sum[:8])
}

// Open returns the workspace at root, and makes its state folder if this is the first time.
func Open(root string) (*Workspace, error) {
	root, err := Resolve(root)
	if err != nil {
		return nil, err
	}
	id, err := identify(root)
	if err != nil {
		return nil, err
	}
	base, err := Dir()
	if err != nil {
		return nil, err
	}
	ws := &Workspace{Root: root, Dir: filepath.Join(base, "workspaces", digest(id)), id: id}
	// A snapshot shares inode and birth time with its original, and is told from it by its path.
	twin := ws.Dir + "-" + digest(root)
	known, err := read(twin)
	if errors.Is(err, fs.ErrNotExist) {
		known, err = read(ws.Dir)
	}
	switch {
	case err == nil && known.Root == root:
		return known, nil
	case err == nil && known.Present():
		ws.Dir = twin
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return nil, err
	}
	if err := os.MkdirAll(ws.Dir, 0o700); err != nil {
		return nil, fmt.Errorf("cannot make the workspace's state folder: %w", err)
	}
	return ws, WriteFile(filepath.Join(ws.Dir, "workspace"), []byte(header+"\n"+id+"\n"+root+"\n"))
}

// read reports a record that a power cut left incomplete as missing, since Open can write it again.
func read(dir string) (*Workspace, error) {
	data, err := os.ReadFile(filepath.Join(dir, "workspace"))
	if err != nil {
		return nil, err
	}
	lines := strings.SplitN(strings.TrimSuffix(string(data), "\n"), "\n", 3)
	if len(lines) < 3 {
		return nil, fs.ErrNotExist
	}
	if lines[0] != header {
		return nil, hint.Errorf("upgrade belay", "%s was written by a newer belay (%q)", dir, lines[0])
	}
	return &Workspace{Root: lines[2], Dir: dir, id: lines[1]}, nil
}

// All returns every workspace that has state, also those that were deleted or replaced since.
func All() ([]*Workspace, error) {
	base, err := Dir()
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(filepath.Join(base, "workspaces"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var all []*Workspace
	for _, e := range entries {
		if ws, err := read(filepath.Join(base, "workspaces", e.Name())); err == nil {
			all = append(all, ws)
		}
	}
	return all, nil
}

// Present reports whether the folder at Root is still the one that this state belongs to.
func (w *Workspace) Present() bool {
	id, err := identify(w.Root)
	return err == nil && id == w.id
}

// Saved returns the path of the policy layer that holds the workspace's saved approvals.
func (w *Workspace) Saved() string { return filepath.Join(w.Dir, "approvals.yaml") }

// NextStep returns a step number that no session of this workspace has had. The first is 1.
func (w *Workspace) NextStep() (uint64, error) {
	f, err := os.OpenFile(filepath.Join(w.Dir, "step"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	if err := Flock(f, unix.LOCK_EX); err != nil {
		return 0, fmt.Errorf("locking %s: %w", f.Name(), err)
	}
	// A child that is between fork and exec shares the descriptor, and would keep the lock past Close.
	defer unix.Flock(int(f.Fd()), unix.LOCK_UN) //nolint:errcheck // Close releases it otherwise
	data, err := io.ReadAll(f)
	if err != nil {
		return 0, err
	}
	var last uint64
	if s := strings.Trim(string(data), "\n\x00"); s != "" {
		if last, err = strconv.ParseUint(s, 10, 64); err != nil {
			return 0, hint.Errorf("write the highest step number of `belay log` into it", "%s is damaged", f.Name())
		}
	}
	// The number never gets shorter, so one write in place replaces it.
	_, err = f.WriteAt(fmt.Appendf(nil, "%d\n", last+1), 0)
	return last + 1, err
}

// Flock is flock(2), tried again if a signal interrupts it.
func Flock(f *os.File, how int) error {
	for {
		if err := unix.Flock(int(f.Fd()), how); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
