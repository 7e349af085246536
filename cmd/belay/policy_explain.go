package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/preset"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

// verdict is the answer to one question, as --json prints it.
type verdict struct {
	Op       string        `json:"op"`
	Target   string        `json:"target"`
	Decision policy.Effect `json:"decision"`
	Rule     string        `json:"rule,omitempty"`
	Reason   string        `json:"reason,omitempty"`
	Hint     string        `json:"hint,omitempty"`
	Test     string        `json:"test,omitempty"`
	Expect   policy.Effect `json:"expect,omitempty"`
}

func verdictOn(p *policy.Policy, t policy.Test) (verdict, error) {
	op, target := t.Words()
	d, err := p.Explain(t)
	if err != nil {
		return verdict{}, hint.Errorf(err.Error(), "cannot explain %q", target)
	}
	return verdict{Op: op, Target: target, Decision: d.Effect, Rule: d.Rule, Reason: d.Reason, Hint: d.Hint}, nil
}

func (a verdict) grounds() (lines string) {
	for _, line := range [][2]string{{"rule:  ", a.Rule}, {"reason:", a.Reason}, {"hint:  ", a.Hint}} {
		if line[1] != "" {
			lines += "  " + line[0] + " " + text.Safe(line[1]) + "\n"
		}
	}
	return lines
}

func (v *policyView) explainCommand() *cobra.Command {
	operation := func(use, short, example string, test func(args []string) policy.Test) *cobra.Command {
		return &cobra.Command{
			Use: use, Short: short, Example: "  belay policy explain " + example, Args: cobra.MinimumNArgs(1),
			RunE: func(_ *cobra.Command, args []string) error {
				p, err := v.load(nil)
				if err != nil {
					return err
				}
				a, err := verdictOn(p, test(args))
				if err != nil {
					return err
				}
				v.print(a, "%s: %s %s\n%s", a.Decision, a.Op, text.Safe(a.Target), a.grounds())
				if a.Decision != policy.Allow {
					return exitWith(statusNo, nil)
				}
				return nil
			},
		}
	}
	file := func(op, done, example string, follow bool, test func(path string) policy.Test) *cobra.Command {
		cmd := operation(op+" PATH", "Say whether a file may be "+done, op+" "+example, func(args []string) policy.Test { return test(v.locate(args[0], follow)) })
		cmd.Args = cobra.ExactArgs(1)
		return cmd
	}
	run := operation("run COMMAND...", "Say whether a command may run", "run git push --force", func(args []string) policy.Test {
		if isCommandLine(args[0]) {
			return policy.Test{Run: args[0]}
		}
		return policy.Test{Run: text.Command(args)}
	})
	// What follows a program is its own; what follows a whole quoted command line is ours.
	run.Flags().SetInterspersed(false)
	run.PreRunE = func(cmd *cobra.Command, args []string) error {
		if !isCommandLine(args[0]) {
			return nil
		}
		if err := cmd.Flags().Parse(args[1:]); err != nil {
			return err
		}
		return cobra.NoArgs(cmd, cmd.Flags().Args())
	}
	return v.withFlags(group(&cobra.Command{
		Use:   "explain",
		Short: "Say what the policy decides about one operation, and why",
		Long:  "Say what the policy decides about one operation, and why. The status is 0 for allow, and 1 for deny or ask.",
		Example: `  belay policy explain read .env
  belay policy explain connect api.github.com:443
  belay policy explain --json run git push --force`,
	},
		file("read", "read", ".env", true, func(path string) policy.Test { return policy.Test{Read: path} }),
		file("write", "changed", "go.mod", true, func(path string) policy.Test { return policy.Test{Write: path} }),
		file("create", "made (a folder ends with a slash)", "build/", false, func(path string) policy.Test { return policy.Test{Create: path} }),
		file("delete", "deleted", "src/main.go", false, func(path string) policy.Test { return policy.Test{Delete: path} }),
		operation("connect [METHOD] HOST[:PORT]|URL", "Say whether a host may be reached", "connect POST https://api.github.com/gists",
			func(args []string) policy.Test { return policy.Test{Connect: strings.Join(args, " ")} }),
		run,
	))
}

func isCommandLine(arg string) bool { return strings.ContainsAny(arg, " \t") }

// locate turns a path as the user typed it into one that Explain takes. It starts at the current folder if that
// is in the workspace, and follows symlinks as the kernel would.
func (v *policyView) locate(arg string, follow bool) string {
	root, path := v.options.Workspace, arg
	if arg == "" || strings.HasPrefix(arg, "~") {
		return arg
	}
	if cwd, err := state.Resolve("."); !filepath.IsAbs(path) && err == nil && v.dir == "" {
		path = filepath.Join(cwd, path)
	} else if !filepath.IsAbs(path) {
		path = filepath.Join(root, path)
	}
	if real, err := filepath.EvalSymlinks(path); err == nil && follow {
		path = real
	} else if dir, err := filepath.EvalSymlinks(filepath.Dir(path)); err == nil {
		path = filepath.Join(dir, filepath.Base(path))
	}
	info, err := os.Lstat(path)
	if hostexec.Within(path, root) {
		path, _ = filepath.Rel(root, path) // both are absolute
	}
	if err == nil && info.IsDir() || strings.HasSuffix(arg, "/") {
		return strings.TrimSuffix(path, "/") + "/"
	}
	return path
}

func (v *policyView) testCommand() *cobra.Command {
	return v.withFlags(&cobra.Command{
		Use:   "test [-- COMMAND]",
		Short: "Check the expectations under tests: against the merged policy",
		Long: `Check the expectations under tests: against the merged policy, and exit with 1 if one fails.
A preset's tests describe the preset alone, so they run only if it is named with --preset and no file has tests.`,
		Example: `  belay policy test
  belay policy test --policy examples/review.yaml`,
		Args: onlyAfterDash,
		RunE: func(_ *cobra.Command, command []string) error {
			p, err := v.load(command)
			if err != nil {
				return err
			}
			tests, failed := p.Tests, 0
			if tests == nil {
				if tests, err = presetTests(v.options.Presets); err != nil {
					return err
				}
			}
			for _, t := range tests {
				a, err := verdictOn(p, t)
				if err != nil {
					return err
				}
				a.Test, a.Expect = t.Origin.String(), t.Expect
				report := ""
				if a.Decision != a.Expect {
					failed++
					report = text.Safe(fmt.Sprintf("FAIL %s: %s %s: expected %s, got %s", a.Test, a.Op, a.Target, a.Expect, a.Decision)) + "\n" + a.grounds()
				}
				v.print(a, "%s", report)
			}
			if !v.json {
				fmt.Printf("%d of %s passed\n", len(tests)-failed, text.Count(len(tests), "test"))
			}
			if failed > 0 {
				return exitWith(statusNo, nil)
			}
			return nil
		},
	})
}

func presetTests(names []string) (all []policy.Test, _ error) {
	for _, name := range names {
		settings, tests, _ := preset.Read(name)
		p, err := policy.Parse(slices.Concat(settings, tests))
		if err != nil {
			return nil, err
		}
		for _, t := range p.Tests {
			t.Origin.File = "preset " + name
			all = append(all, t)
		}
	}
	return all, nil
}
