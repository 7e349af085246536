package shim

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/wire"
)

// processes reads and tags the processes of a sandbox. Pids are the host's unless they are called inner.
//
// A tag lives in the soft RLIMIT_LOCKS, which Linux has not enforced since 2.4. Every descendant inherits it,
// through forks, execs, orphaning and nested namespaces, and it goes with the process, so there is no table of
// pids to keep true. Tags count down from the hard limit, and 0 means none.
type processes struct {
	opened                 bool
	host, own, inner, pids int // the host's /proc, its self/fd, the sandbox's /proc, its pid namespace
	ceiling                uint64
	translates             bool // Linux 6.11 or later
}

// open prepares for a sandbox. A shared one has no namespaces of its own.
func (p *processes) open(init, innerProc int, shared bool) error {
	var limit unix.Rlimit
	if err := unix.Prlimit(init, unix.RLIMIT_LOCKS, nil, &limit); err != nil {
		return err
	}
	namespace := fmt.Sprintf("/proc/%d/ns/pid", init)
	if shared { // init's links are closed to its user, unless that user owns a namespace around it
		namespace = "/proc/self/ns/pid"
	}
	var fds []int
	for _, path := range []string{"/proc", "/proc/self/fd", namespace} {
		fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			wire.CloseAll(fds)
			return &os.PathError{Op: "open", Path: path, Err: err}
		}
		fds = append(fds, fd)
	}
	*p = processes{opened: true, host: fds[0], own: fds[1], pids: fds[2], inner: innerProc, ceiling: limit.Max}
	p.translates = p.fromInner(1) != 0
	return p.setTag(init, 0)
}

func (p *processes) close() {
	if p.opened {
		wire.CloseAll([]int{p.host, p.own, p.pids})
	}
}

func (p *processes) setTag(pid int, tag uint64) error {
	return unix.Prlimit(pid, unix.RLIMIT_LOCKS, &unix.Rlimit{Cur: p.ceiling - tag, Max: p.ceiling}, nil)
}

func (p *processes) tag(pid int) uint64 {
	var limit unix.Rlimit
	if pid == 0 || unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit) != nil {
		return 0
	}
	return p.ceiling - limit.Cur
}

// innerTag returns the tag of a thread that the sandbox names, and its process if the kernel can tell.
func (p *processes) innerTag(thread uint32) (tag uint64, pid int) {
	if p.translates {
		pid = p.fromInner(thread)
		return p.tag(pid), pid
	}
	_, row, _ := strings.Cut(readAt(p.inner, fmt.Sprintf("%d/limits", thread)), "Max file locks")
	soft, _, _ := strings.Cut(strings.TrimSpace(row), " ")
	limit, err := strconv.ParseUint(soft, 10, 64)
	if err != nil {
		return 0, 0
	}
	return p.ceiling - limit, 0
}

func (p *processes) fromInner(thread uint32) int {
	pid, _, errno := unix.RawSyscall(unix.SYS_IOCTL, uintptr(p.pids), unix.NS_GET_TGID_FROM_PIDNS, uintptr(thread))
	if errno != 0 {
		return 0
	}
	return int(pid)
}

// toInner returns the pid that init knows a process by, or 0.
func toInner(pid, init int) int {
	depth, ids := len(statusOf(init, "NSpid")), statusOf(pid, "NSpid")
	if depth == 0 || len(ids) < depth {
		return 0
	}
	return ids[depth-1]
}

// childTagged returns the child of parent that carries a tag, or 0.
func (p *processes) childTagged(parent int, tag uint64) int {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", parent))
	for _, list := range lists {
		for _, child := range numbers(readAt(unix.AT_FDCWD, list)) {
			if p.tag(child) == tag {
				return child
			}
		}
	}
	return 0
}

// statusOf returns the numbers on one line of a process's status file.
func statusOf(pid int, field string) []int {
	_, rest, _ := strings.Cut(readAt(unix.AT_FDCWD, fmt.Sprintf("/proc/%d/status", pid)), "\n"+field+":")
	line, _, _ := strings.Cut(rest, "\n")
	return numbers(line)
}

// link reads one of a process's links in /proc. That never touches the file system which it points into.
func (p *processes) link(pid int, name string) (string, error) {
	return readlinkAt(p.host, strconv.Itoa(pid)+"/"+name)
}

// pathOf returns the path of a descriptor of this process, as seen from the mount namespace that it is in.
func (p *processes) pathOf(fd int) (string, error) { return readlinkAt(p.own, strconv.Itoa(fd)) }

func readlinkAt(dir int, name string) (string, error) {
	var buf [unix.PathMax]byte
	n, err := unix.Readlinkat(dir, name, buf[:])
	if err != nil {
		return "", err
	}
	return string(buf[:n]), nil
}

// readAt returns a small file in /proc, or nothing if its process has gone.
func readAt(dir int, name string) string {
	fd, err := unix.Openat(dir, name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	var buf [8192]byte
	n, _ := unix.Read(fd, buf[:])
	return string(buf[:max(n, 0)])
}

func numbers(s string) (out []int) {
	for field := range strings.FieldsSeq(s) {
		if n, err := strconv.Atoi(field); err == nil {
			out = append(out, n)
		}
	}
	return out
}
