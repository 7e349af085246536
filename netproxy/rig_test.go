package netproxy

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

// A world is everything outside the proxy: servers on loopback, their CA, and a DNS server that says
// 127.0.0.1 for every name, but ::1 for v6.test and nothing for far.test. For failing.test it fails, and for
// half.test it fails on AAAA. slow.test takes its time, and moving.test is 127.0.0.2 after the first answer.
type world struct {
	t       *testing.T
	ca      *authority
	caFile  string
	dns     string
	dnsKeys string // for network.dns, besides servers
	moves   atomic.Int32

	mu     sync.Mutex
	asked  []string
	events []audit.Event

	answer func(audit.Event) bool // the person
	gate   *gate.Gate
	proxy  *Proxy
}

func newWorld(t *testing.T) *world {
	t.Parallel()
	w := &world{t: t, caFile: filepath.Join(t.TempDir(), "roots.pem")}
	var err error
	w.ca, err = newAuthority()
	testenv.Must(t, err)
	testenv.Must(t, os.WriteFile(w.caFile, encodePEM(w.ca.cert.Raw), 0o600))
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	testenv.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	w.dns = conn.LocalAddr().String()
	go func() { _ = dns.ActivateAndServe(nil, conn, w) }()
	return w
}

func (w *world) ServeDNS(out dns.ResponseWriter, query *dns.Msg) {
	q, reply := query.Question[0], new(dns.Msg).SetReply(query)
	w.mu.Lock()
	w.asked = append(w.asked, q.Name)
	w.mu.Unlock()
	text := q.Name + " A 127.0.0.1"
	if q.Name == "moving.test." && q.Qtype == dns.TypeA {
		text = fmt.Sprintf("moving.test. 0 A 127.0.0.%d", min(w.moves.Add(1), 2))
	} else if q.Name == "v6.test." {
		text = q.Name + " AAAA ::1"
	}
	if record, _ := dns.NewRR(text); record.Header().Rrtype == q.Qtype && q.Name != "far.test." {
		reply.Answer = []dns.RR{record}
	}
	if q.Name == "failing.test." || q.Name == "half.test." && q.Qtype == dns.TypeAAAA {
		reply.Answer, reply.Rcode = nil, dns.RcodeServerFailure
	}
	if q.Name == "slow.test." {
		time.Sleep(1200 * time.Millisecond)
	}
	_ = out.WriteMsg(reply)
}

func (w *world) wasAsked(name string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Contains(w.asked, name+".")
}

// parse reads the keys of a network section, on one line, followed by any other sections.
func (w *world) parse(text string) *policy.Policy {
	w.t.Helper()
	network, rest, _ := strings.Cut(text, "\n")
	pol, err := policy.Parse(fmt.Appendf(nil, "network: {dns: {servers: [%q], %s}, %s}\n%s", w.dns, w.dnsKeys, network, rest))
	testenv.Must(w.t, err)
	return pol
}

func (w *world) config(text string, env ...string) Config {
	w.gate = gate.New(w.parse(text), gate.Hooks{
		Record: func(e audit.Event) {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.events = append(w.events, e)
		},
		Ask: func(_ context.Context, _ policy.Decision, e audit.Event) (bool, string) {
			return w.answer(e), "refused"
		},
	})
	return Config{
		Gate: w.gate, Environ: append(env, "SSL_CERT_FILE="+w.caFile),
		Step: func(string, netip.AddrPort, netip.AddrPort) uint64 { return 7 },
	}
}

// start starts a proxy, which replaces any earlier one for the methods below.
func (w *world) start(text string, env ...string) {
	w.t.Helper()
	p, err := New(w.t.Context(), w.config(text, env...))
	testenv.Must(w.t, err)
	w.t.Cleanup(p.Close)
	_, err = p.WriteTrust(filepath.Join(filepath.Dir(w.caFile), "trust"))
	testenv.Must(w.t, err)
	_, err = p.StartShared()
	testenv.Must(w.t, err)
	w.proxy = p
}

func (w *world) reload(text string) {
	w.gate.SetPolicy(w.parse(text))
	w.proxy.Reload()
}

// logged waits for an event.
func (w *world) logged(op, target string, decision audit.Decision) (found audit.Event) {
	w.t.Helper()
	testenv.Eventually(w.t, fmt.Sprint("the log has ", op, " ", target, " ", decision), func() bool {
		w.mu.Lock()
		defer w.mu.Unlock()
		i := slices.IndexFunc(w.events, func(e audit.Event) bool { return e.Op == op && e.Target == target && e.Decision == decision })
		if i >= 0 {
			found = w.events[i]
		}
		return i >= 0
	})
	return found
}

// allow is an entry of network.allowed for a server of this world.
func allow(hostPort string, more ...string) string {
	host, port, _ := net.SplitHostPort(hostPort)
	return fmt.Sprintf("{domain: %q, ports: [%s], %s}", host, port, strings.Join(append(more, "private: true"), ", "))
}

func allowing(entries ...string) string { return "allowed: [" + strings.Join(entries, ", ") + "]" }

// named returns hostPort's port under another name.
func named(name, hostPort string) string {
	_, port, _ := net.SplitHostPort(hostPort)
	return net.JoinHostPort(name, port)
}

// serveTCP starts a server and returns name:port.
func (w *world) serveTCP(name string, serve func(*net.TCPConn)) string {
	addr := loopback(0)
	if name == "v6.test" {
		addr = loopback6(0)
	}
	l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(addr))
	if err != nil {
		testenv.Lacks(w.t, "to listen on "+addr.String())
	}
	w.t.Cleanup(func() { l.Close() })
	go func() {
		for conn, err := l.AcceptTCP(); err == nil; conn, err = l.AcceptTCP() {
			go func() {
				defer conn.Close()
				serve(conn)
			}()
		}
	}()
	return named(name, l.Addr().String())
}

func echo(conn *net.TCPConn) { _, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}) }

func (w *world) serveHTTP(name string, handler http.HandlerFunc) string {
	s := httptest.NewUnstartedServer(handler)
	s.Config.Protocols = new(http.Protocols)
	s.Config.Protocols.SetHTTP1(true)
	s.Config.Protocols.SetUnencryptedHTTP2(true)
	s.Start()
	w.t.Cleanup(func() { s.Config.Close() })
	return named(name, s.Listener.Addr().String())
}

// serveHTTPS starts a server that has a good certificate for whichever name is asked for.
func (w *world) serveHTTPS(name string, handler http.HandlerFunc) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Must(w.t, err)
	s := &http.Server{Handler: handler, ErrorLog: silentLog(), TLSConfig: w.serverTLS()}
	go func() { _ = s.ServeTLS(l, "", "") }()
	w.t.Cleanup(func() { s.Close() })
	return named(name, l.Addr().String())
}

func (w *world) serverTLS() *tls.Config {
	return &tls.Config{GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		return w.ca.leaf(policy.Host{Name: hello.ServerName})
	}}
}

// describe answers with what it was asked.
func describe(w http.ResponseWriter, req *http.Request) {
	fmt.Fprintf(w, "%s %s %s", req.Proto, req.Method, req.RequestURI)
}

// trustFiles returns what the sandbox would find in trustDir.
func (w *world) trustFiles() map[string][]byte {
	files := map[string][]byte{}
	entries, _ := os.ReadDir(w.proxy.trustSource) // none, if nothing is inspected
	for _, e := range entries {
		files[e.Name()], _ = os.ReadFile(filepath.Join(w.proxy.trustSource, e.Name()))
	}
	return files
}

func (w *world) clientTLS(name string) *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(w.ca.cert)
	roots.AppendCertsFromPEM(w.trustFiles()[addedFile])
	return &tls.Config{RootCAs: roots, ServerName: name}
}

// client returns an HTTP client that uses the "http" or the "socks5" proxy.
func (w *world) client(scheme string, http2 bool) *http.Client {
	port := w.proxy.httpPort
	if scheme == "socks5" {
		port = w.proxy.socksPort
	}
	transport := &http.Transport{
		Proxy:           http.ProxyURL(&url.URL{Scheme: scheme, Host: loopback(port).String()}),
		TLSClientConfig: w.clientTLS(""), ForceAttemptHTTP2: http2, DisableCompression: true,
	}
	w.t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport, Timeout: time.Minute}
}

// fetch returns the status and the body as one line, or the error.
func fetch(client *http.Client, method, url string, header ...string) string {
	req, _ := http.NewRequest(method, url, nil)
	for pair := range slices.Chunk(header, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	req.Host = req.Header.Get("Host")
	reply, err := client.Do(req)
	if err != nil {
		return "error: " + err.Error()
	}
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	if err != nil {
		return "error: " + err.Error()
	}
	return strconv.Itoa(reply.StatusCode) + " " + string(body)
}

func (w *world) dial(port uint16) *net.TCPConn {
	w.t.Helper()
	conn, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(loopback(port)))
	testenv.Must(w.t, err)
	w.t.Cleanup(func() { conn.Close() })
	testenv.Must(w.t, conn.SetDeadline(time.Now().Add(time.Minute)))
	return conn
}

// connect sends a CONNECT, with early bytes behind it, and returns the status.
func (w *world) connect(target, early string) (*net.TCPConn, int) {
	w.t.Helper()
	conn := w.dial(w.proxy.httpPort)
	fmt.Fprintf(conn, "CONNECT %s HTTP/1.1\r\n\r\n%s", target, early)
	reply, err := http.ReadResponse(bufio.NewReader(byteByByte{conn}), &http.Request{Method: http.MethodHead})
	testenv.Must(w.t, err)
	return conn, reply.StatusCode
}

func (w *world) tunnel(target string) *net.TCPConn {
	w.t.Helper()
	conn, status := w.connect(target, "")
	if status != http.StatusOK {
		w.t.Fatalf("CONNECT %s: %d", target, status)
	}
	return conn
}

// say sends text and returns all that comes back until the other side closes.
func say(conn net.Conn, text string) string {
	_, _ = io.WriteString(conn, text)
	all, _ := io.ReadAll(conn)
	return string(all)
}

func echoes(conn io.ReadWriter, text string) bool {
	_, _ = io.WriteString(conn, text)
	back := make([]byte, len(text))
	_, _ = io.ReadFull(conn, back)
	return string(back) == text
}

func has(t *testing.T, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("%.600q lacks %q", got, part)
		}
	}
}
