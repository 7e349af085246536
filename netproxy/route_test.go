package netproxy

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

func TestEveryWayInGetsTheSameVerdict(t *testing.T) {
	w := newWorld(t)
	plain, secure := w.serveHTTP("a.ok.test", describe), w.serveHTTPS("a.ok.test", describe)
	w.start(allowing(allow(named("*.ok.test", plain)), allow(named("*.ok.test", secure))) + ", blocked: [no.ok.test]")
	for _, proxy := range []string{"http", "socks5"} {
		client := w.client(proxy, true)
		has(t, fetch(client, "GET", "http://"+plain+"/x?q=a;b"), "200 HTTP/1.1 GET /x?q=a;b")
		has(t, fetch(client, "GET", "https://"+named("B.OK.test", secure)+"/x"), "200 HTTP/2.0 GET /x")
		for _, name := range []string{"secret.test", "ok.test", "no.ok.test", "127.0.0.1", "2130706433", "::ffff:127.0.0.1"} {
			for _, url := range []string{"http://" + named(name, plain), "https://" + named(name, secure)} {
				got := fetch(client, "GET", url)
				if !strings.HasPrefix(got, "403") && !strings.Contains(got, "Forbidden") && !strings.Contains(got, "not allowed by ruleset") {
					t.Errorf("%s through %s: %s", url, proxy, got)
				}
			}
		}
	}
	if w.wasAsked("secret.test") || w.wasAsked("no.ok.test") || !w.wasAsked("a.ok.test") {
		t.Error("DNS should have been asked for the allowed names only")
	}
	if _, status := w.connect(w.serveTCP("a.ok.test", echo), ""); status != 403 {
		t.Errorf("another port: %d", status)
	}
}

func TestRefusalSaysHowToAllow(t *testing.T) {
	w := newWorld(t)
	server := w.serveHTTP("secret.test", describe)
	w.start("mode: allowlist")
	for _, request := range []string{"GET http://" + server + "/ HTTP/1.0\r\n\r\n", "CONNECT " + server + " HTTP/1.1\r\n\r\n"} {
		has(t, say(w.dial(w.proxy.httpPort), request), " 403 ", "X-Proxy-Error: blocked-by-allowlist", "belay refused "+server, "belay allow")
	}
	if e := w.logged("connect", server, audit.Deny); e.Step != 7 || e.Reason == "" {
		t.Errorf("%+v", e)
	}
}

func TestResolvedAddressIsJudged(t *testing.T) {
	w := newWorld(t)
	server := w.serveTCP("a.test", echo)
	for text, want := range map[string]int{
		allowing(server):                        403,
		"mode: open":                            403,
		allowing(allow(server)):                 200,
		allowing(server, "{cidr: 127.0.0.0/8}"): 200,
		allowing(allow(server)) + ", blocked: [{cidr: 127.0.0.0/8}]": 403,
		allowing(allow(server)) + ", blocked: [{cidr: 0.0.0.0/0}]":   200,
		allowing(allow(server)) + ", mode: none":                     403,
	} {
		w.start(text)
		if _, status := w.connect(server, ""); status != want {
			t.Errorf("%s: %d, want %d", text, status, want)
		}
	}
}

func TestAddressThatWasJudgedIsTheOneDialled(t *testing.T) {
	w := newWorld(t)
	server := w.serveTCP("moving.test", func(conn *net.TCPConn) { fmt.Fprint(conn, "judged") })
	other, err := net.Listen("tcp", named("127.0.0.2", server))
	testenv.Must(t, err)
	defer other.Close()
	go func() {
		if conn, err := other.Accept(); err == nil {
			t.Error("the second answer was dialled")
			conn.Close()
		}
	}()
	w.start(allowing(server, "{cidr: 127.0.0.1/32}"))
	has(t, say(w.tunnel(server), ""), "judged")
	if _, status := w.connect(server, ""); status != 403 {
		t.Errorf("once the name has moved: %d", status)
	}
}

func TestIPv6ByNameAndByAddress(t *testing.T) {
	w := newWorld(t)
	server := w.serveTCP("v6.test", echo)
	w.start(allowing(allow(server), `{cidr: "::1/128"}`))
	for _, target := range []string{server, named("::1", server)} {
		if !echoes(w.tunnel(target), "hello\n") {
			t.Error(target)
		}
	}
}

func TestNextAddressIsTriedWhenOneFails(t *testing.T) {
	w := newWorld(t)
	good := netip.MustParseAddrPort(w.serveTCP("127.0.0.1", echo))
	bad := netip.MustParseAddr("127.0.0.2")
	conn, err := dialFirst(t.Context(), []netip.Addr{bad, bad, good.Addr()}, good.Port())
	testenv.Must(t, err)
	conn.Close()
	if _, err := dialFirst(t.Context(), []netip.Addr{bad, bad}, good.Port()); err == nil {
		t.Error("connected to nothing")
	}
}

func TestSOCKSReplySaysWhyAConnectionFailed(t *testing.T) {
	for err, want := range map[error]socksStatus{unix.ECONNREFUSED: 5, unix.ENETUNREACH: 3, unix.EHOSTUNREACH: 4, &refusal{}: 2} {
		if got := socksStatusOf(fmt.Errorf("connect: %w", err)); got != want {
			t.Errorf("%v: reply %d, want %d", err, got, want)
		}
	}
}

// A listener whose backlog is full drops handshakes, so this connect has to wait as one across a network does.
func TestConnectWaitsForASlowHandshakeOrIsCancelled(t *testing.T) {
	t.Parallel()
	l, err := bind(onHost, unix.SOCK_STREAM, loopback(0))
	testenv.Must(t, err)
	defer l.Close()
	testenv.Must(t, l.raw.Control(func(fd uintptr) { _ = unix.Listen(int(fd), 0) }))
	first, err := connect(t.Context(), onHost, l.local)
	testenv.Must(t, err)
	defer first.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := connect(ctx, onHost, l.local); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("with a full backlog: %v", err)
	}
	time.AfterFunc(100*time.Millisecond, func() { _, _ = l.Accept() })
	second, err := connect(t.Context(), onHost, l.local)
	testenv.Must(t, err)
	testenv.Must(t, second.Close())
}

func TestFailureIsNotCalledARefusal(t *testing.T) {
	w := newWorld(t)
	w.start(allowing("far.test"))
	has(t, say(w.dial(w.proxy.httpPort), "GET http://far.test/ HTTP/1.0\r\n\r\n"), " 502 ", "upstream-failed", "no such host")
	has(t, w.logged("connect", "far.test:80", audit.Allow).Reason, "failed")
}

func TestApprovalPageIsUnreachable(t *testing.T) {
	w := newWorld(t)
	page := w.serveHTTP("a.test", describe)
	w.start(allowing(allow(page), "{cidr: 127.0.0.0/8}"))
	try := func(want string) {
		for _, target := range []string{page, named("127.0.0.1", page)} {
			has(t, fetch(w.client("http", false), "GET", "http://"+target), want)
			_, status := w.connect(target, "")
			has(t, fmt.Sprint(status), want)
		}
	}
	try("200")
	mark, err := control.MarkPage(netip.MustParseAddrPort(named("127.0.0.1", page)).Port())
	testenv.Must(t, err)
	defer mark.Close()
	try("403")
}

func TestAskHoldsOnlyThatConnection(t *testing.T) {
	w := newWorld(t)
	listed := w.serveTCP("a.test", echo)
	asked, answers := make(chan string), make(chan bool)
	w.answer = func(e audit.Event) bool {
		asked <- e.Target
		return <-answers
	}
	text := allowing(allow(listed), "{cidr: 127.0.0.0/8}") + ", mode: ask"
	w.start(text)
	for _, yes := range []bool{false, true} {
		held := w.dial(w.proxy.httpPort)
		fmt.Fprintf(held, "CONNECT %s HTTP/1.1\r\n\r\n", named("b.test", listed))
		has(t, <-asked, "b.test")
		if !echoes(w.tunnel(listed), "meanwhile\n") || w.wasAsked("b.test") {
			t.Error("while the question is open, others go on and the name is not resolved")
		}
		answers <- yes
		reply, err := http.ReadResponse(bufio.NewReader(held), &http.Request{Method: http.MethodHead})
		if err != nil || (reply.StatusCode == 200) != yes {
			t.Fatal(yes, reply, err)
		}
		if w.reload(text); yes && !echoes(held, "still open\n") {
			t.Error("a reload closed what a person allowed")
		}
	}
}

func TestReloadClosesWhatIsNowRefused(t *testing.T) {
	w := newWorld(t)
	a := w.serveTCP("a.test", echo)
	b := w.serveTCP("b.test", echo)
	both := allowing(allow(a), allow(b))
	for _, next := range []string{
		allowing(allow(a)),
		allowing(allow(a)) + ", mode: ask",
		allowing(allow(a), b), // no longer private
		allowing(allow(a), allow(b, "methods: [GET]")),
		both + ", blocked: [b.test]",
	} {
		w.start(both)
		kept, cut := w.tunnel(a), w.tunnel(b)
		if !echoes(cut, "before\n") {
			t.Fatal("no echo before the reload")
		}
		if w.reload(next); echoes(cut, "after\n") || !echoes(kept, "after\n") {
			t.Errorf("%s: should close the second connection only", next)
		}
	}
}

func TestRateLimitsNewConnections(t *testing.T) {
	w := newWorld(t)
	server := w.serveTCP("a.test", echo)
	w.start(allowing(allow(server)) + ", rate: 2/h")
	for i, want := range []int{200, 200, 429} {
		if _, status := w.connect(server, ""); status != want {
			t.Errorf("connection %d: %d", i, status)
		}
	}
	closing := w.serveTCP("a.test", func(conn *net.TCPConn) {
		_, _ = http.ReadRequest(bufio.NewReader(conn))
		fmt.Fprint(conn, "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
	})
	w.start(allowing(allow(closing)) + ", rate: 2/h")
	client := w.client("http", false) // its one connection to the proxy needs a new one to the server each time
	for _, want := range []string{"204 ", "204 ", "429 "} {
		has(t, fetch(client, "GET", "http://"+closing), want)
	}

	var b bucket
	now, rate, taken := time.Now(), policy.Rate{Count: 60, Per: time.Minute}, 0
	for range 1001 { // ten seconds
		if b.take(rate, now) {
			taken++
		}
		now = now.Add(10 * time.Millisecond)
	}
	if taken < 69 || taken > 70 {
		t.Errorf("%d connections, want 60 at once and one a second", taken)
	}
}

// companyProxy wants a password, knows far.test, and refuses tunnels to port 80. web is where it sends that port.
func companyProxy(uses *atomic.Int32, web string) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Proxy-Authorization") != "Basic "+base64.StdEncoding.EncodeToString([]byte("me:p@ss")) {
			w.WriteHeader(http.StatusProxyAuthRequired)
			return
		}
		uses.Add(1)
		to := named("127.0.0.1", req.Host)
		if req.URL.Port() == "80" || req.URL.Port() == "" {
			to = named("127.0.0.1", web)
		}
		server, err := net.Dial("tcp", to)
		if err != nil || req.Method == http.MethodConnect && req.URL.Port() == "80" {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		defer server.Close()
		client, _, _ := http.NewResponseController(w).Hijack()
		defer client.Close()
		if req.Method == http.MethodConnect {
			fmt.Fprint(client, "HTTP/1.1 200 OK\r\n\r\n")
		} else {
			req.Close = true
			_ = req.Write(server)
		}
		go func() { _, _ = io.Copy(server, client) }()
		_, _ = io.Copy(client, server)
	}
}

func TestUpstreamProxy(t *testing.T) {
	w := newWorld(t)
	plain, secure := w.serveHTTP("far.test", describe), w.serveHTTPS("far.test", describe)
	greeter := w.serveTCP("far.test", func(conn *net.TCPConn) { fmt.Fprint(conn, "greeting") })
	near, private := named("near.test", plain), named("private.test", plain)
	var uses atomic.Int32
	rules := allowing("far.test", plain, secure, greeter, allow(near), private, allow(named("seen.test", secure), "methods: [GET]"))
	for _, company := range []string{
		"http://me:p%40ss@" + w.serveHTTP("proxy.test", companyProxy(&uses, plain)),
		"https://me:p%40ss@" + w.serveHTTPS("proxy.test", companyProxy(&uses, plain)),
	} {
		w.start(rules, "https_proxy="+company, "NO_PROXY=other.test,near.test")
		for _, proxy := range []string{"http", "socks5"} {
			for _, url := range []string{"http://far.test", "http://" + plain, "https://" + secure, "https://" + named("seen.test", secure)} {
				has(t, fetch(w.client(proxy, false), "GET", url+"/x"), "200 HTTP/1.1 GET /x")
			}
		}
		has(t, say(w.tunnel(greeter), ""), "greeting")

		before, client := uses.Load(), w.client("http", false)
		has(t, fetch(client, "GET", "http://"+near), "200")
		has(t, fetch(client, "GET", "http://"+private), "403")
		has(t, fetch(client, "GET", "http://"+named("secret.test", plain)), "403")
		has(t, fetch(client, "TRACE", "http://"+plain), "403")
		if uses.Load() != before {
			t.Error("NO_PROXY and refusals must not reach the upstream proxy")
		}
	}

	w.start(rules + ", upstream_proxy: 'http://me:wrong@" + w.serveHTTP("127.0.0.1", companyProxy(&uses, plain)) + "'")
	got := say(w.dial(w.proxy.httpPort), "CONNECT "+secure+" HTTP/1.1\r\n\r\n")
	if has(t, got, " 502 ", "wants a user and password"); strings.Contains(got, "wrong") {
		t.Errorf("the password is in %q", got)
	}
	has(t, fetch(w.client("http", false), "GET", "http://far.test"), "502 ", "wants a user and password")
	w.start(rules, "HTTPS_PROXY=gopher://proxy.test")
	has(t, fetch(w.client("http", false), "GET", "http://"+near), "502", "proxy setting")
}

func TestStalledResolverSkipsNoAddressCheck(t *testing.T) {
	w := newWorld(t)
	w.start(allowing("far.test", "slow.test", "failing.test", allow("half.test:80")), "HTTP_PROXY=http://"+w.serveHTTP("proxy.test", describe))
	client := w.client("http", false)
	has(t, fetch(client, "GET", "http://far.test"), "200 ")
	has(t, fetch(client, "GET", "http://slow.test"), "403 ", "not a public address")
	has(t, fetch(client, "GET", "http://failing.test"), "502 ", "could not be checked", "network.dns.left_to_proxy")
	has(t, fetch(client, "GET", "http://half.test"), "502 ", "could not be checked")

	// Without that proxy only a checked address is dialled, so one family will do.
	server := w.serveHTTP("half.test", describe)
	w.start(allowing(allow(server)))
	has(t, fetch(w.client("http", false), "GET", "http://"+server), "200 ")
}

func TestNamesCanBeLeftToTheUpstreamProxy(t *testing.T) {
	w := newWorld(t)
	w.dnsKeys = "left_to_proxy: true, hosts: {pinned.test: 127.0.0.1}"
	direct := w.serveHTTP("near.test", describe)
	w.start(allowing("failing.test", "pinned.test", direct), "HTTP_PROXY=http://"+w.serveHTTP("proxy.test", describe))
	client := w.client("http", false)
	has(t, fetch(client, "GET", "http://failing.test"), "200 ")
	if w.wasAsked("failing.test") {
		t.Error("the name was looked up")
	}
	has(t, fetch(client, "GET", "http://pinned.test"), "403 ", "not a public address")
	has(t, fetch(client, "GET", "http://"+direct), "403 ", "not a public address")
}

func TestUpstreamProxyMaySendInterimReplies(t *testing.T) {
	w := newWorld(t)
	company := w.serveTCP("proxy.test", func(conn *net.TCPConn) {
		_, _ = http.ReadRequest(bufio.NewReader(conn))
		fmt.Fprint(conn, "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\ngreeting")
	})
	w.start(allowing("far.test"), "HTTPS_PROXY=http://"+company)
	has(t, say(w.tunnel("far.test:443"), ""), "greeting")
}

func TestOptionsForTheWholeServer(t *testing.T) {
	w := newWorld(t)
	firstLine := w.serveTCP("a.test", func(conn *net.TCPConn) {
		req, _ := http.ReadRequest(bufio.NewReader(conn))
		fmt.Fprintf(conn, "HTTP/1.0 200 OK\r\n\r\n[%s]", req.RequestURI)
	})
	w.start(allowing(allow(firstLine)))
	has(t, say(w.dial(w.proxy.httpPort), "OPTIONS http://"+firstLine+" HTTP/1.0\r\n\r\n"), "[*]")
	has(t, say(w.tunnel(firstLine), "OPTIONS * HTTP/1.0\r\n\r\n"), "[*]")
	w.start(allowing("far.test"), "HTTP_PROXY=http://"+firstLine)
	has(t, say(w.tunnel("far.test:80"), "OPTIONS * HTTP/1.0\r\n\r\n"), "[http://far.test/]")
}

func TestHostHeaderDoesNotSteerTheUpstreamProxy(t *testing.T) {
	w := newWorld(t)
	w.start(allowing("far.test", "other.test"), "HTTP_PROXY=http://"+w.serveHTTP("proxy.test", describe))
	for _, host := range []string{"far.test", "far.test:8080", "other.test"} {
		has(t, say(w.tunnel("far.test:80"), "GET /x HTTP/1.0\r\nHost: "+host+"\r\n\r\n"), "GET http://far.test/x")
	}
}

func TestTunnelMustNameAnAllowedHost(t *testing.T) {
	w := newWorld(t)
	plain, secure := w.serveHTTP("a.test", describe), w.serveHTTPS("a.test", describe)
	var entries []string
	for _, server := range []string{plain, secure} {
		entries = append(entries, allow(server), allow(named("b.test", server)), allow(named("seen.test", server), "methods: [PUT]"))
	}
	w.start(allowing(entries...))
	for name, allowed := range map[string]bool{"a.test": true, "b.test": true, "secret.test": false, "seen.test": false} {
		for _, conn := range []net.Conn{w.tunnel(secure), splitRecords{w.tunnel(secure)}} {
			if err := tls.Client(conn, w.clientTLS(name)).Handshake(); (err == nil) != allowed {
				t.Errorf("TLS for %s: %v", name, err)
			}
		}
		request := "GET / HTTP/1.1\r\nHost: " + name + "\r\nConnection: close\r\n\r\n"
		second := "HEAD / HTTP/1.1\r\nHost: a.test\r\n\r\n" + request
		for _, text := range []string{request, second} {
			if got := say(w.tunnel(plain), text); strings.HasSuffix(got, "GET /") != allowed {
				t.Errorf("%q: %q", text, got)
			}
		}
		client := w.client("socks5", false)
		transport := client.Transport.(*http.Transport)
		transport.Protocols = new(http.Protocols)
		transport.Protocols.SetUnencryptedHTTP2(true)
		if got := fetch(client, "GET", "http://"+plain, "Host", name); (got == "200 HTTP/2.0 GET /") != allowed {
			t.Errorf("h2c for %s: %q", name, got)
		}
	}
	w.logged("connect", named("secret.test", secure), audit.Deny)
}

// splitRecords sends a TLS hello as many records, one byte in each.
type splitRecords struct{ net.Conn }

func (s splitRecords) Write(b []byte) (int, error) {
	if b[0] != 22 {
		return s.Conn.Write(b)
	}
	var out []byte
	for _, one := range b[5:] {
		out = append(out, 22, b[1], b[2], 0, 1, one)
	}
	_, err := s.Conn.Write(out)
	return len(b), err
}

func TestRequestSentInPiecesIsStillJudged(t *testing.T) {
	w := newWorld(t)
	pieces := make(chan string, 10)
	server := w.serveTCP("a.test", func(conn *net.TCPConn) {
		start := make([]byte, 4)
		_, _ = io.ReadFull(conn, start)
		pieces <- string(start)
		pieces <- say(conn, "")
	})
	w.start(allowing(allow(server)))
	conn := w.tunnel(server)
	fmt.Fprint(conn, "GET ")
	has(t, <-pieces, "GET ")
	has(t, say(conn, "/ HTTP/1.0\r\nHost: secret.test\r\n\r\n"), " 403 ")
	if rest := <-pieces; rest != "" {
		t.Errorf("the server also got %q", rest)
	}
}
