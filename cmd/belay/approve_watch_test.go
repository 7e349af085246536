package main

import (
	"bufio"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/internal/text"
)

// startPage runs `belay watch --web` until the test ends.
func startPage(t *testing.T, dir string) (address, port string) {
	t.Helper()
	cmd := exec.Command("belay", "watch", "--web")
	cmd.Dir = dir
	stdout, err := cmd.StdoutPipe()
	testenv.Must(t, err)
	testenv.Must(t, cmd.Start())
	t.Cleanup(func() {
		testenv.Must(t, cmd.Process.Signal(os.Interrupt))
		testenv.Must(t, cmd.Wait())
	})
	line, err := bufio.NewReader(stdout).ReadString('\n')
	testenv.Must(t, err)
	parsed, err := url.Parse(strings.TrimSpace(line))
	testenv.Must(t, err)
	return parsed.String(), parsed.Port()
}

// watched starts a session with one step that changed a file and met a refusal.
func watched(t *testing.T, factor, asked string) *attended {
	t.Helper()
	s := attend(t, attendedWorkspace(t, askToWrite+"approvals: {timeout: 10m, second_factor: "+factor+"}",
		map[string]string{asked: "", "main.go": "package main\n", ".env": "KEY=1"}), "--name", "demo")
	s.start(`sh -c "cat .env; echo '<b>new line</b>' >> main.go"`).gives("0")
	return s
}

func (s *attended) wasUndone() {
	s.t.Helper()
	s.start("cat main.go").gives("0 package main$")
}

func TestWatchAnswersShowsDiffsAndUndoesInATerminal(t *testing.T) {
	testenv.Need(t, "tmux")
	const name = "\x1b]0;title\a.mod"
	s := watched(t, "totp", name)
	socket := filepath.Join(testenv.Scratch(t), "tmux")
	tmux := func(args ...string) string {
		return mustRun(t, s.dir, "tmux", append([]string{"-u", "-S", socket}, args...)...)
	}
	tmux("new-session", "-d", "-x", "100", "-y", "30", "belay watch; echo left with $?; read line")
	t.Cleanup(func() { _ = exec.Command("tmux", "-S", socket, "kill-server").Run() })
	var screen string
	t.Cleanup(func() { t.Log("\n" + screen) })
	// sees presses keys until the screen matches, since a yes is ignored just after a question appears.
	sees := func(pattern string, keys ...string) {
		t.Helper()
		testenv.Eventually(t, "the screen shows "+pattern, func() bool {
			screen = tmux("capture-pane", "-p")
			found := regexp.MustCompile(pattern).MatchString(screen)
			if !found && len(keys) > 0 {
				tmux(append([]string{"send-keys"}, keys...)...)
			}
			return found
		})
	}
	sees(`(?s)demo +running.*denied +read \.env`)
	tmux("send-keys", "d")
	sees(`\+<b>new line</b>`)
	tmux("send-keys", "q", "u")
	sees(`revert +main.go`)
	tmux("send-keys", "y")
	sees(`Undid step`)
	s.wasUndone()

	job := s.start("tee -a *.mod")
	sees(`Allow this\?.*\n.*write ` + regexp.QuoteMeta(text.Safe(name)))
	tmux("send-keys", "n")
	job.gives("1 ")
	sees("no questions")
	job = s.start("tee -a *.mod")
	sees("Code from your authenticator app", "y")
	tmux("send-keys", enrolThroughCLI(t)) // only now, since the code lasts a minute
	job.gives("0")
	tmux("send-keys", "q")
	sees("left with 0")
}

func TestThePageAnswersWithAPasskeyShowsDiffsAndUndoes(t *testing.T) {
	chromium, modules := testenv.Need(t, "chromium"), testenv.NPM(t, "page")
	testenv.Long(t)
	const name = "<img src=x onerror=alert(1)>.mod"
	s := watched(t, "webauthn", name)
	address, _ := startPage(t, s.dir)
	job := s.start("tee -a *.mod && echo first && tee -a *.mod")
	s.user(1, "asks for a passkey", "approve", s.asks("write "+name, 1))
	s.user(1, "passkey", "allow", "a.test")
	mustRun(t, s.dir, "node", filepath.Join(modules, "../drive.js"), chromium, address, name)
	job.gives("1 first .*Permission denied")
	s.wasUndone()
}

func TestWatchNeedsATerminal(t *testing.T) {
	if o := runIn(t, testenv.Isolate(t), "belay", "watch"); o.status != statusMisuse || !strings.Contains(o.stderr, "--web") {
		t.Errorf("%+v", o)
	}
}
