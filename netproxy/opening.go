package netproxy

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"slices"

	"golang.org/x/net/http/httpguts"
)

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
