package main

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// A shellWindow is an interactive bash in a tmux of its own.
type shellWindow struct {
	t           *testing.T
	dir, socket string
}

func openShellWindow(t *testing.T, dir string) shellWindow {
	testenv.Need(t, "tmux")
	w := shellWindow{t, dir, testenv.Scratch(t) + "/tmux"}
	w.tmux("-f", "/dev/null", "new-session", "-d", "-x", "120", "-y", "40", "env PS1='host> ' bash --norc --noprofile")
	t.Cleanup(func() { _ = exec.Command("tmux", "-S", w.socket, "kill-server").Run() })
	w.expect("host>")
	return w
}

func (w shellWindow) tmux(args ...string) string {
	w.t.Helper()
	return mustRun(w.t, w.dir, "tmux", append([]string{"-S", w.socket}, args...)...)
}

func (w shellWindow) enter(line string) {
	w.tmux("send-keys", "-l", line)
	w.tmux("send-keys", "Enter")
}

func (w shellWindow) screen() string { return w.tmux("capture-pane", "-p", "-J") }

// expect waits for a line that starts with want.
func (w shellWindow) expect(want string) {
	w.t.Helper()
	defer func() {
		if w.t.Failed() {
			w.t.Log(w.screen())
		}
	}()
	testenv.Eventually(w.t, "the screen shows "+want, func() bool { return strings.Contains("\n"+w.screen(), "\n"+want) })
}

// expectPrompt waits until the host's shell has the terminal back.
func (w shellWindow) expectPrompt() {
	w.t.Helper()
	testenv.Eventually(w.t, "the prompt is back", func() bool { return strings.HasSuffix(strings.TrimSpace(w.screen()), "host>") })
}

// clear waits until the screen is empty, so that expect cannot be satisfied by an earlier round.
func (w shellWindow) clear() {
	w.t.Helper()
	w.enter("clear")
	testenv.Eventually(w.t, "the screen is clear", func() bool { return strings.TrimSpace(w.screen()) == "host>" })
}

func TestTerminalIsTheSandboxsOwnAndFollowsResizes(t *testing.T) {
	w := openShellWindow(t, testenv.Isolate(t))
	w.enter(`belay run -q -- sh -c 'trap "stty size" WINCH; stty size; stat -Lc %d /dev/stdin >inside; while :; do sleep 0.05; done'`)
	w.expect("40 120")
	w.tmux("resize-window", "-x", "100", "-y", "30")
	w.expect("30 100")
	w.tmux("send-keys", "C-c")
	w.expectPrompt()
	w.enter(`echo status $?; [ "$(cat inside)" != "$(stat -Lc %d /dev/stdin)" ] && echo another terminal`)
	w.expect("status 130")
	w.expect("another terminal")
}

func TestCtrlZStopsTheSandboxAndFgResumesIt(t *testing.T) {
	w := openShellWindow(t, testenv.Isolate(t))
	w.enter(`belay run -q -- sh -c 'echo ready; read -r line; echo got $line'`)
	w.expect("ready")
	w.tmux("send-keys", "C-z")
	w.expect("[1]+  Stopped")
	w.enter("echo at home")
	w.expect("at home")
	w.enter("fg")
	w.expect("belay run")
	w.enter("again")
	w.expect("got again")
}

func TestTerminalModesAreRestoredAfterAKilledFullScreenProgram(t *testing.T) {
	w := openShellWindow(t, testenv.Isolate(t))
	w.enter(`before=$(stty -g); belay run -q -- sh -c 'stty raw -echo; printf "\033[?1049h\033[?25l"; kill -9 $$'; [ $before = $(stty -g) ] && echo && echo restored`)
	w.expect("restored")
	if got := w.tmux("display", "-p", "#{alternate_on} #{cursor_flag}"); got != "0 1\n" {
		t.Errorf("alternate screen and cursor: %q", got)
	}
}

func TestInteractiveShellHasJobControl(t *testing.T) {
	w := openShellWindow(t, testenv.Isolate(t))
	mustRun(t, w.dir, "belay", "run", "--detach", "--name", "box")
	t.Cleanup(func() { _ = exec.Command("belay", "stop", "box").Run() })
	for _, start := range []string{"belay run -q --", "belay exec box --"} {
		w.clear()
		w.enter(start + " env PS1='inside> ' bash --norc")
		w.expect("inside>")
		w.enter("sh -c 'echo asleep; sleep 600'")
		w.expect("asleep")
		w.tmux("send-keys", "C-z")
		w.expect("[1]+  Stopped")
		w.enter("kill -9 %1; wait; echo on $(hostname)")
		w.expect("on belay")
		w.enter("exec sh -c 'exit 3'")
		w.expectPrompt()
		w.enter("echo status $?")
		w.expect("status 3")
	}
}

func TestBackgroundJobLeavesTheTerminalToTheShell(t *testing.T) {
	w := openShellWindow(t, testenv.Isolate(t))
	mustRun(t, w.dir, "belay", "run", "--detach", "--name", "box")
	t.Cleanup(func() { _ = exec.Command("belay", "stop", "box").Run() })
	for _, start := range []string{"belay run -q --", "belay exec box --"} {
		w.clear()
		// The shell's loop sets no modes, so any change is the job's.
		w.enter("rm -f up; before=$(stty -g); " + start + ` sh -c 'touch up; read -r line; echo job got $line' & ` +
			`until [ -e up ]; do sleep 0.05; done; sleep 0.3; [ $before = $(stty -g) ] && echo same modes`)
		w.expect("same modes")
		w.enter("echo at home")
		w.expect("at home")
		w.enter("fg")
		w.expect(start)
		w.enter("this")
		w.expect("job got this")
		w.expectPrompt()
	}
}

func TestPipedOutputStaysExactOnATerminal(t *testing.T) {
	w := openShellWindow(t, testenv.Isolate(t))
	w.enter(`belay run -q -- sh -c 'echo out; echo err >&2' | od -An -tx1`)
	w.expect(" 6f 75 74 0a")
	w.expect("err")
}

func TestRunAsksForTrustOnATerminal(t *testing.T) {
	w := openShellWindow(t, testenv.Isolate(t))
	testenv.Write(t, w.dir, map[string]string{"belay.yaml": "network: {allowed: [docs.test]}"})
	w.enter("belay run -q -- echo it ran")
	testenv.Eventually(t, "it asks", func() bool { return strings.Contains(w.screen(), "docs.test") })
	w.enter("y")
	w.expect("it ran")
}
