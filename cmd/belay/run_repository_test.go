package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/internal/testenv/snapshot"
)

// TestADayInALargeRepository takes one shell, under a trusted belay.yaml, through all of belay's spine.
func TestADayInALargeRepository(t *testing.T) {
	testenv.Long(t)
	n := newNetRig(t, "go", "git", "curl", "bash")
	goroot := strings.TrimSpace(mustRun(t, n.outside, "go", "env", "GOROOT"))
	mustRun(t, n.dir, "cp", "-RL", "--no-preserve=mode", goroot+"/src/cmd", "cmd")
	allowed, other := n.serve(describeRequest), n.serve(describeRequest)
	n.policy(fmt.Sprintf("allowed: [{domain: example.com, ports: [%d], private: true}]", allowed))
	testenv.Must(t, os.Rename(n.outside+"/policy.yaml", n.dir+"/belay.yaml"))
	testenv.Write(t, n.dir, map[string]string{
		".gitignore":       "/app/app\n",
		"app/go.mod":       "module app\n\ngo 1.21\n",
		"app/main.go":      "package main\n\nfunc answer() int { return 41 }\n\nfunc main() { println(answer()) }\n",
		"app/main_test.go": "package main\n\nimport \"testing\"\n\nfunc TestAnswer(t *testing.T) {\n\tif answer() != 42 {\n\t\tt.Fail()\n\t}\n}\n",
	})
	mustRun(t, n.dir, "sh", "-ec", "git init -q; git config gc.auto 0; git config maintenance.auto false; git add -A; git commit -qm first; belay trust")

	shell := n.startShell("run", "-q", "--timeout", "15m", "--", "bash")
	expect := func(script, want string) {
		t.Helper()
		if got := strings.TrimSpace(shell.ask(`echo $( (` + script + `) </dev/null || echo failed)`)); got != want {
			t.Errorf("%s: got %q, want %q", script, got, want)
		}
	}

	expect(`git status --porcelain`, "")
	expect(`cd app && go test -vet=off >&2`, "failed")
	expect(`cd app && sed -i s/41/42/ main.go && go test -vet=off >&2 && go build && ./app 2>&1`, "42")
	expect(`echo '// edited' >>cmd/go/main.go && git commit -qam second`, "")
	if got := mustRun(t, n.dir, "sh", "-c", "git status --porcelain; git log -1 --format=%ae --name-only"); got != "test@example.com\n\napp/main.go\ncmd/go/main.go\n" {
		t.Errorf("the host's git says %q", got)
	}

	for _, dir := range []string{"cmd/compile/internal/ssa", "app/made/later"} {
		testenv.Write(t, n.dir, map[string]string{dir + "/.env": "KEY=hunter2\n", dir + "/plain": "plain\n"})
		testenv.Eventually(t, "the host's files show", func() bool { return shell.ask("test -s "+dir+"/.env -a -s "+dir+"/plain; echo $?") == "0\n" })
		expect("cat "+dir+"/plain "+dir+"/.env", "plain failed")
	}

	for _, way := range []string{"", "--proxy socks5h://$BELAY_SOCKS5"} {
		expect(fmt.Sprintf("curl -fsS %s http://example.com:%d/a", way, allowed), "HTTP/1.1 GET /a")
		expect(fmt.Sprintf("curl -fs %s http://other.example.com:%d/a", way, allowed), "failed")
		expect(fmt.Sprintf("curl -fs %s http://example.com:%d/a", way, other), "failed")
	}

	before := snapshot.Take(t, n.dir+"/cmd")
	if len(before) < 2000 {
		t.Fatalf("src/cmd has only %d entries", len(before))
	}
	expect("rm -rf cmd && ls", "app belay.yaml")
	if list := mustRun(t, n.dir, "belay", "trash", "list", "--json"); strings.Count(list, `"path":"cmd"`) != 1 || strings.Contains(list, `"path":"cmd/compile`) {
		t.Errorf("the tree is not one entry:\n%.2000s", list)
	}
	mustRun(t, n.dir, "belay", "trash", "restore", "cmd")
	if diff := before.Diff(snapshot.Take(t, n.dir+"/cmd")); diff != "" {
		t.Errorf("after the restore:\n%.2000s", diff)
	}
	testenv.Eventually(t, "the sandbox sees it again", func() bool {
		return shell.ask("test -s cmd/go/main.go && git diff --quiet cmd/gofmt; echo $?") == "0\n"
	})
}
