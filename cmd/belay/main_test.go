package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/sandbox"
)

// TestMain puts this test binary on PATH as belay.
func TestMain(m *testing.M) {
	sandbox.Init() // the shell shim is this binary under a shell's name
	testscript.Main(outside{m}, map[string]func(){"belay": main})
}

// outside skips the tests in a sandbox, where this binary must still work as belay.
type outside struct{ *testing.M }

func (m outside) Run() int {
	testenv.SkipAllInside()
	return m.M.Run()
}

// TestScripts runs testdata/*.txtar. Beyond testscript's own commands they have `need TOOL...`, `long`,
// `npmset SET` (which sets $MODULES), `exits STATUS PROGRAM ARGS...`, `eventually PROGRAM ARGS...` and the condition [root].
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			tb := env.T().(testing.TB)
			env.Values["t"] = tb
			home := testenv.Scratch(tb)
			testenv.Write(tb, home, map[string]string{".gitconfig": testenv.GitConfig})
			env.Setenv("HOME", home)
			env.Setenv("TMPDIR", testenv.Scratch(tb))
			env.Setenv("RUSTUP_HOME", cmp.Or(os.Getenv("RUSTUP_HOME"), os.Getenv("HOME")+"/.rustup"))
			env.Setenv("REPO", testenv.Repo(tb))
			return os.RemoveAll(filepath.Join(env.WorkDir, ".tmp"))
		},
		Condition: func(cond string) (bool, error) {
			if cond != "root" {
				return false, errors.New("unknown condition " + cond)
			}
			return os.Getuid() == 0, nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"need": func(ts *testscript.TestScript, _ bool, tools []string) {
				for _, tool := range tools {
					testenv.Need(ts.Value("t").(testing.TB), tool)
				}
			},
			"npmset": func(ts *testscript.TestScript, _ bool, set []string) {
				ts.Setenv("MODULES", testenv.NPM(ts.Value("t").(testing.TB), set[0]))
			},
			"long": func(ts *testscript.TestScript, _ bool, _ []string) { testenv.Long(ts.Value("t").(testing.TB)) },
			"exits": func(ts *testscript.TestScript, _ bool, args []string) {
				if got := strconv.Itoa(statusOf(ts.Exec(args[1], args[2:]...))); got != args[0] {
					ts.Fatalf("exit status %s, want %s", got, args[0])
				}
			},
			"eventually": func(ts *testscript.TestScript, _ bool, args []string) {
				for deadline := time.Now().Add(time.Minute); ts.Exec(args[0], args[1:]...) != nil; time.Sleep(20 * time.Millisecond) {
					if time.Now().After(deadline) {
						ts.Fatalf("never succeeded")
					}
				}
			},
		},
	})
}

func statusOf(err error) int {
	var exit *exec.ExitError
	switch {
	case err == nil:
		return 0
	case errors.As(err, &exit):
		return exit.ExitCode()
	}
	return -1
}

// outcome is how a program ended.
type outcome struct {
	stdout, stderr string
	status         int
}

// runIn runs a program in dir to its end. Call testenv.Isolate first.
func runIn(t testing.TB, dir, program string, args ...string) outcome {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = dir, &stdout, &stderr, 10*time.Second
	err := cmd.Run()
	if statusOf(err) < 0 {
		t.Fatalf("%s %q: %v\n%s%s", program, args, err, &stdout, &stderr)
	}
	return outcome{stdout.String(), stderr.String(), statusOf(err)}
}

// mustRun is runIn for a program that has to succeed. It returns the standard output.
func mustRun(t testing.TB, dir, program string, args ...string) string {
	t.Helper()
	o := runIn(t, dir, program, args...)
	if o.status != 0 {
		t.Fatalf("%s %q: status %d\n%s%s", program, args, o.status, o.stdout, o.stderr)
	}
	return o.stdout
}

func TestMisuseExitsWithTwo(t *testing.T) {
	dir := testenv.Isolate(t)
	mustRun(t, dir, "belay", "version")
	if o := runIn(t, dir, "belay", "version", "--nonsense"); o.status != statusMisuse || o.stderr == "" {
		t.Errorf("%+v", o)
	}
}
