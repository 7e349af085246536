package netproxy

import (
	"crypto/tls"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
)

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
	c.links = append(c.links, l)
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
	ready := 1
	_ = socketOf(l.Conn).raw.Control(func(fd uintptr) {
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
		l.client.links = slices.DeleteFunc(l.client.links, func(other *link) bool { return other == l })
	})
	return nil
}

// socketOf returns what carries a TCP or TLS connection.
func socketOf(conn net.Conn) *socket {
	if secured, ok := conn.(*tls.Conn); ok {
		conn = secured.NetConn()
	}
	return conn.(*socket)
}

// closeWrite half-closes a TCP or TLS connection.
func closeWrite(conn net.Conn) error {
	return conn.(interface{ CloseWrite() error }).CloseWrite()
}

func millisecondsSince(start time.Time) float64 {
	return float64(time.Since(start).Microseconds()) / 1000
}
