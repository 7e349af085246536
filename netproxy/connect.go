package netproxy

import (
	"bufio"
	"errors"
	"io"
	"net/http"
	"time"
)

// serveProxy serves the HTTP proxy's port. A CONNECT stays on this goroutine and on the bare socket.
func (c *client) serveProxy() {
	c.findStep(c.conn.local)
	limited := &io.LimitedReader{R: c.conn, N: maxHeader}
	in := bufio.NewReaderSize(limited, 512)
	_ = c.conn.SetReadDeadline(time.Now().Add(handshakeTimeout))
	const connect = http.MethodConnect + " "
	start, err := in.Peek(len(connect))
	if err != nil {
		return
	}
	if string(start) != connect {
		c.serveHTTP(buffered(in), false)
		return
	}
	req, err := http.ReadRequest(in)
	if err != nil && limited.N == 0 {
		c.reject(malformed{errors.New("the request's headers are too large"), http.StatusRequestHeaderFieldsTooLarge})
		return
	}
	var t target
	if err == nil {
		t, err = c.proxy.parseTarget(req.URL.Host, 0)
	}
	if err != nil {
		c.reject(malformed{err, http.StatusBadRequest})
		return
	}
	_ = c.conn.SetReadDeadline(time.Time{})
	l, err := c.openTunnel(t)
	if err != nil {
		c.reject(err)
	} else if _, err := c.conn.Write([]byte("HTTP/1.1 200 Connection established\r\n\r\n")); err == nil {
		c.runTunnel(l, buffered(in))
	}
}

// buffered returns what the client sent without waiting for an answer.
func buffered(in *bufio.Reader) []byte {
	b, _ := in.Peek(in.Buffered())
	return b
}

func (c *client) reject(err error) {
	out := bufio.NewWriter(c.conn)
	_ = errorReply(err).Write(out)
	_ = out.Flush()
	c.linger()
}

// linger gives the client time to read a refusal: closing with its data unread would reset the connection.
func (c *client) linger() {
	_ = c.conn.CloseWrite()
	_ = c.conn.SetReadDeadline(time.Now().Add(time.Second))
	_, _ = io.Copy(io.Discard, c.conn)
}
