package netproxy

import (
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

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/policy"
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
func parseTarget(authority string, defaultPort uint16) (target, error) {
	u := url.URL{Host: authority}
	port := uint64(defaultPort)
	if u.Port() != "" {
		port, _ = strconv.ParseUint(u.Port(), 10, 32)
	}
	host, err := policy.ParseHost(u.Hostname())
	if err != nil || port == 0 || port > 65535 {
		return target{}, malformed{fmt.Errorf("%.300q is not a host and a port", authority), http.StatusBadRequest}
	}
	return target{host, uint16(port)}, nil
}

// named turns an address that the sandbox's resolver made up back into its name.
func (p *Proxy) named(t target) target {
	if name, ok := p.dns.Name(t.host.Addr); ok {
		t.host = policy.Host{Name: name}
	}
	return t
}

// A route is a target that was allowed, with the addresses that were checked. Only routes are dialled.
type route struct {
	client  *client
	target  target
	rule    string
	addrs   []netip.Addr
	via     *url.URL // the upstream proxy, which is dialled instead of addrs
	permits []*permit
	dialled atomic.Bool
	alias   atomic.Pointer[alias] // the latest, so that a person is not asked again for each request

	// For requests.
	secure    bool                 // they go to the server over TLS
	spare     atomic.Pointer[link] // dialled for a tunnel that turned out to carry HTTP
	once      sync.Once
	transport *http.Transport
}

// newRoute is the way out of the sandbox: decide, resolve, check each address.
func (c *client) newRoute(t target) (*route, error) {
	r := &route{client: c, target: c.proxy.named(t)}
	err := r.admit(mayConnect(r.target))
	if err == nil {
		r.rule = r.permits[0].answer.Rule
		err = r.checkRate()
	}
	if err == nil {
		err = r.resolve()
	}
	if err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *route) event() audit.Event {
	e := r.client.event("connect", r.target)
	e.Rule = r.rule
	return e
}

func (r *route) admit(q question) error {
	pm, err := r.client.admit(q, r.event())
	r.permits = append(r.permits, pm)
	return err
}

func (r *route) checkRate() error {
	if p := r.client.proxy; p.rate.take(p.gate.Policy().Network.Rate, time.Now()) {
		return nil
	}
	return r.client.refuse(tooFast(), r.event())
}

func (r *route) resolve() (err error) {
	p, t := r.client.proxy, r.target
	if r.via, err = p.upstream.proxyFor(t); err != nil {
		return r.failed(err)
	}
	switch {
	case t.host.IsAddr():
		r.addrs = []netip.Addr{t.host.Addr} // mayConnect has judged this very address
		return nil
	case r.via != nil:
		// That proxy picks the address itself, so all must be known and pass. Outside names often exist only there,
		// but a resolver that has failed to say so may be one that would have given a forbidden address.
		if r.addrs, err = p.dns.ResolveAll(r.client.ctx, t.host.Name); err != nil {
			return r.failed(fmt.Errorf("its address could not be checked: %w (%s)", err, uncheckedHint))
		}
	default:
		if r.addrs, err = p.dns.Resolve(r.client.ctx, t.host.Name); err != nil {
			return r.failed(err)
		}
		refused := func(addr netip.Addr) bool { return mayDial(t, addr)(p.gate.Policy()).Effect == policy.Deny }
		if passed := slices.DeleteFunc(slices.Clone(r.addrs), refused); len(passed) > 0 { // or the first gives the reason
			r.addrs = passed
		}
	}
	return r.admit(mayDial(t, r.addrs...))
}

const uncheckedHint = "if only the upstream proxy can resolve it, the user can set network.dns.left_to_proxy"

// An alias is another name that was allowed on a route.
type alias struct {
	target target
	permit *permit
}

// checkName judges the name in a TLS hello or a Host header, if there is one.
func (r *route) checkName(name string) error {
	if name == "" {
		return nil
	}
	c := r.client
	t, err := parseTarget(name, r.target.port)
	if err != nil {
		return c.refuse(bound("the name inside the tunnel is not a host name"), r.event())
	}
	t = c.proxy.named(target{t.host, r.target.port})
	if last := r.alias.Load(); t == r.target || last != nil && t == last.target {
		return nil
	}
	pm, err := c.admit(r.mayName(t), c.event("connect", t))
	if err != nil {
		return err
	}
	if last := r.alias.Swap(&alias{t, pm}); last != nil {
		c.release(last.permit)
	}
	return nil
}

// dial connects. Through an upstream proxy it asks for a tunnel, or else returns a link to the proxy itself.
func (r *route) dial(tunnel bool) (*link, error) {
	if r.dialled.Swap(true) { // the first was counted before the lookup; requests can need more
		if err := r.checkRate(); err != nil {
			return nil, err
		}
	}
	var (
		c    = r.client
		conn net.Conn
		err  error
	)
	if r.via != nil {
		conn, err = c.proxy.dialUpstream(c.ctx, r.via, r.target, tunnel)
	} else {
		conn, err = dialFirst(c.ctx, r.addrs, r.target.port)
	}
	if err != nil {
		return nil, r.failed(err)
	}
	e, addr := r.event(), socketOf(conn).remote.Addr()
	e.Address = addr.String()
	if (r.via != nil || addr.IsLoopback()) && control.IsPage(r.target.port) { // an upstream proxy may be on this machine
		_ = conn.Close()
		return nil, c.refuse(isApprovalPage(), e)
	}
	return c.newLink(conn, e)
}

// failed logs that an allowed connection could not be made.
func (r *route) failed(err error) error {
	if r.client.ctx.Err() == nil {
		e := r.event()
		e.Reason = "failed: " + err.Error()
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
