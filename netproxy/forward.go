package netproxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/belay-sandbox/belay/policy"
)

// forward flushes the reply as it comes, and breaks it off (by a panic that net/http expects) if the server does.
func (x *exchange) forward(w http.ResponseWriter, req *http.Request) {
	start, status, whole := time.Now(), 0, false
	defer func() {
		if !whole {
			x.event.Reason = "failed: the reply was cut short"
			if !req.ProtoAtLeast(1, 1) {
				x.route.client.abort() // without chunks, an orderly close would mark the reply's end
			}
		}
		x.event.Status, x.event.Milliseconds = &status, millisecondsSince(start)
		x.route.client.proxy.gate.Record(x.event)
	}()
	if req.TLS == nil && req.ProtoMajor == 1 {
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
			if reply.StatusCode == http.StatusProxyAuthRequired && x.route.showsUpstream() {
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
	if x.route.secure {
		scheme = "https"
	}
	out.URL.Scheme, out.URL.Host, out.URL.User, out.URL.RawQuery = scheme, x.route.target.String(), nil, in.URL.RawQuery
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values := in.Header[name]; values != nil {
			out.Header[name] = values
		}
	}
	// OPTIONS for the whole server names "*" to that server, and no path to a proxy (RFC 9112, section 3.2.4).
	if in.Method == http.MethodOptions && in.URL.Path == "" && in.URL.RawQuery == "" {
		out.URL.Path = "*"
	}
	if x.route.showsUpstream() {
		// net/http makes the URL for a proxy from Host and the path, which could then change the host or the port.
		out.Host = strings.TrimSuffix(out.URL.Host, ":80")
		out.URL.Path = strings.TrimPrefix(out.URL.Path, "*")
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
	stopAbort := context.AfterFunc(x.route.client.ctx, cancel)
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
