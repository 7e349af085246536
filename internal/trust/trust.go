// Package trust remembers which grants of a workspace's belay.yaml the user has agreed to. The record is in the
// workspace's state folder, which no sandbox can reach, and names each grant in full, one to a line.
package trust

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

func record(ws *state.Workspace) string { return filepath.Join(ws.Dir, "trusted") }

func name(g policy.Grant) string { return g.Key + ": " + g.Value }

func recorded(ws *state.Workspace) ([]string, error) {
	data, err := os.ReadFile(record(ws))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("reading what is trusted: %w", err)
	}
	lines := strings.Split(string(data), "\n")
	return slices.Sorted(slices.Values(lines[:len(lines)-1])), nil
}

// Missing returns the grants of p that are not trusted yet.
func Missing(ws *state.Workspace, p *policy.Policy) ([]policy.Grant, error) {
	grants := p.Grants()
	if len(grants) == 0 {
		return nil, nil
	}
	trusted, err := recorded(ws)
	return slices.DeleteFunc(grants, func(g policy.Grant) bool {
		_, found := slices.BinarySearch(trusted, name(g))
		return found
	}), err
}

// Check returns an error unless every grant of p is trusted.
func Check(ws *state.Workspace, p *policy.Policy) error {
	missing, err := Missing(ws, p)
	if err != nil || len(missing) == 0 {
		return err
	}
	return refusal(p, missing)
}

func refusal(p *policy.Policy, missing []policy.Grant) error {
	// A rule may loosen nothing but a preset that only this command line brings in.
	command, o := []string{"belay", "trust"}, p.Options()
	if plain, err := policy.Load(policy.Options{Workspace: o.Workspace, Saved: o.Saved}); err == nil {
		usual := map[string]bool{}
		for _, g := range plain.Grants() {
			usual[name(g)] = true
		}
		if slices.ContainsFunc(missing, func(g policy.Grant) bool { return !usual[name(g)] }) {
			for _, preset := range o.Presets {
				command = append(command, "--preset", preset)
			}
			if len(o.Command) > 0 {
				command = append(command, "--", o.Command[0])
			}
		}
	}
	more := ""
	if len(missing) > 1 {
		more = fmt.Sprintf(" and %d more", len(missing)-1)
	}
	return hint.Errorf("run `"+text.Command(command)+"` to review and accept what it permits",
		"belay.yaml is not trusted: it permits %s%s", name(missing[0]), more)
}

// Confirm is Check for a person at a terminal: it lists the missing grants, asks, and records a yes.
func Confirm(ws *state.Workspace, p *policy.Policy, in io.Reader, out io.Writer) error {
	missing, err := Missing(ws, p)
	if err != nil || len(missing) == 0 {
		return err
	}
	fmt.Fprintf(out, "%sTrust it? [y/N] ", Describe(ws, missing))
	// One byte at a time: what was typed after the answer belongs to the command.
	var answer []byte
	for b := make([]byte, 1); len(answer) < 100; answer = append(answer, b[0]) {
		if _, err := io.ReadFull(in, b); err != nil || b[0] == '\n' {
			break
		}
	}
	if word := strings.ToLower(strings.TrimSpace(string(answer))); word != "y" && word != "yes" {
		return refusal(p, missing)
	}
	return Add(ws, missing)
}

// Describe lists grants for a person. The dangerous ones come last, where a long list cannot scroll them away.
func Describe(ws *state.Workspace, grants []policy.Grant) string {
	var plain, dangerous strings.Builder
	for _, g := range grants {
		if origin := text.Safe(g.Origin.String()); g.Danger == "" {
			fmt.Fprintf(&plain, "    %s  (%s)\n", name(g), origin)
		} else {
			fmt.Fprintf(&dangerous, "  ! %s  (%s)\n      DANGER: %s\n", name(g), origin, g.Danger)
		}
	}
	return text.Safe(filepath.Join(ws.Root, "belay.yaml")) + " permits:\n" + plain.String() + dangerous.String()
}

// Add records grants as trusted, beside those that already are, so that switching branches does not ask again.
// Of two calls at once one may be lost, and is then asked again.
func Add(ws *state.Workspace, grants []policy.Grant) error {
	trusted, err := recorded(ws)
	if err != nil || len(grants) == 0 {
		return err
	}
	for _, g := range grants {
		trusted = append(trusted, name(g))
	}
	slices.Sort(trusted)
	return state.WriteFile(record(ws), []byte(strings.Join(slices.Compact(trusted), "\n")+"\n"))
}

// Revoke forgets all that was trusted for a workspace.
func Revoke(ws *state.Workspace) error {
	if err := os.Remove(record(ws)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
