package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/testenv"
)

// A gated is a workspace with a policy beside it.
type gated struct {
	*testing.T
	dir, policy string
}

func newGated(t *testing.T, policy string) gated {
	g := gated{T: t, dir: testenv.Isolate(t)}
	g.policy = filepath.Join(g.dir, "../policy.yaml")
	g.setPolicy(policy)
	return g
}

func (g gated) setPolicy(policy string) {
	testenv.Must(g, os.WriteFile(g.policy, []byte(policy), 0o644))
}

func (g gated) program(name, content string) {
	testenv.Write(g, g.dir, map[string]string{name: content})
	testenv.Must(g, os.Chmod(filepath.Join(g.dir, name), 0o755))
}

// probe builds testdata/commands/probe.c in the workspace.
func (g gated) probe() string {
	source := filepath.Join(testenv.Repo(g), "cmd/belay/testdata/commands/probe.c")
	mustRun(g, g.dir, testenv.Need(g, "gcc"), "-pthread", "-o", "probe", source)
	return filepath.Join(g.dir, "probe")
}

// runs32 reports whether the probe can make 32-bit x86 calls on this machine.
func (g gated) runs32() bool {
	return runtime.GOARCH == "amd64" && runIn(g, g.dir, "sh", "-c", "./probe getpid32; true").stdout == "ok\n"
}

func (g gated) args(argv ...string) []string {
	return append([]string{"run", "-q", "--policy", g.policy, "--"}, argv...)
}

func (g gated) run(argv ...string) outcome {
	g.Helper()
	return runIn(g, g.dir, "belay", g.args(argv...)...)
}

func (g gated) bash(script string) outcome {
	g.Helper()
	return g.run("bash", "-c", script)
}

// start runs a script in the background, and returns the function that waits for its output.
func (g gated) start(script string) func() string {
	var out strings.Builder
	cmd := exec.CommandContext(g.Context(), "belay", g.args("bash", "-c", script)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = g.dir, &out, &out
	testenv.Must(g, cmd.Start())
	return func() string {
		_ = cmd.Wait()
		return out.String()
	}
}

func (g gated) has(name string) bool {
	_, err := os.Stat(filepath.Join(g.dir, name))
	return err == nil
}

// events returns the latest session's events of one kind.
func (g gated) events(kind audit.Kind) (events []audit.Event) {
	g.Helper()
	for line := range strings.Lines(mustRun(g, g.dir, "belay", "log", "--json")) {
		var e audit.Event
		testenv.Must(g, json.Unmarshal([]byte(line), &e))
		if len(events) > 0 && events[0].Session != e.Session {
			events = nil
		}
		if e.Kind == kind {
			events = append(events, e)
		}
	}
	return events
}

func (g gated) denials(kind audit.Kind) []audit.Event {
	return slices.DeleteFunc(g.events(kind), func(e audit.Event) bool { return e.Decision != audit.Deny })
}

// kernelFrom reports whether the kernel is at least this version.
func kernelFrom(major, minor int) bool {
	var name unix.Utsname
	_ = unix.Uname(&name)
	var have [2]int
	_ = json.Unmarshal([]byte("["+strings.Join(strings.FieldsFunc(string(name.Release[:]), func(r rune) bool { return r < '0' || r > '9' })[:2], ",")+"]"), &have)
	return slices.Compare(have[:], []int{major, minor}) >= 0
}

const (
	noTouch     = "  rules: [{command: touch, args: [bad*], decision: deny, reason: it is bad}]\n"
	execNoTouch = "commands:\n" + noTouch
	touchRefuse = "belay: refused to run "
)

func TestEveryWayOfStartingAProgramIsJudged(t *testing.T) {
	g := newGated(t, "")
	testenv.Need(t, "node")
	testenv.Need(t, "python3")
	g.probe()
	ways := map[string]string{
		"bad-shell":   "/bin/sh -c 'touch bad-shell'",
		"bad-env":     "env -i PATH=/nowhere:/usr/bin:/bin touch bad-env",
		"bad-xargs":   "echo bad-xargs | xargs touch",
		"bad-link":    "ln -sf $T link; ./link bad-link",
		"bad-tmplink": "ln -s $T /tmp/link; /tmp/link bad-tmplink",
		"bad-argv0":   "(exec -a ls touch bad-argv0)",
		"bad-proc":    "/proc/self/fd/7 bad-proc 7<$T",
		"bad-node":    `node -e 'child_process.spawnSync("touch", ["bad-node"])'`,
		"bad-python":  `python3 -c 'import subprocess; subprocess.run(["touch", "bad-python"])'`,
		"bad-fd":      "./probe fexecve $T bad-fd",
		"bad-thread":  "./probe thread $T bad-thread",
	}
	if g.runs32() {
		ways["bad-32"] = "./probe exec32 $T bad-32"
	}
	script := "T=$(command -v touch)\n"
	for _, way := range ways {
		script += way + "\n"
	}
	for _, policy := range []string{execNoTouch, ""} {
		g.setPolicy(policy)
		o := g.bash(script + "touch good")
		for name := range ways {
			if refused := policy != ""; g.has(name) == refused || strings.Contains(o.stderr, name+": it is bad") != refused {
				t.Errorf("%s under %q: made is %v\n%s", name, policy, g.has(name), o.stderr)
			}
		}
		if n := len(g.denials(audit.Exec)); !g.has("good") || policy != "" && n != len(ways) {
			t.Errorf("%d denials for %d ways: %+v", n, len(ways), o)
		}
	}
}

func TestEachPathSearchOfOneProcessIsRefusedOnce(t *testing.T) {
	g := newGated(t, execNoTouch)
	testenv.Need(t, "python3")
	g.program("a/touch", "#!/bin/sh\n")
	g.program("b/touch", "#!/bin/sh\n")
	g.run("python3", "-c", `
import os
for _ in range(2):
    try: os.execvpe("touch", ["touch", "bad"], {"PATH": "a:b"})
    except PermissionError: pass
`)
	refusals := 0
	for _, e := range g.denials(audit.Exec) {
		refusals += e.Times()
	}
	if refusals != 2 {
		t.Errorf("two searches were logged as %d refusals", refusals)
	}
}

func TestARefusedFirstCommandExitsWith126(t *testing.T) {
	g := newGated(t, execNoTouch)
	if o := g.run("touch", "bad"); o.status != 126 || strings.Count(o.stderr, "it is bad") != 1 || g.has("bad") {
		t.Errorf("%+v", o)
	}
	g.setPolicy("commands: {default: deny, rules: [{command: bash, decision: allow}]}")
	if o := g.bash("ls; echo $?; ./absent; echo $?"); o.stdout != "126\n127\n" || len(g.denials(audit.Exec)) != 1 {
		t.Errorf("%+v", o)
	}
}

func TestACommandThatIsNotFoundSaysSoInTheLog(t *testing.T) {
	g := newGated(t, "")
	g.run("absent")
	if e := g.events(audit.Exec); len(e) != 2 || e[1].Status == nil || *e[1].Status != 127 || e[1].Reason != "absent: command not found" {
		t.Errorf("%+v", e)
	}
}

func TestTheStepOfACommandThatNeverStartedPassesNoExec(t *testing.T) {
	g := newGated(t, execNoTouch)
	mustRun(t, g.dir, "belay", "run", "--policy", g.policy, "--detach", "--name", "far")
	t.Cleanup(func() { _ = exec.Command("belay", "stop", "far").Run() })
	runIn(t, g.dir, "belay", "exec", "far", "--", "touch", "bad")
	runIn(t, g.dir, "belay", "exec", "far", "--", "absent")
	testenv.Need(t, "python3")
	const script = `import os, resource
soft, hard = resource.getrlimit(10) # RLIMIT_LOCKS
for earlier in 1, 2:
    if os.fork() == 0:
        resource.setrlimit(10, (soft + earlier, hard))
        os.execv("/bin/touch", ["touch", "bad"])
    os.wait()`
	if o := runIn(t, g.dir, "belay", "exec", "far", "--", "python3", "-c", script); g.has("bad") || strings.Count(o.stderr, "PermissionError") != 2 {
		t.Errorf("%+v", o)
	}
}

func TestExecsAreLoggedWithFolderStatusAndDuration(t *testing.T) {
	g := newGated(t, "env: {set: {MY_TOKEN: hunter2hunter2}}")
	key := "ghp_" + strings.Repeat("aB3dE6gH9", 4)
	g.bash(`mkdir sub; cd sub; PATH=/no:/tmp/such:$PATH env sh -c 'exit 3'; sh -c 'kill -9 $$'; sleep 0.05
		/bin/true "x $MY_TOKEN" ` + key + `; exit 4`)
	got := map[string]audit.Event{}
	for _, e := range g.events(audit.Exec) {
		if _, twice := got[e.Target]; twice && e.Op == "run" {
			t.Errorf("logged twice: %s", e.Target)
		}
		if e.Op == "run" || e.Op == "end" {
			got[e.Target] = e
		}
		if strings.Contains(e.Target, "hunter2") || strings.Contains(e.Target, key) {
			t.Errorf("a secret in %s", e.Target)
		}
	}
	for target, status := range map[string]int{"env sh -c 'exit 3'": 3, "sh -c 'exit 3'": 3, "sh -c 'kill -9 $$'": 137, "sleep 0.05": 0} {
		e := got[target]
		if e.Dir != filepath.Join(g.dir, "sub") || e.Step == 0 || e.Milliseconds <= 0 ||
			e.Status == nil && kernelFrom(6, 15) || e.Status != nil && *e.Status != status {
			t.Errorf("%s: %+v", target, e)
		}
	}
	if len(got) != 7 {
		t.Errorf("%d programs: %+v", len(got), got)
	}
}

func TestAskHoldsOnlyThatCommand(t *testing.T) {
	g := newGated(t, "commands: {rules: [{command: touch, decision: ask}]}")
	wait := g.start("touch yes & p=$!; mkdir meanwhile; wait $p; env touch no; echo status $?")
	for _, answer := range []string{"approve", "reject"} {
		testenv.Eventually(t, "a question is pending", func() bool {
			return g.has("meanwhile") && g.has("yes") == (answer == "reject") && runIn(t, g.dir, "belay", answer).status == 0
		})
	}
	if out := wait(); !strings.Contains(out, "status 126") || !strings.Contains(out, touchRefuse+"touch no") || g.has("no") {
		t.Error(out)
	}
}

func TestAQuestionDiesWithItsProcess(t *testing.T) {
	g := newGated(t, "commands: {rules: [{command: touch, decision: ask}]}\napprovals: {timeout: 10m}")
	wait := g.start("touch x & until [ -e stop ]; do sleep .02; done; kill -9 $!; until [ -e end ]; do sleep .02; done")
	pending := func() bool { return runIn(t, g.dir, "belay", "approve", "--list", "--json").stdout != "" }
	testenv.Eventually(t, "it is asked", pending)
	g.program("stop", "")
	testenv.Eventually(t, "it is withdrawn", func() bool { return !pending() })
	g.program("end", "")
	wait()
}

func TestCommandRulesAreLive(t *testing.T) {
	g := newGated(t, "")
	wait := g.start("while touch bad; do sleep .02; done; echo stopped")
	testenv.Eventually(t, "it runs", func() bool { return g.has("bad") })
	g.setPolicy(execNoTouch)
	if out := wait(); !strings.Contains(out, "it is bad") || !strings.Contains(out, "stopped") {
		t.Error(out)
	}
}

func TestRefusalsAreExplainedOnceAndOnlyAFewTimes(t *testing.T) {
	g := newGated(t, execNoTouch)
	testenv.Write(t, g.dir, map[string]string{".env": "A=1\n"})
	lines := func(s string) int { return strings.Count(s, "belay: refused") }
	o := g.bash(`sh -c 'cat .env 2>/dev/null; cat .env; echo after >&2'; true`)
	if first, _, _ := strings.Cut(o.stderr, "\n"); lines(o.stderr) != 1 || !strings.HasPrefix(first, "belay: refused to read .env: ") || len(first) > 80 {
		t.Errorf("%+v", o)
	}
	if o := g.bash(`sh -c 'for i in 1 2 3 4 5 6 7 8 9; do touch bad$i; done'; touch bad1; true`); lines(o.stderr) != 6 {
		t.Errorf("%+v", o)
	}
	if o := g.bash(`touch $'bad\e[2J\nx'; true`); lines(o.stderr) != 1 || strings.Contains(o.stderr, "\x1b") {
		t.Errorf("%+v", o)
	}
	if o := g.bash(`touch bad 2>errors; cat .env 2>>errors; cat errors`); lines(o.stdout) != 2 || o.stderr != "" {
		t.Errorf("stderr in the workspace: %+v", o)
	}
	g.setPolicy(execNoTouch + "  explain: false\n")
	if o := g.bash(`touch bad; cat .env`); lines(o.stderr) != 0 || g.has("bad") {
		t.Errorf("%+v", o)
	}
}

func TestExplanationsSpareFullScreensAndFullPipes(t *testing.T) {
	g := newGated(t, execNoTouch)
	testenv.Need(t, "python3")
	g.program("streams.py", `
import os, pty, subprocess, tty
def refused(stderr):
    try: subprocess.run(["touch", "bad"], stderr=stderr)
    except PermissionError: return True
for raw in False, True:
    master, slave = pty.openpty()
    if raw: tty.setraw(slave)
    assert refused(slave)
    os.write(slave, b"END")
    seen = b""
    while b"END" not in seen: seen += os.read(master, 4096)
    print(b"it is bad" in seen)
r, w = os.pipe()
os.write(w, b"x" * 65536)
print(refused(w))
`)
	if o := g.run("python3", "streams.py"); o.stdout != "True\nFalse\nTrue\n" {
		t.Errorf("%+v", o)
	}
}
