package netproxy

import (
	"errors"
	"io"
	"time"

	"github.com/belay-sandbox/belay/policy"
)

// openTunnel decides and dials. It returns no link for port 80 behind an upstream proxy: those commonly
// refuse a CONNECT to it, and want the requests themselves.
func (c *client) openTunnel(t target) (*link, error) {
	r, err := c.newRoute(t)
	if err != nil {
		return nil, err
	}
	c.route, c.inTunnel = r, true
	if r.via != nil && t.port == 80 {
		return nil, nil
	}
	return r.dial(true)
}

// runTunnel carries a tunnel to its end. The server's side flows at once, since some protocols begin there;
// the client's side first shows what it speaks, and to whom.
func (c *client) runTunnel(l *link, early []byte) {
	o := &opening{conn: c.conn, seen: early}
	if l != nil {
		if takenOver := c.relay(l, func() error { return c.screen(o, l) }); !takenOver {
			return
		}
		if o.sent == 0 && l.received.Load() == 0 {
			c.route.spare.Store(l)
		} else {
			_ = l.Close()
		}
	}
	c.serveHTTP(o.seen)
}

// screen reads the client's first message, and sends it on if the rest may follow unread.
func (c *client) screen(o *opening, l *link) error {
	t := c.route.target
	speaks := protocolOf(o.seen)
	for ; speaks == undecided; speaks = protocolOf(o.seen) {
		// Half a line can do nothing at the server, and its sender may be waiting for an answer.
		if mayPassUnread(t)(c.proxy.gate.Policy()).Effect == policy.Allow {
			if err := o.sendTo(l); err != nil {
				return err
			}
		}
		if err := o.readMore(); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
	}
	switch {
	case len(o.seen) == 0:
		return nil
	case speaks == plainHTTP:
		return errTakenOver
	case speaks == tlsRecords:
		if err := c.checkHello(o); err != nil {
			return err
		}
		if c.proxy.inspects(c.proxy.gate.Policy(), t) && c.proxy.authority != nil {
			c.route.secure = true
			return errTakenOver
		}
	}
	if err := c.route.admit(mayPassUnread(t)); err != nil {
		return err
	}
	return o.sendTo(l)
}

func (c *client) checkHello(o *opening) error {
	_ = c.conn.SetReadDeadline(time.Now().Add(handshakeTimeout))
	name, err := o.serverName()
	_ = c.conn.SetReadDeadline(time.Time{})
	if err != nil {
		return c.refuse(bound("the TLS hello is malformed, too large or too slow"), c.route.event())
	}
	return c.route.checkName(name)
}
