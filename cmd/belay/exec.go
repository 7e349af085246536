package main

import (
	"os"
	"slices"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/hint"
)

func execCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "exec NAME -- COMMAND...",
		Short: "Run a command in a running sandbox",
		Long: `Run a command in a running sandbox, under its policy, as one step. It starts in the current
folder if that is in the sandbox's workspace, and exits as "belay run" does.`,
		Example:           "  belay run --detach --name task1\n  belay exec task1 -- go test ./...",
		ValidArgsFunction: completeSessions,
		RunE: func(_ *cobra.Command, args []string) error {
			if len(args) > 1 && args[1] == "--" {
				args = slices.Delete(args, 1, 2)
			}
			if len(args) < 2 {
				return exitWith(statusFailed, hint.Errorf("for example: belay exec task1 -- ls", "exec needs a sandbox's name and a command"))
			}
			return exitWith(execIn(args[0], args[1:]))
		},
	}
	cmd.Flags().SetInterspersed(false)
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error { return exitWith(statusFailed, flagError(cmd, err)) })
	return cmd
}

func execIn(name string, args []string) (int, error) {
	caught := catchSignalsSoon()
	session, err := control.Find(name)
	if err != nil {
		return statusFailed, err
	}
	conn, err := control.Dial(session, control.OpExec)
	if err != nil {
		return statusFailed, err
	}
	defer conn.Close()
	request := control.ExecRequest{Args: args, Cwd: realCwd(), PID: os.Getpid()}
	if term := os.Getenv("TERM"); term != "" {
		request.Env = []string{"TERM=" + term} // this terminal may be of another kind than the sandbox's first
	}
	signals := caught()
	var result control.ExecResult
	if err = conn.Send(request, 0, 1, 2); err == nil {
		go func() {
			for sig := range signals {
				_ = conn.Send(sig.(syscall.Signal)) // if the sandbox is gone, Receive says so
			}
		}()
		_, err = conn.Receive(&result)
	}
	if err != nil {
		return statusFailed, hint.Errorf("`belay log` shows how far it came", "sandbox %s ended under the command: %w", name, err)
	}
	return result.Status, result.Failure.Err()
}
