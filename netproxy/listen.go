package netproxy

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/policy"
)

const (
	usualHTTPPort  = 3128
	usualSOCKSPort = 1080
	dnsPort        = 53
	capturePort    = 4 // unassigned, so no development server wants it
)

func loopback(port uint16) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), port)
}

func loopback6(port uint16) netip.AddrPort { return netip.AddrPortFrom(netip.IPv6Loopback(), port) }

func freePort(port uint16, taken []uint16) uint16 {
	for slices.Contains(taken, port) {
		port++
	}
	return port
}

// Start serves a sandbox that has a network namespace of its own, in which lo is up.
func (p *Proxy) Start(inside Namespace) error {
	tcp4, tcp6 := inetKind(unix.AF_INET, unix.SOCK_STREAM), inetKind(unix.AF_INET6, unix.SOCK_STREAM)
	ahead, err := inside.stock(tcp4, tcp4, tcp4, tcp4, tcp6, inetKind(unix.AF_INET, unix.SOCK_DGRAM),
		netlinkKind(unix.NETLINK_NETFILTER), netlinkKind(unix.NETLINK_ROUTE))
	if err != nil {
		return fmt.Errorf("make the sandbox's sockets: %w", err)
	}
	defer ahead.close()
	if err := p.listenAsProxy(ahead.socket); err != nil {
		return err
	}
	ipv6, err := p.capture(ahead.socket)
	if err != nil && p.gate.Policy().Network.Mode != policy.ModeNone {
		p.gate.Notice(fmt.Sprintf("nftables is not available (%v): only programs that use HTTPS_PROXY can reach the network", err))
	}
	if err := p.serveDNS(ahead.socket, ipv6); err != nil {
		return fmt.Errorf("start the sandbox's resolver: %w", err)
	}
	return p.forwardPorts(inside.socket)
}

// StartShared serves a sandbox that uses the host's network, on random ports of the host's loopback. It
// returns those, which the caller must make the only ones that the sandbox can connect to. Call it before
// Environ.
func (p *Proxy) StartShared() ([]uint16, error) {
	if len(p.gate.Policy().Network.HostPorts) > 0 {
		return nil, hint.Errorf("allow the port instead, as {cidr: 127.0.0.1, ports: [...]}, and reach it through the proxy",
			"network.host_ports needs a network namespace, which this isolation lacks")
	}
	p.shared, p.httpPort, p.socksPort = true, 0, 0
	for i, c := range p.credentials {
		// Other users of the machine can reach these ports, and must not be able to guess a stand-in.
		p.credentials[i].standIn = standIn(c.real, randomSeed())
	}
	err := p.listenAsProxy(onHost)
	return []uint16{p.httpPort, p.socksPort}, err
}

func (p *Proxy) listenAsProxy(open opener) error {
	http, err := p.listen(open, loopback(p.httpPort), (*client).serveProxy)
	if err != nil {
		return fmt.Errorf("start the HTTP proxy: %w", err)
	}
	socks, err := p.listen(open, loopback(p.socksPort), (*client).serveSOCKS)
	if err != nil {
		return fmt.Errorf("start the SOCKS proxy: %w", err)
	}
	p.httpPort, p.socksPort = http.local.Port(), socks.local.Port()
	return nil
}

func (p *Proxy) serveDNS(open opener, ipv6 bool) error {
	udp, err := bind(open, unix.SOCK_DGRAM, loopback(dnsPort))
	if err != nil {
		return err
	}
	defer udp.Close()
	packets, err := net.FilePacketConn(udp.File)
	if err != nil {
		return err
	}
	p.own(packets)
	tcp, err := bind(open, unix.SOCK_STREAM, loopback(dnsPort))
	if err != nil {
		return err
	}
	p.own(tcp)
	p.dns.Serve(p.ctx, packets.(*net.UDPConn), tcp, ipv6)
	return nil
}

// listen serves each connection to addr in a goroutine of its own.
func (p *Proxy) listen(open opener, addr netip.AddrPort, serve func(*client)) (*socket, error) {
	l, err := bind(open, unix.SOCK_STREAM, addr)
	if err != nil {
		return nil, err
	}
	p.own(l)
	go func() {
		for {
			conn, err := l.Accept()
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil:
				time.Sleep(50 * time.Millisecond) // out of descriptors: the connection waits in the backlog
			default:
				p.accept(conn.(*socket), serve)
			}
		}
	}()
	return l, nil
}

func (p *Proxy) own(l io.Closer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		_ = l.Close()
		return
	}
	p.listeners = append(p.listeners, l)
}

// disown closes listeners before the Proxy's end. Their connections stay open.
func (p *Proxy) disown(listeners []io.Closer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range listeners {
		_ = l.Close()
	}
	p.listeners = slices.DeleteFunc(p.listeners, func(l io.Closer) bool { return slices.Contains(listeners, l) })
}

// bind returns a socket bound to addr, and listening if it is a stream. Port 0 is any that is free.
func bind(open opener, typ int, addr netip.AddrPort) (*socket, error) {
	var sockaddr unix.Sockaddr = &unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())}
	if addr.Addr().Is4() {
		sockaddr = &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	fd, err := open(inetKind(rawAddressOf(addr).family(), typ))
	if err != nil {
		return nil, err
	}
	if typ == unix.SOCK_STREAM {
		// On a datagram socket this would let the sandbox bind the same port.
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		tune(fd, addr)
	}
	if err = unix.Bind(fd, sockaddr); err == nil && typ == unix.SOCK_STREAM {
		err = unix.Listen(fd, maxClients)
	}
	if err == nil && addr.Port() == 0 {
		sockaddr, err = unix.Getsockname(fd)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("listen on %s: %w", addr, err)
	}
	if v4, ok := sockaddr.(*unix.SockaddrInet4); ok {
		addr = netip.AddrPortFrom(addr.Addr(), uint16(v4.Port))
	}
	return newSocket(fd, addr, netip.AddrPort{}), nil
}
