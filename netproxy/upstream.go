package netproxy

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"golang.org/x/net/http/httpproxy"

	"github.com/belay-sandbox/belay/policy"
)

// upstream is the proxy through which the host itself reaches the world, if it has one.
type upstream struct {
	http, other string // for port 80, and for the rest
	noProxy     string
}

func upstreamOf(pol *policy.Policy, config Config) upstream {
	set, other := pol.Network.UpstreamProxy, config.getenv("HTTPS_PROXY", "https_proxy")
	return upstream{
		http:    cmp.Or(set, config.getenv("HTTP_PROXY", "http_proxy"), other),
		other:   cmp.Or(set, other),
		noProxy: config.getenv("NO_PROXY", "no_proxy"),
	}
}

// proxyFor returns the proxy for t, or nil for a direct connection.
func (u upstream) proxyFor(t target) (*url.URL, error) {
	setting := u.other
	if t.port == 80 {
		setting = u.http
	}
	if setting == "" {
		return nil, nil
	}
	// httpproxy is asked only about NO_PROXY: it would take a setting that it cannot parse for none.
	config := httpproxy.Config{HTTPProxy: "proxy", NoProxy: u.noProxy}
	if via, _ := config.ProxyFunc()(&url.URL{Scheme: "http", Host: t.String()}); via == nil {
		return nil, nil
	}
	if !strings.Contains(setting, "://") {
		setting = "http://" + setting
	}
	via, err := url.Parse(setting)
	if err != nil || via.Scheme != "http" && via.Scheme != "https" {
		// The setting may hold a password, so it is not quoted.
		return nil, errors.New("the host's proxy setting is not an http:// or https:// URL: correct it, or set network.upstream_proxy")
	}
	return via, nil
}

// dialUpstream connects to the proxy, which is the user's own choice and so not judged.
func (p *Proxy) dialUpstream(ctx context.Context, via *url.URL, t target, tunnel bool) (_ net.Conn, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("upstream proxy %s: %w", via.Host, err)
		}
	}()
	port := uint16(80)
	if via.Scheme == "https" {
		port = 443
	}
	proxy, err := parseTarget(via.Host, port)
	if err != nil {
		return nil, errors.New("it is not a host and a port") // which is no fault of the client's
	}
	addrs := []netip.Addr{proxy.host.Addr}
	if !proxy.host.IsAddr() {
		if addrs, err = p.dns.Resolve(ctx, proxy.host.Name); err != nil {
			return nil, err
		}
	}
	socket, err := dialFirst(ctx, addrs, proxy.port)
	if err != nil {
		return nil, err
	}
	var conn net.Conn = socket
	if via.Scheme == "https" {
		conn = tls.Client(socket, &tls.Config{ServerName: via.Hostname(), RootCAs: p.roots(), MinVersion: tls.VersionTLS12})
	}
	if !tunnel {
		return conn, nil
	}
	if err := socket.within(ctx, func() error { return requestTunnel(conn, via.User, t) }); err != nil {
		_ = socket.Close()
		return nil, err
	}
	return conn, nil
}

var errProxyPassword = errors.New("it wants a user and password that it knows, written as http://USER:PASSWORD@HOST:PORT")

func requestTunnel(conn net.Conn, user *url.Userinfo, t target) error {
	request := fmt.Sprintf("CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n", t)
	if user != nil {
		password, _ := user.Password()
		request += "Proxy-Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)) + "\r\n"
	}
	if _, err := io.WriteString(conn, request+"\r\n"); err != nil {
		return err
	}
	in := bufio.NewReader(byteByByte{io.LimitReader(conn, maxHeader)})
	for { // past any interim replies (RFC 9110, section 15.2)
		reply, err := http.ReadResponse(in, &http.Request{Method: http.MethodHead})
		switch {
		case err != nil:
			return err
		case reply.StatusCode/100 == 2:
			return nil
		case reply.StatusCode == http.StatusProxyAuthRequired:
			return errProxyPassword
		case reply.StatusCode/100 != 1:
			return fmt.Errorf("it answered %d %s", reply.StatusCode, http.StatusText(reply.StatusCode))
		}
	}
}

// byteByByte keeps a bufio.Reader from taking what follows the header, such as an ssh server's greeting.
type byteByByte struct{ io.Reader }

func (r byteByByte) Read(b []byte) (int, error) { return r.Reader.Read(b[:1]) }
