package netproxy

import (
	"context"
	"crypto/tls"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/policy"
)

// A client is one accepted connection, with all that was opened and allowed for it.
type client struct {
	proxy  *Proxy
	conn   *socket
	step   uint64
	ctx    context.Context
	cancel context.CancelFunc

	// route is where the connection leads. It is fixed in a tunnel, and follows the requests on the proxy's port.
	route    *route
	inTunnel bool

	mu       sync.Mutex
	permits  map[*permit]struct{}
	links    map[*link]struct{}
	requests sync.WaitGroup
}

func (p *Proxy) accept(conn *socket, serve func(*client)) {
	c := &client{proxy: p, conn: conn, permits: map[*permit]struct{}{}, links: map[*link]struct{}{}}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	p.mu.Lock()
	closed, full := p.ctx.Err() != nil, len(p.clients) >= maxClients
	if !closed && !full {
		p.clients[c] = struct{}{}
		p.serving.Go(func() {
			defer c.finish()
			serve(c)
		})
	}
	p.mu.Unlock()
	if full {
		p.gate.Admit(c.ctx, bound("too many connections are open"), audit.Event{Kind: audit.Net, Op: "connect", Target: "any host"})
	}
	if closed || full {
		c.abort()
	}
}

// findStep learns whose connection this is. server is the address that the program connected to.
func (c *client) findStep(server netip.AddrPort) {
	c.step = c.proxy.config.Step("tcp", c.conn.remote, server)
}

func (c *client) event(op string, t target) audit.Event {
	return audit.Event{Step: c.step, Kind: audit.Net, Op: op, Target: t.String(), Decision: audit.Allow}
}

// abort resets the connection, so that the program cannot take what it has got for the whole.
func (c *client) abort() {
	c.conn.resetOnClose()
	c.close()
}

func (c *client) close() {
	_ = c.conn.Close()
	c.mu.Lock()
	c.cancel()
	links := slices.Collect(maps.Keys(c.links))
	c.mu.Unlock()
	for _, l := range links {
		_ = l.Close()
	}
}

func (c *client) finish() {
	c.close()
	c.requests.Wait()
	c.proxy.mu.Lock()
	defer c.proxy.mu.Unlock()
	delete(c.proxy.clients, c)
}

// A permit is a question to the policy whose answer must stay yes for as long as the connection is open.
type permit struct {
	judge  func(*policy.Policy) policy.Decision
	event  audit.Event
	status int // for a refusal, if not 403

	decision policy.Decision // the answer when it was granted
}

// admit returns a *refusal, or keeps the permit for recheck. If the policy says so, it waits for a person.
func (c *client) admit(pm *permit) error {
	c.mu.Lock() // so that a reload comes either before the decision or after the permit is kept
	pm.decision = pm.judge(c.proxy.gate.Policy())
	if pm.decision.Effect != policy.Deny {
		c.permits[pm] = struct{}{}
	}
	c.mu.Unlock()
	if c.proxy.gate.Admit(c.ctx, pm.decision, pm.event) {
		return nil
	}
	c.release(pm)
	return &refusal{Decision: pm.decision, target: pm.event.Target, status: pm.status}
}

// refuse logs and explains d, which is a denial.
func (c *client) refuse(d policy.Decision, e audit.Event, status int) error {
	return c.admit(&permit{judge: func(*policy.Policy) policy.Decision { return d }, event: e, status: status})
}

func (c *client) release(permits ...*permit) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, pm := range permits {
		delete(c.permits, pm)
	}
}

func (c *client) recheck() {
	c.mu.Lock()
	permits := slices.Collect(maps.Keys(c.permits))
	c.mu.Unlock()
	for _, pm := range permits {
		// What a person allowed stays open while the policy still says to ask.
		if d := pm.judge(c.proxy.gate.Policy()); d.Effect != policy.Allow && d.Effect != pm.decision.Effect {
			d.Effect = policy.Deny
			c.proxy.gate.Admit(c.ctx, d, pm.event)
			c.abort()
			return
		}
	}
}

// A link is a connection that was made for a client. It is logged when it is closed.
type link struct {
	net.Conn
	client         *client
	event          audit.Event
	opened         time.Time
	sent, received atomic.Int64
	closing        sync.Once
}

func (c *client) newLink(conn net.Conn, e audit.Event) (*link, error) {
	l := &link{Conn: conn, client: c, event: e, opened: time.Now()}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.ctx.Err(); err != nil {
		_ = conn.Close()
		return nil, err
	}
	c.links[l] = struct{}{}
	return l, nil
}

func (l *link) Read(b []byte) (int, error) {
	n, err := l.Conn.Read(b)
	l.received.Add(int64(n))
	return n, err
}

func (l *link) Write(b []byte) (int, error) {
	l.sent.Add(int64(len(b))) // first, since the reply may close the link before Write returns
	n, err := l.Conn.Write(b)
	l.sent.Add(int64(n - len(b)))
	return n, err
}

// hungUp reports whether the server has given up on a link that was never used. net/http would not try another.
func (l *link) hungUp() bool {
	conn := l.Conn
	if secured, ok := conn.(*tls.Conn); ok {
		conn = secured.NetConn()
	}
	ready := 1
	_ = conn.(*socket).raw.Control(func(fd uintptr) {
		ready, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0)
	})
	return ready != 0
}

func (l *link) CloseWrite() error { return closeWrite(l.Conn) }

func (l *link) Close() error {
	l.closing.Do(func() {
		_ = l.Conn.Close()
		e := l.event
		e.Sent, e.Received, e.Milliseconds = l.sent.Load(), l.received.Load(), millisecondsSince(l.opened)
		l.client.proxy.gate.Record(e)
		l.client.mu.Lock()
		defer l.client.mu.Unlock()
		delete(l.client.links, l)
	})
	return nil
}

// closeWrite half-closes a TCP or TLS connection.
func closeWrite(conn net.Conn) error {
	return conn.(interface{ CloseWrite() error }).CloseWrite()
}

func millisecondsSince(start time.Time) float64 {
	return float64(time.Since(start).Microseconds()) / 1000
}
