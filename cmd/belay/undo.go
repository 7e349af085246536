package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/internal/undo"
)

const selectionHelp = `STEP is a number from ` + "`belay log`" + `, and last is the last step that changed files. With no
selection it is the latest session that changed files and is not yet undone.`

// A selector is the part of the command line that diff and undo share.
type selector struct {
	undo.Selection
	ws    *state.Workspace
	paths []string
}

func (s *selector) addFlags(cmd *cobra.Command) {
	cmd.Flags().Uint64Var(&s.Since, "since", 0, "`STEP` and all later steps")
	cmd.Flags().StringVar(&s.Session, "session", "", "all of session `S`: an id, a running session's name, or last")
}

func (s *selector) parse(g *globals, cmd *cobra.Command, args []string) (err error) {
	if dash := cmd.ArgsLenAtDash(); dash >= 0 {
		args, s.paths = args[:dash], args[dash:]
	}
	given := len(args)
	for _, flag := range []string{"since", "session"} {
		if !cmd.Flags().Changed(flag) {
			continue
		}
		// An unset shell variable must not turn into "the whole session".
		if given++; s.Selection == (undo.Selection{}) {
			return hint.Errorf("`belay log` shows the sessions, and the steps from 1", "--%s names nothing", flag)
		}
	}
	for _, arg := range args {
		s.Step, _ = strconv.ParseUint(arg, 10, 64)
		if s.Last = arg == "last"; s.Step == 0 && !s.Last {
			return hint.Errorf("for a path, write `"+cmd.CommandPath()+" -- "+text.Quote(arg)+"`; for a session, --session", "%q is not a step number", arg)
		}
	}
	if given > 1 {
		return hint.Errorf("give one of STEP, last, --since and --session", "more than one selection")
	}
	if s.ws, err = g.workspace(); err != nil {
		return err
	}
	// The journal can outlast the log, so an ID that the log does not know may still be good.
	if s.Session != "" {
		if id, err := audit.FindSession(s.ws, s.Session); err == nil {
			s.Session = id
		}
	}
	for i, arg := range s.paths {
		if s.paths[i] = workspacePath(s.ws, arg); arg == "" || filepath.IsAbs(s.paths[i]) {
			return hint.Errorf("name a path within it, or another workspace with -C", "%q is not in the workspace %s", arg, s.ws.Root)
		}
	}
	return nil
}

// workspacePath returns a path as the journal names it: relative to the workspace, or absolute outside it.
// The argument starts at the current folder if that is in the workspace, and otherwise at the workspace.
func workspacePath(ws *state.Workspace, arg string) string {
	if !filepath.IsAbs(arg) {
		cwd, _ := state.Resolve(".")
		if !hostexec.Within(cwd, ws.Root) {
			cwd = ws.Root
		}
		arg = filepath.Join(cwd, arg)
	}
	if arg = resolveAbove(ws, filepath.Clean(arg)); hostexec.Within(arg, ws.Root) {
		arg, _ = filepath.Rel(ws.Root, arg)
	}
	return arg
}

// resolveAbove follows the symlinks that lead to the workspace, and none within it.
func resolveAbove(ws *state.Workspace, p string) string {
	for dir := p; dir != "/" && !hostexec.Within(p, ws.Root); dir = filepath.Dir(dir) {
		if real, _ := filepath.EvalSymlinks(dir); real == ws.Root {
			return ws.Root + p[len(dir):]
		}
	}
	return p
}

// answerNo gives the errors that are an answer rather than a misuse their exit status.
func answerNo(err error) error {
	if _, conflict := errors.AsType[*undo.ConflictError](err); conflict || errors.Is(err, undo.ErrNothing) || errors.Is(err, undo.ErrNotInTrash) {
		return exitWith(statusNo, err)
	}
	return err
}

func printWarnings(lines []string) {
	for _, line := range lines {
		fmt.Fprintln(os.Stderr, "belay: warning: "+line)
	}
}

// confirmed asks if there is a person to ask. Anything but a yes ends the command.
func confirmed(question string) error {
	if !isTerminal(os.Stdin) {
		return nil
	}
	fmt.Fprint(os.Stderr, question+" [y/N] ")
	answer, _ := bufio.NewReader(os.Stdin).ReadString('\n')
	if answer = strings.ToLower(strings.TrimSpace(answer)); answer != "y" && answer != "yes" {
		return exitWith(statusNo, errors.New("nothing was changed"))
	}
	return nil
}

// undoOptions is `belay undo` with its flags.
type undoOptions struct {
	selector
	dryRun, force, yes, json bool
}

func undoCommand(g *globals) *cobra.Command {
	var o undoOptions
	cmd := &cobra.Command{
		Use:   "undo [STEP | last | --since STEP | --session S] [-- PATH...]",
		Short: "Take back what a session or a step did to the workspace",
		Long: "Take back what a session or a step did to the workspace, also while it is running.\n\n" + selectionHelp + `

If a file has changed since, nothing is changed and the status is 1. An undo is a step
itself, and whatever it removes or overwrites goes to the trash.`,
		Example: `  belay undo                  # the latest session; again, the one before
  belay undo last             # the last step, which may be an undo
  belay undo --since 12 -n    # show what going back to before step 12 would do
  belay undo -- src/main.go   # only this file`,
		RunE: func(cmd *cobra.Command, args []string) error {
			g.lookOnly = o.dryRun
			if err := o.parse(g, cmd, args); err != nil {
				return err
			}
			// Whoever types the killed command again does not mean to go further back, or to undo the undo.
			if g.finished && (o.Last || o.Selection == undo.Selection{}) {
				fmt.Fprintln(os.Stderr, "belay: nothing more was undone; run this again if you meant to go on")
				return nil
			}
			return answerNo(o.run())
		},
	}
	o.addFlags(cmd)
	cmd.Flags().BoolVarP(&o.dryRun, "dry-run", "n", false, "only show what would be done, path by path")
	cmd.Flags().BoolVar(&o.force, "force", false, "go ahead where files have changed since, and keep the newer versions in the trash")
	cmd.Flags().BoolVarP(&o.yes, "yes", "y", false, "do not ask")
	cmd.Flags().BoolVar(&o.json, "json", false, "print the changes and conflicts as JSON Lines")
	return cmd
}

func (o *undoOptions) run() error {
	plan, err := undo.NewPlan(o.ws, o.Selection, o.paths)
	if err != nil {
		return err
	}
	printWarnings(plan.Warnings)
	if plan.Empty() {
		fmt.Fprintf(os.Stderr, "belay: nothing to undo: the files are as they were before %s\n", plan.Title)
		return nil
	}
	blocked := len(plan.Conflicts) > 0 && !o.force
	if o.json || o.dryRun || !blocked {
		if err := o.show(plan); err != nil {
			return err
		}
	}
	switch {
	case blocked:
		return &undo.ConflictError{Conflicts: plan.Conflicts}
	case o.dryRun:
		fmt.Fprintf(os.Stderr, "belay: would undo %s: %s\n", plan.Title, plan.Summary())
		return nil
	case !o.yes:
		if err := confirmed(o.question(plan)); err != nil {
			return err
		}
	}
	result, err := plan.Apply(o.force)
	printWarnings(result.Warnings)
	if err == nil && result.Step != 0 {
		fmt.Fprintf(os.Stderr, "belay: undid %s (%s); `belay undo %d` takes that back\n", plan.Title, plan.Summary(), result.Step)
	}
	return err
}

// question names a session's command, since its ID means nothing to a person.
func (o *undoOptions) question(plan *undo.Plan) string {
	title := plan.Title
	if plan.Session != "" && isTerminal(os.Stdin) {
		if command := audit.CommandOf(o.ws, plan.Session); command != "" {
			title += ", `" + command + "`"
		}
	}
	return fmt.Sprintf("Undo %s (%s)?", title, plan.Summary())
}

func (o *undoOptions) show(plan *undo.Plan) error {
	out := bufio.NewWriter(os.Stdout)
	if o.json {
		for _, c := range plan.Changes {
			printJSONLine(out, c)
		}
		for _, c := range plan.Conflicts {
			printJSONLine(out, struct {
				Action string `json:"action"`
				undo.Conflict
			}{"conflict", c})
		}
		return out.Flush()
	}
	const screenful = 30
	lines := plan.Lines(!o.dryRun)
	if more := len(lines) - screenful; more > 1 && !o.dryRun {
		lines = append(lines[:screenful], fmt.Sprintf("and %d more, which --dry-run lists", more))
	}
	for _, line := range lines {
		fmt.Fprintln(out, line)
	}
	for _, c := range plan.Conflicts {
		if o.force {
			fmt.Fprintf(out, "forced   %s: %s\n", text.Safe(c.Path), c.Reason)
		}
	}
	return out.Flush()
}

// printJSONLine leaves a failed write to show when out is flushed.
func printJSONLine(out io.Writer, v any) { _ = printJSON(out, v) }
