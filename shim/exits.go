package shim

import (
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

	mu      sync.Mutex
	poller  *os.File // an epoll descriptor, made at the first exec
	epoll   int
	watched map[int]*process
	done    sync.WaitGroup
}

type process struct {
	pid, pidfd int
	programs   []running // `env make` is two, which end together
	ended      time.Time
	refused    atomic.Pointer[execution]
}

type running struct {
	*execution
	op   string
	step uint64
}

// maxPrograms bounds what is remembered of a process that execs in a loop.
const maxPrograms = 32

// watch returns the process that a thread belongs to, or nil if it cannot be followed.
func (e *exits) watch(thread int) *process {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.poller == nil && e.start() != nil {
		return nil
	}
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
func (e *exits) add(p *process, r running) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.watched[p.pid] != p || len(p.programs) == maxPrograms {
		e.record(r.ended(r.op, r.step, time.Now(), nil))
		return
	}
	p.programs = append(p.programs, r)
}

func (e *exits) start() error {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	_ = unix.SetNonblock(fd, true) // cannot fail on a new descriptor; it puts the file under Go's poller
	e.poller, e.epoll, e.watched = os.NewFile(uintptr(fd), "exits"), fd, map[int]*process{}
	conn, err := e.poller.SyscallConn()
	if err != nil {
		return err
	}
	e.done.Go(func() {
		var events [64]unix.EpollEvent
		_ = conn.Read(func(uintptr) bool { // until close
			for n := len(events); n == len(events); {
				n, _ = unix.EpollWait(fd, events[:], 0)
				for _, event := range events[:max(n, 0)] {
					e.settle(int(event.Fd), event.Events&unix.EPOLLHUP != 0)
				}
			}
			return false
		})
	})
	return nil
}

// settle logs a process that has exited. The kernel may tell its status only once it is reaped, which is a
// second event, so unless this is the last chance it may wait for that.
func (e *exits) settle(pid int, last bool) {
	e.mu.Lock()
	p := e.watched[pid]
	if p == nil {
		e.mu.Unlock()
		return
	}
	if p.ended.IsZero() {
		p.ended = time.Now()
	}
	status, later := p.status()
	if later && !last {
		e.mu.Unlock()
		return
	}
	delete(e.watched, pid)
	e.mu.Unlock()

	unix.Close(p.pidfd)
	for _, r := range p.programs {
		e.record(r.ended(r.op, r.step, p.ended, status))
	}
}

// status returns a process's exit status as a shell would give it, if that is known, and whether it may be later.
func (p *process) status() (status *int, later bool) {
	info := unix.PidfdInfo{Mask: unix.PIDFD_INFO_EXIT}
	err := unix.IoctlPidfdInfo(p.pidfd, &info)
	wait := unix.WaitStatus(info.Exit_code)
	if err != nil || info.Mask&unix.PIDFD_INFO_EXIT == 0 {
		if err == nil {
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
		wait = unix.WaitStatus(code)
	}
	code := wait.ExitStatus()
	if wait.Signaled() {
		code = 128 + int(wait.Signal())
	}
	return &code, false
}

func (e *exits) close() {
	if e.poller == nil {
		return
	}
	e.poller.Close()
	e.done.Wait()
	for pid := range e.watched {
		e.settle(pid, true)
	}
}
