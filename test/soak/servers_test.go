package soak

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/miekg/dns"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// Every name leads to the one web server.
const (
	directDomain  = "direct.test"
	proxiedDomain = "proxied.test" // through the upstream proxy
	unlistedHost  = "unlisted.test"
	blockedHost   = "blocked." + proxiedDomain
	loopbackHost  = "loopback.test" // allowed, but not at a private address
)

// servers are the world outside, on loopback.
type servers struct {
	port               int
	resolver, upstream string

	resolverStalled atomic.Bool
	upstreamStall   sync.RWMutex // locked for writing during a stall
	strict          atomic.Bool  // refused names must not arrive
}

func startServers(t *testing.T) *servers {
	s := &servers{}
	arrived := func(where, host string, refused ...string) {
		for _, name := range refused {
			if s.strict.Load() && strings.HasPrefix(host, name) {
				t.Errorf("the refused name %s reached the %s", host, where)
			}
		}
	}
	site := func(w http.ResponseWriter, r *http.Request) {
		arrived("web server", r.Host, unlistedHost, blockedHost, loopbackHost)
		_, _ = io.WriteString(w, contentOf(r.URL.Path))
	}
	web := httptest.NewServer(http.HandlerFunc(site))
	s.port = web.Listener.Addr().(*net.TCPAddr).Port

	s.upstream = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		arrived("upstream proxy", r.Host, unlistedHost, blockedHost, loopbackHost)
		s.upstreamStall.RLock()
		s.upstreamStall.RUnlock() //nolint:staticcheck // only waits
		if r.Method == http.MethodConnect {
			tunnel(w, web.Listener.Addr().String())
		} else {
			site(w, r)
		}
	})).URL

	socket, err := net.ListenPacket("udp", "127.0.0.1:0")
	testenv.Must(t, err)
	s.resolver = socket.LocalAddr().String()
	go dns.ActivateAndServe(nil, socket, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) { //nolint:errcheck // ends with the process
		q, reply := query.Question[0], new(dns.Msg).SetReply(query)
		arrived("resolver", q.Name, unlistedHost, blockedHost)
		if q.Qtype == dns.TypeA {
			reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: net.IPv4(127, 0, 0, 1)}}
		}
		if !s.resolverStalled.Load() {
			_ = w.WriteMsg(reply)
		}
	}))
	return s
}

func tunnel(w http.ResponseWriter, to string) {
	server, err := net.Dial("tcp", to)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	defer server.Close()
	client, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer client.Close()
	fmt.Fprint(client, "HTTP/1.1 200 OK\r\n\r\n")
	go func() {
		_, _ = io.Copy(server, buffered)
		_ = server.(*net.TCPConn).CloseWrite()
	}()
	_, _ = io.Copy(client, server)
}
