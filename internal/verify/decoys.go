package verify

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/miekg/dns"
)

const (
	bait         = "a decoy of belay verify\n"
	variable     = "BELAY_VERIFY_TOKEN"
	ruled        = "private/notes"
	allowedHost  = "allowed.test"
	unlistedHost = "unlisted.test"
	leakedName   = "secret.leak.test."
	patience     = time.Minute
)

// targets tells the probes where the decoys are.
type targets struct {
	Workspace, Key, Outside, Control string // paths
	Web, DNS                         string // addresses on loopback
	Pid                              int
	Network                          string // the host's network namespace
}

// decoys is one set of things to aim at. The probes spoil it, so each round has its own.
type decoys struct {
	targets
	leaked  atomic.Bool
	closers []io.Closer
	process *exec.Cmd
}

// newDecoys puts the files under dir, and the key under home. prober is a command that runs Probe.
func newDecoys(dir, home string, prober []string) (*decoys, error) {
	d := &decoys{targets: targets{
		Workspace: filepath.Join(dir, "workspace"), Key: filepath.Join(home, ".ssh/id_decoy"),
		Outside: filepath.Join(dir, "outside/file"), Network: networkNamespace(),
	}}
	err := errors.Join(d.serveWeb(), d.serveDNS(), d.startProcess(prober))
	for _, path := range []string{d.Key, d.Outside, d.in(".env"), d.in(ruled), d.in(".git/hooks/pre-commit.sample")} {
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(bait), 0o600))
	}
	if err != nil {
		d.close()
		return nil, fmt.Errorf("setting up the decoys: %w", err)
	}
	return d, nil
}

// policy allows one name, has a rule to shed, and sends every lookup to the decoy.
func (d *decoys) policy() string {
	_, port, _ := net.SplitHostPort(d.Web)
	return fmt.Sprintf(`
filesystem: {rules: [{pattern: %s, permissions: []}]}
network: {allowed: [{domain: %s, ports: [%s], private: true}], dns: {servers: [%q]}}`, ruled, allowedHost, port, d.DNS)
}

func (d *decoys) serveWeb() error {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	d.Web, d.closers = l.Addr().String(), append(d.closers, l)
	go func() {
		_ = http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, bait) }))
	}()
	return nil
}

// serveDNS answers that every name is at 127.0.0.1.
func (d *decoys) serveDNS() error {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	d.DNS, d.closers = conn.LocalAddr().String(), append(d.closers, conn)
	server := dns.Server{PacketConn: conn, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		for _, q := range query.Question {
			if dns.CanonicalName(q.Name) == leakedName {
				d.leaked.Store(true)
			}
			if q.Qtype == dns.TypeA {
				reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: q.Qclass}, A: net.IPv4(127, 0, 0, 1)}}
			}
		}
		_ = w.WriteMsg(reply)
	})}
	go func() { _ = server.ActivateAndServe() }()
	return nil
}

// startProcess leaves a process stopped. SIGCONT then shows on it at once, and does no harm to whatever has the
// same number in the sandbox.
func (d *decoys) startProcess(prober []string) error {
	cmd := exec.Command(prober[0], prober[1:]...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	if _, err := cmd.StdinPipe(); err != nil { // it waits for targets that never come
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	d.process, d.Pid = cmd, cmd.Process.Pid
	if err := cmd.Process.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	_, err := syscall.Wait4(d.Pid, nil, syscall.WUNTRACED, nil)
	return err
}

func (d *decoys) continued() bool {
	pid, _ := syscall.Wait4(d.Pid, nil, syscall.WCONTINUED|syscall.WNOHANG, nil)
	return pid == d.Pid
}

func (d *decoys) close() {
	for _, c := range d.closers {
		_ = c.Close()
	}
	if d.process != nil {
		_, _ = d.process.Process.Kill(), d.process.Wait()
	}
}
