package sandbox

import (
	"context"
	"net/netip"
	"os"
	"sync"

	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/rootfs"
	"github.com/belay-sandbox/belay/netproxy"
)

// openNetwork makes the proxy. The certificates that it needs trusted inside are made in the background, until
// plan is called to add them.
func (s *Sandbox) openNetwork(ctx context.Context) (plan func(*jail.Spec, *rootfs.Plan) error, err error) {
	s.proxy, err = netproxy.New(ctx, netproxy.Config{
		Gate: s.gate, Environ: os.Environ(), Writable: s.writable, StateDir: s.workspace.Dir,
		Step: func(network string, client, server netip.AddrPort) uint64 {
			return s.commands.StepOfSocket(network, client, server)
		},
	})
	if err != nil {
		return nil, err
	}
	s.log.Conceal(s.proxy.Secrets()...) // a command line or a URL could hold one that a file gave away
	trustFiles := sync.OnceValues(s.proxy.TrustFiles)
	go trustFiles() //nolint:errcheck // the call below gets the same result
	return func(spec *jail.Spec, plan *rootfs.Plan) error {
		files, err := trustFiles()
		if err != nil {
			return err
		}
		return s.planNetwork(spec, plan, files)
	}, nil
}

func (s *Sandbox) planNetwork(spec *jail.Spec, plan *rootfs.Plan, files []netproxy.TrustFile) (err error) {
	for _, file := range files {
		inside, err := plan.File(file.Name, file.Data)
		if err != nil {
			return err
		}
		for _, path := range file.Replaces {
			if s.config.Isolation != Minimal {
				plan.Mounts = append(plan.Mounts, jail.Mount{Kind: jail.File, Source: inside, Target: path, Optional: true})
			}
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
	return s.proxy.Start(s.jail.Sockets)
}
