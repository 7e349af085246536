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
	if secure {
		t.TLSClientConfig.RootCAs = r.client.proxy.roots()
	}
	t.Protocols.SetHTTP1(secure || !http2)
	t.Protocols.SetHTTP2(secure && http2)
	t.Protocols.SetUnencryptedHTTP2(!secure && http2)
	return t
}
