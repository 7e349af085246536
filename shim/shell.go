package shim

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/belay-sandbox/belay/policy"
)

const relayName = "belay-script-relay"

// Main is the shell shim. It returns at once unless this binary has been mounted over a shell, and then it never
// returns: it shows the gate what the shell is about to run, and becomes the real shell if that is allowed.
func Main() {
	self, err := os.Executable()
	if err != nil || unix.Access(realShells+self, unix.X_OK) != nil {
		return
	}
	if os.Args[0] == relayName {
		relay(os.Stdin, os.Stdout)
		os.Exit(0)
	}
	// BusyBox is the shell and everything else as well.
	if filepath.Base(self) != "busybox" || isShell(os.Args[0]) {
		err = clearShell(self)
	}
	if err == nil {
		err = syscall.Exec(realShells+self, os.Args, os.Environ())
	}
	fmt.Fprintf(os.Stderr, "%s: %v\n", filepath.Base(os.Args[0]), err)
	os.Exit(statusRefused)
}

// clearShell returns nil if the shell may start.
func clearShell(self string) error {
	args := parseShellArgs(os.Args)
	var first script
	if args.inline {
		first = readScript(args.source)
	}
	more, err := ask(&policy.Exec{Argv: os.Args, Path: self, Resolved: self}, first)
	if err != nil || !more || args.inline || args.idle {
		return err
	}

	fd := 0
	if number, ok := strings.CutPrefix(strings.Replace(args.source, "/proc/self/", "/dev/", 1), "/dev/fd/"); ok {
		fd, _ = strconv.Atoi(number)
	} else if args.source != "" && args.source != "/dev/stdin" {
		return clearFile(args.source)
	}
	switch offset, err := unix.Seek(fd, 0, io.SeekCurrent); {
	case term.IsTerminal(fd): // a person is typing
		return nil
	case errors.Is(err, unix.ESPIPE):
		return startRelay(fd)
	case err != nil:
		return nil // closed
	default:
		if args.source != "" { // the shell opens it afresh
			offset = 0
		}
		return clearFrom(fd, offset)
	}
}

func clearFile(path string) error {
	info, err := os.Stat(path)
	if err != nil && !strings.Contains(path, "/") { // bash then looks on PATH
		for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
			if info, err = os.Stat(filepath.Join(dir, path)); err == nil {
				path = filepath.Join(dir, path)
				break
			}
		}
	}
	if err == nil && info.Mode()&os.ModeNamedPipe != 0 {
		_, err = ask(nil, script{problem: errors.New("it is a named pipe")})
		return err
	}
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil // the shell will say so
	}
	defer unix.Close(fd)
	return clearFrom(fd, 0)
}

// clearFrom judges the script in a file without moving its offset.
func clearFrom(fd int, offset int64) error {
	var source []byte
	for buf := make([]byte, 64<<10); len(source) < maxScript; {
		n, _ := unix.Pread(fd, buf, offset+int64(len(source)))
		if n <= 0 {
			break
		}
		source = append(source, buf[:n]...)
	}
	_, err := ask(nil, readScript(string(source)))
	return err
}

// ask returns an error unless the gate allows a script, and reports whether it wants to see the rest.
func ask(shell *policy.Exec, s script) (more bool, err error) {
	conn, err := net.Dial("unix", gateSocket)
	if err != nil {
		return false, fmt.Errorf("cannot reach belay's command gate: %w", err)
	}
	defer conn.Close()
	request := shellRequest{Shell: shell}
	request.Dir, _ = unix.Getwd()
	for _, argv := range s.commands {
		request.Commands = append(request.Commands, shellExec(argv))
	}
	if s.problem != nil {
		request.Unreadable = s.problem.Error()
	}
	var answer [1]byte
	if err = json.NewEncoder(conn).Encode(request); err == nil {
		_, err = conn.Read(answer[:])
	}
	switch {
	case err != nil:
		return false, fmt.Errorf("no answer from belay's command gate: %w", err)
	case answer[0] == answerNo:
		return false, os.ErrPermission
	}
	return answer[0] == answerYesSoFar, nil
}

// shellExec finds a command's program as the shell will, if it exists yet.
func shellExec(argv []string) policy.Exec {
	x, _ := locate(argv, os.Getenv("PATH"), func(path string) (string, error) {
		if unix.Access(path, unix.X_OK) != nil {
			return "", os.ErrNotExist
		}
		return filepath.EvalSymlinks(path)
	})
	return x
}

// startRelay puts a second process between a pipe and the shell. A pipe cannot be read ahead without taking from
// it, and an agent may go on writing commands to it for hours.
func startRelay(fd int) error {
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return err
	}
	_, err := syscall.ForkExec("/proc/self/exe", []string{relayName}, &syscall.ProcAttr{
		Env: os.Environ(), Files: []uintptr{uintptr(fd), uintptr(pipe[1]), ^uintptr(0)},
		Sys: &syscall.SysProcAttr{Setpgid: true}, // Ctrl-C is for the shell
	})
	if err != nil {
		return err
	}
	return unix.Dup3(pipe[0], fd, 0)
}

// relay copies a script to its shell, whole statements at a time, once the gate has allowed them.
func relay(in, out *os.File) {
	go func() { // with no events asked for, poll returns when the shell has closed its end
		for fds := []unix.PollFd{{Fd: int32(out.Fd())}}; fds[0].Revents == 0; {
			_, _ = unix.Poll(fds, -1)
		}
		os.Exit(0)
	}()
	var pending []byte
	for buf, last := make([]byte, 64<<10), false; !last; {
		n, err := in.Read(buf)
		pending, last = append(pending, buf[:n]...), err != nil || len(pending) > maxScript
		whole := pending
		if !last {
			whole = pending[:bytes.LastIndexByte(pending, '\n')+1]
		}
		s := readScript(string(whole))
		if !last && (len(whole) == 0 || s.incomplete) {
			continue
		}
		if _, err := ask(nil, s); err != nil {
			fmt.Fprintf(out, "\nexit %d\n", statusRefused)
			return
		}
		if s.ends { // the rest is input for the program that replaced the shell
			_, _ = io.Copy(out, io.MultiReader(bytes.NewReader(pending), in))
			return
		}
		if _, err := out.Write(whole); err != nil {
			return
		}
		pending = pending[len(whole):]
	}
}
