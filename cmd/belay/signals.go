package main

import (
	"context"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/sandbox"
)

// catchSignals returns the signals that are meant for the command. One that was ignored, as under nohup, stays so.
func catchSignals(more ...os.Signal) <-chan os.Signal {
	caught := make(chan os.Signal, 16)
	for _, sig := range append(more, unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM, unix.SIGWINCH) {
		if !signal.Ignored(sig) {
			signal.Notify(caught, sig)
		}
	}
	// A write to a closed stdout must fail rather than end belay before it has finished the journal.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
	return caught
}

// runWithSignals runs a command as if it were this process.
func runWithSignals(s *sandbox.Sandbox, c sandbox.Cmd) (int, error) {
	var more []os.Signal
	if c.Suspend != nil {
		more = append(more, unix.SIGTSTP)
	}
	signals := catchSignals(more...)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	spawned := make(chan *sandbox.Process)
	go func() {
		// Until it has started, which may wait for an approval, a signal calls the command off.
		var p *sandbox.Process
		var early os.Signal
		for {
			select {
			case p = <-spawned:
				if p != nil && early != nil {
					_ = p.Signal(early)
				}
			case sig := <-signals:
				if p != nil {
					_ = p.Signal(sig) // it may have ended
				} else if early = sig; sig != unix.SIGWINCH && sig != unix.SIGTSTP {
					cancel()
				}
			}
		}
	}()
	p, err := s.Spawn(ctx, c)
	if err != nil {
		return sandbox.Status(err), err
	}
	spawned <- p
	return p.Wait()
}

// stopSelf does what Ctrl-Z does by default, and returns after `fg` or `bg`. Go has no way to give a signal back to
// the kernel, so the handler is set aside by hand. The whole job stops, for the shell waits on all of a pipeline.
func stopSelf() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var defaultAction, ignore, ours [4]uint64
	ignore[0] = 1 // SIG_IGN
	swap := func(to, from *[4]uint64) {
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(unix.SIGTSTP), uintptr(unsafe.Pointer(to)), uintptr(unsafe.Pointer(from)), 8, 0, 0)
	}
	swap(&ignore, &ours)
	_ = syscall.Kill(0, unix.SIGTSTP)
	swap(&defaultAction, nil)
	_ = unix.Tgkill(os.Getpid(), unix.Gettid(), unix.SIGTSTP) // to this thread, so that it stops before the next line
	swap(&ours, nil)
}
