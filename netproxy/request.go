package netproxy

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/policy"
)

// An exchange is one request that belay can read, and its reply.
type exchange struct {
	*stream
	route     *route
	inspected bool
	event     audit.Event
	trailer   http.Header // the client's own, which is filled when its body ends: a clone would stay empty
}

// serveRequest serves every such request: sent to the proxy's port, in the clear in a tunnel, or decrypted.
func (s *stream) serveRequest(w http.ResponseWriter, req *http.Request) {
	c := s.client
	if !c.beginRequest() {
		panic(http.ErrAbortHandler)
	}
	defer c.requests.Done()
	r, err := c.routeOf(req)
	if err != nil {
		writeError(w, err)
		return
	}
	t, path := r.target, req.URL.EscapedPath()
	x := &exchange{stream: s, route: r, inspected: c.proxy.inspects(c.proxy.gate.Policy(), t), event: c.event(audit.OpRequest, t)}
	x.event.Method, x.event.Path = req.Method[:min(len(req.Method), maxLoggedPath)], path[:min(len(path), maxLoggedPath)]
	defer c.proxy.requests.Add(-1)
	if c.proxy.requests.Add(1) > maxRequests {
		writeError(w, c.refuse(bound("too many requests are in progress"), x.event, http.StatusTooManyRequests))
		return
	}
	pm := &permit{event: x.event, judge: func(pol *policy.Policy) policy.Decision {
		if req.Method == http.MethodTrace && r.via != nil && !s.secure {
			return bound("TRACE could echo the upstream proxy's password")
		}
		if d := pol.Request(t.host, t.port, req.Method, path); d.Effect == policy.Deny {
			return d
		}
		return policy.Decision{Effect: policy.Allow} // any asking was done for the connection
	}}
	if err := c.admit(pm); err != nil {
		writeError(w, err)
		return
	}
	defer c.release(pm)
	x.forward(w, req)
}

func (c *client) beginRequest() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return false
	}
	c.requests.Add(1)
	return true
}

// routeOf never lets a header choose where a tunnel leads.
func (c *client) routeOf(req *http.Request) (*route, error) {
	switch {
	case req.Method == http.MethodConnect:
		return nil, malformed{errors.New("CONNECT must be the first request, to the proxy itself"), http.StatusBadRequest}
	case req.URL.Opaque != "":
		return nil, malformed{errors.New("the request names no path"), http.StatusBadRequest}
	case c.inTunnel && req.Host == "":
		return c.route, nil
	case c.inTunnel:
		return c.route, c.route.checkName(req.Host)
	case req.URL.Scheme != "http" && req.URL.Scheme != "https" || req.ProtoMajor != 1:
		return nil, malformed{errors.New("expected CONNECT, or a request for a whole URL"), http.StatusBadRequest}
	}
	port := uint16(80)
	if req.URL.Scheme == "https" {
		port = 443
	}
	// net/http has replaced any Host header with the URL's host.
	t, err := c.proxy.parseTarget(req.URL.Host, port)
	if err != nil {
		return nil, malformed{err, http.StatusBadRequest}
	}
	if c.route != nil && c.route.target == t {
		return c.route, nil
	}
	if c.route != nil {
		c.route.close()
	}
	c.route, err = c.decide(t)
	return c.route, err
}

func writeError(w http.ResponseWriter, err error) int {
	reply := errorReply(err)
	maps.Copy(w.Header(), reply.Header)
	w.WriteHeader(reply.StatusCode)
	_, _ = io.Copy(w, reply.Body)
	return reply.StatusCode
}

// forward flushes the reply as it comes, and breaks it off (by a panic that net/http expects) if the server does.
func (x *exchange) forward(w http.ResponseWriter, req *http.Request) {
	start, status, whole := time.Now(), 0, false
	defer func() {
		if !whole {
			x.event.Reason = "failed: the reply was cut short"
			if !req.ProtoAtLeast(1, 1) {
				x.client.abort() // without chunks, an orderly close would mark the reply's end
			}
		}
		x.event.Status, x.event.Milliseconds = &status, millisecondsSince(start)
		x.client.proxy.gate.Record(x.event)
	}()
	if !x.secure && req.ProtoMajor == 1 {
		var done func()
		req, done = x.passHalfClose(req)
		defer done()
	}
	x.trailer = req.Trailer
	body := &requestBody{ReadCloser: req.Body}
	body.finished.Store(req.ContentLength == 0)
	(&httputil.ReverseProxy{
		Rewrite: func(pr *httputil.ProxyRequest) {
			if pr.Out.Body != nil {
				body.ReadCloser, pr.Out.Body = pr.Out.Body, body
			}
			x.rewrite(pr.Out, pr.In)
		},
		Transport:     roundTripper(x.throughLLM),
		FlushInterval: -1,
		BufferPool:    bufferPool{},
		ErrorLog:      silentLog(),
		ModifyResponse: func(reply *http.Response) error {
			if reply.StatusCode == http.StatusProxyAuthRequired && x.route.via != nil && !x.secure {
				return fmt.Errorf("upstream proxy %s: %w", x.route.via.Host, errProxyPassword) // the client has none to give
			}
			status = reply.StatusCode
			w.Header()["Content-Type"] = nil // or net/http would guess one
			if req.ProtoMajor == 1 && !body.finished.Load() {
				// The server answered early. net/http would now swallow the rest of the request.
				_ = http.NewResponseController(w).EnableFullDuplex()
				reply.Header.Set("Connection", "close")
			}
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			status, x.event.Reason = writeError(w, err), "failed: "+err.Error()
		},
	}).ServeHTTP(w, req)
	whole = true
}

// rewrite aims the request at the route, and undoes what suits only a reverse proxy.
func (x *exchange) rewrite(out, in *http.Request) {
	scheme := "http"
	if x.secure || !x.client.inTunnel && in.URL.Scheme == "https" {
		scheme = "https"
	}
	out.URL.Scheme, out.URL.Host, out.URL.User, out.URL.RawQuery = scheme, x.route.target.String(), nil, in.URL.RawQuery
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values := in.Header[name]; values != nil {
			out.Header[name] = values
		}
	}
	if x.route.via != nil && scheme == "http" {
		// net/http makes the URL for a proxy from Host, which would let that header choose the host and the port.
		out.Host = strings.TrimSuffix(out.URL.Host, ":80")
	}
	if x.inspected {
		// The server gets the very path that was judged, so it cannot read it another way.
		out.URL.RawPath = policy.CleanPath(in.URL.EscapedPath())
		out.URL.Path, _ = url.PathUnescape(out.URL.RawPath)
	}
	// After a switch to h2c, further requests would pass unseen.
	upgrade := strings.ToLower(out.Header.Get("Upgrade"))
	if strings.Contains(upgrade, "h2") || x.inspected && upgrade != "websocket" {
		out.Header.Del("Upgrade")
		out.Header.Del("Connection")
	}
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// throughLLM comes before the swap, so that DLP sees stand-ins and whatever it restores is scrubbed already.
func (x *exchange) throughLLM(req *http.Request) (*http.Response, error) {
	if p := x.client.proxy; p.gate.Policy().IsLLM(x.route.target.host) {
		return p.llm.RoundTrip(req, x.client.step, roundTripper(x.send))
	}
	return x.send(req)
}

func (x *exchange) send(req *http.Request) (*http.Response, error) {
	r := x.route
	if req.Trailer != nil {
		req.Trailer = x.trailer
	}
	r.once.Do(func() { r.transport = r.newTransport(req.ProtoMajor == 2, req.URL.Scheme == "https") })
	if credentials := x.client.proxy.credentialsFor(r.target); len(credentials) > 0 && req.URL.Scheme == "https" {
		return sendWithCredentials(req, credentials, r.transport)
	}
	return r.transport.RoundTrip(req)
}

// newTransport returns a transport that can reach nothing but r. It always verifies the server's certificate.
func (r *route) newTransport(http2, secure bool) *http.Transport {
	const upstream = "upstream-proxy:0" // no target has this port
	t := &http.Transport{
		Proxy: func(req *http.Request) (*url.URL, error) {
			if r.via == nil || r.spare.Load() != nil || req.URL.Scheme != "http" || http2 || req.Header.Get("Upgrade") != "" {
				return nil, nil
			}
			return &url.URL{Scheme: "http", Host: upstream, User: r.via.User}, nil
		},
		DialContext: func(_ context.Context, _, addr string) (net.Conn, error) {
			l := r.spare.Swap(nil)
			if l != nil && !l.hungUp() {
				return l, nil
			} else if l != nil {
				_ = l.Close()
			}
			l, err := r.dial(r.client.ctx, addr != upstream)
			if err != nil {
				return nil, err
			}
			return l, nil
		},
		TLSClientConfig:        &tls.Config{MinVersion: tls.VersionTLS12},
		Protocols:              new(http.Protocols),
		DisableCompression:     true,
		TLSHandshakeTimeout:    dialTimeout,
		ExpectContinueTimeout:  time.Second,
		MaxResponseHeaderBytes: maxReplyHeader,
	}
	if secure {
		t.TLSClientConfig.RootCAs = r.client.proxy.roots()
	}
	t.Protocols.SetHTTP1(secure || !http2)
	t.Protocols.SetHTTP2(secure && http2)
	t.Protocols.SetUnencryptedHTTP2(!secure && http2)
	return t
}

// passHalfClose stops the end of the client's data from cancelling the request, as net/http would have it,
// and shows it to the server instead.
func (x *exchange) passHalfClose(req *http.Request) (_ *http.Request, done func()) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(req.Context()))
	var (
		conn    atomic.Pointer[net.Conn]
		written atomic.Bool
	)
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GotConn:      func(info httptrace.GotConnInfo) { conn.Store(&info.Conn) },
		WroteRequest: func(httptrace.WroteRequestInfo) { written.Store(true) },
	})
	stopEOF := context.AfterFunc(req.Context(), func() {
		// The transport reports the request as written before it flushes it, so wait one more round.
		for flushed := false; !flushed; {
			flushed = written.Load()
			select {
			case <-time.After(time.Second):
			case <-ctx.Done():
				return
			}
		}
		_ = closeWrite(*conn.Load())
	})
	stopAbort := context.AfterFunc(x.client.ctx, cancel)
	return req.WithContext(ctx), func() {
		stopEOF()
		stopAbort()
		cancel()
	}
}

// A requestBody knows whether it has been read to the end.
type requestBody struct {
	io.ReadCloser
	finished atomic.Bool
}

func (b *requestBody) Read(p []byte) (int, error) {
	if b.finished.Load() {
		return 0, io.EOF // net/http may have closed it by now
	}
	n, err := b.ReadCloser.Read(p)
	b.finished.Store(errors.Is(err, io.EOF))
	return n, err
}

type bufferPool struct{}

func (bufferPool) Get() []byte  { return buffers.Get().(*[bufferSize]byte)[:] }
func (bufferPool) Put(b []byte) { buffers.Put((*[bufferSize]byte)(b)) }
