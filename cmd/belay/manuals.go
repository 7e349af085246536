//go:build manuals

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra/doc"
)

// Built with this tag, the program writes its man pages and completions under the share folder that it is
// given, and does nothing else. That keeps the generator out of the binary that ships.
func init() {
	root, share := rootCommand(), os.Args[1]
	root.DisableAutoGenTag = true
	header := &doc.GenManHeader{Section: "1", Source: "belay " + version, Manual: "belay manual"}
	err := errors.Join(
		doc.GenManTree(root, header, filepath.Join(share, "man/man1")),
		root.GenBashCompletionFileV2(filepath.Join(share, "bash-completion/completions/belay"), true),
		root.GenZshCompletionFile(filepath.Join(share, "zsh/site-functions/_belay")),
		root.GenFishCompletionFile(filepath.Join(share, "fish/vendor_completions.d/belay.fish"), true),
	)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}
