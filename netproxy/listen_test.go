package netproxy

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/internal/testenv"
)

// inOwnNetwork reports whether the test is in a network namespace of its own. If not, it has run it in one.
func inOwnNetwork(t *testing.T) bool {
	const marker = "BELAY_TEST_OWN_NETWORK"
	testenv.SkipInside(t)
	ip := testenv.Need(t, "ip")
	if os.Getenv(marker) != "" {
		testenv.Must(t, exec.Command(ip, "link", "set", "lo", "up").Run())
		return true
	}
	cmd := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), marker+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
	return false
}

func TestWithoutKernelModulesTheProxyStillServes(t *testing.T) {
	if !inOwnNetwork(t) {
		return
	}
	w := newWorld(t)
	server, notices := w.serveHTTP("a.test", describe), make(chan string, 10)
	config := w.config(allowing(allow(server)) + ", login_ports: [1455]")
	config.Gate = gate.New(config.Gate.Policy(), gate.Hooks{Notice: func(line string) { notices <- line }})
	var err error
	w.proxy, err = New(t.Context(), config)
	testenv.Must(t, err)
	defer w.proxy.Close()
	testenv.Must(t, w.proxy.Start(func(kinds ...[3]int) (fds []int, err error) {
		for _, k := range kinds {
			fd := -int(unix.EPROTONOSUPPORT)
			if k[0] != unix.AF_NETLINK || k[2] == unix.NETLINK_ROUTE {
				fd, err = unix.Socket(k[0], k[1], k[2])
				testenv.Must(t, err)
			}
			fds = append(fds, fd)
		}
		return fds, nil
	}))
	for _, scheme := range []string{"http", "socks5"} {
		has(t, fetch(w.client(scheme, false), "GET", "http://"+server), "200 ")
	}
	_, err = net.Dial("tcp", "198.18.0.2:80")
	has(t, fmt.Sprint(err), "unreachable")
	testenv.Eventually(t, "the login port is held", func() bool {
		table, _ := os.ReadFile("/proc/self/net/tcp")
		return bytes.Contains(table, fmt.Appendf(nil, ":%04X ", 1455))
	})
	if len(notices) != 1 {
		t.Fatalf("%d notices", len(notices))
	}
	has(t, <-notices, "nftables is not available")
}

// Init makes the sockets, and may have dropped its privileges by then.
func TestCaptureWorksWithSocketsMadeWithoutPrivileges(t *testing.T) {
	if !inOwnNetwork(t) {
		return
	}
	w := newWorld(t)
	var err error
	w.proxy, err = New(t.Context(), w.config("mode: allowlist"))
	testenv.Must(t, err)
	defer w.proxy.Close()
	testenv.Must(t, w.proxy.Start(func(kinds ...[3]int) (fds []int, err error) {
		var thread sync.WaitGroup
		thread.Go(func() {
			runtime.LockOSThread() // and it ends with this goroutine
			var none [2]unix.CapUserData
			err = unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0])
			for _, k := range kinds {
				fd, _ := onHost(k) // -1 reads as EPERM
				fds = append(fds, fd)
			}
		})
		thread.Wait()
		return fds, err
	}))
	if conn, err := net.Dial("tcp", "198.18.0.2:80"); err == nil {
		defer conn.Close()
	}
	w.logged("connect", "198.18.0.2:80", audit.Deny)
}
