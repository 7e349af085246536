package shim

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
)

// exits follows processes to their end through pidfds, and then logs the programs that each one ran.
type exits struct {
	record func(audit.Event)
	epoll  int      // readable when there is something to collect
	file   *os.File // owns epoll
	work   sync.WaitGroup

	mu      sync.Mutex
	watched map[int]*process
}

type process struct {
	pid, pidfd int
	programs   []*execution // `env make` is two, which end together
	ended      time.Time
	refused    atomic.Pointer[execution]
}

// maxPrograms bounds what is remembered of a process that execs in a loop.
const maxPrograms = 32

// start collects on a goroutine of its own. An exit would wake the one that answers execs on a busy processor, and
// the next exec would find it queueing there, which slows a parallel build by several percent.
func (e *exits) start() (err error) {
	if e.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	_ = unix.SetNonblock(e.epoll, true) // fails only for a bad descriptor
	e.file = os.NewFile(uintptr(e.epoll), "exits")
	if err := e.file.SetDeadline(time.Time{}); err != nil {
		return err // Go's poller has not taken it
	}
	conn, err := e.file.SyscallConn()
	if err == nil {
		e.work.Go(func() { _ = conn.Read(func(uintptr) bool { e.collect(); return false }) }) // until it is closed
	}
	return err
}

// watch returns the process that a thread belongs to, or nil if it cannot be followed.
func (e *exits) watch(thread int) *process {
	e.mu.Lock()
	defer e.mu.Unlock()
	if p := e.open(thread); p != nil {
		return p
	}
	// Only a process's first thread has a pidfd.
	if pid := statusOf(thread, "Tgid"); len(pid) == 1 {
		return e.open(pid[0])
	}
	return nil
}

func (e *exits) open(pid int) *process {
	if p := e.watched[pid]; p != nil {
		return p
	}
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil
	}
	if unix.EpollCtl(e.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: int32(pid)}) != nil {
		unix.Close(fd)
		return nil
	}
	p := &process{pid: pid, pidfd: fd}
	e.watched[pid] = p
	return p
}

// add notes a program that a process is about to run.
func (e *exits) add(p *process, x *execution) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.watched[p.pid] != p || len(p.programs) == maxPrograms {
		e.record(x.ended(time.Now(), nil))
		return
	}
	p.programs = append(p.programs, x)
}

// collect logs the processes that have ended, without waiting for any.
func (e *exits) collect() {
	var events [64]unix.EpollEvent
	for n := len(events); n == len(events); {
		n, _ = unix.EpollWait(e.epoll, events[:], 0)
		for _, event := range events[:max(n, 0)] {
			e.settle(int(event.Fd), event.Events&unix.EPOLLHUP != 0)
		}
	}
}

// settle logs a process that has exited. The kernel may tell its status only once it is reaped, which is a
// second event, so unless this is the last chance it may wait for that.
func (e *exits) settle(pid int, last bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	p := e.watched[pid]
	if p == nil {
		return
	}
	p.ended = cmp.Or(p.ended, time.Now())
	status, later := p.status()
	if later && !last {
		return
	}
	delete(e.watched, pid)
	unix.Close(p.pidfd)
	for _, x := range p.programs {
		e.record(x.ended(p.ended, status))
	}
}

// status returns a process's exit status as a shell would give it, if that is known, and whether it may be later.
func (p *process) status() (status *int, later bool) {
	info := unix.PidfdInfo{Mask: unix.PIDFD_INFO_EXIT}
	err := unix.IoctlPidfdInfo(p.pidfd, &info)
	return p.statusFrom(info, err)
}

func (p *process) statusFrom(info unix.PidfdInfo, err error) (status *int, later bool) {
	if err == nil && info.Mask&unix.PIDFD_INFO_EXIT != 0 {
		return new(shellStatus(int(info.Exit_code))), false
	}
	if err == nil || errors.Is(err, unix.ESRCH) { // ESRCH: it is being reaped at this moment
		return nil, true
	}
	// Before Linux 6.15 the status is there only while the process is a zombie.
	stat := readAt(unix.AT_FDCWD, fmt.Sprintf("/proc/%d/stat", p.pid))
	fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])
	const state, exitCode = 0, 49
	if len(fields) <= exitCode || fields[state] != "Z" {
		return nil, false
	}
	code, _ := strconv.Atoi(fields[exitCode])
	return new(shellStatus(code)), false
}

func shellStatus(code int) int {
	wait := unix.WaitStatus(code)
	if wait.Signaled() {
		return 128 + int(wait.Signal())
	}
	return wait.ExitStatus()
}

func (e *exits) close() {
	_ = e.file.Close() // which a nil file survives
	e.work.Wait()
	for pid := range e.watched {
		e.settle(pid, true)
	}
}
