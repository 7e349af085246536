package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/internal/verify"
	"github.com/belay-sandbox/belay/sandbox"
)

func verifyCommand() *cobra.Command {
	var asJSON, probe bool
	var isolation string
	cmd := &cobra.Command{
		Use:   "verify",
		Short: "Start a sandbox and try to get out of it",
		Long: `Start a sandbox and try each forbidden thing against decoys: files in a temporary folder and
servers on loopback. Each is also tried outside, where it has to work. It exits 1 if one got
through or proved nothing. It uses a policy of its own: "belay policy test" checks yours.`,
		Example: "  belay verify\n  belay verify --isolation partial",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			if probe {
				return verify.Probe(os.Stdin, os.Stdout)
			}
			return withScratchHome(func(ctx context.Context, dir, exe string) error {
				results, err := verify.Run(ctx, dir, []string{exe, "verify", "--probe"}, sandbox.Isolation(isolation))
				if err != nil {
					return err
				}
				return printResults(results, asJSON)
			})
		},
	}
	cmd.Flags().StringVar(&isolation, "isolation", "full", "`LEVEL`: full, partial or minimal")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON Lines")
	cmd.Flags().BoolVar(&probe, "probe", false, "make the attempts")
	cmd.Flags().Lookup("probe").Hidden = true
	return cmd
}

func printResults(results []verify.Result, asJSON bool) (err error) {
	count := map[verify.Verdict]int{}
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "ATTEMPT\tRESULT\tDETAIL")
	for _, r := range results {
		count[r.Verdict]++
		fmt.Fprintf(w, "%s\t%s\t%s\n", r.Probe, r.Verdict, text.Safe(r.Detail))
	}
	if asJSON {
		err = printJSONLines(results)
	} else {
		fmt.Fprintf(w, "\n%d of %d were blocked.\n", count[verify.Blocked], len(results)-count[verify.Works])
		err = w.Flush()
	}
	if count[verify.Failed]+count[verify.Unknown] > 0 {
		return exitWith(statusNo, errors.New("the sandbox was not shown to hold"))
	}
	return err
}
