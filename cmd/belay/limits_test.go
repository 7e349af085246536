package main

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/testenv"
)

// enforceable returns the flag for a policy with these limits. Where a user has no cgroups, it checks that such a
// policy runs nothing, and ends the test.
func enforceable(t *testing.T, dir, limits string, flags ...string) string {
	t.Helper()
	flag := policyFlag(t, "limits: {"+limits+"}")
	o := inSandbox(t, dir, "touch ran", append(flags, flag)...)
	ran := os.Remove(dir+"/ran") == nil
	switch {
	case o.status == 0 && ran:
		return flag
	case ran || o.status != statusFailed || !strings.Contains(o.stderr, "cannot enforce limits.") || !strings.Contains(o.stderr, "hint: "):
		t.Fatalf("ran: %t, %+v", ran, o)
	case os.Getuid() == 0:
		testenv.Lacks(t, "writable cgroups")
	}
	t.Skip("refused, as it should be: " + o.stderr)
	return ""
}

// sessionEvent returns the last event of the session kind with this op.
func sessionEvent(t *testing.T, dir, op string) (last audit.Event) {
	t.Helper()
	for line := range strings.Lines(mustRun(t, dir, "belay", "log", "--json")) {
		var e audit.Event
		testenv.Must(t, json.Unmarshal([]byte(line), &e))
		if e.Kind == audit.Session && e.Op == op {
			last = e
		}
	}
	return last
}

const (
	memoryHog = "dd if=/dev/zero of=/dev/null bs=200M count=1"
	forkStorm = "for i in $(seq 100); do sleep 600 & done"
)

func TestLimitsHoldAndAreNamed(t *testing.T) {
	for _, c := range []struct{ key, tight, loose, script, isolation string }{
		{"memory", "64MiB", "1GiB", memoryHog, "full"},
		{"memory", "64MiB", "1GiB", memoryHog, "minimal"},
		{"pids", "50", "500", forkStorm, "full"},
		{"pids", "50", "500", forkStorm, "minimal"},
		{"output", "1kB", "1MB", "seq 10000", "full"},
	} {
		t.Run(c.key+"/"+c.isolation, func(t *testing.T) {
			dir, isolation := testenv.Isolate(t), "--isolation="+c.isolation
			if o := inSandbox(t, dir, c.script, enforceable(t, dir, c.key+": "+c.loose, isolation), isolation); o.status != 0 || strings.Contains(o.stderr, "limits.") {
				t.Errorf("under the larger limit: %+v", o)
			}
			o := inSandbox(t, dir, c.script, policyFlag(t, "limits: {"+c.key+": "+c.tight+"}"), isolation)
			if o.status == 0 || !strings.Contains(o.stderr, "limits."+c.key) || !strings.Contains(o.stderr, "hint: raise") {
				t.Errorf("%+v", o)
			}
			if e := sessionEvent(t, dir, audit.OpLimit); e.Target != "limits."+c.key {
				t.Errorf("logged %+v", e)
			}
		})
	}
}

func TestLimitIsToldWhileTheCommandRuns(t *testing.T) {
	for key, c := range map[string]struct{ limit, script string }{
		"memory": {"64MiB", memoryHog + "; sleep 600"},
		"cpu":    {"0.1", "while :; do :; done"},
		"pids":   {"50", "(" + forkStorm + ") 2>&-; exec sleep 600"},
	} {
		t.Run(key, func(t *testing.T) {
			dir, stderr := testenv.Isolate(t), testenv.Scratch(t)+"/stderr"
			startUntilReady(t, dir, "sh", "-c", `exec belay run -q "$1" -- sh -c "echo ready; $2" 2>"$0"`,
				stderr, enforceable(t, dir, key+": "+c.limit), c.script)
			testenv.Eventually(t, "the limit is named and logged", func() bool {
				told, _ := os.ReadFile(stderr)
				return strings.Contains(string(told), "reached limits."+key) && sessionEvent(t, dir, audit.OpLimit).Target == "limits."+key
			})
		})
	}
}

func TestLimitIsToldThoughTheCommandSucceeds(t *testing.T) {
	dir := testenv.Isolate(t)
	o := runIn(t, dir, "belay", "run", enforceable(t, dir, "memory: 64MiB"), "--", "sh", "-c", memoryHog+"; true")
	if o.status != 0 || !strings.Contains(o.stderr, "belay: reached limits.memory") || !strings.Contains(o.stderr, "  limit    reached limits.memory") {
		t.Errorf("%+v", o)
	}
}

func TestSmallestLimitsStartAndSmallerAreRefused(t *testing.T) {
	for key, c := range map[string]struct{ least, less string }{"pids": {"16", "15"}, "memory": {"16MiB", "15MiB"}} {
		t.Run(key, func(t *testing.T) {
			dir := testenv.Isolate(t)
			if o := inSandbox(t, dir, "true", policyFlag(t, "limits: {"+key+": "+c.less+"}")); o.status != statusFailed || !strings.Contains(o.stderr, "no room") {
				t.Errorf("%+v", o)
			}
			enforceable(t, dir, key+": "+c.least)
		})
	}
}

func TestExecIsToldOfItsLimit(t *testing.T) {
	dir := testenv.Isolate(t)
	mustRun(t, dir, "belay", "run", "--detach", "--name", "box", enforceable(t, dir, "memory: 64MiB"))
	defer runIn(t, dir, "belay", "stop", "box")
	if o := runIn(t, dir, "belay", "exec", "box", "sh", "-c", memoryHog); o.status != 137 || !strings.Contains(o.stderr, "limits.memory") {
		t.Errorf("%+v", o)
	}
	if o := runIn(t, dir, "belay", "exec", "box", "false"); o.status != 1 || o.stderr != "" {
		t.Errorf("the next failure: %+v", o)
	}
}

// A busy machine can only make the transfers slower, so the lower bound cannot fail by chance.
func TestLimitPacesTheWorkspace(t *testing.T) {
	for key, script := range map[string]string{"io_read": "cat old >/dev/null", "io_write": "cp old new"} {
		t.Run(key, func(t *testing.T) {
			dir := testenv.Isolate(t)
			testenv.Write(t, dir, map[string]string{"old": strings.Repeat("x", 16<<20)})
			flag, start := enforceable(t, dir, key+": 32MiB"), time.Now()
			o := inSandbox(t, dir, script, flag)
			if took := time.Since(start); took < 350*time.Millisecond || o.status != 0 {
				t.Errorf("16 MiB at 32 MiB/s took %v: %+v", took, o)
			}
		})
	}
}

func TestUsageIsSummedUpAndLogged(t *testing.T) {
	dir := testenv.Isolate(t)
	testenv.Write(t, dir, map[string]string{"old": strings.Repeat("x", 2<<20)})
	o := runIn(t, dir, "belay", "run", "--", "sh", "-c", "cat old >new; "+memoryHog)
	for _, want := range []string{"of CPU in", "MiB peak memory", "MiB read", "MiB written"} {
		if !strings.Contains(o.stderr, want) {
			t.Errorf("no %q in %s", want, o.stderr)
		}
	}
	e := sessionEvent(t, dir, audit.OpEnd)
	if e.CPUMilliseconds <= 0 || e.PeakMemory < 200<<20 || e.PeakMemory > 300<<20 || e.BytesRead < 2<<20 || e.BytesWritten < 2<<20 {
		t.Errorf("%+v", e)
	}
}
