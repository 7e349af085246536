package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/rootfs"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/internal/unit"
	"github.com/belay-sandbox/belay/sandbox"
)

type runFlags struct {
	config                    sandbox.Config
	publish                   []string
	timeout                   string
	quiet, detach, failOnDeny bool
}

func runCommand(g *globals) *cobra.Command {
	var f runFlags
	cmd := &cobra.Command{
		Use:   "run [flags] [-- COMMAND...]",
		Short: "Run a command, or your shell, in a sandbox",
		Long: `Run a command, or your shell, in a sandbox around the workspace.

It exits as the command did: 128 + the signal if that killed it, 124 on timeout, 125 if belay
itself failed, 126 if the command was refused and 127 if it was not found.`,
		Example: `  belay run -- claude
  belay run --allow example.com -- curl https://example.com
  belay run --publish 3000 -- npm run dev
  belay run --detach --name task1`,
		RunE: func(_ *cobra.Command, args []string) error { return f.run(g, args) },
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	flags.StringVar(&f.config.Policy.File, "policy", "", "use this policy `FILE` instead of belay.yaml")
	flags.StringSliceVar(&f.config.Policy.Presets, "preset", nil, "add the built-in preset `NAME`")
	flags.StringArrayVar(&f.config.Policy.Allow, "allow", nil, "allow `HOST` or HOST:PORT for this run")
	flags.StringSliceVar(&f.publish, "publish", nil, "show the sandbox's `PORT` on the host's localhost")
	flags.StringVar(&f.timeout, "timeout", "", "stop after `DURATION`, such as 30m")
	flags.BoolVarP(&f.quiet, "quiet", "q", false, "print no summary at the end")
	flags.StringVar(&f.config.Name, "name", "", "a `NAME` for exec, ps and stop")
	flags.BoolVar(&f.detach, "detach", false, "keep the sandbox running in the background")
	flags.StringVar((*string)(&f.config.Isolation), "isolation", "full", "`LEVEL`: full, partial (no FUSE) or minimal (no namespaces)")
	flags.BoolVar(&f.config.NoAsk, "no-ask", false, "answer every question with no, at once")
	flags.BoolVar(&f.failOnDeny, "fail-on-deny", false, "exit 1 if anything was refused and the command still succeeded")
	// Any other status could be taken for the command's.
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error { return exitWith(statusFailed, flagError(cmd, err)) })
	return cmd
}

func (f *runFlags) run(g *globals, args []string) error {
	if err := f.complete(g, args); err != nil {
		return exitWith(statusFailed, err)
	}
	if f.detach {
		return f.runDetached(args)
	}
	if len(args) == 0 {
		args = []string{rootfs.Shell()}
		f.config.Policy.Command = args
	}
	// The first collection would fall in the middle of the start.
	percent := debug.SetGCPercent(-1)
	time.AfterFunc(100*time.Millisecond, func() { debug.SetGCPercent(percent) })

	c := sandbox.Cmd{Args: args, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, Agent: true}
	var more []os.Signal
	if isTerminal(os.Stdin) || isTerminal(os.Stderr) {
		c.Suspend, more = stopSelf, []os.Signal{syscall.SIGTSTP}
	}
	signals := catchSignalsSoon(more...)
	s, err := sandbox.Start(context.Background(), f.config)
	if err != nil {
		return exitWith(statusFailed, err)
	}
	c.Dir, c.Signals = startDir(s), signals()
	status, err := s.Run(context.Background(), c)
	return f.finish(s, status, err)
}

// complete fills the configuration in from the flags that need parsing, and from the surroundings.
func (f *runFlags) complete(g *globals, args []string) (err error) {
	if f.detach && f.failOnDeny {
		return hint.Errorf("look with `belay log --denied` instead", "--fail-on-deny cannot fail a run that is detached")
	}
	c := &f.config
	c.Workspace, c.Policy.Command = g.dir, args
	if c.Policy.Publish, c.Policy.Timeout, err = parseRunValues(f.publish, f.timeout); err != nil {
		return err
	}
	c.Notice = func(line string) {
		if !f.quiet || !strings.HasPrefix(line, "using presets") {
			printLine("belay: " + line)
		}
	}
	if isTerminal(os.Stdin) && isTerminal(os.Stderr) {
		c.Terminal = os.Stderr // a terminal is open both ways
	}
	return nil
}

func parseRunValues(ports []string, timeout string) (publish []uint16, limit time.Duration, err error) {
	for _, port := range ports {
		n, err := strconv.ParseUint(port, 10, 16)
		if err != nil || n == 0 {
			return nil, 0, hint.Errorf("give one number from 1 to 65535: it is the same inside and outside", "--publish: %q is not a port", port)
		}
		publish = append(publish, uint16(n))
	}
	if timeout != "" {
		if limit, err = unit.ParseDuration(timeout); err != nil {
			return nil, 0, fmt.Errorf("--timeout: %w", err)
		}
	}
	return publish, limit, nil
}

// printLine writes to stderr, which may be a terminal in raw mode.
func printLine(line string) {
	if isTerminal(os.Stderr) {
		line += "\r"
	}
	fmt.Fprintln(os.Stderr, line)
}

// startDir returns the current folder as the workspace knows it, or its root.
func startDir(s *sandbox.Sandbox) string {
	dir, err := filepath.Rel(s.Workspace(), realCwd())
	if err != nil || !filepath.IsLocal(dir) {
		return ""
	}
	return dir
}

func realCwd() string {
	cwd, _ := syscall.Getwd() // unlike $PWD, free of symlinks; empty if it was deleted
	return cwd
}

// finish closes the sandbox, says what happened, and returns how to exit.
func (f *runFlags) finish(s *sandbox.Sandbox, status int, err error) error {
	notFound := status == statusNotFound && err != nil // so nothing ran
	if closeErr := s.Close(); closeErr != nil {
		if err = errors.Join(err, closeErr); status == 0 {
			status = statusFailed
		}
	}
	if !f.quiet && !notFound {
		fmt.Fprint(os.Stderr, s.Summary())
	}
	if denials := s.Denials(); f.failOnDeny && status == 0 && denials > 0 {
		status, err = statusNo, hint.Errorf("see `belay log --denied`", "--fail-on-deny: %s refused", text.Count(denials, "operation"))
	}
	return exitWith(status, err)
}
