package jail

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// children starts, signals and reaps init's descendants.
type children struct {
	server *server
	halted *atomic.Bool

	// mu is held from a fork until its pid is in the table, and from a reaping until it is out of it, so that a
	// status never goes unclaimed and a signal never reaches a reused pid.
	mu       sync.Mutex
	changed  sync.Cond
	any      bool           // there may be a child to wait for
	commands map[int]uint64 // pid to request
}

func newChildren(s *server) *children {
	c := &children{server: s, halted: new(atomic.Bool), commands: map[int]uint64{}}
	c.changed.L = &c.mu
	go c.reap()
	return c
}

func (c *children) start(id uint64, path string, argv []string, attr *syscall.ProcAttr) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.halted.Load() {
		return ErrGone
	}
	pid, err := syscall.ForkExec(path, argv, attr)
	if err != nil {
		return err
	}
	c.commands[pid], c.any = id, true
	c.server.answer(reply{ID: id, More: true, N: int64(pid)}, nil)
	c.changed.Broadcast()
	return nil
}

// reap waits for commands and orphans alike, on one thread however many there are.
func (c *children) reap() {
	c.mu.Lock()
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, unix.WNOHANG|unix.WUNTRACED|unix.WALL, nil)
		id, isCommand := c.commands[pid]
		switch {
		case errors.Is(err, syscall.ECHILD):
			c.any = false
			c.changed.Broadcast()
			for !c.any {
				c.changed.Wait()
			}
		case pid == 0:
			c.mu.Unlock()
			var info unix.Siginfo
			_ = unix.Waitid(unix.P_ALL, 0, &info, unix.WEXITED|unix.WSTOPPED|unix.WNOWAIT|unix.WALL, nil)
			c.mu.Lock()
		case isCommand && status.Stopped():
			c.server.answer(reply{ID: id, More: true, N: int64(status)}, nil)
		case isCommand:
			delete(c.commands, pid)
			c.server.answer(reply{ID: id, N: int64(status), Usage: reapedUsage()}, nil)
		}
	}
}

func reapedUsage() *syscall.Rusage {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_CHILDREN, &usage) // cannot fail
	return &usage
}

func (c *children) signal(pid int, sig syscall.Signal) error {
	if pid == Everyone {
		c.signalAll(sig)
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, ok := c.commands[max(pid, -pid)]; !ok {
		return os.ErrProcessDone
	}
	return syscall.Kill(pid, sig)
}

func (c *children) signalAll(sig syscall.Signal) {
	if os.Getpid() == 1 && !c.server.shared {
		_ = syscall.Kill(-1, sig) // ESRCH if there is none
		return
	}
	// With no pid namespace, only descendants are ours. Orphans among them come to init, a subreaper.
	for queue := childrenOf(os.Getpid()); len(queue) > 0; queue = queue[1:] {
		queue = append(queue, childrenOf(queue[0])...)
		_ = syscall.Kill(queue[0], sig)
	}
}

func childrenOf(parent int) (pids []int) {
	lists, _ := filepath.Glob("/proc/" + strconv.Itoa(parent) + "/task/*/children")
	if len(lists) == 0 {
		return scanForChildren(parent)
	}
	for _, list := range lists {
		data, _ := os.ReadFile(list)
		for field := range strings.FieldsSeq(string(data)) {
			if pid, err := strconv.Atoi(field); err == nil {
				pids = append(pids, pid)
			}
		}
	}
	return pids
}

// scanForChildren serves kernels built without CONFIG_PROC_CHILDREN.
func scanForChildren(parent int) (pids []int) {
	files, _ := filepath.Glob("/proc/[0-9]*/status")
	for _, file := range files {
		if data, _ := os.ReadFile(file); strings.Contains(string(data), "\nPPid:\t"+strconv.Itoa(parent)+"\n") {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(file)))
			pids = append(pids, pid)
		}
	}
	return pids
}

// halt kills every descendant, again and again in case one was just being born, until all are reaped.
func (c *children) halt() {
	c.halted.Store(true)
	gone := make(chan struct{})
	go func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		for c.any {
			c.changed.Wait()
		}
		close(gone)
	}()
	for {
		c.signalAll(syscall.SIGKILL)
		select {
		case <-gone:
			return
		case <-time.After(10 * time.Millisecond):
		}
	}
}
