package netproxy

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/url"
	"time"
)

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// throughLLM comes before the swap, so that DLP sees stand-ins and whatever it restores is scrubbed already.
func (x *exchange) throughLLM(req *http.Request) (*http.Response, error) {
	if c := x.route.client; c.proxy.gate.Policy().IsLLM(x.route.target.host) {
		return c.proxy.llm.RoundTrip(req, c.step, roundTripper(x.send))
	}
	return x.send(req)
}

func (x *exchange) send(req *http.Request) (*http.Response, error) {
	r := x.route
	if req.Trailer != nil {
		req.Trailer = x.trailer
	}
	r.once.Do(func() { r.transport = r.newTransport(req.ProtoMajor == 2) })
	if credentials := r.client.proxy.credentialsFor(r.target); len(credentials) > 0 && r.secure {
		return sendWithCredentials(req, credentials, r.transport)
	}
	return r.transport.RoundTrip(req)
}

// showsUpstream reports whether an upstream proxy can read the requests, and so may answer them itself.
func (r *route) showsUpstream() bool { return r.via != nil && !r.secure }

// newTransport returns a transport that can reach nothing but r. It always verifies the server's certificate.
func (r *route) newTransport(http2 bool) *http.Transport {
	const upstream = "upstream-proxy:0" // no target has this port
	t := &http.Transport{
		Proxy: func(req *http.Request) (*url.URL, error) {
			if !r.showsUpstream() || r.spare.Load() != nil || http2 || req.Header.Get("Upgrade") != "" {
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
			l, err := r.dial(addr != upstream)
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
	if r.secure {
		t.TLSClientConfig.RootCAs = r.client.proxy.roots()
	}
	t.Protocols.SetHTTP1(r.secure || !http2)
	t.Protocols.SetHTTP2(r.secure && http2)
	t.Protocols.SetUnencryptedHTTP2(!r.secure && http2)
	return t
}
