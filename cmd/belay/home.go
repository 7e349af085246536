package main

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/home"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
)

func homeCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "home",
		Short:   "Clear the private home folders of sandboxes",
		Example: "  belay home reset\n  belay home prune",
	}
	var shared string
	reset := &cobra.Command{
		Use:     "reset",
		Short:   "Empty this workspace's private home, with its caches",
		Example: "  belay home reset\n  belay home reset --shared team",
		Args:    cobra.NoArgs,
		RunE:    func(*cobra.Command, []string) error { return resetHome(g, shared) },
	}
	reset.Flags().StringVar(&shared, "shared", "", "empty the home called shared:`NAME` instead")
	return group(cmd, reset, &cobra.Command{
		Use:     "prune",
		Short:   "Delete the homes of workspaces that are gone, and of sessions that were killed",
		Example: "  belay home prune",
		Args:    cobra.NoArgs,
		RunE:    func(*cobra.Command, []string) error { return pruneHomes() },
	})
}

func resetHome(g *globals, shared string) error {
	dir, err := homeToReset(g, shared)
	if err != nil {
		return err
	}
	size, err := home.Remove(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		fmt.Println("The home is empty already.")
	case errors.Is(err, home.ErrInUse):
		return exitWith(statusNo, hint.Errorf("`belay ps` lists them, and `belay stop` ends one", "cannot reset the home: %w", home.ErrInUse))
	case err != nil:
		return err
	default:
		fmt.Printf("Emptied the home, which held %s.\n", text.Bytes(size))
	}
	return nil
}

func homeToReset(g *globals, shared string) (string, error) {
	if shared == "" {
		ws, err := g.workspace()
		if err != nil {
			return "", err
		}
		return home.OfWorkspace(ws), nil
	}
	if !fs.ValidPath(shared) || shared != filepath.Base(shared) || shared == "." {
		return "", hint.Errorf("give what follows shared: in filesystem.home", "%q is not the name of a home", shared)
	}
	dir, err := state.Dir()
	return home.Shared(dir, shared), err
}

func pruneHomes() error {
	stateDir, err := state.Dir()
	if err != nil {
		return err
	}
	workspaces, err := state.All()
	if err != nil {
		return err
	}
	dirs := home.Scratches(stateDir)
	for _, ws := range workspaces {
		if !ws.Present() {
			dirs = append(dirs, home.OfWorkspace(ws))
		}
	}
	var errs []error
	count, total := 0, int64(0)
	for _, dir := range dirs {
		if size, err := home.Remove(dir); err == nil {
			count, total = count+1, total+size
		} else if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, home.ErrInUse) {
			errs = append(errs, err)
		}
	}
	fmt.Printf("Deleted %s, %s.\n", text.Count(count, "home"), text.Bytes(total))
	return errors.Join(errs...)
}
