package main

import (
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

func TestEveryHelpHasAnExample(t *testing.T) {
	var walk func(*cobra.Command)
	walk = func(cmd *cobra.Command) {
		_, examples, _ := strings.Cut(cmd.UsageString(), "\nExamples:\n")
		if examples, _, _ = strings.Cut(examples, "\nFlags:"); !cmd.Hidden && !strings.Contains(examples, cmd.CommandPath()) {
			t.Errorf("`%s --help` shows no example of it", cmd.CommandPath())
		}
		for _, sub := range cmd.Commands() {
			walk(sub)
		}
	}
	walk(rootCommand())
}
