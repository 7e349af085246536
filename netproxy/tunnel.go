package netproxy

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/belay-sandbox/belay/policy"
)

// openTunnel decides and dials. It returns no link for port 80 behind an upstream proxy: those commonly
// refuse a CONNECT to it, and want the requests themselves.
func (c *client) openTunnel(t target) (*link, error) {
	r, err := c.decide(t)
	if err != nil {
		return nil, err
	}
	c.route, c.inTunnel = r, true
	if r.via != nil && t.port == 80 {
		return nil, nil
	}
	return r.dial(c.ctx, true)
}

// errTakenOver ends a relay whose client speaks something that belay has to read.
var errTakenOver = errors.New("the tunnel is served as HTTP")

// runTunnel carries a tunnel to its end. The server's side flows at once, since some protocols begin there;
// the client's side first shows what it speaks, and to whom.
func (c *client) runTunnel(l *link, early []byte) {
	o := &opening{conn: c.conn, seen: early}
	var secure bool
	if l != nil {
		takenOver := c.relay(l, func() (err error) {
			secure, err = c.screen(o, l)
			return err
		})
		if !takenOver {
			return
		}
		if o.sent == 0 && l.received.Load() == 0 {
			c.route.spare.Store(l)
		} else {
			_ = l.Close()
		}
	}
	c.serveHTTP(o.seen, secure)
}

// screen reads the client's first message, and sends it on if the rest may follow unread.
func (c *client) screen(o *opening, l *link) (secure bool, err error) {
	t := c.route.target
	speaks := protocolOf(o.seen)
	for ; speaks == undecided; speaks = protocolOf(o.seen) {
		// Half a line can do nothing at the server, and its sender may be waiting for an answer.
		if mayPassUnread(c.proxy.gate.Policy(), t).Effect == policy.Allow {
			if err := o.sendTo(l); err != nil {
				return false, err
			}
		}
		if err := o.readMore(); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return false, err
		}
	}
	judge := func(pol *policy.Policy) policy.Decision { return mayPassUnread(pol, t) }
	switch {
	case len(o.seen) == 0:
		return false, nil
	case speaks == plainHTTP:
		return false, errTakenOver
	case speaks == tlsRecords:
		if err := c.checkHello(o); err != nil {
			return false, err
		}
		if c.proxy.inspects(c.proxy.gate.Policy(), t) && c.proxy.authority != nil {
			return true, errTakenOver
		}
	}
	if err := c.admit(&permit{judge: judge, event: c.event("connect", t)}); err != nil {
		return false, err
	}
	return false, o.sendTo(l)
}

// inspects reports whether the requests to t must be read, which for TLS takes the session's CA.
func (p *Proxy) inspects(pol *policy.Policy, t target) bool {
	return pol.Inspects(t.host, t.port) &&
		(mayPassUnread(pol, t).Effect == policy.Deny || len(p.credentialsFor(t)) > 0)
}

// mayPassUnread says whether bytes may go to t as they are. A credential is no obstacle: it is just not used.
func mayPassUnread(pol *policy.Policy, t target) policy.Decision {
	if pol.Inspects(t.host, t.port) && (pol.IsLLM(t.host) || pol.Request(t.host, t.port, "", "").Effect == policy.Deny) {
		return policy.Decision{
			Effect: policy.Deny,
			Rule:   "network.allowed",
			Reason: "requests to this host must be inspected, and this connection cannot be",
			Hint:   "connect again with HTTP or HTTPS; if inspection is new in the policy, restart the session",
		}
	}
	return policy.Decision{Effect: policy.Allow}
}

func restrictsRequests(pol *policy.Policy) bool {
	rules := slices.Concat(pol.Network.Allowed, pol.Network.Blocked)
	return slices.ContainsFunc(rules, func(r policy.HostRule) bool { return len(r.Methods)+len(r.Paths) > 0 })
}

func (c *client) checkHello(o *opening) error {
	_ = c.conn.SetReadDeadline(time.Now().Add(handshakeTimeout))
	name, err := o.serverName()
	_ = c.conn.SetReadDeadline(time.Time{})
	if err != nil {
		return c.refuse(bound("the TLS hello is malformed, too large or too slow"), c.event("connect", c.route.target), 0)
	}
	if name == "" {
		return nil
	}
	return c.route.checkName(name)
}

// checkName judges the name in a TLS hello or a Host header. One server often answers for many names, so a
// tunnel that was allowed for one could otherwise reach them all.
func (r *route) checkName(name string) error {
	c := r.client
	named, err := c.proxy.parseTarget(name, r.target.port)
	if err != nil {
		return c.refuse(bound("the name inside the tunnel is not a host name"), c.event("connect", r.target), 0)
	}
	named.port = r.target.port
	if last := r.alias.Load(); named == r.target || last != nil && named == last.target {
		return nil
	}
	pm := &permit{event: c.event("connect", named), judge: func(pol *policy.Policy) policy.Decision {
		d := pol.Connect(named.host, named.port)
		if d.Effect == policy.Deny {
			d.Reason += fmt.Sprintf(" (named inside a tunnel to %s)", r.target)
		} else if c.proxy.inspects(pol, named) || c.proxy.inspects(pol, r.target) {
			return policy.Decision{
				Effect: policy.Deny,
				Rule:   "network.allowed",
				Reason: fmt.Sprintf("it is named inside a tunnel to %s, and one of the two is inspected", r.target),
				Hint:   "connect to this host directly",
			}
		}
		return d
	}}
	if err := c.admit(pm); err != nil {
		return err
	}
	if last := r.alias.Swap(&alias{named, pm}); last != nil {
		c.release(last.permit)
	}
	return nil
}

// An alias is another name that was allowed on a route.
type alias struct {
	target target
	permit *permit
}

// A protocol is what the first bytes from a client look like.
type protocol int

const (
	undecided protocol = iota
	opaque
	plainHTTP
	tlsRecords
)

// protocolOf is at least as lenient as servers are: what one of them could take for HTTP must not be opaque.
func protocolOf(b []byte) protocol {
	if len(b) > 0 && b[0] >= 20 && b[0] <= 23 { // the types of TLS record
		switch {
		case len(b) == 1:
			return undecided
		case b[1] == 3:
			return tlsRecords
		}
		return opaque
	}
	line, _, whole := bytes.Cut(bytes.TrimLeft(b, " \t\r\n"), []byte("\n"))
	method := line
	if end := bytes.IndexAny(line, " \t"); end >= 0 {
		method = line[:end]
	}
	switch {
	case len(method) > 0 && !httpguts.ValidHeaderFieldName(string(method)):
		return opaque
	case whole && bytes.Contains(bytes.ToUpper(line), []byte("HTTP/")), len(b) > maxHeader:
		return plainHTTP
	case whole, bytes.IndexByte(line, 0) >= 0:
		return opaque
	}
	return undecided
}

// An opening is the start of what a client sent into a tunnel.
type opening struct {
	conn io.Reader
	seen []byte
	sent int // how much of seen has gone to the server
}

func (o *opening) readMore() error {
	if len(o.seen) > maxHeader {
		return errors.New("the first message is too large")
	}
	o.seen = slices.Grow(o.seen, 2048)
	n, err := o.conn.Read(o.seen[len(o.seen):cap(o.seen)])
	if o.seen = o.seen[:len(o.seen)+n]; n > 0 {
		return nil
	}
	return err
}

func (o *opening) sendTo(w io.Writer) error {
	if o.sent == len(o.seen) {
		return nil
	}
	n, err := w.Write(o.seen[o.sent:])
	o.sent += n
	return err
}

// serverName has crypto/tls parse the hello, however it is split into records, and stops it there.
func (o *opening) serverName() (name string, err error) {
	parsed := errors.New("parsed")
	err = tls.Server(&helloConn{opening: o}, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		name = hello.ServerName
		return nil, parsed
	}}).Handshake()
	if errors.Is(err, parsed) {
		return name, nil
	}
	return "", err
}

// A helloConn reads an opening from its start, and swallows what is written.
type helloConn struct {
	net.Conn // nil: a handshake that ends at the hello only reads and writes
	opening  *opening
	offset   int
}

func (h *helloConn) Read(b []byte) (int, error) {
	if h.offset == len(h.opening.seen) {
		if err := h.opening.readMore(); err != nil {
			return 0, err
		}
	}
	n := copy(b, h.opening.seen[h.offset:])
	h.offset += n
	return n, nil
}

func (h *helloConn) Write(b []byte) (int, error) { return len(b), nil }
