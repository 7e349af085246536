package main

import "github.com/spf13/cobra"

func doctorCommands(*globals) []*cobra.Command { return nil }
