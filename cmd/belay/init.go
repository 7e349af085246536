package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/preset"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/internal/trust"
	"github.com/belay-sandbox/belay/policy"
)

func initCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "init",
		Short: "Write a belay.yaml for this repository",
		Long: `Write a short belay.yaml with the presets that this repository's manifests call for, and trust it.
It never replaces a file that is there.`,
		Example: "  belay init\n  belay policy test",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			ws, err := g.workspace()
			if err != nil {
				return err
			}
			return initPolicy(ws)
		},
	}
}

func initPolicy(ws *state.Workspace) error {
	presets := append(toolchainsIn(ws.Root), "git-safe")
	content := policyFor(ws.Root, presets)
	// The user's own policy is a layer too, so only what holds with it is expected.
	p, err := policy.Load(policy.Options{Workspace: ws.Root, File: os.DevNull, Overrides: []byte(content), Saved: ws.Saved()})
	if err != nil {
		return err
	}
	content += "\n# `belay policy test` checks these.\ntests:\n"
	for _, t := range []policy.Test{{Read: ".env"}, {Write: ".git/hooks/pre-commit"}, {Connect: "unlisted.example"}, {Run: "git push --force"}} {
		if a, err := verdictOn(p, t); err == nil {
			content += fmt.Sprintf("  - {%s: %s, expect: %s}\n", a.Op, a.Target, a.Decision)
		}
	}

	path := filepath.Join(ws.Root, "belay.yaml")
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if errors.Is(err, fs.ErrExist) {
		return exitWith(statusNo, hint.Errorf("edit it, or remove it and try again", "%s is there already", path))
	} else if err != nil {
		return err
	}
	_, err = f.WriteString(content)
	if err = errors.Join(err, f.Close()); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	if p, err = policy.Load(policy.Options{Workspace: ws.Root, Saved: ws.Saved()}); err != nil {
		return err
	}
	fmt.Printf("Wrote %s with the presets %s.\n", text.Safe(path), strings.Join(presets, ", "))
	return trust.Add(ws, p.Grants())
}

// toolchainsIn looks two folders deep, as in packages/web, and no further, so that a large tree costs nothing.
func toolchainsIn(root string) (found []string) {
	budget := 500
	_ = filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		if err != nil || !d.IsDir() {
			return nil
		}
		if budget--; path != root && (budget < 0 || d.Name()[0] == '.' || slices.Contains([]string{"node_modules", "vendor", "testdata", "target"}, d.Name())) {
			return fs.SkipDir
		}
		if found = append(found, preset.Pick(nil, path)...); strings.Count(path[len(root):], "/") == 2 {
			return fs.SkipDir
		}
		return nil
	})
	slices.Sort(found)
	return slices.Compact(found)
}

func policyFor(root string, presets []string) string {
	example := `{pattern: "docs/", permissions: [read], reason: people write the docs}`
	for _, dir := range []string{"migrations", "db/migrate", "prisma/migrations"} {
		if _, err := os.Lstat(filepath.Join(root, dir)); err == nil {
			example = fmt.Sprintf(`{pattern: "/%s/", permissions: [read, create], reason: applied migrations never change}`, dir)
		}
	}
	return fmt.Sprintf(`# What an agent may do here under belay. Its own preset is picked from the command.
# No sandbox can write a belay.yaml, so once this one is committed, make worktrees and clones outside.
# Secrets cannot be read, git hooks cannot be changed, and `+"`belay undo`"+` takes changes back.
version: 1

# A toolchain's preset allows its downloads, and git-safe refuses force pushes.
# Add github to let gh and git use your GitHub login.
extends: [%s]

# filesystem:
#   rules:
#     - %s

# No other host can be reached. After a run, `+"`belay policy suggest`"+` lists what was missed.
# network:
#   allowed: [docs.example.com]
`, strings.Join(presets, ", "), example)
}
