package main

import (
	"bufio"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/testenv"
)

func TestNetworkCurlReachesOnlyAllowedHostsEveryWay(t *testing.T) {
	n := newNetRig(t, "curl")
	plain, secure := n.serve(describeRequest), n.serveTLS(describeRequest)
	n.policy(fmt.Sprintf("allowed: [{domain: example.com, ports: [%d, %d], private: true}]", plain, secure))
	for _, way := range []string{"", "--proxytunnel", `--proxy socks5h://$BELAY_SOCKS5`, `--proxy socks5://$BELAY_SOCKS5`, "--noproxy '*' -4", "--noproxy '*' -6"} {
		otherHost := "refused"
		if way == "" {
			otherHost = "HTTP/1.1 GET /" // a proxy replaces the header with the URL's host
		}
		n.expect(fmt.Sprintf(`c() { curl -fsS --cacert server.crt %s "$@" || echo refused; }
			c 'http://example.com:%d/a?q=hush'; c https://example.com:%d/b
			c http://other.example.com:%[2]d; c https://other.example.com:%[3]d; c -H 'Host: other.example.com' http://example.com:%[2]d
			c http://example.com:%[4]d`, way, plain, secure, n.serve(describeRequest)),
			"HTTP/1.1 GET /a?q=hush", "HTTP/2.0 GET /b", "refused", "refused", otherHost, "refused")
	}
	target := fmt.Sprint("example.com:", plain)
	if e := n.logged(audit.OpRequest, target, audit.Allow); e.Method != "GET" || e.Path != "/a" || *e.Status != 200 || e.Step == 0 {
		t.Errorf("%+v", e)
	}
	if e := n.logged("connect", target, audit.Allow); e.Sent == 0 || e.Received == 0 || e.Milliseconds == 0 || e.Step == 0 {
		t.Errorf("%+v", e)
	}
	n.logged("lookup", "other.example.com", audit.Deny)
	n.contains(n.sh("curl -si http://other.example.com"), "403", "X-Proxy-Error: blocked-by-allowlist", "belay allow other.example.com")
	// The server's loopback is not the sandbox's, and is not open through the proxy either.
	n.expect(fmt.Sprintf(`curl -s 127.0.0.1:%d; echo $?; curl -fs --noproxy '' 127.0.0.1:%[1]d; echo $?`, plain), "7", "22")
}

func TestNetworkTLSNameMustBeAllowed(t *testing.T) {
	n := newNetRig(t, "curl")
	port := n.serveTLS(describeRequest)
	script := fmt.Sprintf(`for way in '' example.com; do
		curl -sk --noproxy "$way" --connect-to ::example.com: https://other.example.com:%d || echo refused; done`, port)
	n.policy(fmt.Sprintf("allowed: [{domain: example.com, ports: [%d], private: true}]", port))
	n.expect(script, "refused", "refused")
	n.policy(fmt.Sprintf("allowed: [{domain: example.com, ports: [%d], private: true}, 'other.example.com:%[1]d']", port))
	n.expect(script, "HTTP/2.0 GET /", "HTTP/2.0 GET /")
}

// All of this runs in a network namespace of its own, where the server can have addresses that are not loopback.
func TestNetworkCaptureServesAnAllowedRange(t *testing.T) {
	n := newNetRig(t, "curl", "unshare", "ip", "socat")
	n.write("policy.yaml", `network: {allowed: [{cidr: 10.20.0.0/24}, {cidr: "fd20::/64"}]}`)
	n.write("inner.sh", `for host in 10.20.0.1 '[fd20::1]' 10.20.1.1 '[fd21::1]'; do
			socat -u "TCP:$host:8000" - | grep . || echo refused
		done
		echo datagram | socat -u - UDP:10.20.0.1:8000 2>/dev/null || echo no UDP`)
	got := mustRun(t, n.dir, "unshare", "--map-current-user", "--keep-caps", "--net", "sh", "-ec", `
		ip link set lo up
		for address in 10.20.0.1 10.20.1.1; do ip address add $address dev lo; done
		for address in fd20::1 fd21::1; do ip address add $address dev lo nodad; done
		socat TCP6-LISTEN:8000,fork,ipv6only=0 SYSTEM:'echo hello' >/dev/null 2>&1 &
		trap "kill $!" EXIT
		socat -u TCP:10.20.1.1:8000,retry=600,interval=0.1 -
		belay run -q --policy policy.yaml -- sh inner.sh`)
	if want := "hello\nhello\nhello\nrefused\nrefused\nno UDP\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	n.logged("connect", "10.20.1.1:8000", audit.Deny)
}

func TestNetworkRuntimesConnectAndTrustTheSessionsCA(t *testing.T) {
	for tool, run := range map[string]string{
		// Each is started once for all the URLs: starting is what takes the time.
		"curl": `sh -c 'for url; do curl -fsS $url || echo refused; done' sh`,
		"node": `node -e '(async () => { for (const url of process.argv.slice(1))
			process.stdout.write(await fetch(url).then(r => r.ok ? r.text() : "refused\n", () => "refused\n")) })()'`,
		"python3": "python3 get.py",
		"java":    "java -XX:TieredStopAtLevel=1 Get.java",
	} {
		t.Run(tool, func(t *testing.T) {
			n := newNetRig(t, tool)
			if tool == "java" {
				testenv.Long(t)
				testenv.Need(t, "javac")
			}
			n.write("Get.java", `class Get { public static void main(String[] urls) { for (String url : urls)
				try { java.net.URI.create(url).toURL().openStream().transferTo(System.out); }
				catch (java.io.IOException e) { System.out.println("refused"); } } }`)
			n.write("get.py", "import sys, urllib.request as u\nfor url in sys.argv[1:]:\n"+
				" try: print(u.urlopen(url).read().decode(), end='')\n except OSError: print('refused')\n")
			hello := func(w http.ResponseWriter, req *http.Request) { fmt.Fprintln(w, req.URL.Path) }
			plain, secure := n.serve(hello), n.serveTLS(hello)
			n.policy(fmt.Sprintf("allowed: [{domain: example.com, ports: [%d, %d], private: true, paths: ['/ok/**']}]", plain, secure))
			n.expect(fmt.Sprintf("%s http://example.com:%d/ok/a https://example.com:%d/ok/b https://example.com:%[3]d/no http://other.example.com:%[2]d/ok/a",
				run, plain, secure),
				"/ok/a", "/ok/b", "refused", "refused")
		})
	}
}

func TestNetworkGitOverSSH(t *testing.T) {
	n := newNetRig(t, "git", "ssh", "ssh-keygen")
	sshd, err := exec.LookPath("/usr/sbin/sshd")
	if err != nil {
		testenv.Lacks(t, "/usr/sbin/sshd")
	}
	me, err := user.Current()
	testenv.Must(t, err)
	remote := n.bareRepository()
	mustRun(t, n.outside, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "host")
	mustRun(t, n.dir, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "login")
	port := n.serveConn("127.0.0.1", func(conn *net.TCPConn) {
		args := []string{
			sshd, "-i", "-e", "-f", "/dev/null", "-h", n.outside + "/host", "-o", "StrictModes=no", "-o", "PermitUserRC=no",
			"-o", "AuthorizedKeysFile=" + n.dir + "/login.pub", "-o", "PasswordAuthentication=no", "-o", "SetEnv=HOME=" + n.outside,
		}
		if os.Getuid() == 0 { // as root it wants a folder in /run, and the machine's is not the test's to change
			args = append([]string{"unshare", "--mount", "sh", "-c", `mount -t tmpfs tmpfs /run && mkdir /run/sshd && exec "$@"`, "sh"}, args...)
		}
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Stdin, cmd.Stdout = conn, conn
		_ = cmd.Run()
	})
	n.policy(fmt.Sprintf("allowed: [{domain: example.com, ports: [%d], private: true}]", port))
	n.expect(fmt.Sprintf(`export GIT_SSH_COMMAND="ssh -i $PWD/login -o StrictHostKeyChecking=no -o BatchMode=yes"
		git clone -q ssh://%s@other.example.com:%d%s /tmp/no || echo refused
		git clone -q ssh://%[1]s@example.com:%[2]d%[3]s /tmp/yes && cd /tmp/yes &&
		git commit -q --allow-empty -m 'over ssh' && git push -q origin HEAD && echo pushed`, me.Username, port, remote), "refused", "pushed")
	n.contains(mustRun(t, remote, "git", "log", "--all"), "over ssh")
}

func TestNetworkPsql(t *testing.T) {
	testenv.Long(t)
	n := newNetRig(t, "psql")
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin")
	if len(found) == 0 {
		testenv.Lacks(t, "a PostgreSQL server in /usr/lib/postgresql")
	}
	data, port := testenv.Scratch(t), unusedPort(t)
	postgres := func(program string, args ...string) *exec.Cmd {
		cmd := exec.Command(filepath.Join(found[0], program), append(args, "-D", data)...)
		if cmd.Dir = "/"; os.Getuid() == 0 { // it refuses to run as root
			cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
			testenv.Must(t, os.Chown(data, 65534, 65534))
		}
		return cmd
	}
	if out, err := postgres("initdb", "--no-sync", "-U", "test", "-A", "trust", "--no-locale").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	server := postgres("postgres", "-h", "127.0.0.1", "-p", fmt.Sprint(port), "-k", "", "-F")
	testenv.Must(t, server.Start())
	defer func() { _, _ = server.Process.Signal(os.Interrupt), server.Wait() }()
	testenv.Eventually(t, "PostgreSQL is up", func() bool {
		return exec.Command(found[0]+"/pg_isready", "-h", "127.0.0.1", "-p", fmt.Sprint(port)).Run() == nil
	})
	script := fmt.Sprintf(`for host in example.com other.example.com localhost; do
		psql -At -h $host -p %d -U test -c 'select 6 * 7' postgres || echo refused; done`, port)
	n.policy(fmt.Sprintf("allowed: [{domain: example.com, ports: [%d], private: true}]", port))
	n.expect(script, "42", "refused", "refused")
	n.policy(fmt.Sprintf("host_ports: [%d]", port))
	n.expect(script, "refused", "refused", "42")
}

func TestNetworkGitOverHTTPSNeverSeesItsToken(t *testing.T) {
	n := newNetRig(t, "git", "curl")
	token := "ghp_" + rand.Text() // a constant would be in this program, which the sandbox can read
	t.Setenv("GITHUB_TOKEN", token)
	t.Setenv("COPY", "x"+token)
	remote := n.bareRepository()
	backend := &cgi.Handler{Path: testenv.Need(t, "git"), Args: []string{"http-backend"}, Env: []string{
		"GIT_PROJECT_ROOT=" + filepath.Dir(remote), "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=test",
	}}
	port := n.serveTLS(func(w http.ResponseWriter, req *http.Request) {
		if _, password, _ := req.BasicAuth(); password != token {
			w.Header().Set("WWW-Authenticate", `Basic realm="git"`)
			w.WriteHeader(http.StatusUnauthorized)
		} else if req.URL.Path == "/echo" {
			fmt.Fprintln(w, password)
		} else {
			backend.ServeHTTP(w, req)
		}
	})
	n.policy(fmt.Sprintf("allowed: [{domain: example.com, ports: [%d], private: true}]", port),
		"credentials: [{env: GITHUB_TOKEN, hosts: [example.com]}]", "env: {pass: [GITHUB_TOKEN, COPY]}")
	seen := n.sh(fmt.Sprintf(`set -e
		git clone -q https://me:$GITHUB_TOKEN@example.com:%d/remote.git /tmp/clone
		(cd /tmp/clone && git commit -q --allow-empty -m 'over https' && git push -q origin HEAD)
		[ "$(curl -fsS -u me:$GITHUB_TOKEN https://example.com:%[1]d/echo)" = $GITHUB_TOKEN ]
		cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline || true
		find /.belay /tmp /var/tmp "$HOME" . -type f ! -perm -100 -exec cat {} + || true`, port))
	n.contains(mustRun(t, remote, "git", "log", "--all"), "over https")
	n.contains(seen, "GITHUB_TOKEN=ghp_", "BEGIN CERTIFICATE")
	if strings.Contains(seen, token) || strings.Contains(seen, "PRIVATE KEY") {
		t.Error("the sandbox can see the token or a private key")
	}
	if o := runIn(t, n.dir, "grep", "-rlF", token, os.Getenv("HOME")); o.status != 1 {
		t.Errorf("the token is in belay's state: %+v", o)
	}
}

func TestNetworkStreamsPassAsTheyAre(t *testing.T) {
	n := newNetRig(t, "curl", "socat")
	handler := func(w http.ResponseWriter, req *http.Request) {
		size, _ := io.Copy(io.Discard, req.Body)
		fmt.Fprintln(w, size)
		if req.URL.Path == "/cut" {
			_ = http.NewResponseController(w).Flush()
			panic(http.ErrAbortHandler)
		}
	}
	plain, secure := n.serve(handler), n.serveTLS(handler)
	count := func(conn *net.TCPConn) {
		size, _ := io.Copy(io.Discard, conn) // it answers only after a half-close
		fmt.Fprintln(conn, size)
	}
	v4, v6 := n.serveConn("127.0.0.1", count), n.serveConn("::1", count)
	n.policy(fmt.Sprintf(`allowed: [{domain: example.com, ports: [%d, %d], private: true, methods: [GET, POST]},
		{domain: "*.example.com", ports: [%d, %d], private: true}]`, plain, secure, v4, v6))
	n.expect(fmt.Sprintf(`head -c 3000000 /dev/zero >/tmp/large
		for way in http://example.com:%d 'https://example.com:%d --http1.1' 'https://example.com:%[2]d --http2'; do
			set -- $way
			curl -sS $2 --data-binary @/tmp/large $1
			curl -s $2 -o /dev/null $1/cut || echo cut short
		done
		socat -t 60 - TCP:other.example.com:%d </tmp/large
		socat -t 60 - TCP6:six.example.com:%d </tmp/large`, plain, secure, v4, v6),
		"3000000", "cut short", "3000000", "cut short", "3000000", "cut short", "3000000", "3000000")
}

func TestNetworkWebSocket(t *testing.T) {
	n := newNetRig(t, "node")
	if runIn(t, n.dir, "node", "--experimental-websocket", "-e", "WebSocket").status != 0 {
		testenv.Lacks(t, "a Node with WebSocket")
	}
	plain, secure := n.serve(echoWebSocket), n.serveTLS(echoWebSocket)
	n.policy(fmt.Sprintf("allowed: [{domain: example.com, ports: [%d, %d], private: true, methods: [GET]}]", plain, secure))
	n.write("talk.js", `let left = 2
		for (const url of process.argv.slice(2)) {
			const socket = new WebSocket(url)
			socket.onopen = () => socket.send("hello")
			socket.onmessage = message => { console.log(message.data); --left || process.exit() }
		}`)
	n.expect(fmt.Sprintf("node --experimental-websocket talk.js ws://example.com:%d wss://example.com:%d", plain, secure), "hello", "hello")
}

func TestNetworkUpstreamProxy(t *testing.T) {
	n := newNetRig(t, "curl")
	secure, direct := n.serveTLS(describeRequest), n.serve(describeRequest)
	var tunnels atomic.Int32
	company := n.serveConn("127.0.0.1", func(conn *net.TCPConn) {
		req, err := http.ReadRequest(bufio.NewReader(conn))
		if err != nil || req.Header.Get("Proxy-Authorization") != "Basic "+base64.StdEncoding.EncodeToString([]byte("me:hush-hush")) {
			fmt.Fprint(conn, "HTTP/1.1 407 Who are you\r\n\r\n")
			return
		}
		server, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", secure))
		if err != nil {
			return
		}
		tunnels.Add(1)
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(server, conn); server.Close() }()
		_, _ = io.Copy(conn, server)
	})
	t.Setenv("HTTPS_PROXY", fmt.Sprint("http://me:hush-hush@127.0.0.1:", company))
	t.Setenv("NO_PROXY", "other.example.com")
	n.policy(fmt.Sprintf("allowed: [far.example.com, {domain: other.example.com, ports: [%d], private: true}]", direct))
	n.expect(fmt.Sprintf(`curl -sSk https://far.example.com/a; curl -sSk --noproxy '*' https://far.example.com/b
		curl -sS http://other.example.com:%d/c; curl -sk https://example.com || echo refused; env | grep -c hush-hush; true`, direct),
		"HTTP/2.0 GET /a", "HTTP/2.0 GET /b", "HTTP/1.1 GET /c", "refused", "0")
	if tunnels.Load() != 2 {
		t.Errorf("%d tunnels went through the company's proxy, want 2", tunnels.Load())
	}
}

func TestNetworkLogNeverHoldsACredential(t *testing.T) {
	n := newNetRig(t, "curl")
	t.Setenv("KEY", "plainlookingvalue")
	n.write("notes.txt", "plainlookingvalue")
	port := n.serve(describeRequest)
	n.policy(fmt.Sprintf("allowed: [{domain: example.com, ports: [%d], private: true}]", port), "credentials: [{env: KEY, hosts: [example.com]}]")
	n.expect(fmt.Sprintf("curl -sS example.com:%d/found/$(cat notes.txt)", port), "HTTP/1.1 GET /found/plainlookingvalue")
	if log := mustRun(t, n.dir, "belay", "log", "--json"); !strings.Contains(log, "/found/") || strings.Contains(log, "plainlookingvalue") {
		t.Error(log)
	}
}

func TestNetworkWithoutNamespacesGoesThroughTheProxy(t *testing.T) {
	n := newNetRig(t, "curl")
	port := n.serveTLS(describeRequest)
	n.policy(fmt.Sprintf("allowed: [{domain: example.com, ports: [%d], private: true, methods: [GET]}]", port))
	o := runIn(t, n.dir, "belay", n.runArgs("--isolation", "minimal", "--", "sh", "-c", fmt.Sprintf(`curl -sS https://example.com:%d
		curl -sk https://other.example.com:%[1]d || echo refused; curl -sk --noproxy '*' https://127.0.0.1:%[1]d || echo refused`, port))...)
	if o.status == 125 && strings.Contains(o.stderr, "Landlock") {
		t.Skip(o.stderr)
	}
	if o.stdout != "HTTP/2.0 GET /\nrefused\nrefused\n" {
		t.Errorf("%+v", o)
	}
}

func TestNetworkRate(t *testing.T) {
	n := newNetRig(t, "curl")
	port := n.serve(describeRequest)
	n.policy(fmt.Sprintf("rate: 2/h, allowed: [{domain: example.com, ports: [%d], private: true}]", port))
	n.expect(fmt.Sprintf(`for i in 1 2 3; do curl -s -o /dev/null -w '%%{http_code}\n' example.com:%d; done`, port), "200", "200", "429")
}

func TestNetworkLocalhostGoesBothWays(t *testing.T) {
	n := newNetRig(t, "curl", "socat")
	open, closed, published := n.serve(describeRequest), n.serve(describeRequest), unusedPort(t)
	n.policy(fmt.Sprintf("host_ports: [%d]", open))
	n.expect(fmt.Sprintf(`for url in 127.0.0.1:%d '[::1]:%[1]d' localhost:%d; do curl -s $url || echo refused; done`, open, closed),
		"HTTP/1.1 GET /", "HTTP/1.1 GET /", "refused")

	s := n.start("--publish", fmt.Sprint(published))
	s.ask(fmt.Sprintf("socat TCP-LISTEN:%d,bind=127.0.0.1,fork SYSTEM:'echo inside' & echo started", published))
	testenv.Eventually(t, "the port is published", func() bool { return greeting("127.0.0.1", published) == "inside\n" })
	if greeting("::1", published) != "inside\n" || greeting("127.0.0.2", published) != "" {
		t.Error("it should be on localhost's two addresses, and no other")
	}
	if o := runIn(t, n.dir, "belay", "run", "--publish", fmt.Sprint(published), "--", "true"); o.status != 125 || !strings.Contains(o.stderr, "publish another") {
		t.Errorf("a busy port: %+v", o)
	}
}

func TestNetworkLoginPortGoesToTheSessionThatListens(t *testing.T) {
	n := newNetRig(t, "socat")
	port := unusedPort(t)
	n.policy(fmt.Sprintf("login_ports: [%d]", port))
	first, second := n.start(), n.start()
	for i, s := range []*netSession{second, first} {
		listen := []string{"TCP-LISTEN:%d,bind=127.0.0.1", "TCP6-LISTEN:%d,bind=[::1]"}[i]
		s.ask(fmt.Sprintf("socat "+listen+",fork SYSTEM:'echo login %d' & echo started", port, i))
		testenv.Eventually(t, "the browser reaches the login", func() bool { return greeting("127.0.0.1", port) == fmt.Sprintln("login", i) })
		n.expect("echo another session starts", "another session starts")
		s.ask("kill $!; echo done")
	}
	testenv.Eventually(t, "the port is the host's again", func() bool {
		l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port))
		return err == nil && l.Close() == nil
	})
}

func TestNetworkAskWaitsForAPerson(t *testing.T) {
	n := newNetRig(t, "curl")
	port := n.serve(describeRequest)
	n.policy("mode: ask, allowed: [{cidr: 127.0.0.1/32}]")
	s := n.start()
	for _, c := range [][3]string{{"reject", "", "refused"}, {"approve", "--noproxy '*'", "HTTP/1.1 GET /"}} {
		s.send(fmt.Sprintf("curl -fs %s example.com:%d || echo refused", c[1], port))
		testenv.Eventually(t, "there is a question", func() bool {
			return strings.Contains(runIn(t, n.dir, "belay", "approve", "--list").stdout, "example.com")
		})
		mustRun(t, n.dir, "belay", c[0])
		n.contains(s.line(), c[2])
	}
}

func TestNetworkEditClosesAnOpenConnection(t *testing.T) {
	n := newNetRig(t, "socat", "curl")
	port := n.serveConn("127.0.0.1", func(conn *net.TCPConn) {
		fmt.Fprintln(conn, "open")
		_, _ = io.Copy(io.Discard, conn)
	})
	web := n.serve(describeRequest)
	n.policy(fmt.Sprintf("allowed: [{domain: example.com, ports: [%d], private: true}]", port))
	s := n.start()
	n.contains(s.ask(fmt.Sprintf("socat -u TCP:example.com:%d -; echo closed", port)), "open")
	n.policy(fmt.Sprintf("allowed: [{domain: other.example.com, ports: [%d], private: true}]", web))
	n.contains(s.line(), "closed")
	n.contains(s.ask(fmt.Sprintf("curl -sS other.example.com:%d 2>&1", web)), "HTTP/1.1 GET /")
}

func describeRequest(w http.ResponseWriter, req *http.Request) {
	fmt.Fprintln(w, req.Proto, req.Method, req.RequestURI)
}
