package main

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/testenv"
)

// titles maps each target of one kind to the command of its step, or to "agent" for the agent's own.
func (g gated) titles(kind audit.Kind) map[string]string {
	g.Helper()
	steps, titles := map[uint64]string{}, map[string]string{}
	for _, e := range g.events(audit.Exec) {
		switch e.Op {
		case "step":
			steps[e.Step] = e.Args[len(e.Args)-1]
		case "agent":
			steps[e.Step] = "agent"
		}
	}
	for _, e := range g.events(kind) {
		titles[e.Target] = steps[e.Step]
	}
	return titles
}

func (g gated) wantFiles(how string, want map[string]string) {
	g.Helper()
	if got := g.titles(audit.File); !maps.Equal(got, want) {
		g.Errorf("%s:\n got %q\nwant %q", how, got, want)
	}
	for name := range want {
		mustRun(g, g.dir, "rm", "-r", name)
	}
}

const scriptedAgent = `#!/usr/bin/env node
const {spawnSync} = require("child_process"), fs = require("fs");
if (process.env.RELAUNCH) {
  const env = {...process.env, RELAUNCH: ""};
  process.exit(spawnSync(process.execPath, ["--max-old-space-size=200", ...process.argv.slice(1)], {env, stdio: "inherit"}).status);
}
spawnSync("bash", ["-c", "touch a; sh -c 'touch b'"]);
fs.writeFileSync("own", "");
spawnSync("touch", ["c"]);
`

func TestEachCommandOfAnAgentIsAStepHoweverItStarts(t *testing.T) {
	g := newGated(t, "")
	testenv.Need(t, "npx")
	g.program("node_modules/robot/cli.js", scriptedAgent)
	g.program("node_modules/robot/package.json", `{"name": "robot", "version": "1.0.0", "bin": {"robot": "cli.js"}}`)
	g.program("node_modules/.bin/keep", "")
	g.program("package.json", "{}")
	g.program("wrapper/robot", "#!/bin/sh\nnode_modules/.bin/robot\nexit\n")
	mustRun(t, g.dir, "ln", "-s", "../robot/cli.js", "node_modules/.bin/robot")
	const robot, named = "node_modules/.bin/robot", "commands: {agents: [robot]}"
	for _, start := range []struct {
		policy string
		argv   []string
	}{
		{"", []string{robot}},
		{"", []string{"env", "RELAUNCH=1", "node", robot}},
		{named, []string{"npx", "--offline", "robot"}},
		{named, []string{"bash", "-c", "ls; RELAUNCH=1 " + robot + "; ls"}},
		{named, []string{"sh", "-c", "sh -c 'node " + robot + "; true'"}},
		{named, []string{"wrapper/robot"}},
	} {
		g.setPolicy(start.policy)
		if o := g.run(start.argv...); o.status != 0 {
			t.Fatalf("%q: %+v", start.argv, o)
		}
		const first = "touch a; sh -c 'touch b'"
		g.wantFiles(strings.Join(start.argv, " "), map[string]string{"a": first, "b": first, "own": "agent", "c": "c"})
	}
}

func TestAnAgentsHelperIsOneStep(t *testing.T) {
	g := newGated(t, "commands: {agents: [robot]}")
	mustRun(t, g.dir, "cp", testenv.Need(t, "bash"), "robot")
	const helper = "touch a; ./robot -c 'touch b; true'; true"
	g.run("./robot", "-c", `(exec -a helper ./robot -c "`+helper+`"); touch c; true`)
	g.wantFiles("helper", map[string]string{"a": helper, "b": helper, "c": "c"})
}

func TestAShellsCommandsAreSteps(t *testing.T) {
	g := newGated(t, "")
	const last = "touch b; touch c"
	g.bash("touch a; echo >own; sh -c '" + last + "'")
	g.wantFiles("bash -c", map[string]string{"a": "a", "own": "agent", "b": last, "c": last})

	if kernelFrom(6, 11) {
		g.bash("/bin/echo text >out; true")
		g.wantFiles("a redirection", map[string]string{"out": "text"})
	}

	runIn(t, g.dir, "sh", append([]string{"-c", `printf 'touch a\ntouch b\n' | belay "$@"`, "sh"}, g.args("bash", "--norc", "-i")...)...)
	g.wantFiles("interactive", map[string]string{"a": "a", "b": "b"})
}

func TestOverlappingAndOrphanedCommandsKeepTheirSteps(t *testing.T) {
	g := newGated(t, "")
	const (
		first  = "(until [ -e b ]; do sleep .01; done; setsid touch late) &"
		second = "touch b; until [ -e late ]; do sleep .01; done; touch c"
	)
	g.bash("sh -c '" + first + "'; sh -c '" + second + "'; true")
	g.wantFiles("overlap", map[string]string{"late": first, "b": second, "c": second})
}

func TestWithTheGateOffASessionIsOneStep(t *testing.T) {
	g := newGated(t, "commands: {gate: off}")
	testenv.Write(t, g.dir, map[string]string{".env": "A=1\n"})
	const script = "touch a; sh -c 'echo >b'; true"
	g.bash(script)
	g.wantFiles("off", map[string]string{"a": script, "b": script})
	if o := g.bash("cat .env 2>/dev/null; true"); !strings.Contains(o.stderr, "belay: refused to read .env") {
		t.Errorf("%+v", o)
	}
}

func TestConnectionsCarryTheirStepAndAreExplained(t *testing.T) {
	g := newGated(t, "")
	testenv.Need(t, "curl")
	o := g.bash(`curl -s http://one.test/ >/dev/null & curl -s -x socks5h://127.0.0.1:1080 http://two.test/; wait; getent ahosts three.test; true`)
	got := g.titles(audit.Net)
	maps.Copy(got, g.titles(audit.DNS))
	for _, host := range []string{"one.test", "two.test", "three.test"} {
		if !slices.ContainsFunc(slices.Collect(maps.Keys(got)), func(target string) bool {
			return strings.HasPrefix(target, host) && strings.Contains(got[target], host)
		}) || !strings.Contains(o.stderr, host) {
			t.Errorf("%s: %q\n%s", host, got, o.stderr)
		}
	}
}

func TestACommandOfBelayExecIsOneStep(t *testing.T) {
	g := newGated(t, execNoTouch)
	mustRun(t, g.dir, "belay", "run", "--detach", "--name", "box", "--policy", g.policy)
	defer runIn(t, g.dir, "belay", "stop", "box")
	const script = "touch a; touch b"
	mustRun(t, g.dir, "belay", "exec", "box", "--", "sh", "-c", script)
	mustRun(t, g.dir, "belay", "exec", "box", "--", "touch", "c")
	if o := runIn(t, g.dir, "belay", "exec", "box", "--", "touch", "bad"); o.status != 126 {
		t.Errorf("%+v", o)
	}
	mustRun(t, g.dir, "belay", "stop", "box")
	g.wantFiles("exec", map[string]string{"a": script, "b": script, "c": "c"})
}

func TestRulesAndStepsHoldWithLessIsolation(t *testing.T) {
	g := newGated(t, execNoTouch)
	testenv.Need(t, "curl")
	if jail.Landlock() == 0 {
		t.Skip("needs Landlock")
	}
	for _, level := range []string{"partial", "minimal"} {
		args := slices.Insert(g.args("bash", "-c", "touch bad 2>errors; cat errors; curl -so /dev/null http://one.test/; true"), 1, "--isolation", level)
		o := runIn(t, g.dir, "belay", args...)
		if g.has("bad") || !strings.Contains(o.stdout, "it is bad") || !strings.Contains(o.stderr, "one.test") ||
			g.titles(audit.Net)["one.test:80"] != "http://one.test/" {
			t.Errorf("%s: %+v\n%q", level, o, g.titles(audit.Net))
		}
	}
}
