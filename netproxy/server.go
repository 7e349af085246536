package netproxy

import (
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
)

// serveHTTP has net/http serve the rest of the connection, of which seen has been read already.
func (c *client) serveHTTP(seen []byte) {
	var conn net.Conn = &stream{c.conn, c, seen}
	if c.inTunnel && c.route.secure {
		conn = tls.Server(conn, c.proxy.serverConfig(c.route.target.host))
	}
	server := &http.Server{
		Handler:                      http.HandlerFunc(c.serveRequest),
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
	_ = server.Serve(&single{conn, c.ctx.Done()})
}

// silentLog keeps net/http's remarks off the user's terminal.
func silentLog() *log.Logger { return log.New(io.Discard, "", 0) }

// A stream is a client's connection as the HTTP server sees it.
type stream struct {
	net.Conn
	client *client
	unread []byte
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
	s.client.close()
	return nil
}

// A single is a net.Listener that has one connection to give, and ends with it.
type single struct {
	conn   net.Conn
	closed <-chan struct{}
}

func (s *single) Accept() (conn net.Conn, err error) {
	if conn, s.conn = s.conn, nil; conn != nil {
		return conn, nil
	}
	<-s.closed
	return nil, net.ErrClosed
}

func (*single) Close() error   { return nil }
func (*single) Addr() net.Addr { return &net.TCPAddr{} }
