package netproxy

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/policy"
)

// From RFC 1928.
const (
	socksVersion  = 5
	socksNoAuth   = 0
	socksNoMethod = 0xff
	socksConnect  = 1
	socksIPv4     = 1
	socksName     = 3
	socksIPv6     = 4
)

// A socksStatus is the code in a reply.
type socksStatus byte

const (
	socksOK          socksStatus = 0
	socksFailure     socksStatus = 1
	socksNotAllowed  socksStatus = 2
	socksNoNetwork   socksStatus = 3
	socksUnreachable socksStatus = 4
	socksRefused     socksStatus = 5
	socksBadCommand  socksStatus = 7
	socksBadAddress  socksStatus = 8
)

func (s socksStatus) Error() string { return fmt.Sprintf("SOCKS status %d", byte(s)) }

func socksReply(err error) []byte {
	return []byte{socksVersion, byte(socksStatusOf(err)), 0, socksIPv4, 0, 0, 0, 0, 0, 0}
}

func socksStatusOf(err error) socksStatus {
	status := socksUnreachable
	switch {
	case err == nil:
		return socksOK
	case errors.As(err, new(*refusal)):
		return socksNotAllowed
	case errors.Is(err, unix.ECONNREFUSED):
		return socksRefused
	case errors.Is(err, unix.ENETUNREACH):
		return socksNoNetwork
	}
	errors.As(err, &status)
	return status
}

// readSOCKS answers the greeting and reads the request.
func readSOCKS(in io.Reader, out io.Writer) (target, error) {
	var err error
	read := func(n byte) []byte {
		b := make([]byte, n)
		if err == nil {
			_, err = io.ReadFull(in, b)
		}
		return b
	}
	if read(1)[0] != socksVersion {
		return target{}, errNoReply
	}
	methods := read(read(1)[0])
	if err != nil {
		return target{}, errNoReply
	}
	if bytes.IndexByte(methods, socksNoAuth) < 0 {
		_, _ = out.Write([]byte{socksVersion, socksNoMethod})
		return target{}, errNoReply
	}
	_, err = out.Write([]byte{socksVersion, socksNoAuth})

	head := read(4)
	var name string
	switch head[3] {
	case socksIPv4:
		name = netip.AddrFrom4([4]byte(read(4))).String()
	case socksIPv6:
		name = netip.AddrFrom16([16]byte(read(16))).String()
	case socksName:
		name = string(read(read(1)[0]))
	default:
		if err == nil {
			return target{}, socksBadAddress
		}
	}
	port := binary.BigEndian.Uint16(read(2))
	if err != nil {
		return target{}, errNoReply
	}
	host, err := policy.ParseHost(name)
	switch {
	case head[1] != socksConnect:
		return target{}, socksBadCommand
	case head[0] != socksVersion || err != nil || port == 0:
		return target{}, socksFailure
	}
	return target{host, port}, nil
}
