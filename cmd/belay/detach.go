package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/sandbox"
)

// The process that stays behind has stayingVariable set. It has the caller's streams while it starts, so that it can
// ask for trust and report errors, and then writes a byte to readyFD.
const (
	stayingVariable = "BELAY_STAYS_BEHIND"
	readyFD         = 3
)

func (f *runFlags) runDetached(args []string) error {
	if os.Getenv(stayingVariable) != "" {
		return f.stayBehind(args)
	}
	// An inherited pipe or lock would be held for as long as the sandbox lives.
	_ = unix.CloseRange(readyFD, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC) // a kernel without it starts no sandbox
	ready, theirs, err := os.Pipe()
	if err != nil {
		return exitWith(statusFailed, err)
	}
	child := &exec.Cmd{
		Path: "/proc/self/exe", Args: os.Args, Env: append(os.Environ(), stayingVariable+"=1"),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, ExtraFiles: []*os.File{theirs},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	signals := catchSignals()
	if err := errors.Join(child.Start(), theirs.Close()); err != nil {
		return exitWith(statusFailed, err)
	}
	go func() {
		for sig := range signals {
			_ = child.Process.Signal(sig) // Ctrl-C at its question does not reach another session
		}
	}()
	if n, _ := io.ReadFull(ready, make([]byte, 1)); n == 1 {
		return nil
	}
	_ = child.Wait() // it has said why
	if status := child.ProcessState.ExitCode(); status > 0 {
		return exitWith(status, nil)
	}
	return exitWith(statusFailed, nil)
}

func (f *runFlags) stayBehind(args []string) error {
	unix.CloseOnExec(readyFD)
	_ = os.Unsetenv(stayingVariable) // cannot fail
	s, err := sandbox.Start(context.Background(), f.config)
	if err != nil {
		return exitWith(statusFailed, err)
	}
	defer s.Close()
	signals := catchSignals()
	label := cmp.Or(f.config.Name, s.ID())
	output, err := openOutput(s, label, len(args) > 0)
	if err != nil {
		return exitWith(statusFailed, err)
	}
	ended := make(chan struct{})
	if len(args) > 0 {
		p, err := s.Spawn(context.Background(), sandbox.Cmd{Args: args, Dir: startDir(s), Stdout: output, Stderr: output, Agent: true})
		if err != nil {
			return exitWith(sandbox.Status(err), err)
		}
		go func() {
			defer close(ended)
			if _, err := p.Wait(); err != nil {
				printError(output, err)
			}
		}()
		if !f.quiet {
			printLine("belay: its output goes to " + text.Safe(output.Name()))
		}
	}
	fmt.Println(label)
	if err := letGo(output); err != nil {
		return exitWith(statusFailed, err)
	}
	for {
		select {
		case <-s.Done():
		case <-ended:
		case sig := <-signals:
			if sig != unix.SIGTERM && sig != unix.SIGINT && sig != unix.SIGHUP {
				continue
			}
		}
		return s.Close()
	}
}

// openOutput opens the file for a detached command's output and belay's notices. Each name has one.
func openOutput(s *sandbox.Sandbox, label string, hasCommand bool) (*os.File, error) {
	if !hasCommand {
		return os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	}
	ws, err := state.Open(s.Workspace())
	if err != nil {
		return nil, err
	}
	return os.OpenFile(filepath.Join(ws.Dir, "output-"+label+".txt"), os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
}

// letGo gives the caller's streams up, so that `$(belay run --detach)` returns, and tells it that all is well.
func letGo(output *os.File) error {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return err
	}
	defer null.Close()
	err = errors.Join(unix.Dup3(int(null.Fd()), 0, 0), unix.Dup3(int(output.Fd()), 1, 0), unix.Dup3(int(output.Fd()), 2, 0))
	if err == nil {
		_, err = unix.Write(readyFD, []byte{1})
	}
	return errors.Join(err, unix.Close(readyFD))
}
