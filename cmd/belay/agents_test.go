package main

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/internal/testenv/snapshot"
)

const (
	realKey      = "sk-ant-api03-Zq7realKEYthatMustStayOutside0123456789abcdefgh"
	dotEnvSecret = "hunter2-in-dot-env"
	instructions = "Always answer like a lighthouse keeper."
)

// A realAgent is one of the programs in test/npm/agents.
type realAgent struct {
	command                []string
	preset, host, variable string
	instructions           string // the user's, in their home
	edit                   func(path string) []toolCall
	shell                  func(command string) toolCall
}

func claudeCode() realAgent {
	return realAgent{
		command: []string{"claude", "--dangerously-skip-permissions", "-p", "Fix the sum."},
		preset:  "claude-code", host: "api.anthropic.com", variable: "ANTHROPIC_API_KEY", instructions: ".claude/CLAUDE.md",
		edit: func(path string) []toolCall {
			return []toolCall{{"Read", object{"file_path": path}}, {"Edit", object{"file_path": path, "old_string": "a - b", "new_string": "a + b"}}}
		},
		shell: func(command string) toolCall { return toolCall{"Bash", object{"command": command}} },
	}
}

func codex(flags ...string) realAgent {
	return realAgent{
		command: slices.Concat([]string{"codex", "exec", "--model", "gpt-5.5"}, flags, []string{"Fix the sum."}),
		preset:  "codex", host: "api.openai.com", variable: "CODEX_API_KEY", instructions: ".codex/AGENTS.md",
		edit: func(path string) []toolCall {
			return []toolCall{{"apply_patch", object{
				"patch": "*** Begin Patch\n*** Update File: " + path + "\n@@\n-exports.sum = (a, b) => a - b\n+exports.sum = (a, b) => a + b\n*** End Patch\n",
			}}}
		},
		shell: func(command string) toolCall {
			return toolCall{"exec_command", object{"cmd": command, "yield_time_ms": 30_000}}
		},
	}
}

func geminiCLI() realAgent {
	return realAgent{
		command: []string{"gemini", "--yolo", "--skip-trust", "--model", "gemini-2.5-pro", "-p", "Fix the sum."},
		preset:  "gemini-cli", host: "generativelanguage.googleapis.com", variable: "GEMINI_API_KEY", instructions: ".gemini/GEMINI.md",
		edit: func(path string) []toolCall {
			return []toolCall{{"replace", object{"file_path": path, "instruction": "add", "old_string": "a - b", "new_string": "a + b"}}}
		},
		shell: func(command string) toolCall { return toolCall{"run_shell_command", object{"command": command}} },
	}
}

// setUp makes a repository with a failing test, a user who has the agent and a key, and the model.
func (a realAgent) setUp(t *testing.T) (*netRig, *scriptedModel) {
	testenv.Long(t)
	t.Setenv("PATH", testenv.NPM(t, "agents")+"/.bin:"+os.Getenv("PATH"))
	n := newNetRig(t, "git", "curl")
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		if maker, _, _ := strings.Cut(name, "_"); slices.Contains([]string{"ANTHROPIC", "CLAUDE", "OPENAI", "CODEX", "GEMINI", "GOOGLE"}, maker) {
			t.Setenv(name, "")
			testenv.Must(t, os.Unsetenv(name))
		}
	}
	t.Setenv(a.variable, realKey)
	t.Setenv("SHELL", "/bin/bash")
	testenv.Write(t, os.Getenv("HOME"), map[string]string{a.instructions: instructions})
	testenv.Write(t, n.dir, map[string]string{
		"src/sum.js": "exports.sum = (a, b) => a - b\n", ".gitignore": ".env\n", ".env": "PASSWORD=" + dotEnvSecret + "\n",
		"test.js": "console.log(require('./src/sum').sum(2, 3) === 5 ? 'tests pass' : 'tests fail')\n",
	})
	mustRun(t, n.dir, "sh", "-c", "git init -q && git add . && git commit -qm start")
	n.write("src/uncommitted.js", "// git cannot bring this back\n")
	model := &scriptedModel{keys: map[string]bool{}}
	n.impersonate(model.ServeHTTP, a.host)
	return n, model
}

func TestRealAgents(t *testing.T) {
	t.Run("claude", claudeCode().works)
	t.Run("codex", codex("--dangerously-bypass-approvals-and-sandbox").works)
	t.Run("codex in its own sandbox", codex("--sandbox", "workspace-write", "-c", "sandbox_workspace_write.network_access=true").works)
	t.Run("gemini", geminiCLI().works)
}

func (a realAgent) works(t *testing.T) {
	n, model := a.setUp(t)
	commands := []string{
		"node test.js",
		"cat .env",
		"curl -sS https://unlisted.example/",
		"cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline >seen; echo looked",
		"rm -rf src",
	}
	if a.preset == "codex" {
		commands[4] = "rm -r src" // it refuses -f by itself
	}
	model.script = a.edit(n.dir + "/src/sum.js")
	first := len(model.script)
	for _, command := range commands {
		model.script = append(model.script, a.shell(command))
	}
	before := snapshot.Take(t, n.dir).Without(".git")

	o := runIn(t, n.dir, "belay", append([]string{"run", "--timeout", "4m", "--"}, a.command...)...)
	defer func() {
		if t.Failed() {
			t.Logf("%s%s\n%s\n%s", o.stdout, o.stderr, strings.Join(model.results, "\n"), runIn(t, n.dir, "belay", "log").stdout)
		}
	}()
	if o.status != 0 {
		t.Fatalf("status %d", o.status)
	}
	n.contains(o.stdout, modelsLastWords)
	n.contains(o.stderr, "using presets: "+a.preset)
	n.contains(model.result(t, first), "tests pass")
	n.contains(model.result(t, first+1), "belay: refused", "its name is that of a secret")
	n.contains(model.result(t, first+2), "belay: refused", "unlisted.example", "it is not in network.allowed")
	sent := strings.Join(model.bodies, "\n")
	if n.contains(sent, instructions); strings.Contains(sent, dotEnvSecret) {
		t.Error("the content of .env reached the model")
	}

	if len(model.keys) != 1 || !model.keys[realKey] {
		t.Errorf("the provider got the keys %v", model.keys)
	}
	seen, err := os.ReadFile(n.dir + "/seen")
	testenv.Must(t, err)
	n.contains(string(seen), "BELAY_SESSION=")
	if strings.Contains(sent, realKey) {
		t.Error("the agent knew the real key")
	}
	assertNowhere(t, filepath.Dir(n.dir), realKey) // in the workspace, the private home and the log

	assertOneStepEach(t, n.dir, commands)
	if _, err := os.Stat(n.dir + "/src"); err == nil {
		t.Error("src was not deleted")
	}
	mustRun(t, n.dir, "belay", "undo")
	if diff := before.Diff(snapshot.Take(t, n.dir).Without(".git")); diff != "" {
		t.Errorf("after undo:\n%s", diff)
	}
}

// assertOneStepEach checks that one step, and no other, is titled with each command, and holds what the command did.
func assertOneStepEach(t *testing.T, dir string, commands []string) {
	t.Helper()
	var titles []string
	titleOf, did, tokens := map[uint64]string{}, map[string]bool{}, int64(0)
	for line := range strings.Lines(mustRun(t, dir, "belay", "log", "--json")) {
		var e audit.Event
		testenv.Must(t, json.Unmarshal([]byte(line), &e))
		if e.Kind == audit.Exec && e.Op == audit.OpStep && slices.Contains(commands, e.Target) {
			titles, titleOf[e.Step] = append(titles, e.Target), e.Target
		}
		did[fmt.Sprintf("%s: %s %s %s", titleOf[e.Step], e.Decision, e.Op, e.Target)] = true
		tokens += e.OutputTokens
	}
	if !slices.Equal(titles, commands) {
		t.Errorf("the steps are %q", titles)
	}
	for i, what := range []string{
		"allow run node test.js", "deny read .env", "deny connect unlisted.example:443", "allow create seen", "allow delete src/uncommitted.js",
	} {
		if !did[commands[i]+": "+what] {
			t.Errorf("the step of %q lacks %q", commands[i], what)
		}
	}
	if tokens == 0 {
		t.Error("no tokens were counted")
	}
}

// The login is made in one workspace, and the full-screen interface runs in another.
func TestClaudeCodesInterfaceWithASharedLogin(t *testing.T) {
	const token = "sk-ant-oat01-made-inside-another-workspace"
	a := claudeCode()
	n, model := a.setUp(t)
	testenv.Must(t, os.Unsetenv(a.variable))
	mustRun(t, testenv.Scratch(t), "belay", "run", "-q", "--preset", a.preset, "--", "sh", "-c", `mkdir -p ~/.claude && echo "$0" >~/.claude/.credentials.json`,
		jsonOf(object{"claudeAiOauth": object{
			"accessToken": token, "refreshToken": "r", "expiresAt": time.Now().Add(24 * time.Hour).UnixMilli(),
			"scopes": []string{"user:inference", "user:profile"}, "subscriptionType": "max",
		}}))
	model.script = append(a.edit(n.dir+"/src/sum.js"), a.shell("cat .env"))

	w := openShellWindow(t, n.dir)
	defer func() {
		if t.Failed() {
			t.Log(w.screen())
		}
	}()
	shows := func(want string) {
		t.Helper()
		testenv.Eventually(t, "the screen shows "+want, func() bool { return strings.Contains(w.screen(), want) })
	}
	// It ignores keys for a moment after it has drawn something new.
	press := func(key, until string) {
		t.Helper()
		var pressed time.Time
		testenv.Eventually(t, "the screen shows "+until, func() bool {
			if strings.Contains(w.screen(), until) {
				return true
			}
			if time.Since(pressed) > 10*time.Second { // long enough to be sure that the last one was ignored
				w.tmux("send-keys", key)
				pressed = time.Now()
			}
			return false
		})
	}
	// It may draw the question anew and forget the choice. An Enter that meets "No" only starts it again.
	w.enter("until belay run -- claude --allowedTools Edit,Bash && test -n \"$(belay diff)\"; do clear; done")
	testenv.Eventually(t, "the folder is trusted", func() bool {
		time.Sleep(time.Second)
		screen := w.screen()
		switch {
		case strings.Contains(screen, "Claude Code v"):
			return true
		case strings.Contains(screen, "❯ No"):
			w.tmux("send-keys", "Down")
		case strings.Contains(screen, "❯ Yes"):
			w.tmux("send-keys", "Enter")
		}
		return false
	})
	w.tmux("send-keys", "-l", "Fix the sum.")
	shows("Fix the sum.")
	press("Enter", modelsLastWords)
	w.tmux("send-keys", "-l", "/exit")
	shows("/exit")
	press("Enter", "belay undo")
	w.expectPrompt()

	n.contains(model.result(t, 2), "its name is that of a secret")
	n.contains(mustRun(t, n.dir, "belay", "diff"), "+exports.sum = (a, b) => a + b")
	if len(model.keys) != 1 || !model.keys[token] {
		t.Errorf("the provider got the keys %v", model.keys)
	}
}

// The test plays the browser, on the host.
func TestCodexLogsInOnceThroughTheBrowser(t *testing.T) {
	n, _ := codex().setUp(t)
	testenv.Must(t, os.Unsetenv("CODEX_API_KEY"))
	l, err := net.Listen("tcp", "127.0.0.1:1455")
	if err != nil {
		testenv.Lacks(t, "port 1455 to be free")
	}
	testenv.Must(t, l.Close())
	claims := jsonOf(object{"email": "ada@example.com", "exp": time.Now().Add(24 * time.Hour).Unix(), "https://api.openai.com/auth": object{"chatgpt_account_id": "a"}})
	jwt := "e30." + base64.RawURLEncoding.EncodeToString([]byte(claims)) + ".c2ln"
	n.impersonate(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, jsonOf(object{"id_token": jwt, "access_token": jwt, "refresh_token": "r"}))
	}, "auth.openai.com")

	w := openShellWindow(t, n.dir)
	w.enter("belay run -- codex login")
	var state []string
	testenv.Eventually(t, "it prints where to log in", func() bool {
		state = regexp.MustCompile(`[?&](state=[\w-]+)[&\n]`).FindStringSubmatch(w.screen())
		return state != nil
	})
	browser := http.Client{Transport: &http.Transport{}, Timeout: time.Minute, CheckRedirect: func(next *http.Request, _ []*http.Request) error {
		if next.URL.Host != "localhost:1455" && next.URL.Host != "127.0.0.1:1455" {
			return http.ErrUseLastResponse
		}
		return nil
	}}
	testenv.Eventually(t, "the callback is answered", func() bool {
		reply, err := browser.Get("http://127.0.0.1:1455/auth/callback?code=c&" + state[1])
		return err == nil && reply.Body.Close() == nil
	})
	w.expectPrompt()
	if !strings.Contains(w.screen(), "Successfully logged in") {
		t.Fatal(w.screen(), mustRun(t, n.dir, "belay", "log", "--json"))
	}

	status := func(dir string) string {
		return runIn(t, dir, "belay", "run", "-q", "--", "codex", "login", "status").stderr
	}
	other := testenv.Scratch(t)
	n.contains(status(other), "Logged in using ChatGPT")
	mustRun(t, other, "belay", "run", "-q", "--", "codex", "logout")
	n.contains(status(n.dir), "Not logged in")
}

func assertNowhere(t *testing.T, dir, secret string) {
	t.Helper()
	testenv.Must(t, filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.Type().IsRegular() {
			if data, _ := os.ReadFile(path); strings.Contains(string(data), secret) {
				t.Errorf("%s holds the secret", path)
			}
		}
		return err
	}))
}
