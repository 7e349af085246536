package netproxy

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	socketFlags      = unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK
	keepAliveSeconds = 15
)

// A socket is a TCP connection, in any network namespace. It stands in for net.TCPConn, which makes twice the
// system calls to open one and wakes the runtime's monitor thread for each. None of the calls here can block.
type socket struct {
	*os.File
	raw           syscall.RawConn
	local, remote netip.AddrPort // local is the listener's address, if there was one
}

func newSocket(fd int, local, remote netip.AddrPort) *socket {
	s := &socket{File: os.NewFile(uintptr(fd), "socket"), local: local, remote: remote}
	s.raw, _ = s.SyscallConn()
	return s
}

// tune sets the options of a socket that will talk to addr. Accepted sockets inherit their listener's.
func tune(fd int, addr netip.AddrPort) {
	set := func(level, option, value int) { _ = unix.SetsockoptInt(fd, level, option, value) }
	set(unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	if addr.Addr().IsLoopback() {
		// Loopback has no congestion, and a default such as BBR would pace every segment with a timer.
		_ = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
		return
	}
	set(unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1)
	set(unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, keepAliveSeconds)
	set(unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, keepAliveSeconds)
}

// Accept waits for the next connection to a listening socket.
func (s *socket) Accept() (net.Conn, error) {
	var (
		peer  rawAddress
		fd    uintptr
		errno syscall.Errno
	)
	err := s.raw.Read(func(listener uintptr) bool {
		size := uint32(len(peer))
		fd, _, errno = unix.RawSyscall6(unix.SYS_ACCEPT4, listener, uintptr(unsafe.Pointer(&peer)), uintptr(unsafe.Pointer(&size)), socketFlags, 0, 0)
		return errno != unix.EAGAIN
	})
	if err != nil {
		return nil, net.ErrClosed
	} else if errno != 0 {
		return nil, errno
	}
	return newSocket(int(fd), s.local, peer.addrPort()), nil
}

// transfer is recv or send.
func transfer(call, fd uintptr, b []byte) (int, error) {
	n, _, errno := unix.RawSyscall6(call, fd, uintptr(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b)), unix.MSG_NOSIGNAL, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

func (s *socket) Read(b []byte) (n int, err error) {
	waitErr := s.raw.Read(func(fd uintptr) bool {
		n, err = transfer(unix.SYS_RECVFROM, fd, b)
		return !errors.Is(err, unix.EAGAIN)
	})
	if waitErr == nil && err == nil && n == 0 && len(b) > 0 {
		return 0, io.EOF
	}
	return n, opError("read", waitErr, err)
}

func (s *socket) Write(b []byte) (n int, err error) {
	waitErr := s.raw.Write(func(fd uintptr) bool {
		for err = nil; n < len(b) && err == nil; {
			var sent int
			sent, err = transfer(unix.SYS_SENDTO, fd, b[n:])
			n += sent
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return n, opError("write", waitErr, err)
}

// opError gives a failure the type by which net/http knows a broken connection from a malformed message.
func opError(op string, waitErr, err error) error {
	if waitErr != nil {
		err = waitErr
	}
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: "tcp", Err: err}
}

func (s *socket) CloseWrite() error {
	return s.raw.Control(func(fd uintptr) { _, _, _ = unix.RawSyscall(unix.SYS_SHUTDOWN, fd, unix.SHUT_WR, 0) })
}

// resetOnClose makes Close send a reset.
func (s *socket) resetOnClose() {
	_ = s.raw.Control(func(fd uintptr) {
		_ = unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	})
}

// originalDestination asks where a captured program meant to connect.
func (s *socket) originalDestination() (dst netip.AddrPort, ok bool) {
	level := uintptr(unix.SOL_IP)
	if s.local.Addr().Is6() {
		level = unix.SOL_IPV6
	}
	_ = s.raw.Control(func(fd uintptr) {
		var raw rawAddress
		size := uint32(len(raw))
		_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, fd, level, unix.SO_ORIGINAL_DST, uintptr(unsafe.Pointer(&raw)), uintptr(unsafe.Pointer(&size)), 0)
		dst, ok = raw.addrPort(), errno == 0
	})
	return dst, ok
}

func (s *socket) Addr() net.Addr       { return s.LocalAddr() }
func (s *socket) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(s.local) }
func (s *socket) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(s.remote) }

// A rawAddress is a struct sockaddr_in or sockaddr_in6.
type rawAddress [unix.SizeofSockaddrInet6]byte

func rawAddressOf(addr netip.AddrPort) (raw rawAddress) {
	family, at := uint16(unix.AF_INET6), 8
	if addr.Addr().Unmap().Is4() {
		family, at = unix.AF_INET, 4
	}
	binary.NativeEndian.PutUint16(raw[:], family)
	binary.BigEndian.PutUint16(raw[2:], addr.Port())
	copy(raw[at:], addr.Addr().Unmap().AsSlice())
	return raw
}

func (raw rawAddress) family() int { return int(binary.NativeEndian.Uint16(raw[:])) }

func (raw rawAddress) addrPort() netip.AddrPort {
	addr := netip.AddrFrom16([16]byte(raw[8:])).Unmap()
	if raw.family() == unix.AF_INET {
		addr = netip.AddrFrom4([4]byte(raw[4:]))
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(raw[2:]))
}
