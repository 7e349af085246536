package main

import (
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/internal/trust"
	"github.com/belay-sandbox/belay/policy"
)

func (v *policyView) trustCommand() *cobra.Command {
	var list, revoke, yes bool
	cmd := &cobra.Command{
		Use:   "trust [-- COMMAND]",
		Short: "Accept what this workspace's belay.yaml permits",
		Long: `List what this workspace's belay.yaml permits beyond the same policy without it, and accept that.
On a terminal it asks first. An edit that permits nothing new needs no new trust.`,
		Example: `  belay trust
  belay trust --list      # only look; exits with 1 if something is not trusted yet
  belay trust --revoke`,
		Args: onlyAfterDash,
		RunE: func(_ *cobra.Command, command []string) error {
			ws, err := v.workspace()
			if err != nil {
				return err
			}
			if revoke {
				return trust.Revoke(ws)
			}
			p, err := v.load(command)
			if err != nil {
				return err
			}
			missing, err := trust.Missing(ws, p)
			switch {
			case err != nil:
				return err
			case list:
				return v.listGrants(ws, p.Grants(), missing)
			case len(missing) == 0:
				return v.listGrants(ws, p.Grants(), nil)
			case isTerminal(os.Stdin) && !yes:
				if err := trust.Confirm(ws, p, os.Stdin, os.Stderr); err != nil {
					return exitWith(statusNo, err)
				}
				return nil
			}
			if err := trust.Add(ws, missing); err != nil {
				return err
			}
			return v.listGrants(ws, missing, nil)
		},
	}
	cmd.Flags().BoolVar(&list, "list", false, "list the grants, and accept none")
	cmd.Flags().BoolVar(&revoke, "revoke", false, "forget all that was accepted for this workspace")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	cmd.MarkFlagsMutuallyExclusive("list", "revoke", "yes")
	return v.withFlags(cmd)
}

func (v *policyView) listGrants(ws *state.Workspace, grants, missing []policy.Grant) error {
	for _, g := range grants {
		v.print(map[string]any{"key": g.Key, "value": g.Value, "danger": g.Danger, "from": g.Origin.String(), "trusted": !slices.Contains(missing, g)}, "")
	}
	switch {
	case v.json:
	case len(grants) == 0:
		fmt.Println("nothing here needs trust")
	case len(missing) == 0:
		fmt.Printf("%s%s trusted\n", trust.Describe(ws, grants), text.Count(len(grants), "grant"))
	default:
		fmt.Printf("%s%d of %s not trusted yet\n", trust.Describe(ws, grants), len(missing), text.Count(len(grants), "grant"))
	}
	if len(missing) > 0 {
		return exitWith(statusNo, nil)
	}
	return nil
}
