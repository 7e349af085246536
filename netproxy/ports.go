package netproxy

import (
	"errors"
	"io"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/policy"
)

// forwardPorts carries host_ports in, and publish and login_ports out.
func (p *Proxy) forwardPorts(inside opener) error {
	network := p.gate.Policy().Network
	for _, port := range distinct(network.HostPorts) {
		if slices.Contains(network.Publish, port) {
			return hint.Errorf("remove it from one of them", "port %d is in both network.host_ports and network.publish", port)
		}
		if _, err := p.listenOnLocalhost(inside, port, func(c *client) { c.serveHostPort(port) }); err != nil {
			return hint.Errorf("belay uses this port inside the sandbox: move the service to another", "network.host_ports: %w", err)
		}
	}
	for _, port := range distinct(network.Publish) {
		if slices.Contains([]uint16{dnsPort, capturePort}, port) {
			return hint.Errorf("publish another port", "network.publish: port %d is belay's own inside the sandbox", port)
		}
		if _, err := p.listenOnLocalhost(onHost, port, func(c *client) { c.servePublished(inside, port, "network.publish") }); err != nil {
			return hint.Errorf("stop what uses that port on the host, or publish another", "network.publish: %w", err)
		}
	}
	taken := slices.Concat(network.HostPorts, network.Publish, []uint16{dnsPort, capturePort})
	logins := slices.DeleteFunc(distinct(network.LoginPorts), func(port uint16) bool { return slices.Contains(taken, port) })
	if len(logins) > 0 {
		p.serving.Go(func() { p.publishLogins(inside, logins) })
	}
	return nil
}

func distinct(ports []uint16) []uint16 { return slices.Compact(slices.Sorted(slices.Values(ports))) }

// listenOnLocalhost listens on both loopback addresses, since programs differ in which one localhost means.
func (p *Proxy) listenOnLocalhost(open opener, port uint16, serve func(*client)) ([]io.Closer, error) {
	v4, err := p.listen(open, loopback(port), serve)
	if err != nil {
		return nil, err
	}
	v6, err := p.listen(open, loopback6(port), serve)
	switch {
	case err == nil:
		return []io.Closer{v4, v6}, nil
	case errors.Is(err, unix.EADDRINUSE):
		p.disown([]io.Closer{v4})
		return nil, err
	}
	return []io.Closer{v4}, nil // IPv6 is switched off
}

func localhost(port uint16) target { return target{policy.Host{Name: "localhost"}, port} }

func (c *client) serveHostPort(port uint16) {
	c.findStep(loopback(port))
	r := &route{client: c, target: localhost(port), rule: "network.host_ports", addrs: []netip.Addr{loopback(0).Addr(), netip.IPv6Loopback()}}
	if l, err := r.dial(true); err != nil {
		c.abort()
	} else {
		c.relay(l, func() error { return nil })
	}
}

// servePublished is the one case in which the client is on the host and the link leads into the sandbox.
func (c *client) servePublished(inside opener, port uint16, rule string) {
	conn, err := connect(c.ctx, inside, loopback(port))
	if err != nil {
		conn, err = connect(c.ctx, inside, loopback6(port))
	}
	if err != nil {
		c.abort()
		return
	}
	e := c.event("publish", localhost(port))
	e.Rule = rule
	if l, err := c.newLink(conn, e); err == nil {
		c.relay(l, func() error { return nil })
	}
}
