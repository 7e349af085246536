package shim

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// sockets finds the process behind a connection: the kernel names the socket's inode, and the sandbox's /proc
// shows who holds it.
type sockets struct {
	mu     sync.Mutex
	diag   *os.File // a sock_diag socket in the sandbox's network namespace
	holder int      // the last process found, which is the likeliest to connect again
	closed bool
}

// OfSocket returns the step that holds the client's end of a "tcp" or "udp" connection, or 0. The server is the
// address that the client dialled.
func (c *Commands) OfSocket(network string, client, server netip.AddrPort) uint64 {
	if !c.attached.Load() {
		return 0
	}
	if a := c.steps.sole(); a != nil {
		return c.steps.blame(a, 0)
	}
	s := &c.sockets
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return 0
	}
	inode := s.inode(c.jail.Socket, network, client, server)
	if inode == 0 {
		inode = listedInode(c.jail.Pid(), network, client)
	}
	if inode == 0 {
		return 0
	}
	link := fmt.Sprintf("socket:[%d]", inode)
	if !holds(c.jail.Proc(), s.holder, link) {
		pids := numbers(strings.Join(namesAt(c.jail.Proc(), "."), " "))
		slices.Reverse(pids) // newest first
		at := slices.IndexFunc(pids, func(pid int) bool { return holds(c.jail.Proc(), pid, link) })
		if at < 0 {
			return 0
		}
		s.holder = pids[at]
	}
	return c.OfProcess(uint32(s.holder))
}

// diagRequest is the kernel's struct inet_diag_req_v2, in a netlink message.
type diagRequest struct {
	Header                      unix.NlMsghdr
	Family, Protocol, _, _      uint8
	States                      uint32
	SourcePort, DestinationPort [2]byte
	Source, Destination         [16]byte
	_                           uint32
	Cookie                      uint64
}

func (s *sockets) inode(socket func(domain, typ, proto int) (int, error), network string, from, to netip.AddrPort) uint32 {
	if s.diag == nil {
		fd, err := socket(unix.AF_NETLINK, unix.SOCK_DGRAM, unix.NETLINK_SOCK_DIAG)
		if err != nil {
			return 0
		}
		s.diag = os.NewFile(uintptr(fd), "sock_diag")
	}
	request := diagRequest{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, States: ^uint32(0), Cookie: ^uint64(0)}
	request.Header = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	if network == "udp" { // the kernel looks a UDP socket up by the packet that it would receive
		request.Protocol, from, to = unix.IPPROTO_UDP, to, from
	}
	if from.Addr().Unmap().Is4() {
		request.Family = unix.AF_INET
	}
	binary.BigEndian.PutUint16(request.SourcePort[:], from.Port())
	binary.BigEndian.PutUint16(request.DestinationPort[:], to.Port())
	copy(request.Source[:], from.Addr().Unmap().AsSlice())
	copy(request.Destination[:], to.Addr().Unmap().AsSlice())
	if binary.Write(s.diag, binary.NativeEndian, request) != nil {
		return 0
	}
	const typeAt, inodeAt = 4, unix.SizeofNlMsghdr + 68 // in struct inet_diag_msg
	var reply [1024]byte
	if n, _ := s.diag.Read(reply[:]); n < inodeAt+4 || binary.NativeEndian.Uint16(reply[typeAt:]) != unix.SOCK_DIAG_BY_FAMILY {
		return 0
	}
	return binary.NativeEndian.Uint32(reply[inodeAt:])
}

// listedInode is the slow way, for a kernel without the sock_diag modules: it goes by the port in /proc's tables.
func listedInode(init int, network string, client netip.AddrPort) uint32 {
	const local, inode = 1, 9
	port := fmt.Sprintf(":%04X", client.Port())
	for _, table := range []string{network, network + "6"} {
		rows, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", init, table))
		for row := range strings.Lines(string(rows)) {
			if f := strings.Fields(row); len(f) > inode && strings.HasSuffix(f[local], port) && f[inode] != "0" {
				n, _ := strconv.ParseUint(f[inode], 10, 32)
				return uint32(n)
			}
		}
	}
	return 0
}

func holds(proc, pid int, link string) bool {
	dir := strconv.Itoa(pid) + "/fd/"
	for _, name := range slices.Backward(namesAt(proc, dir)) { // a new socket has a high number
		if target, _ := readlinkAt(proc, dir+name); target == link {
			return true
		}
	}
	return false
}

func namesAt(dir int, name string) []string {
	fd, err := unix.Openat(dir, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	f := os.NewFile(uintptr(fd), name)
	defer f.Close()
	names, _ := f.Readdirnames(0)
	return names
}

func (s *sockets) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed = true; s.diag != nil {
		s.diag.Close()
	}
}
