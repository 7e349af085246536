package main

import "github.com/spf13/cobra"

func watchCommands(*globals) []*cobra.Command { return nil }
