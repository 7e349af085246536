package shim

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/unixsock"
	"github.com/belay-sandbox/belay/policy"
)

// Where the shim finds the gate and the real shells, each under its usual path.
const (
	gateSocket = "/.belay/gate.sock"
	realShells = "/.belay/shell"
)

// A shellRequest is what the shim asks on one connection. The shim does the parsing, so that a script which
// overwhelms the parser ends only its own shell.
type shellRequest struct {
	Shell      *policy.Exec // a shell that is starting; nil for more of a running one's script
	Dir        string
	Commands   []policy.Exec
	Unreadable string // why the script could not be judged in full
}

// The gate's answers.
const (
	answerNo        = 'n'
	answerYes       = 'y'
	answerYesSoFar  = 'r' // there are rules, so a script from a file or a pipe must be shown too
	maxShellRequest = 32 << 20
)

// shellGate is the supervisor's end of the shell shim.
type shellGate struct {
	listener *net.UnixListener
	dir      string
}

func newShellGate(spec *jail.Spec) (*shellGate, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	g := &shellGate{}
	for _, name := range []string{"/bin/sh", "/bin/bash", "/usr/bin/sh", "/usr/bin/bash", "/usr/local/bin/bash"} {
		real, err := filepath.EvalSymlinks(name)
		if err != nil || slices.ContainsFunc(spec.Mounts, func(m jail.Mount) bool { return m.Target == real }) {
			continue
		}
		source := real
		if _, err := os.Stat(realShells + real); err == nil { // inside another belay, whose shim that is
			source = realShells + real
		}
		spec.Mounts = append(spec.Mounts, jail.Mount{Source: source, Target: realShells + real}, jail.Mount{Source: self, Target: real})
	}
	temp, err := filepath.EvalSymlinks(os.TempDir()) // a mount's source must have no symlink in it
	if err != nil {
		return nil, err
	}
	if g.dir, err = os.MkdirTemp(temp, "belay-"); err != nil {
		return nil, err
	}
	socket := filepath.Join(g.dir, "gate")
	if g.listener, err = unixsock.Listen(socket); err != nil {
		g.unlink()
		return nil, err
	}
	spec.Mounts = append(spec.Mounts, jail.Mount{Kind: jail.Device, Source: socket, Target: gateSocket})
	return g, nil
}

// unlink removes the socket's name on the host. The sandbox's mount keeps it reachable from inside.
func (g *shellGate) unlink() { _ = os.RemoveAll(g.dir) }

func (g *shellGate) close() {
	g.listener.Close()
	g.unlink()
}

func (c *Commands) acceptShells() {
	// Each request may take memory, so only so many are read at a time.
	reading := make(chan struct{}, 16)
	unixsock.Accept(c.shell.listener, func(conn *net.UnixConn) {
		reading <- struct{}{}
		c.work.Go(func() {
			defer conn.Close()
			defer context.AfterFunc(c.ctx, func() { conn.Close() })()
			var request shellRequest
			err := json.NewDecoder(io.LimitReader(conn, maxShellRequest)).Decode(&request)
			<-reading
			if err == nil {
				_, _ = conn.Write([]byte{c.judgeShell(conn, request)}) // a shim that hears nothing refuses
			}
		})
	})
}

func (c *Commands) judgeShell(conn *net.UnixConn, r shellRequest) byte {
	pid := peerOf(conn)
	nameless := func(x policy.Exec) bool { return len(x.Argv) == 0 }
	if pid == 0 || r.Shell != nil && nameless(*r.Shell) || slices.ContainsFunc(r.Commands, nameless) {
		return answerNo
	}
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	go func() { // the shim hangs up if it is killed while a person decides
		_, _ = io.Copy(io.Discard, conn)
		cancel()
	}()

	c.launching.Lock() // a command that is being launched does not know its process yet
	a := c.steps.of(pid)
	c.launching.Unlock()
	p, step := c.gate.Policy(), uint64(0)
	if r.Shell == nil || c.steps.arrive(a, pid) {
		step = c.steps.blame(a, 0)
	} else {
		step = c.enterShell(pid, a, r)
		r.Commands = append(r.Commands, *r.Shell)
	}
	for _, command := range r.Commands {
		if _, ok := c.judge(ctx, &execution{Exec: command, dir: r.Dir, step: step}, nil); !ok {
			return answerNo
		}
	}
	if !restricts(p) {
		return answerYes
	}
	if r.Unreadable != "" {
		x := execution{Exec: policy.Exec{Argv: []string{"sh"}}, dir: r.Dir, step: step}
		c.gate.Admit(ctx, policy.Decision{
			Effect: policy.Deny, Rule: "commands.gate", Reason: "the shell shim cannot judge this script: " + shorten(r.Unreadable),
			Hint: "commands.gate: exec judges programs as they start, and needs no parser",
		}, x.event(audit.OpRun))
		return answerNo
	}
	return answerYesSoFar
}

// enterShell places a starting shell in a step, and follows it to its end.
func (c *Commands) enterShell(pid int, a *actor, r shellRequest) uint64 {
	x := &execution{Exec: *r.Shell, dir: r.Dir, began: time.Now()}
	prog := c.identify(x, c.jail.Pid())
	// The agent's own exec will not be seen, so a shell that starts it stands for it.
	for _, command := range r.Commands {
		if agent := c.identify(&execution{Exec: command, dir: r.Dir}, c.jail.Pid()); agent.named {
			prog = agent
		}
	}
	c.steps.enter(pid, a, x, prog)
	if proc := c.exits.watch(pid); proc != nil {
		c.exits.add(proc, x)
	}
	return x.step
}

func peerOf(conn *net.UnixConn) (pid int) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0
	}
	_ = raw.Control(func(fd uintptr) {
		if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			pid = int(peer.Pid)
		}
	})
	return pid
}
