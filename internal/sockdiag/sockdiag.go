// Package sockdiag looks a socket up in another network namespace, with sock_diag(7). It trusts the kernel.
package sockdiag

import (
	"encoding/binary"
	"io"
	"net/netip"

	"golang.org/x/sys/unix"
)

// request is the kernel's struct inet_diag_req_v2, in a netlink message.
type request struct {
	Header                      unix.NlMsghdr
	Family, Protocol, _, _      uint8
	States                      uint32
	SourcePort, DestinationPort [2]byte
	Source, Destination         [16]byte
	_                           uint32
	Cookie                      uint64
}

// Inode returns the inode of the "tcp" or "udp" socket that has these two ends, or else of the listener that would
// take such a connection. It returns 0 if there is none, or the kernel lacks the module. diag is a netlink socket of
// the protocol NETLINK_SOCK_DIAG, for one caller at a time.
func Inode(diag io.ReadWriter, network string, local, remote netip.AddrPort) uint32 {
	r := request{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, States: ^uint32(0), Cookie: ^uint64(0)}
	r.Header = unix.NlMsghdr{Len: uint32(binary.Size(r)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	if local.Addr().Unmap().Is4() {
		r.Family = unix.AF_INET
	}
	if network == "udp" { // the kernel looks a UDP socket up by the packet that it would receive
		r.Protocol, local, remote = unix.IPPROTO_UDP, remote, local
	}
	binary.BigEndian.PutUint16(r.SourcePort[:], local.Port())
	binary.BigEndian.PutUint16(r.DestinationPort[:], remote.Port())
	copy(r.Source[:], local.Addr().Unmap().AsSlice())
	copy(r.Destination[:], remote.Addr().Unmap().AsSlice())
	if binary.Write(diag, binary.NativeEndian, r) != nil {
		return 0
	}
	const typeAt, inodeAt = 4, unix.SizeofNlMsghdr + 68 // in struct inet_diag_msg
	var reply [1024]byte
	if n, _ := diag.Read(reply[:]); n < inodeAt+4 || binary.NativeEndian.Uint16(reply[typeAt:]) != unix.SOCK_DIAG_BY_FAMILY {
		return 0
	}
	return binary.NativeEndian.Uint32(reply[inodeAt:])
}
