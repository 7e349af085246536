package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/draft"
	"github.com/belay-sandbox/belay/internal/suggest"
	"github.com/belay-sandbox/belay/policy"
)

func policySuggestCommand(g *globals) *cobra.Command {
	v := &policyView{globals: g}
	var session string
	cmd := &cobra.Command{
		Use:   "suggest",
		Short: "Turn a session's denials, or the hosts that an open session used, into an addition to the policy",
		Example: `  belay policy suggest                # for the latest session
  belay policy suggest > more.yaml    # read it, then name it in extends`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			ws, err := g.workspace()
			if err == nil {
				session, err = audit.FindSession(ws, session)
			}
			if err != nil {
				return err
			}
			var s *suggest.Suggester
			var loadErr error
			err = audit.NewReader(ws, session).Read(func(e *audit.Event, _ []byte) {
				if s == nil && loadErr == nil {
					var command []string // which picks the agent's preset
					if e.Kind == audit.Session && e.Op == audit.OpStart {
						command = e.Args
					}
					var p *policy.Policy
					if p, loadErr = v.load(command); loadErr == nil {
						s = suggest.New(p)
					}
				}
				if s != nil {
					s.Add(e)
				}
			})
			switch {
			case loadErr != nil:
				return loadErr
			case err != nil:
				return err
			case s == nil || s.YAML() == "":
				fmt.Fprintf(os.Stderr, "belay: the policy allows all that session %s tried\n", session)
				return nil
			}
			_, err = fmt.Print(draft.Comment("From session "+session+". The sandbox chose these names: read each line before you keep it."), s.YAML())
			return err
		},
	}
	cmd.Flags().StringVar(&session, "session", "last", "use session `S`: an id, a running session's name, or last")
	cmd.Flags().StringVar(&v.options.File, "policy", "", "add to the policy in `FILE`, not the workspace's belay.yaml")
	cmd.Flags().StringArrayVar(&v.options.Presets, "preset", nil, "count the preset `NAME` as part of the policy (repeatable)")
	return cmd
}
