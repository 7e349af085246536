// Package dnsguard is the sandbox's resolver, and the client that resolves allowed names outside it.
//
// A lookup is a message to whoever serves the name, so the sandbox's packets are never forwarded. An allowed
// name is answered with a made-up address that stands for it, and is really resolved only when a connection
// to it has been allowed. Queries are not trusted; the policy and the upstream resolver are.
package dnsguard

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/netutil"

	"github.com/belay-sandbox/belay/internal/gate"
)

const (
	maxQuery      = 1232 // bytes; also the largest reply over UDP
	headerSize    = 12
	udpWorkers    = 4 // what they cannot keep up with waits in the socket's buffer, or is dropped there
	maxTCPClients = 32
	maxForwarded  = 32 // queries that wait for the upstream resolver
	tcpTimeout    = 5 * time.Second
	answerTTL     = 60 // seconds
)

// A Guard answers one sandbox's queries, and resolves the names that it is allowed to connect to.
type Guard struct {
	gate      *gate.Gate
	step      func(network string, client, server netip.AddrPort) uint64
	resolver  *resolver
	names     names
	ipv6      bool
	forwarded atomic.Int32
}

// New returns a Guard that is not yet serving. step returns the step that owns a socket in the sandbox, or 0.
func New(g *gate.Gate, step func(network string, client, server netip.AddrPort) uint64) *Guard {
	return &Guard{gate: g, step: step, resolver: newResolver(g.Policy().Network.DNS)}
}

// Name returns the name that a made-up address stands for, if any.
func (g *Guard) Name(addr netip.Addr) (string, bool) { return g.names.name(addr) }

// Resolve returns at least one real address for a normalised name. It decides nothing: give it allowed names only.
// The caller must not change the slice.
func (g *Guard) Resolve(ctx context.Context, name string) ([]netip.Addr, error) {
	return g.resolver.resolve(ctx, wanted{name: name})
}

// ResolveAll is Resolve for a name that an upstream proxy will resolve again. It fails unless it got a definite
// answer for both IPv4 and IPv6. It returns no address if there is none, or network.dns.left_to_proxy says not to ask.
func (g *Guard) ResolveAll(ctx context.Context, name string) ([]netip.Addr, error) {
	addrs, err := g.resolver.resolve(ctx, wanted{name: name, all: true})
	if failure, ok := errors.AsType[*net.DNSError](err); ok && failure.IsNotFound {
		return nil, nil
	}
	return addrs, err
}

// Serve starts answering on both sockets, until they are closed and ctx has ended. ipv6 says that the made-up
// IPv6 addresses lead somewhere. dns.Server is not used because it starts a goroutine for every packet, without limit.
func (g *Guard) Serve(ctx context.Context, udp *net.UDPConn, tcp net.Listener, ipv6 bool) {
	g.ipv6 = ipv6
	for range udpWorkers {
		go g.servePackets(ctx, udp)
	}
	go func() {
		for l := netutil.LimitListener(tcp, maxTCPClients); ctx.Err() == nil; {
			if conn, err := l.Accept(); err == nil {
				go g.serveStream(ctx, conn)
			} else {
				time.Sleep(50 * time.Millisecond) // out of descriptors, or closing
			}
		}
	}()
}

func (g *Guard) servePackets(ctx context.Context, conn *net.UDPConn) {
	server, packet := conn.LocalAddr().(*net.UDPAddr).AddrPort(), make([]byte, maxQuery+1)
	for {
		n, client, err := conn.ReadFromUDPAddrPort(packet)
		if err != nil {
			return
		}
		g.serve(ctx, packet[:n], asker{"udp", client, server, func(reply []byte) { _, _ = conn.WriteToUDPAddrPort(reply, client) }})
	}
}

func (g *Guard) serveStream(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	stream := &dns.Conn{Conn: conn}
	from := asker{"tcp", conn.RemoteAddr().(*net.TCPAddr).AddrPort(), conn.LocalAddr().(*net.TCPAddr).AddrPort(),
		func(reply []byte) {
			_ = conn.SetWriteDeadline(time.Now().Add(tcpTimeout))
			_, _ = stream.Write(reply)
		}}
	packet := make([]byte, maxQuery)
	for ctx.Err() == nil {
		_ = conn.SetReadDeadline(time.Now().Add(tcpTimeout))
		n, err := stream.Read(packet) // fails on a query that does not fit
		if err != nil {
			return
		}
		g.serve(ctx, packet[:n], from)
	}
}
