package netproxy

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/testenv"
)

func TestTunnelsAreByteExactAndCounted(t *testing.T) {
	w := newWorld(t)
	server := w.serveTCP("a.test", echo)
	w.start(allowing(allow(server)))
	const size = 4 << 20
	var all sync.WaitGroup
	for i := range 2 * maxPipes { // so that some have to do without a pipe
		data := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{byte(i)}).Read(data[1:])
		conn := w.tunnel(server)
		all.Go(func() {
			_, _ = conn.Write(data)
			_ = conn.CloseWrite()
		})
		all.Go(func() {
			if back, err := io.ReadAll(conn); err != nil || !bytes.Equal(back, data) {
				t.Errorf("tunnel %d: %d bytes, %v", i, len(back), err)
			}
		})
	}
	all.Wait()
	if e := w.logged("connect", server, audit.Allow); e.Sent != size || e.Received != size || e.Milliseconds == 0 || e.Step != 7 || e.Address != "127.0.0.1" {
		t.Errorf("%+v", e)
	}
}

func TestHalfCloseReachesTheServerAndTheReplyComesBack(t *testing.T) {
	w := newWorld(t)
	server := w.serveTCP("a.test", func(conn *net.TCPConn) {
		fmt.Fprintf(conn, "HTTP/1.0 200 OK\r\n\r\ngot %.5s", say(conn, "")) // only after the client's end
	})
	w.start(allowing(allow(server)))
	for _, text := range []string{"", "early", "early\x00", "GET / HTTP/1.0\r\n\r\n"} {
		conn, _ := w.connect(server, text)
		testenv.Must(t, conn.CloseWrite())
		has(t, say(conn, ""), fmt.Sprintf("got %.5s", text))
	}
}

func TestEitherSideMaySpeakFirstAndNeedNotEndALine(t *testing.T) {
	w := newWorld(t)
	server := w.serveTCP("a.test", func(conn *net.TCPConn) {
		fmt.Fprint(conn, "hi")
		echo(conn)
	})
	w.start(allowing(allow(server)))
	conn := w.tunnel(server)
	if _, err := io.ReadFull(conn, make([]byte, 2)); err != nil || !echoes(conn, "ping") || !echoes(conn, " pong") {
		t.Error(err)
	}
}

func TestResetReachesTheClientAsAReset(t *testing.T) {
	w := newWorld(t)
	server := w.serveTCP("a.test", func(conn *net.TCPConn) {
		_, _ = conn.Read(make([]byte, 1))
		_ = conn.SetLinger(0)
	})
	w.start(allowing(allow(server)))
	conn, _ := w.connect(server, "\x00")
	if _, err := io.ReadAll(conn); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("read: %v", err)
	}
}

func TestOversizedAndMalformedRequestsAreRefused(t *testing.T) {
	w := newWorld(t)
	server := w.serveHTTP("a.test", describe)
	w.start(allowing(allow(server)))
	padding := func(n int) string { return "X: " + strings.Repeat("x", n) + "\r\n\r\n" }
	for request, want := range map[string]string{
		"GET http://" + server + " HTTP/1.0\r\n" + padding(maxHeader/2): " 200 ",
		"GET http://" + server + " HTTP/1.0\r\n" + padding(2*maxHeader): " 431 ",
		"CONNECT " + server + " HTTP/1.0\r\n" + padding(2*maxHeader):    " 431 ",
		"CONNECT a.test HTTP/1.0\r\n\r\n":                               " 400 ",
		"CONNECT a.test:99999 HTTP/1.0\r\n\r\n":                         " 400 ",
		"GET / HTTP/1.0\r\nHost: " + server + "\r\n\r\n":                " 400 ",
		"GET ftp://" + server + " HTTP/1.0\r\n\r\n":                     " 400 ",
	} {
		has(t, say(w.dial(w.proxy.httpPort), request), want)
	}
	if got := say(w.tunnel(server), "\x16\x03\x01\x00\x04junk"); got != "" {
		t.Errorf("a malformed hello got %q", got)
	}
	has(t, w.logged("connect", server, audit.Deny).Reason, "malformed")
	for request, want := range map[string]string{
		"\x05\x01\x02": "\x05\xff", // only with a password
		"\x05\x01\x00\x05\x03\x00\x01\x7f\x00\x00\x01\x00\x01": "\x05\x00\x05\x07", // UDP
		"\x05\x01\x00\x05\x01\x00\x09":                         "\x05\x00\x05\x08",
	} {
		has(t, say(w.dial(w.proxy.socksPort), request), want)
	}
}

func TestSlowClientsAreDroppedButSilentStreamsAreNot(t *testing.T) {
	testenv.Long(t)
	w := newWorld(t)
	server, resume := w.serveTCP("a.test", echo), make(chan struct{})
	stream := w.serveHTTPS("b.test", func(out http.ResponseWriter, _ *http.Request) {
		<-resume
		fmt.Fprint(out, "at last")
	})
	w.start(allowing(allow(server), allow(stream, "methods: [GET]")))
	silent, replies := w.tunnel(server), make(chan string)
	for _, client := range []*http.Client{w.client("http", false), w.client("socks5", true)} {
		go func() { replies <- fetch(client, "GET", "https://"+stream) }()
	}
	for range 2 {
		slow := map[net.Conn]string{
			w.dial(w.proxy.httpPort): "CONNECT a", w.dial(w.proxy.httpPort): "GET http://a.test", w.dial(w.proxy.httpPort): "",
			w.dial(w.proxy.socksPort): "\x05", w.tunnel(server): "\x16\x03\x01",
		}
		for conn, text := range slow {
			fmt.Fprint(conn, text)
		}
		for conn, text := range slow {
			if _, err := io.ReadAll(conn); errors.Is(err, os.ErrDeadlineExceeded) {
				t.Errorf("%q was not dropped", text)
			}
		}
	}
	close(resume)
	has(t, <-replies, "200 at last")
	has(t, <-replies, "200 at last")
	if !echoes(silent, "still here\n") {
		t.Error("a silent tunnel was dropped")
	}
}

func TestConnectionsBeyondTheLimitAreReset(t *testing.T) {
	w := newWorld(t)
	server := w.serveTCP("a.test", echo)
	w.start(allowing(allow(server)))
	// All but one of the places are filled without sockets, of which a test may not have so many.
	w.proxy.mu.Lock()
	for range maxClients - 1 {
		w.proxy.clients[new(client)] = struct{}{}
	}
	w.proxy.mu.Unlock()
	last := w.tunnel(server)
	if conn, err := net.Dial("tcp", loopback(w.proxy.httpPort).String()); err == nil {
		defer conn.Close()
		if got := say(conn, "CONNECT a.test HTTP/1.0\r\n\r\n"); got != "" {
			t.Errorf("got %q", got)
		}
	}
	w.logged("connect", "any host", audit.Deny)
	if !echoes(last, "hello\n") {
		t.Error("the last connection within the limit does not work")
	}
	w.proxy.mu.Lock()
	defer w.proxy.mu.Unlock()
	for c := range w.proxy.clients {
		if c.conn == nil {
			delete(w.proxy.clients, c)
		}
	}
}

func TestRequestsBeyondTheLimitAreRefused(t *testing.T) {
	w := newWorld(t)
	server := w.serveHTTP("a.test", describe)
	w.start(allowing(allow(server)))
	w.proxy.requests.Add(maxRequests)
	has(t, fetch(w.client("http", false), "GET", "http://"+server), "429 ", "too many requests")
	w.proxy.requests.Add(-maxRequests)
	has(t, fetch(w.client("http", false), "GET", "http://"+server), "200 ")
}

func TestNothingIsKeptOfAClosedConnection(t *testing.T) {
	w := newWorld(t)
	plain, secure := w.serveHTTP("a.test", describe), w.serveHTTPS("a.test", describe)
	w.start(allowing(allow(plain), allow(secure), allow(named("b.test", secure), "methods: [GET]")))
	for _, client := range []*http.Client{w.client("http", false), w.client("socks5", true)} {
		for _, url := range []string{"http://" + plain, "https://" + secure, "https://" + named("b.test", secure), "http://secret.test"} {
			fetch(client, "GET", url)
		}
		defer testenv.Eventually(t, "all clients are gone", func() bool { return len(w.proxy.openClients()) == 0 })
		client.CloseIdleConnections()
	}
}

func TestCloseLogsOpenConnections(t *testing.T) {
	w := newWorld(t)
	server := w.serveTCP("a.test", echo)
	w.start(allowing(allow(server)))
	echoes(w.tunnel(server), "hello\n")
	w.proxy.Close()
	if len(w.events) != 1 || w.events[0].Sent != 6 || w.events[0].Received != 6 {
		t.Errorf("%+v", w.events)
	}
}
