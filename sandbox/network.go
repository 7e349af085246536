package sandbox

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/rootfs"
	"github.com/belay-sandbox/belay/netproxy"
)

// planNetwork makes the proxy, and adds the certificates that it needs trusted inside.
func (s *Sandbox) planNetwork(ctx context.Context, spec *jail.Spec, plan *rootfs.Plan) (err error) {
	s.proxy, err = netproxy.New(ctx, netproxy.Config{
		Gate: s.gate, Environ: os.Environ(), Writable: s.writable, StateDir: s.workspace.Dir,
		Step: s.commands.OfSocket, CertDir: plan.FileDir(),
	})
	if err != nil {
		return err
	}
	s.log.Conceal(s.proxy.Secrets()...) // a command line or a URL could hold one that a file gave away
	files := s.proxy.Files()
	for _, path := range slices.Sorted(maps.Keys(files)) {
		if filepath.Dir(path) == plan.FileDir() {
			if _, err := plan.File(filepath.Base(path), files[path]); err != nil {
				return err
			}
		} else if s.config.Isolation != Minimal {
			plan.Mounts = append(plan.Mounts, jail.Mount{Kind: jail.File, Target: path, Data: files[path], Optional: true})
		}
	}
	if s.config.Isolation == Minimal {
		spec.Ports, err = s.proxy.StartShared()
	}
	return err
}

// startNetwork opens the listeners in the sandbox's network namespace, while init is still mounting.
func (s *Sandbox) startNetwork() error {
	if s.config.Isolation == Minimal {
		return nil
	}
	return s.proxy.Start(s.jail.Socket)
}
