package netproxy

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/belay-sandbox/belay/policy"
)

// A connection comes in by the HTTP proxy's port, by the SOCKS port or by capture. They differ only in how the
// client names its target and is told the outcome. All go on to openTunnel.

var (
	errNoReply   = errors.New("the client would not understand a reply")
	errTakenOver = errors.New("the connection is to be served as HTTP")
)

func (c *client) serveProxy() { c.enter(readConnect, connectReply) }

func (c *client) serveSOCKS() {
	c.enter(func(in *bufio.Reader) (target, error) { return readSOCKS(in, c.conn) }, socksReply)
}

func (c *client) serveCaptured() {
	dst, ok := c.conn.originalDestination()
	if !ok || dst.Addr().IsLoopback() { // the latter came to the listener directly
		c.abort()
		return
	}
	c.findStep(dst)
	if l, err := c.openTunnel(target{policy.Host{Addr: dst.Addr()}, dst.Port()}); err != nil {
		c.abort()
	} else {
		c.runTunnel(l, nil)
	}
}

// enter serves a client that begins with a handshake.
func (c *client) enter(read func(*bufio.Reader) (target, error), reply func(error) []byte) {
	c.findStep(c.conn.local)
	limited := &io.LimitedReader{R: c.conn, N: maxHeader}
	in := bufio.NewReaderSize(limited, 512)
	_ = c.conn.SetReadDeadline(time.Now().Add(handshakeTimeout))
	t, err := read(in)
	_ = c.conn.SetReadDeadline(time.Time{})
	early, _ := in.Peek(in.Buffered()) // what the client sent without waiting for an answer
	var l *link
	switch {
	case err == nil:
		l, err = c.openTunnel(t)
	case errors.Is(err, errTakenOver):
		c.serveHTTP(early)
		return
	case limited.N == 0:
		err = malformed{errors.New("the request's headers are too large"), http.StatusRequestHeaderFieldsTooLarge}
	}
	if !errors.Is(err, errNoReply) {
		_, _ = c.conn.Write(reply(err)) // if the client has gone, the next read says so
	}
	if err == nil {
		c.runTunnel(l, early)
		return
	}
	// Closing with the client's data unread would reset the connection before it has read the refusal.
	_ = c.conn.CloseWrite()
	_ = c.conn.SetReadDeadline(time.Now().Add(time.Second))
	_, _ = io.Copy(io.Discard, c.conn)
}

// readConnect leaves any other method to net/http. A CONNECT stays on this goroutine and on the bare socket.
func readConnect(in *bufio.Reader) (t target, err error) {
	const method = http.MethodConnect + " "
	if start, err := in.Peek(len(method)); err != nil {
		return t, errNoReply
	} else if string(start) != method {
		return t, errTakenOver
	}
	req, err := http.ReadRequest(in)
	if err != nil {
		return t, malformed{err, http.StatusBadRequest}
	}
	return parseTarget(req.URL.Host, 0)
}

func connectReply(err error) []byte {
	if err == nil {
		return []byte("HTTP/1.1 200 Connection established\r\n\r\n")
	}
	var out bytes.Buffer
	_ = errorReply(err).Write(&out)
	return out.Bytes()
}
