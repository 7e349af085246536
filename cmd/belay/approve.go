package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/approve"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

const codeUsage = "the `DIGITS` from your authenticator app, if the policy asks for them (default: ask on a terminal)"

func approveCommand() *cobra.Command {
	var list, asJSON, enroll, session, always bool
	var code string
	cmd := &cobra.Command{
		Use:   "approve [ID]",
		Short: "Say yes to a request that a sandbox waits on",
		Example: `  belay approve --list           # what is waiting, in all your sessions
  belay approve                  # allow the only request, this once
  belay approve k3f7q --always   # allow it from now on, in its workspace
  belay approve --enroll         # set up an authenticator app, for second_factor: totp`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeRequest,
		RunE: func(_ *cobra.Command, args []string) error {
			switch {
			case (list || enroll) && len(args) > 0:
				return hint.Errorf("to answer a request, give only its id", "--list and --enroll take no request")
			case asJSON && !list:
				return hint.Errorf("add --list", "--json is for the list of requests")
			case list:
				return listRequests(asJSON)
			case enroll:
				return enrolAuthenticator()
			}
			return answerRequest(args, approve.Answer{Allow: true, Scope: scopeOf(session, always), Code: code})
		},
	}
	f := cmd.Flags()
	f.BoolVar(&list, "list", false, "list the requests that are waiting")
	f.BoolVar(&asJSON, "json", false, "with --list, print JSON Lines")
	f.BoolVar(&session, "for-session", false, "allow the same request until its session ends")
	f.BoolVar(&always, "always", false, "save the approval for its workspace")
	f.StringVar(&code, "code", "", codeUsage)
	f.BoolVar(&enroll, "enroll", false, "set up an authenticator app by QR code")
	cmd.MarkFlagsMutuallyExclusive("list", "enroll", "for-session", "always")
	cmd.MarkFlagsMutuallyExclusive("list", "enroll", "code")
	return cmd
}

func rejectCommand() *cobra.Command {
	var session bool
	cmd := &cobra.Command{
		Use:   "reject [ID]",
		Short: "Say no to a request that a sandbox waits on",
		Example: `  belay reject                       # refuse the only request
  belay reject k3f7q --for-session   # refuse it, and do not be asked again`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeRequest,
		RunE: func(_ *cobra.Command, args []string) error {
			return answerRequest(args, approve.Answer{Scope: scopeOf(session, false)})
		},
	}
	cmd.Flags().BoolVar(&session, "for-session", false, "refuse the same request until its session ends")
	return cmd
}

func scopeOf(session, always bool) approve.Scope {
	switch {
	case always:
		return approve.Always
	case session:
		return approve.Session
	}
	return approve.Once
}

func completeRequest(_ *cobra.Command, args []string, _ string) (ids []string, _ cobra.ShellCompDirective) {
	if len(args) == 0 {
		requests, _ := approve.Requests() // those that could be had will do
		for _, r := range requests {
			ids = append(ids, r.ID+"\t"+r.What())
		}
	}
	return ids, cobra.ShellCompDirectiveNoFileComp
}

func listRequests(asJSON bool) error {
	requests, unreachable := approve.Requests()
	if unreachable != nil {
		printError(os.Stderr, unreachable)
	}
	if !asJSON {
		if printRequests(os.Stdout, requests); len(requests) == 0 {
			fmt.Fprintln(os.Stderr, "belay: no request is waiting")
		}
		return nil
	}
	for _, r := range requests {
		e := r.Event
		err := printJSON(os.Stdout, map[string]any{
			"id": r.ID, "session": r.From.ID, "workspace": r.From.Workspace, "deadline": r.Deadline.UTC(), "waiting": r.Waiting,
			"second_factor": r.Factor, "step": e.Step, "kind": e.Kind, "op": e.Op, "target": e.Target, "to": e.To,
			"args": e.Args, "dir": e.Dir, "rule": e.Rule, "reason": e.Reason,
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func printRequests(w io.Writer, requests []approve.Request) {
	for _, r := range requests {
		left := max(0, time.Until(r.Deadline)).Round(time.Second)
		fmt.Fprintf(w, "%s  %s\n       %s · %s left\n", r.ID, r.What(), strings.Join(r.Context(), " · "), left)
	}
}

// findRequest returns the request with the id in args, or the only one if args is empty.
func findRequest(args []string) (approve.Request, error) {
	requests, unreachable := approve.Requests()
	if len(args) > 0 {
		requests = slices.DeleteFunc(requests, func(r approve.Request) bool { return !strings.EqualFold(r.ID, args[0]) })
	}
	switch {
	case len(requests) > 1:
		printRequests(os.Stderr, requests)
		return approve.Request{}, hint.Errorf("name one by its id", "%d requests are waiting", len(requests))
	case len(requests) == 1 && (len(args) > 0 || unreachable == nil): // a silent session may hold the one that was meant
		return requests[0], nil
	case unreachable != nil:
		printRequests(os.Stderr, requests)
		return approve.Request{}, exitWith(statusNo, unreachable)
	case len(args) > 0:
		return approve.Request{}, exitWith(statusNo, approve.ErrSettled(args[0]))
	}
	return approve.Request{}, exitWith(statusNo, errors.New("no request is waiting"))
}

func answerRequest(args []string, a approve.Answer) error {
	r, err := findRequest(args)
	if err != nil {
		return err
	}
	if a.ID = r.ID; a.Allow && r.Factor == policy.FactorTOTP {
		a.Code = askForCode(a.Code, r.What())
	}
	if err := approve.Send(r.From, a); err != nil {
		return exitWith(statusNo, err)
	}
	fmt.Printf("%s: %s\n", a, r.What())
	return nil
}

// askForCode returns the given code, or else asks for one if that can work.
func askForCode(given, what string) string {
	if enrolled, _ := approve.Enrolled(); given != "" || !enrolled.TOTP || !isTerminal(os.Stdin) {
		return given // the check says what is missing
	}
	return readLine("To allow: " + what + "\nCode from your authenticator app: ")
}

func readLine(prompt string) string {
	fmt.Fprint(os.Stderr, prompt)
	line, _ := bufio.NewReader(os.Stdin).ReadString('\n') // no line is no code
	return strings.TrimSpace(line)
}

func enrolAuthenticator() error {
	app, err := approve.NewAuthenticator()
	if err != nil {
		return exitWith(statusNo, err)
	}
	picture, err := app.QR(useColour(os.Stdout))
	if err != nil {
		return err
	}
	fmt.Printf("%sScan this with your authenticator app, or type in the key %s\n", picture, text.Safe(app.Secret))
	if err := app.Enrol(readLine("The code that the app shows now: ")); err != nil {
		return exitWith(statusNo, err)
	}
	fmt.Println("Enrolled. With `approvals: {second_factor: totp}` in a policy, each yes needs a code.")
	return nil
}
