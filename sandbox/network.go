package sandbox

import (
	"context"
	"net/netip"
	"os"
	"path/filepath"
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
	var (
		writing sync.WaitGroup
		binds   []netproxy.Bind
		failure error
	)
	writing.Go(func() { binds, failure = s.proxy.WriteTrust(filepath.Join(s.stateDir, "certificates.v1")) })
	s.later(func() error { // should the start fail before plan is called
		writing.Wait()
		return nil
	})
	return func(spec *jail.Spec, plan *rootfs.Plan) error {
		if writing.Wait(); failure != nil {
			return failure
		}
		return s.planNetwork(spec, plan, binds)
	}, nil
}

func (s *Sandbox) planNetwork(spec *jail.Spec, plan *rootfs.Plan, binds []netproxy.Bind) (err error) {
	if s.config.Isolation == Minimal {
		if len(binds) > 0 { // nothing can be mounted, so the folder is shown where it is
			binds = []netproxy.Bind{{Source: binds[0].Source, Target: binds[0].Source}}
		}
		spec.Ports, err = s.proxy.StartShared()
	}
	for i, b := range binds {
		plan.Mounts = append(plan.Mounts, jail.Mount{Kind: jail.ReadOnly, Source: b.Source, Target: b.Target, Optional: i > 0})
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
