package main

import (
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/watch"
)

func watchCommand(g *globals) *cobra.Command {
	var web bool
	var port uint16
	cmd := &cobra.Command{
		Use:   "watch",
		Short: "Follow running sessions, answer their requests, and review or undo their steps",
		Example: `  belay watch                     # in this terminal
  belay watch --web               # on a page; open the address that it prints
  belay watch --web --port 7777   # on a fixed port, to forward it over ssh`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ws, err := g.workspace()
			if err != nil && g.dir != "" {
				return err
			}
			board := watch.NewBoard(ws) // outside any workspace it has only the running sessions
			switch {
			case web:
				return servePage(cmd, board, port)
			case port != 0:
				return hint.Errorf("add --web", "--port is for the web page")
			case !isTerminal(os.Stdin) || !isTerminal(os.Stdout):
				return hint.Errorf("use `belay watch --web`, `belay log -f` or `belay approve --list`", "`belay watch` needs a terminal")
			}
			return watch.Terminal(board, useColour(os.Stdout))
		},
	}
	cmd.Flags().BoolVar(&web, "web", false, "serve a page on localhost instead")
	cmd.Flags().Uint16Var(&port, "port", 0, "with --web, listen on `PORT` (default: a random one)")
	return cmd
}

func servePage(cmd *cobra.Command, board *watch.Board, port uint16) error {
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	page, err := watch.NewPage(board, port)
	if err != nil {
		return err
	}
	// The address is printed, and no browser is started with it: any user can read a process's arguments.
	fmt.Println(page.URL())
	fmt.Fprintln(os.Stderr, "belay: whoever has this address can answer and undo; Ctrl-C closes the page")
	return page.Serve(ctx)
}
