package main

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"go.yaml.in/yaml/v3"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/saved"
	"github.com/belay-sandbox/belay/internal/schema"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

// policyView holds the flags of the commands that read a policy and run nothing.
type policyView struct {
	*globals
	options policy.Options
	json    bool
}

// withFlags adds the flags to cmd, and to the commands under it.
func (v *policyView) withFlags(cmd *cobra.Command) *cobra.Command {
	flags := cmd.PersistentFlags()
	flags.StringVar(&v.options.File, "policy", "", "read `FILE` in place of the workspace's belay.yaml")
	flags.StringArrayVar(&v.options.Presets, "preset", nil, "add the built-in preset `NAME` on top (repeatable)")
	flags.BoolVar(&v.json, "json", false, "print JSON Lines")
	return cmd
}

// load returns the policy that `belay run` would use for command.
func (v *policyView) load(command []string) (*policy.Policy, error) {
	ws, err := v.workspace()
	if err != nil {
		return nil, err
	}
	v.options.Workspace, v.options.Saved, v.options.Command = ws.Root, ws.Saved(), command
	return policy.Load(v.options)
}

// print writes one result: value with --json, and otherwise the text.
func (v *policyView) print(value any, format string, args ...any) {
	if !v.json {
		fmt.Printf(format, args...)
		return
	}
	_ = printJSON(os.Stdout, value) // as with Printf, there is nobody to tell
}

// onlyAfterDash accepts a command after "--", and keeps a file's name from being taken for one.
func onlyAfterDash(cmd *cobra.Command, args []string) error {
	if len(args) > 0 && cmd.ArgsLenAtDash() != 0 {
		return hint.Errorf("see `"+cmd.CommandPath()+" --help`: a file is named with a flag, and a command follows --", "unexpected argument %q", args[0])
	}
	return nil
}

func (v *policyView) policyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "policy",
		Short: "Check, show, explain and test the policy, without running anything",
		Example: `  belay policy check
  belay policy explain read .env`,
	}
	return group(cmd, v.checkCommand(), v.showCommand(), v.explainCommand(), v.testCommand(), schemaCommand(),
		policySuggestCommand(v.globals), policyImportCommand(v.globals))
}

func (v *policyView) showCommand() *cobra.Command {
	return v.withFlags(&cobra.Command{
		Use:   "show [-- COMMAND]",
		Short: "Print the policy with all its layers merged, and where each value came from",
		Example: `  belay policy show
  belay policy show -- claude    # with the preset that this command picks`,
		Args: onlyAfterDash,
		RunE: func(_ *cobra.Command, command []string) error {
			p, err := v.load(command)
			if err != nil {
				return err
			}
			approvals, err := saved.List(v.options.Saved)
			if err != nil {
				return err
			}
			var value any
			data := p.YAML()
			if err := yaml.Unmarshal(data, &value); err != nil {
				return err
			}
			if len(approvals) > 0 {
				data = append(data, "\n# Saved approvals, which `belay allow --remove` takes back:\n"...)
			}
			for _, a := range approvals {
				data = fmt.Appendf(data, "#   %s\n", text.Safe(a.String()))
			}
			v.print(value, "%s", data)
			return nil
		},
	})
}

func schemaCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "schema",
		Short:   "Print a JSON Schema of the policy file, for editors",
		Example: "  belay policy schema > ~/.config/belay/schema.json",
		Args:    cobra.NoArgs,
	}
	oneLine := cmd.Flags().Bool("json", false, "print it on one line")
	cmd.Run = func(*cobra.Command, []string) {
		data := schema.JSON()
		(&policyView{json: *oneLine}).print(json.RawMessage(data), "%s", data)
	}
	return cmd
}
