package netproxy

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"github.com/belay-sandbox/belay/internal/audit"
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
	permits  []*permit
	links    []*link
	requests sync.WaitGroup
}

func (p *Proxy) accept(conn *socket, serve func(*client)) {
	c := &client{proxy: p, conn: conn}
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
		_ = c.refuse(bound("too many connections are open"), audit.Event{Kind: audit.Net, Op: "connect", Target: "any host"})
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
	links := slices.Clone(c.links)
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
