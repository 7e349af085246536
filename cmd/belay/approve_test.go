package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/creack/pty"
	"github.com/pquerna/otp/totp"

	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/internal/text"
)

// attended is a running sandbox whose shell takes commands from the test, which also plays the user.
type attended struct {
	t           *testing.T
	dir, output string
	stdin       io.Writer
	jobs        int
}

// attendedWorkspace makes a workspace with a trusted policy.
func attendedWorkspace(t *testing.T, policy string, files map[string]string) string {
	t.Helper()
	dir := testenv.Isolate(t)
	testenv.Write(t, dir, files)
	testenv.Write(t, dir, map[string]string{"belay.yaml": policy})
	mustRun(t, dir, "belay", "trust", "--yes")
	return dir
}

func attend(t *testing.T, dir string, flags ...string) *attended {
	t.Helper()
	s := &attended{t: t, dir: dir, output: filepath.Join(testenv.Scratch(t), "output")}
	out, err := os.OpenFile(s.output, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	testenv.Must(t, err)
	defer out.Close()
	cmd := exec.Command("belay", slices.Concat([]string{"run"}, flags, []string{"--", "sh"})...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, out, out
	stdin, err := cmd.StdinPipe()
	testenv.Must(t, err)
	testenv.Must(t, cmd.Start())
	t.Cleanup(func() {
		stdin.Close()
		defer time.AfterFunc(time.Minute, func() { _ = cmd.Process.Kill() }).Stop()
		if err := cmd.Wait(); err != nil || t.Failed() {
			t.Errorf("the session ended with %v, and said:\n%s", err, s.said())
		}
	})
	s.stdin = stdin
	s.start("echo up").gives("0 up")
	return s
}

func (s *attended) said() string {
	data, _ := os.ReadFile(s.output)
	return string(data)
}

// says waits until the session has printed words for the nth time.
func (s *attended) says(words string, n int) {
	s.t.Helper()
	testenv.Eventually(s.t, "the session says "+words, func() bool { return strings.Count(s.said(), words) >= n })
}

func (s *attended) saysSince(offset int, words string) {
	s.t.Helper()
	testenv.Eventually(s.t, "the session says "+words, func() bool { return strings.Contains(s.said()[offset:], words) })
}

// attendedJob is a command in the background of the sandbox's shell.
type attendedJob struct {
	*attended
	mark string
}

func (s *attended) start(command string) attendedJob {
	s.jobs++
	job := attendedJob{s, fmt.Sprintf("#%d: ", s.jobs)}
	fmt.Fprintf(s.stdin, "{ out=$(exec 2>&1; %s); status=$?; set -f; echo '%s'$status $out; } &\n", command, job.mark)
	return job
}

// gives waits for the job's end, and matches its status and output, which are joined by spaces.
func (j attendedJob) gives(pattern string) {
	j.t.Helper()
	j.says(j.mark, 1)
	_, got, _ := strings.Cut(j.said(), j.mark)
	if got, _, _ = strings.Cut(got, "\n"); !regexp.MustCompile("^" + pattern).MatchString(got) {
		j.t.Fatalf("got %q, want %q", got, pattern)
	}
}

// asks waits for a question that this many operations share, and returns its id.
func (s *attended) asks(what string, waiting int) (id string) {
	s.t.Helper()
	testenv.Eventually(s.t, "belay asks to "+what, func() bool {
		for line := range strings.Lines(mustRun(s.t, s.dir, "belay", "approve", "--list", "--json")) {
			var r struct {
				ID, Op, Target string
				Waiting        int
			}
			if testenv.Must(s.t, json.Unmarshal([]byte(line), &r)); r.Op+" "+r.Target == what && r.Waiting == waiting {
				id = r.ID
			}
		}
		return id != ""
	})
	return id
}

// user runs belay on the host, and checks its status and output.
func (s *attended) user(status int, want string, args ...string) {
	s.t.Helper()
	if o := runIn(s.t, s.dir, "belay", args...); o.status != status || !strings.Contains(o.stdout+o.stderr, want) {
		s.t.Fatalf("belay %q: want status %d and %q, got %+v", args, status, want, o)
	}
}

// attendedServer serves "hello", or a stream without end under /stream. It returns its port, and the start of
// a network section in which a.test and b.test lead to it, but are not allowed.
func attendedServer(t *testing.T) (port int, network string) {
	t.Helper()
	testenv.Need(t, "curl")
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if fmt.Fprintln(w, "hello"); r.URL.Path == "/stream" {
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		}
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().(*net.TCPAddr).Port, "network:\n  dns: {hosts: {a.test: 127.0.0.1, b.test: 127.0.0.1}}\n  allowed:\n  - cidr: 127.0.0.1\n"
}

const askToWrite = "filesystem: {rules: [{pattern: '*.mod', permissions: [read], ask: [write, create, delete], reason: it is reviewed}]}\n"

func TestAQuestionHoldsOnlyItsOperation(t *testing.T) {
	port, network := attendedServer(t)
	host := fmt.Sprint("a.test:", port)
	s := attend(t, attendedWorkspace(t, askToWrite+network+"  mode: ask\ncommands: {rules: [{command: uname, decision: ask}]}",
		map[string]string{"go.mod": "old\n"}))
	file, command, fetch := s.start("echo new >> go.mod"), s.start("uname -s"), s.start("curl -sS "+host)
	ids := []string{s.asks("write go.mod", 1), s.asks("run uname -s", 1), s.asks("connect "+host, 1)}
	// Last, because the kernel locks a folder for a create, and a first lookup of go.mod would wait behind it.
	made := s.start("echo x > new.mod")
	s.asks("create new.mod", 1)
	s.says("belay approve "+ids[0], 1)
	s.start("cat go.mod && mkdir /tmp/d && ls -d /tmp/d").gives("0 old /tmp/d$")
	s.user(0, "it is reviewed", "approve", "--list")
	s.user(2, "4 requests are waiting", "approve")

	s.user(0, "Allowed once: write go.mod", "approve", ids[0])
	file.gives("0$")
	s.user(1, "is not waiting", "approve", ids[0])
	s.user(0, "Allowed once", "approve", ids[1])
	command.gives("0 Linux$")
	s.user(0, "Allowed once", "approve", ids[2])
	fetch.gives("0 hello$")
	s.user(0, "Rejected once: create new.mod", "reject")
	made.gives("[12] .*Permission denied")
	s.start("cat *.mod; echo free > other").gives("0 old new$")
	s.user(1, "no request is waiting", "reject")
	testenv.Eventually(t, "the log tells of it", func() bool {
		log := mustRun(t, s.dir, "belay", "log")
		return regexp.MustCompile(`asked +write go.mod.*: the user said yes`).MatchString(log) && strings.Contains(log, "create new.mod: it is reviewed; the user said no")
	})
}

func TestAnAnswerHoldsOnceForTheSessionOrAlways(t *testing.T) {
	port, network := attendedServer(t)
	host := fmt.Sprint("a.test:", port)
	dir := attendedWorkspace(t, askToWrite+network+"  mode: ask\ncommands: {rules: [{command: uname, decision: ask}]}",
		map[string]string{"[g]o.mod": "", "go.mod": ""})
	s, other := attend(t, dir), attend(t, dir)
	for _, c := range []struct{ what, command, refused, unlike, unlikeWhat string }{
		{"write [g]o.mod", "echo x >> '[g]o.mod'", "[12] ", "echo x >> go.mod", "write go.mod"},
		{"run uname -s", "uname -s", "126 ", "uname -s -r", "run uname -s -r"},
		{"connect " + host, "curl -fsS " + host, "22 ", fmt.Sprint("curl -fsS b.test:", port), fmt.Sprint("connect b.test:", port)},
	} {
		first, second := s.start(c.command), s.start(c.command)
		s.user(0, "Allowed once", "approve", s.asks(c.what, 2))
		first.gives("0")
		second.gives("0")

		job := s.start(c.command)
		s.user(0, "for this session", "approve", "--for-session", s.asks(c.what, 1))
		job.gives("0")
		s.start(c.command).gives("0")

		job = other.start(c.command)
		s.user(0, "Allowed always", "approve", "--always", s.asks(c.what, 1))
		job.gives("0")
		mustRun(t, dir, "belay", "run", "--no-ask", "--", "sh", "-c", c.command)
		s.user(0, strings.Fields(c.what)[1], "allow", "--list")
		job = other.start(c.unlike)
		s.user(0, "Rejected", "reject", s.asks(c.unlikeWhat, 1))
		job.gives(c.refused)

		s.user(0, "Removed", append([]string{"allow", "--remove", "--"}, strings.Fields(c.what)...)...)
		job = other.start(c.command)
		s.user(0, "Rejected for this session", "reject", "--for-session", s.asks(c.what, 1))
		job.gives(c.refused)
		other.start(c.command).gives(c.refused)
	}
}

func TestAlwaysCoversARenameAndAFolder(t *testing.T) {
	dir := attendedWorkspace(t, askToWrite, map[string]string{"go.mod": "old\n"})
	s := attend(t, dir)
	for what, command := range map[string]string{"write go.mod": "sed -i s/o/x/ go.mod", "create d.mod": "mkdir d.mod"} {
		job := s.start(command)
		s.user(0, "Allowed always", "approve", "--always", s.asks(what, 1))
		job.gives("0$")
		_ = os.Remove(filepath.Join(dir, "d.mod"))
		s.start(command).gives("0$")
	}
}

func TestAQuestionGoesWithItsProgram(t *testing.T) {
	s := attend(t, attendedWorkspace(t, askToWrite+"commands: {rules: [{command: uname, decision: ask}]}", map[string]string{"go.mod": ""}))
	for what, command := range map[string]string{"write go.mod": "touch go.mod", "run uname": "uname"} {
		job := s.start(command + " & echo $! > /tmp/pid; wait $!")
		s.asks(what, 1)
		s.start("kill $(cat /tmp/pid)").gives("0")
		job.gives("143")
		testenv.Eventually(t, what+" is withdrawn", func() bool { return mustRun(t, s.dir, "belay", "approve", "--list") == "" })
	}
}

func TestADetachedSandboxAsksAndCanBeStoppedWhileItWaits(t *testing.T) {
	s := &attended{t: t, dir: attendedWorkspace(t, askToWrite, map[string]string{"go.mod": ""})}
	mustRun(t, s.dir, "belay", "run", "--detach", "--name", "far")
	t.Cleanup(func() { _ = exec.Command("belay", "stop", "far").Run() })
	for _, answer := range [][]string{{"approve"}, {"stop", "far"}} {
		cmd := exec.Command("belay", "exec", "far", "--", "sh", "-c", "echo x >> go.mod")
		testenv.Must(t, cmd.Start())
		s.asks("write go.mod", 1)
		s.user(0, "", answer...)
		if err := cmd.Wait(); (err == nil) != (answer[0] == "approve") {
			t.Errorf("after %s: %v", answer, err)
		}
	}
	if data, _ := os.ReadFile(filepath.Join(s.dir, "go.mod")); string(data) != "x\n" {
		t.Errorf("go.mod holds %q", data)
	}
}

func TestUnattendedRunsGetANo(t *testing.T) {
	dir := attendedWorkspace(t, askToWrite+"approvals: {timeout: 50ms}", map[string]string{"go.mod": ""})
	for _, c := range []struct {
		flags, script string
		status        int
		want          string
	}{
		{"", "echo x > go.mod; exit 0", 0, "nobody answered within 50ms"},
		{"--no-ask", "echo x > go.mod; exit 0", 0, "--no-ask"},
		{"--no-ask --fail-on-deny", "echo x > go.mod; exit 0", 1, "--no-ask"},
		{"--no-ask --fail-on-deny", "echo x > go.mod; exit 7", 7, "--no-ask"},
		{"--no-ask --fail-on-deny", "echo x > free", 0, ""},
	} {
		o := runIn(t, dir, "belay", slices.Concat([]string{"run"}, strings.Fields(c.flags), []string{"--", "sh", "-c", c.script})...)
		if data, _ := os.ReadFile(filepath.Join(dir, "go.mod")); o.status != c.status || !strings.Contains(o.stderr, c.want) || len(data) > 0 {
			t.Errorf("%+v: got %+v, and go.mod holds %q", c, o, data)
		}
	}
}

func TestAnAnnouncedQuestionShowsNoSecret(t *testing.T) {
	dir := attendedWorkspace(t, "commands: {default: ask}\napprovals: {timeout: 1m}", nil)
	cmd := exec.Command("belay", "run", "--", "true", "--token=swordfish")
	cmd.Dir = dir
	stderr, err := cmd.StderrPipe()
	testenv.Must(t, err)
	testenv.Must(t, cmd.Start())
	line, _ := bufio.NewReader(stderr).ReadString('\n')
	mustRun(t, dir, "belay", "reject")
	if status := statusOf(cmd.Wait()); status != 126 || !strings.Contains(line, "run true --token=[secret] (") {
		t.Errorf("status %d after %q", status, line)
	}
}

func TestListingsInJSONHoldNoControlCharacters(t *testing.T) {
	const name = "a\u009b2J\u202e.mod"
	s := attend(t, attendedWorkspace(t, askToWrite, map[string]string{name: ""}))
	job := s.start("echo x | tee *.mod")
	id := s.asks("write "+name, 1)
	s.user(0, `"a\u009b2J\u202e.mod"`, "approve", "--list", "--json")
	s.user(0, "Allowed", "approve", id)
	job.gives("0")
	s.user(0, `"a\u009b2J\u202e.mod"`, "diff", "--stat", "--json")
}

func TestAQuestionNotifiesTheTerminalAndTheDesktop(t *testing.T) {
	dir := attendedWorkspace(t, askToWrite, map[string]string{"go.mod": ""})
	bin := testenv.Scratch(t)
	testenv.Must(t, os.WriteFile(filepath.Join(bin, "notify-send"), []byte("#!/bin/sh\necho \"$@\" > "+bin+"/shown\n"), 0o755))
	for script, fullScreen := range map[string]bool{"touch go.mod": false, "stty raw; touch go.mod": true} {
		cmd := exec.Command("belay", "run", "--", "sh", "-c", script)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "PATH="+bin+":"+os.Getenv("PATH"), "WAYLAND_DISPLAY=none", "TERM=xterm", "VTE_VERSION=")
		terminal, err := pty.Start(cmd)
		testenv.Must(t, err)
		defer terminal.Close()
		testenv.Eventually(t, "the desktop is told", func() bool {
			shown, _ := os.ReadFile(filepath.Join(bin, "shown"))
			return strings.Contains(string(shown), "write go.mod (belay approve ")
		})
		testenv.Must(t, os.Remove(filepath.Join(bin, "shown")))
		mustRun(t, dir, "belay", "approve")
		shown, _ := io.ReadAll(terminal) // ends with EIO
		if err := cmd.Wait(); err != nil || !regexp.MustCompile("\x1b]9;belay needs an answer: write go.mod .*\a").Match(shown) ||
			strings.Contains(string(shown), "waiting for your answer") == fullScreen {
			t.Errorf("%v; the terminal got %q", err, shown)
		}
	}
}

func TestAllowTakesEffectAtOnceAndCanBeRemoved(t *testing.T) {
	port, network := attendedServer(t)
	host := fmt.Sprint("a.test:", port)
	s := attend(t, attendedWorkspace(t, network+"  blocked: [b.test]", nil))
	s.start("curl -fsS " + host).gives("22 ")
	s.user(0, "Allowed", "allow", "http://A.test:"+fmt.Sprint(port)+"/")
	s.start("curl -fsS " + host).gives("0 hello")
	s.user(0, "a.test", "policy", "show")
	s.user(0, `"target":"`+host+`"`, "allow", "--list", "--json")
	s.user(1, "", "-C", testenv.Scratch(t), "policy", "explain", "connect", host)
	s.user(0, "Removed", "allow", "--remove", host)
	s.start("curl -fsS " + host).gives("22 ")
	s.user(1, "is not saved", "allow", "--remove", host)
	s.user(1, "blocked", "allow", "b.test")
	s.user(1, "host_ports", "allow", "localhost:3000")
	s.user(2, `belay: "a b" is not a host`, "allow", "a b")
	s.user(0, "nothing is saved", "allow", "--list")
}

// enrolThroughCLI does what a person with a phone would, and returns the code after the one that it used.
func enrolThroughCLI(t *testing.T) string {
	t.Helper()
	cmd := exec.Command("belay", "approve", "--enroll")
	terminal, err := pty.Start(cmd)
	testenv.Must(t, err)
	defer terminal.Close()
	var shown []byte
	for buffer := make([]byte, 4096); !strings.Contains(string(shown), "shows now: "); {
		n, err := terminal.Read(buffer)
		testenv.Must(t, err)
		shown = append(shown, buffer[:n]...)
	}
	secret, now := regexp.MustCompile(`key (\w+)`).FindSubmatch(shown)[1], time.Now()
	code, _ := totp.GenerateCode(string(secret), now)
	fmt.Fprintln(terminal, code)
	testenv.Must(t, cmd.Wait())
	code, _ = totp.GenerateCode(string(secret), now.Add(30*time.Second))
	return code
}

func TestEachYesNeedsAFreshCode(t *testing.T) {
	s := attend(t, attendedWorkspace(t, askToWrite+"approvals: {second_factor: totp}", map[string]string{"go.mod": ""}))
	job := s.start("tee -a go.mod")
	id := s.asks("write go.mod", 1)
	s.user(1, "--enroll", "approve", id)
	code := enrolThroughCLI(t)
	s.user(1, "already enrolled", "approve", "--enroll")
	s.user(1, "--code", "approve", id)
	s.user(1, "--code", "allow", "a.test")
	s.user(1, "is wrong", "approve", id, "--code", "12345")
	s.user(0, "Allowed once", "approve", id, "--code", code)
	job.gives("0")

	// The session keeps the factor that it started with.
	testenv.Write(t, s.dir, map[string]string{"belay.yaml": askToWrite})
	s.says("approvals.second_factor", 1)
	job = s.start("tee -a go.mod")
	s.user(1, "has been used", "approve", s.asks("write go.mod", 1), "--code", code)
	s.user(1, "has been used", "allow", "a.test", "--code", code)
	s.user(0, "Rejected", "reject")
	job.gives("1 ")
}

func TestNothingInsideCanAnswer(t *testing.T) {
	port, network := attendedServer(t)
	dir := attendedWorkspace(t, "", map[string]string{"go.mod": ""})
	address, pagePort := startPage(t, dir)
	testenv.Write(t, dir, map[string]string{"belay.yaml": askToWrite + network +
		fmt.Sprintf("  - {domain: a.test, ports: [%d, %s]}\n  host_ports: [%[1]d, %[2]s]", port, pagePort)})
	mustRun(t, dir, "belay", "trust", "--yes")
	program, err := os.ReadFile("/proc/self/exe")
	testenv.Must(t, err)
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "belay"), program, 0o755))
	s := attend(t, dir)
	job := s.start("tee -a go.mod")
	id := s.asks("write go.mod", 1)

	stateDir, err := state.Dir()
	testenv.Must(t, err)
	findSockets := "ls " + text.Quote(stateDir) + "/running/*.sock"
	mustRun(t, dir, "sh", "-c", findSockets)
	s.start("env -u BELAY_SESSION ./belay approve " + id).gives("1 .*is not waiting")
	s.start(findSockets).gives("2 .*No such file")
	mustRun(t, dir, "curl", "-fsS", address+"state")
	for _, host := range []string{"localhost", "a.test"} {
		s.start(fmt.Sprintf("curl -fsS %s:%d", host, port)).gives("0 hello")
		s.start(fmt.Sprintf("curl -fsS --connect-to ::%s: --noproxy '*' %sstate", host, address)).gives("[1-9]")
	}
	s.start("curl -sS a.test:" + pagePort).gives("0 .*approval page")
	s.user(0, "Rejected", "reject", id)
	job.gives("1 ")
}
