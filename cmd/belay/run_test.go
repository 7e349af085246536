package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// inSandbox runs a script in a quiet sandbox on dir.
func inSandbox(t testing.TB, dir, script string, flags ...string) outcome {
	t.Helper()
	return runIn(t, dir, "belay", append(append([]string{"run", "-q"}, flags...), "--", "sh", "-c", script)...)
}

// policyFlag writes a policy outside the workspace, and returns the flag that names it.
func policyFlag(t testing.TB, yaml string) string {
	t.Helper()
	dir := testenv.Scratch(t)
	testenv.Write(t, dir, map[string]string{"policy.yaml": yaml})
	return "--policy=" + filepath.Join(dir, "policy.yaml")
}

// startUntilReady starts a program, and returns once it has printed a line.
func startUntilReady(t testing.TB, dir string, argv ...string) (*exec.Cmd, *bufio.Reader) {
	t.Helper()
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Dir = dir
	out, err := cmd.StdoutPipe()
	testenv.Must(t, err)
	testenv.Must(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	lines := bufio.NewReader(out)
	if _, err := lines.ReadString('\n'); err != nil {
		t.Fatalf("%q: %v", argv, err)
	}
	return cmd, lines
}

// processesNaming counts the host's processes that have word among their arguments.
func processesNaming(word string) (n int) {
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, file := range files {
		if data, _ := os.ReadFile(file); bytes.Contains(data, []byte(word)) {
			n++
		}
	}
	return n
}

// uniqueSleep returns a number of seconds that no other test sleeps for.
func uniqueSleep() string { return fmt.Sprintf("600.%d", rand.Uint32()) }

func TestStreamsPassExactlyAndSeparately(t *testing.T) {
	dir := testenv.Isolate(t)
	input := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(input)
	for _, flags := range [][]string{nil, {policyFlag(t, "limits: {output: 1GB}")}} {
		var stdout, stderr bytes.Buffer
		cmd := exec.Command("belay", append(append([]string{"run", "-q"}, flags...), "--", "sh", "-c", `cat; printf 'a\r\n\0' >&2`)...)
		cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr = dir, bytes.NewReader(input), &stdout, &stderr
		testenv.Must(t, cmd.Run())
		if !bytes.Equal(stdout.Bytes(), input) || stderr.String() != "a\r\n\x00" {
			t.Errorf("%v: %d bytes of stdout, stderr %q", flags, stdout.Len(), stderr.String())
		}
	}
}

// rg, for one, searches its stdin instead of the folder if that is a pipe.
func TestDevNullStaysADeviceThatCannotBeChanged(t *testing.T) {
	dir := testenv.Isolate(t)
	for _, isolation := range []string{"full", "minimal"} {
		mustRun(t, dir, "sh", "-c", `belay run -q --isolation $0 -- sh -ec 'test -c /dev/stdin; test -c /dev/stdout; echo; cat' </dev/null >/dev/null`, isolation)
	}
	if o := inSandbox(t, dir, "touch -c /dev/stdin"); !strings.Contains(o.stderr, "Read-only") {
		t.Errorf("it is the host's: %+v", o)
	}
}

func TestLostOutputIsAFailure(t *testing.T) {
	dir := testenv.Isolate(t)
	if o := runIn(t, dir, "sh", "-c", "belay run -q -- echo result >/dev/full"); o.status != statusFailed || !strings.Contains(o.stderr, "stdout: write") {
		t.Errorf("a full disk: %+v", o)
	}
	if o := runIn(t, dir, "sh", "-c", `belay run -q "$0" -- yes | head -1`, policyFlag(t, "limits: {output: 1GB}")); o.stderr != "" {
		t.Errorf("a reader that has had enough: %+v", o)
	}
}

func TestDetachedSandboxLetsGoOfInheritedDescriptors(t *testing.T) {
	dir := testenv.Isolate(t)
	testenv.Need(t, "flock")
	t.Cleanup(func() { _ = exec.Command("belay", "stop", "box").Run() })
	mustRun(t, dir, "flock", "lock", "belay", "run", "--detach", "--name", "box")
	mustRun(t, dir, "flock", "--nonblock", "lock", "belay", "exec", "box", "true")
}

func TestEmptyFlagDoesNotChooseTheDefault(t *testing.T) {
	dir := testenv.Isolate(t)
	for _, flag := range []string{"--policy", "-C", "--timeout", "--preset", "--isolation", "--name"} {
		if o := runIn(t, dir, "belay", "run", flag, "", "--", "true"); o.status != statusFailed || !strings.Contains(o.stderr, "empty value") {
			t.Errorf("%s: %+v", flag, o)
		}
	}
	if o := runIn(t, dir, "belay", "home", "reset", "--shared", ""); o.status != statusMisuse {
		t.Errorf("home reset: %+v", o)
	}
}

func TestSignalsReachTheCommand(t *testing.T) {
	dir := testenv.Isolate(t)
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP) // or tests that run under nohup would start belay with it ignored
	defer signal.Stop(hangups)
	for name, sig := range map[string]syscall.Signal{"TERM": syscall.SIGTERM, "HUP": syscall.SIGHUP, "USR1": syscall.SIGUSR1} {
		cmd, _ := startUntilReady(t, dir, "belay", "run", "-q", "--", "sh", "-c", "trap 'exit 42' "+name+"; echo ready; while :; do sleep 0.05; done")
		testenv.Must(t, cmd.Process.Signal(sig))
		if status := statusOf(cmd.Wait()); status != 42 {
			t.Errorf("%s: status %d", name, status)
		}
	}
}

func TestKillLeavesNothingBehind(t *testing.T) {
	dir := testenv.Isolate(t)
	for _, isolation := range []string{"full", "partial", "minimal"} {
		seconds := uniqueSleep()
		cmd, _ := startUntilReady(t, dir, "belay", "run", "-q", "--isolation", isolation, "--",
			"sh", "-c", `(setsid sleep "$0" &); echo ready; sleep "$0"`, seconds)
		testenv.Eventually(t, "both sleeps run", func() bool { return processesNaming("sleep\x00"+seconds) == 2 })
		testenv.Must(t, cmd.Process.Kill())
		testenv.Eventually(t, isolation+": the processes are gone", func() bool { return processesNaming(seconds) == 0 })
		_ = cmd.Wait()
	}
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	testenv.Must(t, err)
	if left, _ := os.ReadDir(dir); len(left) > 0 || bytes.Contains(mounts, []byte(dir)) {
		t.Errorf("left %v, mounts:\n%s", left, mounts)
	}
	if out := mustRun(t, dir, "belay", "ps", "--json"); out != "" {
		t.Errorf("stale records: %s", out)
	}
}

func TestBackgroundProcessesEndWithTheCommand(t *testing.T) {
	dir, seconds := testenv.Isolate(t), uniqueSleep()
	if o := inSandbox(t, dir, "setsid sleep "+seconds+" & sleep 0.1"); o.status != 0 || processesNaming(seconds) != 0 {
		t.Errorf("%+v", o)
	}
}

func TestInheritedDescriptorsAreClosed(t *testing.T) {
	dir := testenv.Isolate(t)
	const probe = `ls /proc/self/fd/`
	outside := mustRun(t, dir, "sh", "-c", "exec 7</ 9</etc/passwd; "+probe)
	inside := mustRun(t, dir, "sh", "-c", "exec 7</ 9</etc/passwd; belay run -q -- "+probe)
	if !strings.Contains(outside, "7") || inside != "0\n1\n2\n3\n" {
		t.Errorf("outside %q, inside %q", outside, inside)
	}
}

func TestFileAsAStreamCannotBeReopened(t *testing.T) {
	dir, host := testenv.Isolate(t), testenv.Scratch(t)
	testenv.Write(t, host, map[string]string{"input": "one\ntwo\n"})
	out := mustRun(t, dir, "sh", "-c", `{ belay run -q -- sh -c 'read -r first; echo $first'; cat; } <"$0"
		belay run -q -- sh -c 'echo changed >/proc/self/fd/0' <"$0"; cat "$0"`, host+"/input")
	if out != "one\ntwo\none\ntwo\n" {
		t.Errorf("got %q", out)
	}
	if o := runIn(t, dir, "sh", "-c", `belay run -- true <"$0"`, host); o.status != statusFailed {
		t.Errorf("a folder as stdin: %+v", o)
	}
}

func TestHostUnixSocketNeedsNaming(t *testing.T) {
	dir, host := testenv.Isolate(t), testenv.Scratch(t)
	testenv.Need(t, "socat")
	socket := host + "/s"
	startUntilReady(t, host, "sh", "-c", `echo; exec socat UNIX-LISTEN:"$0",fork SYSTEM:'echo pong'`, socket)
	testenv.Eventually(t, "the server listens", func() bool { return runIn(t, dir, "socat", "-u", "UNIX:"+socket, "-").status == 0 })
	connect := "socat -u UNIX:" + socket + " -"
	if o := inSandbox(t, dir, connect); o.status == 0 {
		t.Errorf("unnamed: %+v", o)
	}
	if o := inSandbox(t, dir, connect, policyFlag(t, "filesystem: {sockets: ["+socket+"]}")); o.stdout != "pong\n" {
		t.Errorf("named: %+v", o)
	}
}

func TestExecPassesSignalsAndDiesWithItsCaller(t *testing.T) {
	dir, seconds := testenv.Isolate(t), uniqueSleep()
	mustRun(t, dir, "belay", "run", "--detach", "--name", "box")
	t.Cleanup(func() { _ = exec.Command("belay", "stop", "box").Run() })
	cmd, rest := startUntilReady(t, dir, "belay", "exec", "box", "--", "sh", "-c", "trap 'echo bye; exit 9' TERM; echo ready; while :; do sleep 0.05; done")
	testenv.Must(t, cmd.Process.Signal(syscall.SIGTERM))
	out, _ := io.ReadAll(rest)
	if status := statusOf(cmd.Wait()); status != 9 || string(out) != "bye\n" {
		t.Errorf("status %d, %q", status, out)
	}
	cmd, _ = startUntilReady(t, dir, "belay", "exec", "box", "--", "sh", "-c", "echo ready; sleep "+seconds)
	testenv.Must(t, cmd.Process.Kill())
	testenv.Eventually(t, "the command is gone", func() bool { return processesNaming(seconds) == 0 })
}

func TestWorkspaceAndHomeUnderVarTmpKeepTheirPaths(t *testing.T) {
	t.Setenv("TMPDIR", "/var/tmp")
	dir := testenv.Isolate(t)
	if o := inSandbox(t, dir, "touch /var/tmp/file && pwd -P && cd && pwd -P"); o.stdout != dir+"\n"+os.Getenv("HOME")+"\n" {
		t.Errorf("%+v", o)
	}
}

func TestSandboxesCannotSeeOneAnother(t *testing.T) {
	dir, seconds := testenv.Isolate(t), uniqueSleep()
	testenv.Need(t, "socat")
	for _, name := range []string{"a", "b"} {
		mustRun(t, dir, "belay", "run", "--detach", "--name", name, policyFlag(t, "filesystem: {home: session}"))
		t.Cleanup(func() { _ = exec.Command("belay", "stop", name).Run() })
	}
	mustRun(t, dir, "belay", "exec", "a", "sh", "-c",
		"touch /tmp/mark ~/mark; (sleep "+seconds+" & socat TCP-LISTEN:7000,fork SYSTEM:'echo port' &) >/dev/null 2>&1")
	look := `ls /tmp/mark ~/mark; cat /proc/*/cmdline | grep -ao 'sleep.[6]00'; socat -u TCP:127.0.0.1:7000 -; true`
	testenv.Eventually(t, "a sees all four of its own", func() bool {
		return strings.Count(mustRun(t, dir, "belay", "exec", "a", "sh", "-c", look), "\n") == 4
	})
	if out := mustRun(t, dir, "belay", "exec", "b", "sh", "-c", look); out != "" {
		t.Errorf("b sees %q", out)
	}
}
