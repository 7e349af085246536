package netproxy

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"time"
)

// serveHTTP has net/http serve the rest of the connection, of which seen has been read already.
func (c *client) serveHTTP(seen []byte, secure bool) {
	s := &stream{Conn: c.conn, client: c, secure: secure, unread: seen, closed: make(chan struct{})}
	var conn net.Conn = s
	if secure {
		conn = tls.Server(s, c.proxy.serverConfig(c.route.target.host))
	}
	_ = c.conn.SetReadDeadline(time.Time{})
	select {
	case c.proxy.server().conns <- conn:
	case <-c.ctx.Done():
	}
	select {
	case <-s.closed:
	case <-c.ctx.Done():
	}
}

// A stream is a client's connection as the HTTP server sees it.
type stream struct {
	net.Conn
	client  *client
	secure  bool // belay ends the client's TLS, and must use TLS to the server
	unread  []byte
	closed  chan struct{}
	closing sync.Once
}

func (s *stream) Read(b []byte) (int, error) {
	if len(s.unread) == 0 {
		return s.Conn.Read(b)
	}
	n := copy(b, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

func (s *stream) CloseWrite() error { return closeWrite(s.Conn) }

func (s *stream) Close() error {
	defer s.closing.Do(func() { close(s.closed) })
	return s.Conn.Close()
}

type streamKey struct{}

func (p *Proxy) startServer() handoff {
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			req.Context().Value(streamKey{}).(*stream).serveRequest(w, req)
		}),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			if secured, ok := conn.(*tls.Conn); ok {
				conn = secured.NetConn()
			}
			return context.WithValue(ctx, streamKey{}, conn)
		},
		Protocols:                    new(http.Protocols),
		HTTP2:                        &http.HTTP2Config{MaxConcurrentStreams: maxStreams},
		MaxHeaderBytes:               maxHeader,
		ReadHeaderTimeout:            handshakeTimeout,
		DisableGeneralOptionsHandler: true,
		ErrorLog:                     silentLog(),
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	h := handoff{make(chan net.Conn), p.ctx.Done()}
	go func() { _ = server.Serve(h) }()
	return h
}

// silentLog keeps net/http's remarks off the user's terminal.
func silentLog() *log.Logger { return log.New(io.Discard, "", 0) }

// A handoff is a net.Listener for connections that were accepted elsewhere.
type handoff struct {
	conns  chan net.Conn
	closed <-chan struct{}
}

func (h handoff) Accept() (net.Conn, error) {
	select {
	case conn := <-h.conns:
		return conn, nil
	case <-h.closed:
		return nil, net.ErrClosed
	}
}

func (handoff) Close() error   { return nil }
func (handoff) Addr() net.Addr { return &net.TCPAddr{} }
