package main

import (
	"errors"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/hint"
)

func stopCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "stop NAME...",
		Short:             "End a running sandbox",
		Long:              "End a running sandbox. Its commands get SIGTERM, and two seconds later SIGKILL.",
		Example:           "  belay stop task1",
		ValidArgsFunction: completeSessions,
		RunE: func(_ *cobra.Command, names []string) error {
			if len(names) == 0 {
				return hint.Errorf("`belay ps` lists them", "stop needs the name of a sandbox")
			}
			var errs []error
			for _, name := range names {
				errs = append(errs, stopSession(name))
			}
			if err := errors.Join(errs...); err != nil {
				return exitWith(statusNo, err)
			}
			return nil
		},
	}
}

func stopSession(name string) error {
	session, err := control.Find(name)
	if err != nil {
		return err
	}
	_ = syscall.Kill(session.PID, syscall.SIGCONT) // after Ctrl-Z it would not answer
	conn, err := control.Dial(session, control.OpStop)
	if err != nil {
		return err
	}
	_, _ = conn.Receive(new(bool)) // returns when the session hangs up
	return conn.Close()
}
