package netproxy

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/policy"
)

const (
	// nextAddressDelay is how long one address may be silent before the next is tried too (RFC 8305).
	nextAddressDelay = 250 * time.Millisecond
	// proxiedLookupTimeout bounds the wait for a name that the upstream proxy can resolve anyway.
	proxiedLookupTimeout = time.Second
)

// A target is where a client wants to go.
type target struct {
	host policy.Host
	port uint16
}

func (t target) String() string {
	host := t.host.Name
	if t.host.IsAddr() {
		host = t.host.Addr.String()
	}
	return net.JoinHostPort(host, strconv.Itoa(int(t.port)))
}

// parseTarget reads host:port, or a host alone if there is a default port.
func (p *Proxy) parseTarget(authority string, defaultPort uint16) (target, error) {
	u := url.URL{Host: authority}
	port := uint64(defaultPort)
	if u.Port() != "" {
		port, _ = strconv.ParseUint(u.Port(), 10, 32)
	}
	host, err := policy.ParseHost(u.Hostname())
	if err != nil || port == 0 || port > 65535 {
		return target{}, fmt.Errorf("%.300q is not a host and a port", authority)
	}
	return p.targetOf(host, uint16(port)), nil
}

// targetOf turns an address that the sandbox's resolver made up back into its name.
func (p *Proxy) targetOf(host policy.Host, port uint16) target {
	if host.IsAddr() {
		if name, ok := p.names.Name(host.Addr); ok {
			host = policy.Host{Name: name}
		}
	}
	return target{host, port}
}

// A route is a target that was allowed, with the addresses that were checked. Only routes are dialled.
type route struct {
	client  *client
	target  target
	rule    string
	addrs   []netip.AddrPort
	via     *url.URL // the upstream proxy, which is dialled instead of addrs
	permits []*permit
	dialled atomic.Bool

	// For requests.
	spare     atomic.Pointer[link] // dialled for a tunnel that turned out to carry HTTP
	once      sync.Once
	transport *http.Transport
	alias     atomic.Pointer[alias] // the latest, so that a person is not asked again for each request
}

// decide is the way out of the sandbox: decide, resolve, check each address.
func (c *client) decide(t target) (*route, error) {
	connect := &permit{event: c.event("connect", t), judge: func(pol *policy.Policy) policy.Decision { return pol.Connect(t.host, t.port) }}
	if err := c.admit(connect); err != nil {
		return nil, err
	}
	r := &route{client: c, target: t, rule: connect.decision.Rule, permits: []*permit{connect}}
	err := r.checkRate()
	if err == nil {
		err = r.resolve()
	}
	if err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *route) checkRate() error {
	c := r.client
	if c.proxy.rate.take(c.proxy.gate.Policy().Network.Rate, time.Now()) {
		return nil
	}
	return c.refuse(policy.Decision{
		Effect: policy.Deny, Rule: "network.rate", Reason: "too many new connections", Hint: "slow down, or raise network.rate",
	}, c.event("connect", r.target), http.StatusTooManyRequests)
}

func (r *route) resolve() (err error) {
	c, t := r.client, r.target
	if r.via, err = c.proxy.upstream.proxyFor(t); err != nil {
		return r.failed(err)
	}
	if t.host.IsAddr() {
		r.addrs = []netip.AddrPort{netip.AddrPortFrom(t.host.Addr, t.port)} // Connect has judged this very address
		return nil
	}
	ctx := c.ctx
	if r.via != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, proxiedLookupTimeout)
		defer cancel()
	}
	addrs, err := c.proxy.resolver.Resolve(ctx, t.host.Name)
	if err != nil && r.via != nil {
		return nil // behind a company's proxy, outside names often resolve only there
	} else if err != nil {
		return r.failed(err)
	}
	pol := c.proxy.gate.Policy()
	passed := slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool {
		return pol.Address(t.host, t.port, addr).Effect == policy.Deny
	})
	// An upstream proxy picks the address itself, so there all must pass. With none, the first gives the reason.
	if r.via == nil && len(passed) > 0 {
		addrs = passed
	}
	pm := &permit{event: c.event("connect", t), judge: func(pol *policy.Policy) policy.Decision {
		for _, addr := range addrs {
			if d := pol.Address(t.host, t.port, addr); d.Effect == policy.Deny {
				return d
			}
		}
		return policy.Decision{Effect: policy.Allow}
	}}
	r.addrs, r.permits = withPort(addrs, t.port), append(r.permits, pm)
	return c.admit(pm)
}

func withPort(addrs []netip.Addr, port uint16) []netip.AddrPort {
	with := make([]netip.AddrPort, len(addrs))
	for i, addr := range addrs {
		with[i] = netip.AddrPortFrom(addr, port)
	}
	return with
}

// dial connects. Through an upstream proxy it asks for a tunnel, or else returns a link to the proxy itself.
func (r *route) dial(ctx context.Context, tunnel bool) (*link, error) {
	if r.dialled.Swap(true) { // the first was counted before the lookup; requests can need more
		if err := r.checkRate(); err != nil {
			return nil, err
		}
	}
	var (
		conn net.Conn
		err  error
	)
	if r.via != nil {
		conn, err = r.client.proxy.dialUpstream(ctx, r.via, r.target, tunnel)
	} else {
		conn, err = dialFirst(ctx, r.addrs)
	}
	if err != nil {
		return nil, r.failed(err)
	}
	e := r.client.event("connect", r.target)
	e.Rule, e.Address = r.rule, addrPort(conn.RemoteAddr()).Addr().String()
	if r.reachesPage(conn) {
		_ = conn.Close()
		return nil, r.client.refuse(pageRefusal(), e, 0)
	}
	return r.client.newLink(conn, e)
}

// reachesPage reports whether conn may lead to an approval page. An upstream proxy may be on this machine.
func (r *route) reachesPage(conn net.Conn) bool {
	return (r.via != nil || addrPort(conn.RemoteAddr()).Addr().IsLoopback()) && control.IsPage(r.target.port)
}

func pageRefusal() policy.Decision {
	return policy.Decision{Effect: policy.Deny, Rule: "approvals", Reason: "this port is belay's approval page, which no sandbox may reach"}
}

// failed logs that an allowed connection could not be made.
func (r *route) failed(err error) error {
	if r.client.ctx.Err() == nil {
		e := r.client.event("connect", r.target)
		e.Rule, e.Reason = r.rule, "failed: "+err.Error()
		r.client.proxy.gate.Record(e)
	}
	return err
}

func (r *route) close() {
	r.client.release(r.permits...)
	if r.transport != nil {
		r.transport.CloseIdleConnections()
	}
}

// dialFirst returns a connection to whichever address answers first, starting them in order.
func dialFirst(ctx context.Context, addrs []netip.AddrPort) (*socket, error) {
	if len(addrs) == 1 {
		return connect(ctx, onHost, addrs[0])
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conns, errs := make(chan *socket), make(chan error, len(addrs))
	try := func(addr netip.AddrPort) {
		conn, err := connect(ctx, onHost, addr)
		if err != nil {
			errs <- err
			return
		}
		select {
		case conns <- conn:
		case <-ctx.Done():
			_ = conn.Close()
			errs <- ctx.Err()
		}
	}
	var first error
	for started, failed := 0, 0; failed < len(addrs); {
		var next <-chan time.Time
		if started < len(addrs) {
			go try(addrs[started])
			started, next = started+1, time.After(nextAddressDelay)
		}
		select {
		case conn := <-conns:
			return conn, nil
		case err := <-errs:
			if failed++; first == nil {
				first = err
			}
		case <-next:
		}
	}
	return nil, first
}
