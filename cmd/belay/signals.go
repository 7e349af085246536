package main

import (
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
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

// catchSignalsSoon is catchSignals in the background, as that takes half a millisecond. Until the result is
// called for, signals have their usual effect.
func catchSignalsSoon(more ...os.Signal) func() <-chan os.Signal {
	result := make(chan (<-chan os.Signal))
	go func() {
		for caught := catchSignals(more...); ; {
			select {
			case result <- caught:
				return
			case sig := <-caught:
				switch sig {
				case unix.SIGTSTP:
					stopSelf()
				case unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM:
					signal.Reset(sig)
					_ = unix.Kill(os.Getpid(), sig.(syscall.Signal))
				}
			}
		}
	}()
	return func() <-chan os.Signal { return <-result }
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
