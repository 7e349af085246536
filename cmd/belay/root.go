package main

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/undo"
)

// version is set by the linker in a package build.
var version string

// globals holds the flags that every command takes.
type globals struct {
	dir string

	lookOnly bool // leave an interrupted undo as it is
	finished bool // this command began by finishing one
}

// root returns the workspace's folder without touching belay's state.
func (g *globals) root() (string, error) {
	if g.dir != "" {
		return state.Resolve(g.dir)
	}
	return state.Find(".")
}

// workspace opens the workspace, and finishes an undo that was killed in it.
func (g *globals) workspace() (*state.Workspace, error) {
	root, err := g.root()
	if err != nil {
		return nil, err
	}
	ws, err := state.Open(root)
	if err == nil && !g.lookOnly {
		var line string
		if line, g.finished = undo.Finish(ws); line != "" {
			fmt.Fprintln(os.Stderr, "belay: "+line)
		}
	}
	return ws, err
}

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

func useColour(f *os.File) bool {
	return os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb" && isTerminal(f)
}

// printJSON writes one line of a --json listing. That too may end up on a terminal.
func printJSON(w io.Writer, v any) error {
	line, err := audit.AppendJSON(nil, v)
	if err == nil {
		_, err = w.Write(line)
	}
	return err
}

func rootCommand() *cobra.Command {
	g := &globals{}
	root := &cobra.Command{
		Use:   "belay",
		Short: "A sandbox for coding agents, with file rules, an allowlist and undo",
		Example: `  belay run -- claude    # work in this repository, sandboxed
  belay log              # see what it did
  belay undo             # take it back`,
		SilenceErrors: true,
		SilenceUsage:  true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			return cmp.Or(refuseInside(cmd), refuseEmptyFlags(cmd))
		},
	}
	root.PersistentFlags().StringVarP(&g.dir, "workspace", "C", "",
		"use `DIR` as the workspace (default: the nearest folder upward with belay.yaml or .git)")
	root.SetFlagErrorFunc(flagError)
	view := &policyView{globals: g}
	root.AddCommand(
		runCommand(g), execCommand(), psCommand(), stopCommand(), homeCommand(g),
		initCommand(g), view.policyCommand(), view.trustCommand(),
		diffCommand(g), undoCommand(g), trashCommand(g),
		logCommand(g), watchCommand(g), approveCommand(), rejectCommand(), allowCommand(g),
		doctorCommand(), verifyCommand(), versionCommand(),
	)
	addCompletion(root)
	addUsageHints(root)
	return root
}

// group makes a command that only holds others, and that takes a misspelt one for misuse.
func group(cmd *cobra.Command, children ...*cobra.Command) *cobra.Command {
	cmd.SuggestionsMinimumDistance = 2
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return cmd.Help()
		}
		fix := "see `" + cmd.CommandPath() + " --help`"
		if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
			fix = fmt.Sprintf("did you mean %q?", near[0])
		}
		return hint.Errorf(fix, "%s has no command %q", cmd.CommandPath(), args[0])
	}
	cmd.AddCommand(children...)
	return cmd
}

// addUsageHints gives a command's usage as the hint for wrong arguments, where there is no better one.
func addUsageHints(parent *cobra.Command) {
	for _, sub := range parent.Commands() {
		addUsageHints(sub)
		if check := sub.Args; check != nil {
			sub.Args = func(cmd *cobra.Command, args []string) error {
				err := check(cmd, args)
				if err != nil && hint.Of(err) == "" {
					return hint.Errorf("the usage is `"+cmd.UseLine()+"`; --help has examples", "%w", err)
				}
				return err
			}
		}
	}
}

// addCompletion adds cobra's own command, which comes without examples.
func addCompletion(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	cmd, _, _ := root.Find([]string{"completion"})
	examples := map[string]string{
		"bash": "  source <(belay completion bash)", "zsh": "  source <(belay completion zsh)",
		"fish": "  belay completion fish | source", "powershell": "  belay completion powershell | Invoke-Expression",
	}
	cmd.Example = examples["bash"]
	for _, shell := range cmd.Commands() {
		shell.Example = examples[shell.Name()]
	}
}

// refuseInside is no guard. In a sandbox these commands would use the private home's state, and so report an empty
// trash or an allowed host.
func refuseInside(cmd *cobra.Command) error {
	for cmd.HasParent() && cmd.Parent().HasParent() {
		cmd = cmd.Parent()
	}
	switch cmd.Name() {
	case "allow", "approve", "reject", "trust", "log", "diff", "undo", "trash", "watch", "ps", "stop", "home":
		if os.Getenv("BELAY_SESSION") != "" {
			return hint.Errorf("the user can run it outside, in another terminal; for a belay that was itself started inside, unset BELAY_SESSION",
				"`%s` does not work inside a sandbox", cmd.CommandPath())
		}
	}
	return nil
}

// refuseEmptyFlags keeps an unset variable, as in --policy "$FILE", from choosing the default.
func refuseEmptyFlags(cmd *cobra.Command) (err error) {
	cmd.Flags().Visit(func(f *pflag.Flag) {
		if value := f.Value.String(); value == "" || value == "[]" {
			err = cmd.FlagErrorFunc()(cmd, fmt.Errorf("--%s has an empty value", f.Name))
		}
	})
	return err
}

func flagError(cmd *cobra.Command, err error) error {
	return hint.Errorf("see `"+cmd.CommandPath()+" --help`", "%w", err)
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print belay's version",
		Example: "  belay version",
		Args:    cobra.NoArgs,
		Run: func(*cobra.Command, []string) {
			v := version
			if info, ok := debug.ReadBuildInfo(); ok && v == "" {
				v = info.Main.Version
			}
			fmt.Printf("belay %s (%s, linux/%s)\n", v, runtime.Version(), runtime.GOARCH)
		},
	}
}
