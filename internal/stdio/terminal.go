package stdio

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// leaveFullScreen undoes what a full-screen program that was killed could not: the alternate screen, a hidden
// cursor, mouse and focus reports, bracketed paste and colours.
const leaveFullScreen = "\x1b[?1047l\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?1004l\x1b[?2004l\x1b[0m"

// A terminal joins the user's terminal to the sandbox's own.
type terminal struct {
	user     *os.File // where the size comes from and the output goes
	keyboard *os.File // stdin, if it is a terminal
	caller   int
	piped    bool // stdout is not: the next program in the pipeline may be using the terminal too
	master   *os.File
	slave    int // kept open, so that the master reads on while the command has it closed
	wake     int // an eventfd that ends relayInput
	relaying sync.WaitGroup

	mu        sync.Mutex
	saved     *unix.Termios // the user's modes, while they are replaced
	suspended bool
}

func (s *Streams) connectTerminal(i int, user *os.File, c Config) error {
	if s.tty == nil {
		master, slave, err := c.Terminal()
		if err != nil {
			return err
		}
		err = unix.SetNonblock(master, true)
		wake, wakeErr := unix.Eventfd(0, unix.EFD_CLOEXEC)
		s.tty = &terminal{user: user, caller: c.Caller, piped: true, master: os.NewFile(uintptr(master), "terminal"), slave: slave, wake: wake}
		s.Terminal = i
		if err = errors.Join(err, wakeErr); err != nil {
			return err
		}
		// In the background the modes are those of the shell's line editor, and the defaults serve better.
		if modes, err := unix.IoctlGetTermios(descriptor(user), unix.TCGETS); err == nil && s.tty.foreground(user) {
			_ = unix.IoctlSetTermios(slave, unix.TCSETS, modes)
		}
		s.Resize()
	}
	switch {
	case i == 0:
		s.tty.keyboard = user
	case i == 1:
		s.tty.user, s.tty.piped = user, false
	case s.tty.piped:
		s.tty.user = user
	}
	s.FDs[i] = s.tty.slave
	return nil
}

// screen returns where the sandbox's terminal is shown. If only stdin is a terminal, it may not be writable.
func (t *terminal) screen() io.Writer {
	if flags, err := unix.FcntlInt(uintptr(descriptor(t.user)), unix.F_GETFL, 0); err != nil || flags&unix.O_ACCMODE == unix.O_RDONLY {
		return io.Discard
	}
	return t.user
}

// foreground reports whether the caller could read f and set its modes without being stopped for it.
func (t *terminal) foreground(f *os.File) bool {
	if t.caller == 0 {
		group, err := unix.IoctlGetInt(descriptor(f), unix.TIOCGPGRP)
		return err != nil || group == unix.Getpgrp() // an error: it is not our controlling terminal
	}
	// The kernel answers that question only within the terminal's own session.
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", t.caller))
	var state string
	var parent, group, session, controlling, inFront int
	_, err := fmt.Sscan(string(stat[bytes.LastIndexByte(stat, ')')+1:]), &state, &parent, &group, &session, &controlling, &inFront)
	device, _ := unix.IoctlGetUint32(descriptor(f), unix.TIOCGDEV)
	return err != nil || uint32(controlling) != device || group == inFront
}

// Resize gives the sandbox's terminal the size of the user's.
func (s *Streams) Resize() {
	if s.tty == nil {
		return
	}
	if size, err := unix.IoctlGetWinsize(descriptor(s.tty.user), unix.TIOCGWINSZ); err == nil {
		_ = unix.IoctlSetWinsize(descriptor(s.tty.master), unix.TIOCSWINSZ, size)
	}
}

// Suspend gives the user's terminal back while the command is stopped, and Resume takes it again.
func (s *Streams) Suspend() { s.setSuspended(true) }

// Resume undoes Suspend.
func (s *Streams) Resume() {
	s.setSuspended(false)
	s.Resize()
}

func (s *Streams) setSuspended(suspended bool) {
	if t := s.tty; t != nil && t.keyboard != nil {
		t.mu.Lock()
		t.suspended = suspended
		t.mu.Unlock()
		t.followModes()
	}
}

// followModes puts the user's terminal in the mode that the moment calls for, and reports whether to read it.
// Normally that is raw mode, with the sandbox's terminal doing the echo, the line editing and the signals.
func (t *terminal) followModes() (read bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	fd := descriptor(t.keyboard)
	if !t.foreground(t.keyboard) {
		return false
	}
	raw := !t.suspended && (!t.piped || t.wantsKeys())
	if t.saved != nil {
		if !raw {
			_ = unix.IoctlSetTermios(fd, unix.TCSETSW, t.saved)
			t.saved = nil
		}
		return raw
	}
	modes, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil || !raw {
		// If it is not reading lines, a pager further down the pipeline has it.
		return err == nil && !t.suspended && modes.Lflag&unix.ICANON != 0
	}
	saved := *modes
	modes.Iflag &^= unix.IGNBRK | unix.BRKINT | unix.PARMRK | unix.ISTRIP | unix.INLCR | unix.IGNCR | unix.ICRNL | unix.IXON
	modes.Lflag &^= unix.ECHO | unix.ECHONL | unix.ICANON | unix.ISIG | unix.IEXTEN
	if !t.piped {
		modes.Oflag &^= unix.OPOST
	}
	modes.Cc[unix.VMIN], modes.Cc[unix.VTIME] = 1, 0
	if unix.IoctlSetTermios(fd, unix.TCSETS, modes) == nil {
		t.saved = &saved
	}
	return true
}

// FullScreen reports whether the command has its terminal to itself, so that a stray line would spoil it.
func (s *Streams) FullScreen() bool { return s.tty != nil && s.tty.wantsKeys() }

// wantsKeys reports whether the command has turned off the echo or the line editing.
func (t *terminal) wantsKeys() bool {
	const cooked = unix.ICANON | unix.ECHO
	modes, err := unix.IoctlGetTermios(t.slave, unix.TCGETS)
	return err == nil && modes.Lflag&cooked != cooked
}

func (t *terminal) start() {
	if t.keyboard != nil {
		t.followModes()
		t.relaying.Go(t.relayInput)
	}
}

// relayInput polls, since a read of the user's terminal could not be called off and would steal the next line. It
// looks up every so often because nothing announces `fg`, or a change of modes.
func (t *terminal) relayInput() {
	const lookUpMs = 100
	buf := make([]byte, 4096)
	for {
		fds := []unix.PollFd{{Fd: int32(t.wake), Events: unix.POLLIN}, {Fd: -1, Events: unix.POLLIN}}
		if t.followModes() {
			fds[1].Fd = int32(descriptor(t.keyboard))
		}
		_, _ = unix.Poll(fds, lookUpMs)
		if fds[0].Revents != 0 || fds[1].Revents&(unix.POLLHUP|unix.POLLERR|unix.POLLNVAL) != 0 {
			return
		}
		if fds[1].Revents == 0 || !t.followModes() {
			continue
		}
		n, err := unix.Read(int(fds[1].Fd), buf)
		if err != nil {
			continue
		}
		if n == 0 { // Ctrl-D, while the user's terminal reads lines
			n = copy(buf, "\x04")
		}
		if _, err := t.master.Write(buf[:n]); err != nil {
			return
		}
	}
}

func (t *terminal) stopInput() {
	_, _ = unix.Write(t.wake, []byte{1, 0, 0, 0, 0, 0, 0, 0})
	_ = t.master.SetWriteDeadline(time.Now())
	t.relaying.Wait()
}

func (t *terminal) close() {
	if t.saved != nil {
		if t.wantsKeys() && t.saved.Lflag&unix.ICANON != 0 {
			_, _ = io.WriteString(t.screen(), leaveFullScreen)
		}
		_ = unix.IoctlSetTermios(descriptor(t.keyboard), unix.TCSETSW, t.saved)
	}
	unix.Close(t.slave)
	unix.Close(t.wake)
}
