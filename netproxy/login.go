package netproxy

import (
	"fmt"
	"io"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/sockdiag"
)

const loginPollInterval = 250 * time.Millisecond

// publishLogins holds each port on the host only while a program in the sandbox listens on it. An agent's
// preset names the same port in every session: if the first one kept it, the browser would hand that
// sandbox the login of any other, and the agent could not log in on the host either.
func (p *Proxy) publishLogins(inside opener, ports []uint16) {
	type login struct {
		listeners []io.Closer
		told      bool
	}
	logins := make([]login, len(ports))
	var diag *os.File
	for {
		select {
		case <-time.After(loginPollInterval):
		case <-p.ctx.Done():
			_ = diag.Close()
			return
		}
		if diag == nil {
			diag, _ = openNetlink(inside, unix.NETLINK_SOCK_DIAG)
		}
		// A kernel without the tcp_diag module does not find the proxy either. There the ports are always held.
		blind := diag == nil || !listens(diag, loopback(p.httpPort))
		for i, port := range ports {
			l := &logins[i]
			if !blind && !listens(diag, loopback(port)) && !listens(diag, loopback6(port)) {
				p.disown(l.listeners)
				*l = login{}
			} else if l.listeners == nil {
				var err error
				l.listeners, err = p.listenOnLocalhost(onHost, port, func(c *client) { c.servePublished(inside, port, "network.login_ports") })
				if err != nil && !blind && !l.told && p.ctx.Err() == nil {
					l.told = true
					p.gate.Notice(fmt.Sprintf("a browser cannot reach port %d in this sandbox until it is free on the host (%v)", port, err))
				}
			}
		}
	}
}

// listens reports whether a connection to addr would find a listener. Connecting would disturb it.
func listens(diag *os.File, addr netip.AddrPort) bool {
	return sockdiag.Inode(diag, "tcp", addr, netip.AddrPort{}) != 0
}
