package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/undo"
)

func diffCommand(g *globals) *cobra.Command {
	var s selector
	var stat, asJSON bool
	cmd := &cobra.Command{
		Use:   "diff [STEP | last | --since STEP | --session S] [-- PATH...]",
		Short: "Show what a session or a step changed, as a patch that git apply takes",
		Long:  "Show what a session or a step changed, as a patch that git apply takes.\n\n" + selectionHelp,
		Example: `  belay diff                  # the latest session
  belay diff 12 -- src        # what step 12 did in src
  belay diff --since 12 --stat
  belay diff > agent.patch`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := s.parse(g, cmd, args); err != nil {
				return err
			}
			patch, err := undo.Diff(s.ws, s.Selection, s.paths)
			if err != nil {
				return answerNo(err)
			}
			defer printWarnings(patch.Warnings)
			if patch.Empty() {
				fmt.Fprintf(os.Stderr, "belay: no differences to show for %s\n", patch.Title)
				return nil
			}
			if asJSON {
				out := bufio.NewWriter(os.Stdout)
				for _, file := range patch.Stats() {
					printJSONLine(out, file)
				}
				return out.Flush()
			}
			style, write := undo.ForGit, patch.Write
			if useColour(os.Stdout) {
				style = undo.InColour
			} else if isTerminal(os.Stdout) {
				style = undo.ForPerson
			}
			if stat {
				write = patch.WriteStat
			}
			return paged(cmd.Context(), s.ws, func(w io.Writer) error { return write(w, style) })
		},
	}
	s.addFlags(cmd)
	cmd.Flags().BoolVar(&stat, "stat", false, "only count the changed lines of each file")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print those counts as JSON Lines")
	return cmd
}

// paged sends what write writes through $PAGER on a terminal, and else straight to the standard output.
func paged(ctx context.Context, ws *state.Workspace, write func(io.Writer) error) error {
	setting, isSet := os.LookupEnv("PAGER")
	if !isSet {
		setting = "less"
	}
	words := strings.Fields(setting)
	private, err := state.Dir()
	if err != nil || len(words) == 0 || !isTerminal(os.Stdout) {
		return write(os.Stdout)
	}
	pager, err := hostexec.Writable{ws.Root, private}.Command(ctx, words[0], words[1:]...)
	if err != nil {
		return write(os.Stdout)
	}
	pager.Stdout, pager.Stderr = os.Stdout, os.Stderr
	pager.Env = append(pager.Env, "LESS="+cmp.Or(os.Getenv("LESS"), "FX")+" -R")
	in, err := pager.StdinPipe()
	if err != nil || pager.Start() != nil {
		return write(os.Stdout)
	}
	// Ctrl-C is the pager's to handle: it would stay on the terminal if belay left first.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt)
	if err = write(in); errors.Is(err, syscall.EPIPE) {
		err = nil // the reader has seen enough
	}
	_ = in.Close()
	return cmp.Or(err, pager.Wait())
}
