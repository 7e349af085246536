package main

import (
	"bufio"
	"crypto/sha1"
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/testenv"
)

// A netRig is a workspace and servers on loopback. Its policies pin example.com, which is the name in httptest's
// certificate, and other.example.com to 127.0.0.1 and six.example.com to ::1. Its DNS server knows no other name.
type netRig struct {
	t            *testing.T
	dir, outside string
	resolver     net.Addr
	caFile       string
}

func newNetRig(t *testing.T, tools ...string) *netRig {
	for _, tool := range tools {
		testenv.Need(t, tool)
	}
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	testenv.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	go func() {
		_ = dns.ActivateAndServe(nil, conn, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			_ = w.WriteMsg(new(dns.Msg).SetRcode(query, dns.RcodeNameError))
		}))
	}()
	return &netRig{t: t, dir: testenv.Isolate(t), outside: testenv.Scratch(t), resolver: conn.LocalAddr()}
}

func (n *netRig) write(name, content string) {
	testenv.Write(n.t, n.dir, map[string]string{name: content})
}

// policy saves a policy with these keys in its network section, and any other sections.
func (n *netRig) policy(network string, sections ...string) {
	if n.caFile != "" {
		network += ", ca_file: " + n.caFile
	}
	testenv.Write(n.t, n.outside, map[string]string{"next": fmt.Sprintf(
		"network: {dns: {servers: [%q], hosts: {example.com: 127.0.0.1, other.example.com: 127.0.0.1, six.example.com: '::1'}}, %s}\n%s\n",
		n.resolver, strings.Join(strings.Fields(network), " "), strings.Join(sections, "\n"))})
	testenv.Must(n.t, os.Rename(n.outside+"/next", n.outside+"/policy.yaml"))
}

func (n *netRig) runArgs(more ...string) []string {
	return slices.Concat([]string{"run", "-q", "--policy", n.outside + "/policy.yaml"}, more)
}

func (n *netRig) sh(script string) string {
	n.t.Helper()
	return mustRun(n.t, n.dir, "belay", n.runArgs("--", "sh", "-c", script)...)
}

// expect runs a script in the sandbox and compares the lines of its output.
func (n *netRig) expect(script string, lines ...string) {
	n.t.Helper()
	o := runIn(n.t, n.dir, "belay", n.runArgs("--", "sh", "-c", script)...)
	if want := strings.Join(lines, "\n") + "\n"; o.stdout != want || o.status != 0 {
		n.t.Errorf("%s\nstatus %d, output:\n%swant:\n%sstderr:\n%s", script, o.status, o.stdout, want, o.stderr)
	}
}

func (n *netRig) contains(got string, parts ...string) {
	n.t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			n.t.Errorf("%.1000q lacks %q", got, part)
		}
	}
}

// logged returns the first such event of the latest session.
func (n *netRig) logged(op, target string, decision audit.Decision) (e audit.Event) {
	n.t.Helper()
	all := mustRun(n.t, n.dir, "belay", "log", "--json")
	for line := range strings.Lines(all) {
		e = audit.Event{}
		if testenv.Must(n.t, json.Unmarshal([]byte(line), &e)); e.Op == op && e.Target == target && e.Decision == decision {
			return e
		}
	}
	n.t.Fatalf("the log has no %s %s %s:\n%s", op, target, decision, all)
	return e
}

// A netSession is a shell in a sandbox that lasts as long as the test.
type netSession struct {
	t   *testing.T
	in  io.Writer
	out *bufio.Reader
}

func (n *netRig) start(flags ...string) *netSession {
	return n.startShell(n.runArgs(append(flags, "--timeout", "3m", "--", "sh")...)...)
}

func (n *netRig) startShell(args ...string) *netSession {
	cmd := exec.Command("belay", args...)
	cmd.Dir, cmd.Stderr = n.dir, n.t.Output()
	in, err := cmd.StdinPipe()
	testenv.Must(n.t, err)
	out, err := cmd.StdoutPipe()
	testenv.Must(n.t, err)
	testenv.Must(n.t, cmd.Start())
	n.t.Cleanup(func() { _, _ = in.Close(), cmd.Wait() })
	s := &netSession{n.t, in, bufio.NewReader(out)}
	s.ask("echo ready")
	return s
}

func (s *netSession) send(command string) { fmt.Fprintln(s.in, command) }

func (s *netSession) line() string {
	s.t.Helper()
	line, err := s.out.ReadString('\n')
	testenv.Must(s.t, err)
	return line
}

func (s *netSession) ask(command string) string {
	s.t.Helper()
	s.send(command)
	return s.line()
}

func (n *netRig) serve(handler http.HandlerFunc) (port int) {
	s := httptest.NewServer(handler)
	n.t.Cleanup(s.Close)
	return s.Listener.Addr().(*net.TCPAddr).Port
}

// serveTLS also leaves the server's certificate in the workspace, as server.crt.
func (n *netRig) serveTLS(handler http.HandlerFunc) (port int) {
	s := httptest.NewUnstartedServer(handler)
	s.EnableHTTP2, s.Config.ErrorLog = true, log.New(io.Discard, "", 0)
	s.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	s.StartTLS()
	n.t.Cleanup(s.Close)
	cert := map[string]string{"server.crt": string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.Certificate().Raw}))}
	testenv.Write(n.t, n.dir, cert)
	testenv.Write(n.t, n.outside, cert)
	n.caFile = filepath.Join(n.outside, "server.crt")
	return s.Listener.Addr().(*net.TCPAddr).Port
}

func (n *netRig) serveConn(address string, serve func(*net.TCPConn)) (port int) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.ParseIP(address)})
	if err != nil {
		testenv.Lacks(n.t, "to listen on "+address)
	}
	n.t.Cleanup(func() { l.Close() })
	go func() {
		for conn, err := l.AcceptTCP(); err == nil; conn, err = l.AcceptTCP() {
			go func() {
				defer conn.Close()
				serve(conn)
			}()
		}
	}()
	return l.Addr().(*net.TCPAddr).Port
}

func (n *netRig) bareRepository() string {
	mustRun(n.t, n.outside, "git", "init", "-q", "--bare", "remote.git")
	return filepath.Join(n.outside, "remote.git")
}

// unusedPort returns a port below those that the kernel hands out, so that no other test is given it meanwhile.
func unusedPort(t *testing.T) int {
	for range 100 {
		port := 20000 + rand.IntN(10000)
		if l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
			testenv.Must(t, l.Close())
			return port
		}
	}
	t.Fatal("found no free port")
	return 0
}

// greeting returns the line that a server says first, if there is one.
func greeting(address string, port int) string {
	conn, err := net.Dial("tcp", net.JoinHostPort(address, fmt.Sprint(port)))
	if err != nil {
		return ""
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	line, _ := bufio.NewReader(conn).ReadString('\n')
	return line
}

// echoWebSocket sends back one short message (RFC 6455).
func echoWebSocket(w http.ResponseWriter, req *http.Request) {
	conn, in, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer conn.Close()
	accept := sha1.Sum([]byte(req.Header.Get("Sec-WebSocket-Key") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
	fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %s\r\n\r\n",
		base64.StdEncoding.EncodeToString(accept[:]))
	var head [6]byte // with the mask
	_, _ = io.ReadFull(in, head[:])
	message := make([]byte, head[1]&0x7f)
	_, _ = io.ReadFull(in, message)
	for i := range message {
		message[i] ^= head[2+i%4]
	}
	_, _ = conn.Write(append([]byte{head[0], byte(len(message))}, message...))
	_, _ = io.Copy(io.Discard, in)
}
