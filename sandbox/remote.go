package sandbox

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/wire"
)

// register claims the session's name.
func (s *Sandbox) register() (err error) {
	s.control, err = control.Listen(control.Session{
		ID: s.id, Name: s.config.Name, Workspace: s.workspace.Root, PID: os.Getpid(), Command: s.config.Policy.Command, Started: s.began,
	})
	if err == nil {
		s.later(s.control.Close)
	}
	return err
}

// serveControl answers the user's other belay commands.
func (s *Sandbox) serveControl() {
	handlers := s.broker.Handlers(s.reload)
	handlers[control.OpExec] = s.serveExec
	handlers[control.OpStop] = func(*wire.Conn) {
		s.life.end(fmt.Errorf("%w: stopped by `belay stop`", ErrClosed))
		_ = s.Close() // whoever started the sandbox gets the error too
	}
	go s.control.Serve(handlers)
}

func (s *Sandbox) serveExec(conn *wire.Conn) {
	var request control.ExecRequest
	fds, err := conn.Receive(&request)
	if err != nil || len(fds) != 3 {
		wire.CloseAll(fds)
		return
	}
	// Close waits for the result to be sent, as this process may exit next.
	if err := s.life.enter(); err != nil {
		wire.CloseAll(fds)
		_ = conn.Send(execResult(Status(err), err))
		return
	}
	defer s.life.leave()
	_ = conn.Send(execResult(s.runFor(conn, request, fds))) // the caller may have gone
}

func (s *Sandbox) runFor(conn *wire.Conn, request control.ExecRequest, fds []int) (int, error) {
	var streams [3]*os.File
	for i, fd := range fds {
		streams[i] = os.NewFile(uintptr(fd), "stream")
		defer streams[i].Close()
	}
	c := Cmd{Args: request.Args, Env: request.Env, Stdin: streams[0], Stdout: streams[1], Stderr: streams[2], caller: request.PID}
	if dir, err := filepath.Rel(s.workspace.Root, request.Cwd); err == nil && filepath.IsLocal(dir) {
		c.Dir = dir
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	signals := make(chan os.Signal, 16)
	c.Signals = signals
	go func() {
		defer cancel()
		for {
			var sig syscall.Signal
			if _, err := conn.Receive(&sig); err != nil {
				return
			}
			select {
			case signals <- sig:
			default:
			}
		}
	}()
	return s.Run(ctx, c)
}

func execResult(status int, err error) control.ExecResult {
	return control.ExecResult{Status: status, Failure: control.FailureOf(err)}
}
