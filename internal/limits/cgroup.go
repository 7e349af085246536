package limits

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
)

const (
	prefix = "belay-run-"
	inner  = "sandbox"
)

// A cgroup is two nested folders in one hierarchy: the limits are on the outer, the processes in the inner.
// The sandbox's cgroup namespace starts at the inner one, so even a nested sandbox that mounts the hierarchy,
// and owns its files, cannot reach the limits.
type cgroup struct {
	hierarchy
	dir    string
	lock   *os.File // on dir, for as long as this process lives: how sweep tells the living from the stale
	entry  *os.File // the way in: the inner folder on v2, its tasks file on v1
	limits []limit
}

func create(h hierarchy, parent string) (*cgroup, error) {
	sweep(parent)
	for attempt := 1; ; attempt++ {
		cg := &cgroup{hierarchy: h, dir: filepath.Join(parent, fmt.Sprintf("%s%016x", prefix, rand.Uint64()))}
		if err := os.Mkdir(cg.dir, 0o755); err != nil {
			return nil, err
		}
		err := cg.open()
		if err == nil {
			return cg, nil
		}
		_ = cg.remove()
		// Another belay's sweep can take the folder in the moment before it is locked.
		swept := errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EWOULDBLOCK)
		if !swept || attempt == 10 {
			return nil, err
		}
	}
}

func (cg *cgroup) open() (err error) {
	if cg.lock, err = lock(cg.dir); err != nil {
		return err
	}
	dir := filepath.Join(cg.dir, inner)
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	if cg.v2 {
		cg.entry, err = openFile(dir, unix.O_RDONLY)
	} else {
		cg.entry, err = openFile(filepath.Join(dir, "tasks"), unix.O_WRONLY)
	}
	return err
}

func lock(dir string) (*os.File, error) {
	f, err := openFile(dir, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = f.Close()
		return nil, err
	}
	return f, nil
}

// sweep removes the cgroups whose supervisor was killed before it could.
func sweep(parent string) {
	entries, _ := os.ReadDir(parent)
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), prefix) {
			continue
		}
		dir := filepath.Join(parent, e.Name())
		if f, err := lock(dir); err == nil {
			_ = removeTree(dir)
			_ = f.Close()
		}
	}
}

func (cg *cgroup) remove() error {
	defer func() { _, _ = cg.entry.Close(), cg.lock.Close() }()
	// A killed process stays in its cgroup until it has given back its memory.
	deadline := time.Now().Add(5 * time.Second)
	for pause := 100 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		_ = unix.Rmdir(filepath.Join(cg.dir, inner)) // which spares removeTree a listing
		err := removeTree(cg.dir)
		if !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
			return err
		}
		time.Sleep(pause)
	}
}

// removeTree removes a cgroup and those beneath it. The kernel refuses one that has a process.
func removeTree(dir string) error {
	err := unix.Rmdir(dir)
	if errors.Is(err, unix.EBUSY) {
		entries, _ := os.ReadDir(dir)
		for _, e := range entries {
			if e.IsDir() {
				_ = removeTree(filepath.Join(dir, e.Name()))
			}
		}
		err = unix.Rmdir(dir)
	}
	if err == nil || errors.Is(err, unix.ENOENT) {
		return nil
	}
	return &fs.PathError{Op: "rmdir", Path: dir, Err: err}
}

// enable makes a controller's files appear, which on v2 is up to the parent.
func (cg *cgroup) enable(controller string) error {
	if !cg.v2 {
		return nil
	}
	parent := filepath.Dir(cg.dir)
	if !slices.Contains(words(parent, "cgroup.controllers"), controller) {
		return hint.Errorf(fixDelegate, "the %s controller is not delegated to %s", controller, parent)
	}
	return write(parent, "cgroup.subtree_control", "+"+controller)
}

func (cg *cgroup) set(file, value string) error { return write(cg.dir, file, value) }

// count reads a counter. On v1 some are kept only where the processes are, and others only at the limit.
func (cg *cgroup) count(file, key string) int64 {
	return max(number(cg.dir, file, key), number(filepath.Join(cg.dir, inner), file, key))
}

// openFile is os.OpenFile without Go's poller, which takes in every file of a cgroup at five times the cost.
func openFile(path string, flags int) (*os.File, error) {
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// write sets an existing control file.
func write(dir, file, value string) error {
	f, err := openFile(filepath.Join(dir, file), unix.O_WRONLY)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}

// read returns one of the kernel's files, and nothing if it is absent.
func read(dir, file string) string {
	f, err := openFile(filepath.Join(dir, file), unix.O_RDONLY)
	if err != nil {
		return ""
	}
	defer f.Close()
	content := bytes.NewBuffer(make([]byte, 0, 4096))
	_, _ = content.ReadFrom(f)
	return content.String()
}

func words(dir, file string) []string { return strings.Fields(read(dir, file)) }

// number returns the number after key in a control file, or its first word if key is "". Absent is 0.
func number(dir, file, key string) int64 {
	list := words(dir, file)
	i := slices.Index(list, key) + 1
	if i == len(list) || i == 0 && key != "" {
		return 0
	}
	n, _ := strconv.ParseInt(list[i], 10, 64)
	return n
}

func owner(path string) (uint32, error) {
	var st unix.Stat_t
	err := unix.Stat(path, &st)
	return st.Uid, err
}
