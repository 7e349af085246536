// Package notify installs a seccomp filter and speaks the kernel's notification protocol. It is apart from the
// package that builds filters because a sandbox's init imports it, and should import little.
package notify

import (
	"errors"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Install puts a program on the calling thread, which must be locked, and on all that it starts from now on.
// With listen it returns the listener, and otherwise -1.
func Install(program []unix.SockFilter, listen bool) (int, error) {
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return -1, err
	}
	install := func(flags uintptr) (int, error) {
		prog := unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}
		// Before Linux 5.16 a filter also turned on speculation barriers that slow every build.
		fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER,
			flags|unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW, uintptr(unsafe.Pointer(&prog)))
		if errno != 0 {
			return -1, errno
		}
		return int(fd), nil
	}
	if !listen {
		_, err := install(0)
		return -1, err
	}
	fd, err := install(unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
	if errors.Is(err, unix.EINVAL) { // before Linux 5.19
		return install(unix.SECCOMP_FILTER_FLAG_NEW_LISTENER)
	}
	return fd, err
}

// CanListen returns nil if this process's children can have a listener. A chain of filters has room for one,
// which WSL2, a container runtime or an outer belay may have taken.
func CanListen() error {
	if mode, err := unix.PrctlRetInt(unix.PR_GET_SECCOMP, 0, 0, 0, 0); err != nil || mode == unix.SECCOMP_MODE_DISABLED {
		return err
	}
	result := make(chan error)
	go probe(result)
	return <-result
}

// probe tries for a listener on a thread that ends with this goroutine, and takes the filter with it.
func probe(result chan<- error) {
	runtime.LockOSThread()
	if unix.Gettid() == unix.Getpid() { // the main thread never ends: keep it busy while another one tries
		defer runtime.UnlockOSThread()
		result <- CanListen()
		return
	}
	fd, err := Install([]unix.SockFilter{{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW}}, true)
	if err == nil {
		unix.Close(fd)
	}
	result <- err
}

// A Call is a system call that waits for an answer: the kernel's struct seccomp_notif.
type Call struct {
	id     uint64
	Thread uint32 // in the receiver's pid namespace
	_      uint32
	Number int32
	Arch   uint32
	_      uint64
	Args   [6]uint64
}

// A Listener receives the calls that a filter reports. One goroutine receives, and any may answer.
type Listener struct {
	fd, stop int
	yielded  time.Time
}

// Listen takes over a listener's descriptor. With -1 no call ever comes.
func Listen(fd int) (*Listener, error) {
	stop, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	// Since Linux 6.6 caller and receiver can hand one CPU back and forth, which is only faster.
	_ = unix.IoctlSetInt(fd, unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
	return &Listener{fd: fd, stop: stop}, nil
}

// Receive waits for a call, and reports false after Stop.
func (l *Listener) Receive() (*Call, bool) {
	fds := []unix.PollFd{{Fd: int32(l.fd), Events: unix.POLLIN}, {Fd: int32(l.stop), Events: unix.POLLIN}}
	calls, stop := &fds[0], &fds[1]
	for {
		// Once a goroutine has not yielded for 10 ms, the runtime's monitor takes its processor away at every poll,
		// and wakes some ten thousand times a second to do so.
		if time.Since(l.yielded) > 7*time.Millisecond {
			l.yielded = time.Now()
			runtime.Gosched()
		}
		// Nothing could interrupt receiving without a poll, and Go's poller would lose the handing over of the CPU.
		if _, err := unix.Poll(fds, -1); err != nil {
			continue
		}
		switch {
		case stop.Revents != 0:
			return nil, false
		case calls.Revents&(unix.POLLHUP|unix.POLLNVAL) != 0: // the last filtered process has gone
			calls.Fd = -1
		case calls.Revents&unix.POLLIN != 0:
			if c := new(Call); l.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(c)) {
				return c, true
			}
		}
	}
}

// Waiting reports whether the caller still waits, and so whether its thread id still names it.
func (l *Listener) Waiting(c *Call) bool {
	return l.ioctl(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&c.id))
}

// Answer fails the call with errno, or lets it run if that is 0. It reports whether the caller was still there.
func (l *Listener) Answer(c *Call, errno unix.Errno) bool {
	response := struct {
		id    uint64
		_     int64
		errno int32
		flags uint32
	}{id: c.id, errno: -int32(errno)}
	if errno == 0 {
		response.flags = unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE
	}
	return l.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&response))
}

func (l *Listener) ioctl(request uintptr, arg unsafe.Pointer) bool {
	for {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(l.fd), request, uintptr(arg))
		// Only one try at receiving is sure not to block after a poll.
		if errno != unix.EINTR || request == unix.SECCOMP_IOCTL_NOTIF_RECV {
			return errno == 0
		}
	}
}

// Stop makes Receive return.
func (l *Listener) Stop() { _, _ = unix.Write(l.stop, []byte{1, 0, 0, 0, 0, 0, 0, 0}) }

// Close releases a listener that nothing uses any more. From then on every reported call fails with ENOSYS.
func (l *Listener) Close() {
	unix.Close(l.fd)
	unix.Close(l.stop)
}
