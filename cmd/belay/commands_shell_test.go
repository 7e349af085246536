package main

import (
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/testenv"
)

const shellNoTouch = "commands:\n  gate: shell\n" + noTouch

func TestTheShellGateJudgesScriptsFromEverySource(t *testing.T) {
	g := newGated(t, "")
	g.program("file.sh", "#!/bin/sh\ntouch bad-file\n")
	g.program("stdin.txt", "if true; then\n env touch bad-stdin\nfi\n")
	ways := map[string]string{
		"bad-c":       `/bin/bash -c -l "eval 'touch bad-c'"`,
		"bad-file":    "./file.sh",
		"bad-stdin":   "sh <stdin.txt",
		"bad-heredoc": "bash <<EOF\ntouch bad-heredoc\nEOF",
		"bad-pipe":    `(printf 'touch '; sleep .05; printf 'bad-pipe\n') | sh`,
		"bad-subst":   "bash <(echo touch bad-subst)",
	}
	script := ""
	for _, way := range ways {
		script += way + "\necho $?\n"
	}
	for _, test := range [][2]string{{shellNoTouch, "126\n"}, {"commands: {gate: shell}", "0\n"}} {
		g.setPolicy(test[0])
		o := g.bash(script)
		for name := range ways {
			if refused := test[1] != "0\n"; g.has(name) == refused || strings.Contains(o.stderr, name+": it is bad") != refused {
				t.Errorf("%s under %q: %+v", name, test[0], o)
			}
		}
		if o.stdout != strings.Repeat(test[1], len(ways)) {
			t.Errorf("%+v", o)
		}
	}
	g.setPolicy(shellNoTouch)
	if o := g.bash("touch first; touch bad"); o.status != 126 || g.has("first") {
		t.Errorf("%+v", o)
	}
	if o := g.bash("touch first; )"); o.status != 126 || !strings.Contains(o.stderr, "cannot judge") {
		t.Errorf("%+v", o)
	}
}

func TestTheShellShimIsExact(t *testing.T) {
	g := newGated(t, shellNoTouch)
	g.program("all.sh", `
bash -c 'printf "<%s>" "$0" "$@"; ls /proc/self/fd' zero '' 'a b' $'\xff\n'
printf 'in\0put' | sh -c 'cat; exit 7' | od -c; echo "${PIPESTATUS[1]}"
printf 'read x\nhello\necho $x\nexec cat\nnot ( shell\n' | bash
printf 'echo no newline' | sh
sh -c 'kill -TERM $$'; echo $?
sh -c "sh -c 'bash -c \"echo deep\"'"
(exec -a other bash -c 'echo $0')
env -i A=1 /bin/bash -c 'echo $A $(ulimit -n)'
sh absent.sh; echo $?
coproc sh; for i in 1 2; do echo "echo turn $i" >&${COPROC[1]}; read -u ${COPROC[0]} line; echo $line; done
`)
	got := g.run("bash", "all.sh")
	g.setPolicy("commands: {gate: off}")
	if want := g.run("bash", "all.sh"); got.stdout != want.stdout || !strings.HasSuffix(got.stdout, "turn 2\n") {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
}

func TestUnderTheShellGateEachShellIsAStep(t *testing.T) {
	g := newGated(t, "commands: {gate: shell, agents: [robot]}")
	testenv.Need(t, "node")
	g.program("robot", `#!/usr/bin/env node
for (const name of "ab") require("child_process").execSync("touch " + name);`)
	g.run("./robot")
	g.wantFiles("directly", map[string]string{"a": "touch a", "b": "touch b"})
	g.run("node", "-e", `child_process.execSync("./robot")`)
	g.wantFiles("through a launcher", map[string]string{"a": "touch a", "b": "touch b"})
}

func TestWithoutAListenerRulesStopAndTheRestFallsBack(t *testing.T) {
	g := newGated(t, execNoTouch)
	probe := g.probe()
	held := func(script string) outcome {
		return runIn(t, g.dir, probe, append([]string{"hold", "belay"}, g.args("sh", "-c", script)...)...)
	}
	if o := held("touch good"); o.status != 125 || !strings.Contains(o.stderr, "commands.gate: shell") || g.has("good") {
		t.Errorf("%+v", o)
	}
	g.setPolicy(shellNoTouch)
	if o := held("touch bad"); o.status != 126 || g.has("bad") {
		t.Errorf("%+v", o)
	}
	g.setPolicy("")
	o := held("./probe ptrace; bash -c 'exit 3'; true")
	if o.stdout != "EPERM\n" || !strings.Contains(o.stderr, "shell shim") || g.titles(audit.Exec)["bash -c 'exit 3'"] != "exit 3" {
		t.Errorf("%+v", o)
	}
}
