package main

import (
	"cmp"
	"fmt"
	"os"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/text"
)

func psCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:     "ps",
		Short:   "List your running sandboxes",
		Example: "  belay ps\n  belay ps --json",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			sessions, err := control.Sessions()
			if err != nil {
				return err
			}
			if asJSON {
				return printJSONLines(sessions)
			}
			return printSessions(sessions)
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON Lines")
	return cmd
}

func printSessions(sessions []control.Session) error {
	if len(sessions) == 0 {
		fmt.Fprintln(os.Stderr, "No sandbox is running.")
		return nil
	}
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "NAME\tSESSION\tPID\tUP\tWORKSPACE\tCOMMAND")
	for _, s := range sessions {
		fmt.Fprintf(w, "%s\t%s\t%d\t%s\t%s\t%s\n", cmp.Or(s.Name, "-"), s.ID, s.PID, time.Since(s.Started).Round(time.Second),
			text.Safe(s.Workspace), cmp.Or(text.Safe(text.Command(s.Command)), "-"))
	}
	return w.Flush()
}

// completeSessions offers the running sandboxes to the shell.
func completeSessions(*cobra.Command, []string, string) (names []string, _ cobra.ShellCompDirective) {
	sessions, _ := control.Sessions() // then there is nothing to offer
	for _, s := range sessions {
		names = append(names, s.Label())
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
