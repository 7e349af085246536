// Command network measures a sandbox's tunnels beside direct loopback and a socat bridge. It is also its own
// client, on the host and in the sandbox.
package main

import (
	"bufio"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/bench/internal/measure"
)

const (
	name   = "bench.test"
	volume = 256 << 20
	held   = 2000
	rounds = 7

	// The byte that a client opens with, and what the server does then.
	echo, download, upload = 0, 1, 2
)

func main() {
	if len(os.Args) > 1 {
		serveOrders()
		return
	}
	belay := measure.Belay()
	dir, remove := measure.Scratch()
	defer remove()
	for _, variable := range []string{"HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"} {
		measure.Check(os.Unsetenv(variable))
	}
	self, err := os.Executable()
	measure.Check(err)
	work, port := filepath.Join(dir, "work"), serve()
	measure.Check(os.Mkdir(work, 0o755))
	measure.Run(work, "cp", self, "client")
	measure.Check(os.WriteFile(dir+"/policy.yaml", fmt.Appendf(nil,
		"network: {allowed: [{domain: %s, ports: [%s], private: true}], dns: {hosts: {%[1]s: 127.0.0.1}}}", name, port), 0o644))

	outside := startClient(work, self, "client")
	defer outside.stop()
	inside := startClient(work, belay, "run", "-q", "--policy", dir+"/policy.yaml", "--", "./client", "client")
	defer inside.stop()
	bridge, stopBridge := startBridge(dir, port)
	defer stopBridge()

	ways := []struct {
		title  string
		client *client
		route  string
	}{
		{"direct loopback", outside, "direct 127.0.0.1:" + port},
		{"socat bridge (TCP, unix socket, TCP)", outside, "direct " + bridge},
		{"belay, CONNECT", inside, "connect " + name + ":" + port},
		{"belay, SOCKS5", inside, "socks " + name + ":" + port},
		{"belay, captured", inside, "direct " + name + ":" + port},
	}
	compare := func(task string) []time.Duration {
		var contenders []func() time.Duration
		for _, way := range ways {
			contenders = append(contenders, func() time.Duration { return way.client.order(task, way.route) })
		}
		return measure.SideBySide(rounds, contenders...)
	}
	down, up, open := compare("download"), compare("upload"), compare("open")
	rate := func(d, direct time.Duration) string {
		return fmt.Sprintf("%.2f GB/s (%s)", volume/d.Seconds()/1e9, measure.Ratio(direct, d))
	}
	measure.Table("Network", "way", "download (of direct; target 0.5)", "upload", "added to a connection (target 0.4 ms)")
	for i, way := range ways {
		measure.Row(way.title, rate(down[i], down[0]), rate(up[i], up[0]), fmt.Sprintf("%.2f ms", (open[i]-open[0]).Seconds()*1000))
	}

	before := inside.resident()
	took := inside.order("hold", ways[2].route)
	measure.Table("Open connections", "tunnels, all answering", "time to open and use them", "belay's resident memory before", "with them open")
	measure.Row(fmt.Sprint(held), measure.Ms(took), before, inside.resident())
}

// serve starts the server and returns its port.
func serve() (port string) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	measure.Check(err)
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			go answer(conn)
		}
	}()
	_, port, _ = net.SplitHostPort(l.Addr().String())
	return port
}

func answer(conn net.Conn) {
	defer conn.Close()
	for task := make([]byte, 1); ; {
		if _, err := conn.Read(task); err != nil {
			return
		}
		switch task[0] {
		case download:
			send(conn)
		case upload:
			receive(conn)
		}
		_, _ = conn.Write(task)
	}
}

// startBridge chains two socats through a unix socket, which is how other sandboxes leave their namespace.
func startBridge(dir, port string) (address string, stop func()) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	measure.Check(err)
	measure.Check(l.Close())
	socket := filepath.Join(dir, "bridge")
	outer := exec.Command("socat", "UNIX-LISTEN:"+socket+",fork", "TCP:127.0.0.1:"+port)
	inner := exec.Command("socat", fmt.Sprintf("TCP-LISTEN:%d,bind=127.0.0.1,fork,reuseaddr", l.Addr().(*net.TCPAddr).Port), "UNIX:"+socket)
	measure.Check(outer.Start())
	measure.Check(inner.Start())
	time.Sleep(time.Second)
	return l.Addr().String(), func() {
		for _, cmd := range []*exec.Cmd{inner, outer} {
			_, _ = cmd.Process.Kill(), cmd.Wait()
		}
	}
}

// A client is this program, running serveOrders.
type client struct {
	cmd *exec.Cmd
	in  io.WriteCloser
	out *bufio.Reader
}

func startClient(dir, program string, args ...string) *client {
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	in, err := cmd.StdinPipe()
	measure.Check(err)
	out, err := cmd.StdoutPipe()
	measure.Check(err)
	measure.Check(cmd.Start())
	return &client{cmd, in, bufio.NewReader(out)}
}

func (c *client) order(task, route string) (took time.Duration) {
	fmt.Fprintln(c.in, task, route)
	_, err := fmt.Fscanln(c.out, &took)
	measure.Check(err)
	return took
}

func (c *client) resident() string {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", c.cmd.Process.Pid))
	measure.Check(err)
	_, rest, _ := strings.Cut(string(status), "VmRSS:")
	var kib int
	if _, err := fmt.Sscan(rest, &kib); err != nil {
		log.Panic(err)
	}
	return fmt.Sprintf("%d MiB", kib>>10)
}

func (c *client) stop() { _, _ = c.in.Close(), c.cmd.Wait() }
