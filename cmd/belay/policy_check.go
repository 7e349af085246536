package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/rootfs"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

func (v *policyView) checkCommand() *cobra.Command {
	return v.withFlags(&cobra.Command{
		Use:   "check [-- COMMAND]",
		Short: "Report the policy's mistakes, and warn about what is valid but risky",
		Long: `Report every mistake in the policy, and exit with 1 if there is one. Warnings do not change the status.
They cover rules that can never match, secrets that are committed to git, and hosts that anyone can upload to.`,
		Example: `  belay policy check
  belay policy check --policy ci.yaml --json`,
		Args: onlyAfterDash,
		RunE: func(cmd *cobra.Command, command []string) error {
			p, err := v.load(command)
			var mistakes policy.Problems
			switch isMistake := errors.As(err, &mistakes); {
			case isMistake && v.json:
				v.report("error", mistakes)
				return exitWith(statusNo, nil)
			case isMistake:
				return exitWith(statusNo, err)
			case err != nil:
				return err
			}
			warnings := slices.Concat(p.Warnings(), p.Uploads(), committedSecrets(cmd.Context(), p))
			v.report("warning", warnings)
			switch {
			case v.json:
			case len(warnings) > 0:
				fmt.Printf("the policy is valid, with %s\n", text.Count(len(warnings), "warning"))
			default:
				fmt.Println("the policy is valid")
			}
			return nil
		},
	})
}

func (v *policyView) report(level string, problems []policy.Problem) {
	for _, p := range problems {
		v.print(map[string]any{"level": level, "file": p.Origin.File, "line": p.Origin.Line, "column": p.Origin.Column, "message": p.Cause, "hint": p.Fix},
			"%s: %v\n  hint: %s\n", level, p, p.Fix)
	}
}

// committedSecrets warns about the files that the secrets guard covers and git tracks.
func committedSecrets(ctx context.Context, p *policy.Policy) []policy.Problem {
	if _, err := os.Lstat(filepath.Join(p.Options().Workspace, ".git")); err != nil {
		return nil
	}
	names, err := trackedFiles(ctx, p)
	if err != nil {
		return []policy.Problem{{
			Origin: policy.Origin{File: ".git"}, Cause: "cannot look for committed secrets: " + text.Safe(err.Error()), Fix: "see whether `git ls-files` works here",
		}}
	}
	var found []policy.Problem
	for _, name := range slices.Compact(names) {
		if p.File(policy.Entry{Path: name}, policy.Read).Rule == "guards.secrets" {
			found = append(found, policy.Problem{
				Origin: policy.Origin{File: name},
				Cause:  "this secret is committed to git, so the sandbox can read it from the history",
				Fix:    "replace the secret and untrack the file; if it holds none, list it in filesystem.guards.secrets.except",
			})
		}
	}
	return found
}

func trackedFiles(ctx context.Context, p *policy.Policy) ([]string, error) {
	dir, err := state.Dir()
	if err != nil {
		return nil, err
	}
	root := p.Options().Workspace
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	// The repository may be a stranger's. Its config could make ls-files run a monitor or a hook, or fetch a
	// missing tree of a sparse index through a program of its choice.
	git, err := rootfs.Writable(p.Filesystem, root, dir).Command(ctx, "git", "-C", root, "-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null", "ls-files", "-z")
	if err != nil {
		return nil, err
	}
	git.Env = append(git.Env, "GIT_ALLOW_PROTOCOL=", "GIT_NO_LAZY_FETCH=1", "GIT_OPTIONAL_LOCKS=0")
	out, err := git.Output()
	return strings.FieldsFunc(string(out), func(r rune) bool { return r == 0 }), err
}
