package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/convert"
	"github.com/belay-sandbox/belay/internal/text"
)

func policyImportCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "import FILE",
		Short: "Convert an agentsh policy or srt settings, and list what differs",
		Example: `  belay policy import agentsh/default.yaml > belay.yaml
  belay policy import ~/.srt-settings.json`,
		Args: cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			root, err := g.root()
			if err != nil {
				return err
			}
			home, err := os.UserHomeDir()
			if err != nil {
				return err
			}
			if real, err := filepath.EvalSymlinks(home); err == nil {
				home = real // as the root is
			}
			f, err := os.Open(args[0])
			if err != nil {
				return err
			}
			defer f.Close()
			data, err := io.ReadAll(io.LimitReader(f, convert.MaxSize+1))
			if err != nil {
				return err
			}
			result, err := convert.Convert(data, convert.Places{Workspace: root, Home: home})
			if err != nil {
				return fmt.Errorf("cannot convert %s: %w", args[0], err)
			}
			if _, err := fmt.Print(result.YAML); err != nil {
				return err
			}
			wider := 0
			for _, n := range result.Notes {
				if n.Wider {
					wider++
				}
			}
			fmt.Fprintf(os.Stderr, "belay: the result is wider than the original in %s, and stricter or incomplete in %d; its first lines list them\n",
				text.Count(wider, "way"), len(result.Notes)-wider)
			return nil
		},
	}
}
