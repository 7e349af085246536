package jail

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/wire"
)

// collectEvery is the number of requests between two garbage collections.
const collectEvery = 256

// runSpawner is the one thread that starts commands. The seccomp filter, the Landlock domain and cgroup v1
// membership belong to a thread, so commands inherit them from this one while the rest of init is free of them.
//
// It also runs init's only garbage collections. One that began during a vfork would stop every thread until the
// exec, and the exec may be waiting for the supervisor, and the supervisor for init.
func (s *server) runSpawner() {
	runtime.LockOSThread()
	built := false
	for j := range s.spawner {
		var err error
		r := reply{ID: j.ID}
		switch {
		case j.Op == opCollect:
			runtime.GC()
		case j.Op == opPrepare:
			if s.prepared = s.loopback; s.prepared == nil {
				s.tree, s.prepared = newTree()
			}
		case j.Op == opBuild:
			r.fds, err = s.build(j.ID, j.Spec, j.fds)
			built = err == nil
			s.answer(r, err)
		case j.Op == opSpawn && (!built || len(j.fds) != 3):
			s.answer(r, errors.New("the sandbox is not ready for a command"))
		case j.Op == opSpawn:
			if err = s.spawn(j.ID, j.Command, j.fds); err != nil {
				s.answer(r, err)
			}
		}
		wire.CloseAll(j.fds)
	}
}

// build returns the descriptors of /proc, of the root and of any seccomp listener.
func (s *server) build(id uint64, spec *Spec, fds []int) ([]int, error) {
	given := 0
	for _, m := range spec.Mounts {
		given = max(given, m.Tree)
	}
	if len(fds) != given+len(spec.Tasks) {
		return nil, syscall.EMFILE
	}
	trees, tasks := fds[:given:given], fds[given:]
	if !s.shared {
		if s.prepared != nil {
			return nil, s.prepared
		}
		serve := func(i, fd int, connection uint32) {
			s.answer(reply{ID: id, More: true, N: int64(i), Connection: connection, fds: []int{fd}}, nil)
		}
		if err := s.tree.build(spec.Mounts, trees, serve); err != nil {
			return nil, err
		}
	}
	var out []int
	for _, dir := range []string{"/proc", "/"} {
		fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if err != nil {
			return nil, fmt.Errorf("opening %s: %w", dir, err)
		}
		out = append(out, fd)
	}
	listener, err := confine(spec, tasks, s.shared)
	if listener >= 0 {
		out = append(out, listener)
	}
	return out, err
}

func (s *server) spawn(id uint64, c *Command, streams []int) error {
	err := s.start(id, c, streams)
	if err == nil {
		return nil
	}
	if err := unix.Access(c.Dir+"/.", unix.X_OK); err != nil {
		return fmt.Errorf("cannot start in %s: %s", c.Dir, err.Error()) // not wrapped: the command was not at fault
	}
	return err
}

func (s *server) start(id uint64, c *Command, streams []int) error {
	path, err := lookPath(c)
	if err != nil {
		return err
	}
	attr := &syscall.ProcAttr{
		Dir: c.Dir, Env: c.Env, Files: []uintptr{uintptr(streams[0]), uintptr(streams[1]), uintptr(streams[2])},
		Sys: &syscall.SysProcAttr{Setsid: true, Setctty: c.Terminal >= 0, Ctty: max(c.Terminal, 0)},
	}
	// The kernel drops Ctrl-Z for a group with no parent in its own session. So a job joins init's session, and
	// the terminal becomes init's.
	if c.Job {
		attr.Sys = &syscall.SysProcAttr{Setpgid: true}
		if c.Terminal >= 0 {
			attr.Sys.Foreground, attr.Sys.Ctty = true, streams[c.Terminal]
			if err := unix.IoctlSetInt(attr.Sys.Ctty, unix.TIOCSCTTY, 0); err != nil {
				return fmt.Errorf("cannot take the terminal: %s", err.Error())
			}
		}
	}
	err = s.children.start(id, path, c.Argv, attr)
	if errors.Is(err, syscall.ENOEXEC) { // a script with no #! line, which execvp gives to the shell
		err = s.children.start(id, "/bin/sh", append([]string{"sh", path}, c.Argv[1:]...), attr)
	}
	if errors.Is(err, syscall.ENOENT) {
		return hint.Errorf("its interpreter or loader is missing inside: add its folder to filesystem.mounts", "%s: %w", c.Argv[0], err)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", c.Argv[0], err)
	}
	return nil
}

// SearchPath returns the PATH in which init looks for a command with this environment.
func SearchPath(env []string) string {
	search := "/usr/local/bin:/usr/bin:/bin"
	for _, v := range env {
		if value, ok := strings.CutPrefix(v, "PATH="); ok {
			search = value
		}
	}
	return search
}

func lookPath(c *Command) (string, error) {
	name := c.Argv[0]
	candidates := []string{name}
	if !strings.Contains(name, "/") {
		candidates = nil
		for dir := range strings.SplitSeq(SearchPath(c.Env), ":") {
			candidates = append(candidates, filepath.Join(dir, name))
		}
	}
	var refused error
	for _, path := range candidates {
		full := path
		if !filepath.IsAbs(path) {
			full = c.Dir + "/" + path
		}
		info, err := os.Stat(full)
		if err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
			return path, nil
		}
		if err == nil && !info.IsDir() {
			refused = hint.Errorf("make it executable with chmod +x", "%s: %w", name, syscall.EACCES)
		} else if err == nil && path == name {
			refused = initError{name + " is a folder", "name a program in it", syscall.EACCES}
		}
	}
	if refused != nil {
		return "", refused
	}
	return "", initError{name + ": command not found", "put its folder on your PATH, or add it to filesystem.mounts", syscall.ENOENT}
}
