package shim

import (
	"net"
	"net/netip"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// These tests let this process stand in for a sandbox, to reach the paths that only older kernels take.

func TestTagsAreInheritedAndReadBothWays(t *testing.T) {
	proc, err := os.Open("/proc")
	testenv.Must(t, err)
	defer proc.Close()
	var p processes
	testenv.Must(t, p.open(os.Getpid(), int(proc.Fd()), true))
	defer p.close()

	testenv.Must(t, p.setTag(os.Getpid(), 7))
	child := exec.CommandContext(t.Context(), testenv.Need(t, "sleep"), "600")
	testenv.Must(t, child.Start())
	defer child.Wait()         //nolint:errcheck // it is killed
	defer child.Process.Kill() //nolint:errcheck // it is running
	testenv.Must(t, p.setTag(os.Getpid(), 0))

	for _, p.translates = range []bool{p.translates, false} {
		for pid, want := range map[int]uint64{child.Process.Pid: 7, os.Getpid(): 0, 0: 0} {
			if tag, _ := p.innerTag(uint32(pid)); tag != want {
				t.Errorf("translates %v: process %d has tag %d, want %d", p.translates, pid, tag, want)
			}
		}
	}
}

func TestAZombieTellsItsStatusWithoutAPidfd(t *testing.T) {
	child := exec.Command("sh", "-c", "exit 5")
	testenv.Must(t, child.Start())
	defer child.Wait() //nolint:errcheck // it fails on purpose
	p := process{pid: child.Process.Pid, pidfd: -1}
	testenv.Eventually(t, "it has status 5", func() bool {
		status, _ := p.status()
		return status != nil && *status == 5
	})
}

func TestAStatusIsAwaitedWhileItsProcessIsBeingReaped(t *testing.T) {
	if status, later := new(process).statusFrom(unix.PidfdInfo{}, unix.ESRCH); status != nil || !later {
		t.Errorf("status %v, later %v", status, later)
	}
}

func TestSocketsAreFoundBothWays(t *testing.T) {
	server, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Must(t, err)
	defer server.Close()
	var s sockets
	defer s.close()
	for _, network := range []string{"tcp", "udp"} {
		conn, err := net.Dial(network, server.Addr().String())
		testenv.Must(t, err)
		defer conn.Close()
		raw, err := conn.(syscall.Conn).SyscallConn()
		testenv.Must(t, err)
		var st unix.Stat_t
		testenv.Must(t, raw.Control(func(fd uintptr) { testenv.Must(t, unix.Fstat(int(fd), &st)) }))
		client, dialled := netip.MustParseAddrPort(conn.LocalAddr().String()), netip.MustParseAddrPort(server.Addr().String())
		if got := s.inode(unix.Socket, network, client, dialled); uint64(got) != st.Ino {
			t.Errorf("%s: sock_diag gives inode %d, want %d", network, got, st.Ino)
		}
		// Other programs' sockets come and go in the same table, which can make a reading skip a row.
		testenv.Eventually(t, "the table lists it", func() bool { return uint64(listedInode(os.Getpid(), network, client)) == st.Ino })
	}
}
