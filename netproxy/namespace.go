package netproxy

import (
	"slices"

	"golang.org/x/sys/unix"
)

// A Namespace calls socket(2) in a sandbox's network namespace, once for each {domain, type, protocol}, and puts
// -errno in the place of a socket that could not be made. It is called from many goroutines. The caller must be
// capable in the user namespace that owns it.
type Namespace func(kinds ...[3]int) (fds []int, err error)

// A socketKind is the arguments of socket(2).
type socketKind = [3]int

func inetKind(family, typ int) socketKind { return socketKind{family, typ | socketFlags, 0} }

func netlinkKind(protocol int) socketKind {
	return socketKind{unix.AF_NETLINK, unix.SOCK_RAW | unix.SOCK_CLOEXEC, protocol}
}

// An opener makes a socket, on the host or inside.
type opener func(socketKind) (fd int, err error)

func onHost(k socketKind) (int, error) { return unix.Socket(k[0], k[1], k[2]) }

func (n Namespace) socket(k socketKind) (int, error) {
	one, err := n.stock(k)
	if err != nil {
		return -1, err
	}
	return one.socket(k)
}

// A stock is sockets that were made together, since each call of a Namespace is a round trip to another process.
type stock struct {
	kinds []socketKind
	fds   []int
}

func (n Namespace) stock(kinds ...socketKind) (*stock, error) {
	fds, err := n(kinds...)
	return &stock{kinds, fds}, err
}

// socket hands over a socket, which must be in stock.
func (s *stock) socket(k socketKind) (int, error) {
	i := slices.Index(s.kinds, k)
	fd := s.fds[i]
	s.kinds, s.fds = slices.Delete(s.kinds, i, i+1), slices.Delete(s.fds, i, i+1)
	if fd < 0 {
		return -1, unix.Errno(-fd)
	}
	return fd, nil
}

func (s *stock) close() {
	for _, fd := range s.fds {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}
