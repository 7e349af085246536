package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/doctor"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
	"github.com/belay-sandbox/belay/sandbox"
)

func doctorCommand() *cobra.Command {
	var asJSON, profile bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say which protections this machine gives, and how to get the rest",
		Long: `Start throwaway sandboxes to see which protections this machine gives, and print the fix for
each one that is missing. It exits 1 if the full sandbox cannot start.`,
		Example: "  belay doctor\n  belay doctor --apparmor-profile | sudo tee /etc/apparmor.d/belay",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return withScratchHome(func(ctx context.Context, dir, exe string) error {
				if profile {
					fmt.Print(doctor.AppArmorProfile(exe))
					return nil
				}
				checks, isolation := doctor.Examine(exe, trial(ctx, filepath.Join(dir, "workspace"), exe))
				if ctx.Err() != nil {
					return context.Cause(ctx)
				}
				return printChecks(checks, isolation, asJSON)
			})
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON Lines")
	cmd.Flags().BoolVar(&profile, "apparmor-profile", false, "print the AppArmor profile that Ubuntu 24.04 needs for this binary")
	return cmd
}

// withScratchHome calls do with the user's home, policy, state and proxy out of reach, and then cleans up.
func withScratchHome(do func(ctx context.Context, dir, exe string) error) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGPIPE)
	defer stop()
	exe, err := os.Executable()
	if err != nil {
		return hint.Errorf("belay needs /proc to be mounted", "finding belay's own binary: %w", err)
	}
	temp, err := os.MkdirTemp("", "belay-check-")
	if err != nil {
		return hint.Errorf("set TMPDIR to a folder that you can write", "%w", err)
	}
	defer os.RemoveAll(temp)
	dir, err := filepath.Abs(temp)
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir)
	}
	for name, folder := range map[string]string{"HOME": "home", "XDG_STATE_HOME": "state", "XDG_CONFIG_HOME": "config"} {
		err = errors.Join(err, os.Setenv(name, filepath.Join(dir, folder)), os.Mkdir(filepath.Join(temp, folder), 0o700))
	}
	for _, name := range []string{"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"} {
		err = errors.Join(err, os.Unsetenv(name), os.Unsetenv(strings.ToLower(name)))
	}
	if err != nil {
		return err
	}
	return do(ctx, dir, exe)
}

// trial runs belay itself in the sandbox, as the one program that is sure to exist.
func trial(ctx context.Context, workspace, exe string) doctor.Trial {
	return func(isolation, yaml string) ([]string, error) {
		if err := os.MkdirAll(workspace, 0o700); err != nil {
			return nil, err
		}
		var notices []string
		args := []string{exe, "version"}
		s, err := sandbox.Start(ctx, sandbox.Config{
			Workspace: workspace, Isolation: sandbox.Isolation(isolation), Policy: policy.Options{Command: args, Overrides: []byte(yaml)},
			Notice: func(line string) { notices = append(notices, line) },
		})
		if err != nil {
			return nil, err
		}
		status, err := s.Run(ctx, sandbox.Cmd{Args: args})
		if err == nil && status != 0 {
			err = fmt.Errorf("a trial command ended with status %d", status)
		}
		err = errors.Join(err, s.Close())
		return notices, err
	}
}

func printChecks(checks []doctor.Check, isolation string, asJSON bool) (err error) {
	if asJSON {
		err = printJSONLines(checks)
	} else {
		for _, c := range checks {
			fmt.Printf("%-8s %-16s %s\n", map[bool]string{true: "ok", false: "missing"}[c.OK], c.Name, text.Safe(c.Detail))
			for _, fix := range c.Fix {
				fmt.Printf("%25s %s\n", "fix:", text.Safe(fix))
			}
		}
	}
	switch isolation {
	case "":
		return exitWith(statusNo, errors.New("no sandbox can start on this machine"))
	case "partial", "minimal":
		return exitWith(statusNo, hint.Errorf("apply the fixes, or ask for less with `belay run --isolation "+isolation+"`", "the full sandbox cannot start on this machine"))
	}
	fmt.Fprintln(os.Stderr, "\nThe full sandbox works here. `belay verify` tries to get out of it.")
	return err
}

func printJSONLines[T any](list []T) (err error) {
	for _, item := range list {
		err = errors.Join(err, printJSON(os.Stdout, item))
	}
	return err
}
