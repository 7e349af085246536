package netproxy

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/dnsguard"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/policy"
)

const (
	usualHTTPPort  = 3128
	usualSOCKSPort = 1080
	dnsPort        = 53
	capturePort    = 4 // unassigned, so no development server wants it
)

// SocketFunc is socket(2) in some network namespace. The caller must be capable in the user namespace that
// owns it. It is called from many goroutines.
type SocketFunc func(domain, typ, proto int) (fd int, err error)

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
func (p *Proxy) Start(inside SocketFunc) error {
	if err := p.listenAsProxy(inside); err != nil {
		return err
	}
	ipv6, err := p.capture(inside)
	if err != nil && p.gate.Policy().Network.Mode != policy.ModeNone {
		p.gate.Notice(fmt.Sprintf("nftables is not available (%v): only programs that use HTTPS_PROXY can reach the network", err))
	}
	if err := p.serveDNS(inside, ipv6); err != nil {
		return fmt.Errorf("start the sandbox's resolver: %w", err)
	}
	return p.forwardPorts(inside)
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
	err := p.listenAsProxy(unix.Socket)
	return []uint16{p.httpPort, p.socksPort}, err
}

func (p *Proxy) listenAsProxy(socket SocketFunc) error {
	http, err := p.listen(socket, loopback(p.httpPort), (*client).serveProxy)
	if err != nil {
		return fmt.Errorf("start the HTTP proxy: %w", err)
	}
	socks, err := p.listen(socket, loopback(p.socksPort), (*client).serveSOCKS)
	if err != nil {
		return fmt.Errorf("start the SOCKS proxy: %w", err)
	}
	p.httpPort, p.socksPort = addrPort(http.Addr()).Port(), addrPort(socks.Addr()).Port()
	return nil
}

func (p *Proxy) serveDNS(socket SocketFunc, ipv6 bool) error {
	server := dnsguard.NewServer(dnsguard.Config{
		Gate: p.gate, Resolver: p.resolver, Names: &p.names, IPv6: ipv6, Step: p.config.Step,
	})
	file, err := bind(socket, unix.SOCK_DGRAM, loopback(dnsPort))
	if err != nil {
		return err
	}
	defer file.Close()
	conn, err := net.FilePacketConn(file)
	if err != nil {
		return err
	}
	p.own(conn)
	server.ServeUDP(p.ctx, conn.(*net.UDPConn))
	l, err := p.listener(socket, loopback(dnsPort))
	if err == nil {
		server.ServeTCP(p.ctx, l)
	}
	return err
}

// listen serves each connection to addr in a goroutine of its own.
func (p *Proxy) listen(socket SocketFunc, addr netip.AddrPort, serve func(*client)) (*net.TCPListener, error) {
	l, err := p.listener(socket, addr)
	if err != nil {
		return nil, err
	}
	go func() {
		for {
			conn, err := l.AcceptTCP()
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil:
				time.Sleep(50 * time.Millisecond) // out of descriptors: the connection waits in the backlog
			default:
				p.accept(conn, serve)
			}
		}
	}()
	return l, nil
}

func (p *Proxy) listener(socket SocketFunc, addr netip.AddrPort) (*net.TCPListener, error) {
	file, err := bind(socket, unix.SOCK_STREAM, addr)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	l, err := net.FileListener(file)
	if err != nil {
		return nil, err
	}
	p.own(l)
	return l.(*net.TCPListener), nil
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

// bind returns a socket bound to addr, and listening if it is a stream.
func bind(socket SocketFunc, typ int, addr netip.AddrPort) (*os.File, error) {
	domain, sockaddr := sockaddrOf(addr)
	fd, err := socket(domain, typ|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if typ == unix.SOCK_STREAM {
		// On a datagram socket this would let the sandbox bind the same port.
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		// Loopback has no congestion, and a default such as BBR would pace every segment with a timer.
		_ = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
	}
	if err = unix.Bind(fd, sockaddr); err == nil && typ == unix.SOCK_STREAM {
		err = unix.Listen(fd, maxClients)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("listen on %s: %w", addr, err)
	}
	return os.NewFile(uintptr(fd), addr.String()), nil
}

func sockaddrOf(addr netip.AddrPort) (domain int, _ unix.Sockaddr) {
	if addr.Addr().Is4() {
		return unix.AF_INET, &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	return unix.AF_INET6, &unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())}
}

func addrPort(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	ap := tcp.AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}
