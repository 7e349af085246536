package shim

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/sockdiag"
)

// sockets finds the process behind a connection: the kernel names the socket's inode, and the sandbox's /proc
// shows who holds it.
type sockets struct {
	mu     sync.Mutex
	diag   *os.File // a sock_diag socket in the sandbox's network namespace
	holder int      // the last process found, which is the likeliest to connect again
	closed bool
}

// StepOfSocket returns the step that holds the client's end of a "tcp" or "udp" connection, or 0. The server is the
// address that the client dialled.
func (c *Commands) StepOfSocket(network string, client, server netip.AddrPort) uint64 {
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
	return c.StepOfProcess(uint32(s.holder))
}

func (s *sockets) inode(socket func(domain, typ, proto int) (int, error), network string, from, to netip.AddrPort) uint32 {
	if s.diag == nil {
		fd, err := socket(unix.AF_NETLINK, unix.SOCK_DGRAM, unix.NETLINK_SOCK_DIAG)
		if err != nil {
			return 0
		}
		s.diag = os.NewFile(uintptr(fd), "sock_diag")
	}
	return sockdiag.Inode(s.diag, network, from, to)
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
