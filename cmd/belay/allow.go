package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/approve"
	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/saved"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

func allowCommand(g *globals) *cobra.Command {
	var list, asJSON, remove bool
	var file, code string
	cmd := &cobra.Command{
		Use:   "allow HOST[:PORT]",
		Short: "Allow a host in this workspace from now on, or list and remove saved approvals",
		Example: `  belay allow pypi.org                # ports 80 and 443; running sessions follow at once
  belay allow --list                  # all that was allowed here, or approved for always
  belay allow --remove pypi.org
  belay allow --remove write go.mod   # as --list prints it`,
		RunE: func(_ *cobra.Command, args []string) error {
			switch {
			case asJSON && !list:
				return hint.Errorf("add --list", "--json is for the list of saved approvals")
			case list != (len(args) == 0), len(args) > 1 && !remove:
				return hint.Errorf("see `belay allow --help`", "give one host, or --list")
			}
			ws, err := g.workspace()
			switch {
			case err != nil:
				return err
			case list:
				return listSaved(ws, asJSON)
			case remove:
				return removeSaved(ws, args)
			}
			return allowHost(ws, args[0], file, code)
		},
	}
	f := cmd.Flags()
	f.BoolVar(&list, "list", false, "list the saved approvals")
	f.BoolVar(&asJSON, "json", false, "with --list, print JSON Lines")
	f.BoolVar(&remove, "remove", false, "remove a saved approval")
	f.StringVar(&code, "code", "", codeUsage)
	f.StringVar(&file, "policy", "", "use this policy `FILE` instead of belay.yaml")
	cmd.MarkFlagsMutuallyExclusive("list", "remove", "code")
	cmd.MarkFlagsMutuallyExclusive("list", "remove", "policy")
	return cmd
}

func listSaved(ws *state.Workspace, asJSON bool) error {
	all, err := saved.List(ws.Saved())
	if err == nil && len(all) == 0 && !asJSON {
		fmt.Fprintln(os.Stderr, "belay: nothing is saved for this workspace")
	}
	for _, a := range all {
		if op, target, _ := strings.Cut(a.String(), " "); asJSON {
			err = cmp.Or(err, printJSON(os.Stdout, map[string]string{"op": op, "target": target}))
		} else {
			fmt.Println(a.String())
		}
	}
	return err
}

func removeSaved(ws *state.Workspace, words []string) error {
	all, err := saved.List(ws.Saved())
	if err != nil {
		return err
	}
	given := strings.Join(words, " ")
	a := saved.Approval{Host: strings.TrimPrefix(given, "connect ")}
	if i := slices.IndexFunc(all, func(a saved.Approval) bool {
		return given == a.String() || given == a.Perm.String()+" "+a.Path || a.Argv != nil && slices.Equal(words, append([]string{"run"}, a.Argv...))
	}); i >= 0 {
		a = all[i]
	}
	var found bool
	if !strings.Contains(a.Host, " ") {
		if found, err = saved.Remove(ws.Saved(), a); err != nil {
			return err
		}
	}
	if !found {
		return exitWith(statusNo, hint.Errorf("`belay allow --list` shows what is", "%q is not saved for this workspace", given))
	}
	fmt.Println("Removed: " + a.String())
	return reloadSessions(ws)
}

func allowHost(ws *state.Workspace, host, file, code string) error {
	// Loading with the host checks its spelling, and shows whether saving it would do any good.
	p, err := policy.Load(policy.Options{Workspace: ws.Root, File: file, Saved: ws.Saved(), Allow: []string{host}})
	if all, ok := errors.AsType[policy.Problems](err); ok && all[0].Origin.File == "--allow" {
		return hint.Errorf(all[0].Hint(), "%q is not a host", host)
	} else if err != nil {
		return err
	}
	a := saved.Approval{Host: host}
	if name, _, _ := strings.Cut(strings.TrimPrefix(host, "http://"), ":"); strings.EqualFold(name, "localhost") {
		return exitWith(statusNo, hint.Errorf("add the port to network.host_ports to reach the host's", "a sandbox has a localhost of its own"))
	}
	if d, err := p.Explain(policy.Test{Connect: host}); err == nil && d.Effect == policy.Deny && !strings.Contains(host, "*") {
		return exitWith(statusNo, hint.Errorf(d.Hint, "%s would still be refused, by %s: %s", host, d.Rule, d.Reason))
	}
	if err := proveFactor(ws, p, code, a); err != nil {
		return exitWith(statusNo, err)
	}
	if err := saved.Add(ws.Saved(), a); err != nil {
		return err
	}
	fmt.Printf("Allowed in %s: %s\n", text.Safe(ws.Root), a.String())
	return reloadSessions(ws)
}

// proveFactor asks for the strongest second factor of the workspace's policy and of its running sessions.
func proveFactor(ws *state.Workspace, p *policy.Policy, code string, a saved.Approval) error {
	factors := []policy.SecondFactor{p.Approvals.SecondFactor}
	err := eachSession(ws, func(s control.Session) error {
		status, err := approve.StatusOf(s)
		factors = append(factors, status.Factor)
		return err
	})
	switch {
	case err != nil:
		return err
	case slices.Contains(factors, policy.FactorWebAuthn):
		return hint.Errorf("add the host to network.allowed, or answer its request on the page of `belay watch --web`",
			"the policy asks for a passkey, which a terminal cannot give")
	case slices.Contains(factors, policy.FactorTOTP):
		return approve.CheckCode(askForCode(code, a.String()))
	}
	return nil
}

func reloadSessions(ws *state.Workspace) error {
	if err := eachSession(ws, approve.Reload); err != nil {
		return exitWith(statusNo, err)
	}
	return nil
}

// eachSession calls do for the workspace's running sessions. One that ends meanwhile is no failure.
func eachSession(ws *state.Workspace, do func(control.Session) error) error {
	sessions, err := control.Sessions()
	for _, s := range sessions {
		if s.Workspace != ws.Root {
			continue
		}
		if failure := do(s); failure != nil && control.Running(s.ID) {
			err = errors.Join(err, failure)
		}
	}
	return err
}
