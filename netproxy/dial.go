package netproxy

import (
	"context"
	"fmt"
	"net/netip"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// nextAddressDelay is how long one address may be silent before the next is tried too (RFC 8305).
const nextAddressDelay = 250 * time.Millisecond

// dialFirst returns a connection to whichever address answers first, starting them in order.
func dialFirst(ctx context.Context, addrs []netip.Addr, port uint16) (*socket, error) {
	if len(addrs) == 1 {
		return connect(ctx, onHost, netip.AddrPortFrom(addrs[0], port))
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conns, errs := make(chan *socket), make(chan error, len(addrs))
	try := func(addr netip.AddrPort) {
		conn, err := connect(ctx, onHost, addr)
		if err != nil {
			errs <- err
			return
		}
		select {
		case conns <- conn:
		case <-ctx.Done():
			_ = conn.Close()
			errs <- ctx.Err()
		}
	}
	var first error
	for started, failed := 0, 0; failed < len(addrs); {
		var next <-chan time.Time
		if started < len(addrs) {
			go try(netip.AddrPortFrom(addrs[started], port))
			started, next = started+1, time.After(nextAddressDelay)
		}
		select {
		case conn := <-conns:
			return conn, nil
		case err := <-errs:
			if failed++; first == nil {
				first = err
			}
		case <-next:
		}
	}
	return nil, first
}

// connect dials addr, for as long as ctx and dialTimeout allow.
func connect(ctx context.Context, open opener, addr netip.AddrPort) (*socket, error) {
	to := rawAddressOf(addr)
	fd, err := open(inetKind(to.family(), unix.SOCK_STREAM))
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", addr, err)
	}
	tune(fd, addr)
	var errno syscall.Errno
	settled := func(fd uintptr) bool { // connecting again tells how the first attempt stands
		_, _, errno = unix.RawSyscall(unix.SYS_CONNECT, fd, uintptr(unsafe.Pointer(&to)), uintptr(len(to)))
		return errno != unix.EINPROGRESS && errno != unix.EALREADY
	}
	done := settled(uintptr(fd))
	done = done || settled(uintptr(fd)) // on loopback the handshake is over by now
	s := newSocket(fd, netip.AddrPort{}, addr)
	if !done {
		err = s.within(ctx, func() error { return s.raw.Write(settled) })
	}
	if err == nil && errno != 0 {
		err = errno
	}
	if err != nil {
		_ = s.Close()
		return nil, fmt.Errorf("connect to %s: %w", addr, err)
	}
	return s, nil
}

// within breaks off a handshake on s when ctx ends or dialTimeout has passed.
func (s *socket) within(ctx context.Context, handshake func() error) error {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = s.SetDeadline(time.Unix(1, 0)) })
	if err := handshake(); stop() {
		return err
	}
	return ctx.Err()
}
