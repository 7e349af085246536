package sandbox_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/iotest"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
	"github.com/belay-sandbox/belay/sandbox"
)

// TestMain keeps the examples, too, away from the real home.
func TestMain(m *testing.M) {
	sandbox.Init()
	testenv.SkipAllInside()
	home, err := os.MkdirTemp("", "home")
	if err == nil {
		err = errors.Join(os.Setenv("HOME", home), os.Unsetenv("XDG_STATE_HOME"), os.Unsetenv("XDG_CONFIG_HOME"))
	}
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(home)
	m.Run()
}

func start(t *testing.T, yaml string, config sandbox.Config) *sandbox.Sandbox {
	t.Helper()
	config.Workspace, config.Policy = testenv.Isolate(t), policy.Options{Overrides: []byte(yaml)}
	s, err := sandbox.Start(t.Context(), config)
	testenv.Must(t, err)
	t.Cleanup(func() { testenv.Must(t, s.Close()) })
	return s
}

func sh(script string) sandbox.Cmd { return sandbox.Cmd{Args: []string{"sh", "-c", script}} }

func TestCommandsRunAtOnceWithTheirOwnStreams(t *testing.T) {
	s := start(t, "", sandbox.Config{})
	var all sync.WaitGroup
	for i := range 20 {
		all.Go(func() {
			var stdout, stderr bytes.Buffer
			c := sh(`cat; echo $N >&2; exit $N`)
			c.Stdin, c.Stdout, c.Stderr, c.Env = strings.NewReader(fmt.Sprint("in", i)), &stdout, &stderr, []string{fmt.Sprint("N=", i)}
			status, err := s.Run(t.Context(), c)
			if err != nil || status != i || stdout.String() != fmt.Sprint("in", i) || stderr.String() != fmt.Sprintln(i) {
				t.Errorf("%d: status %d, %v, %q, %q", i, status, err, &stdout, &stderr)
			}
		})
	}
	all.Wait()
}

func TestInputThatIsCutShortIsAnError(t *testing.T) {
	s, broken := start(t, "", sandbox.Config{}), errors.New("broken")
	c := sh("cat")
	c.Stdin = iotest.ErrReader(broken)
	if status, err := s.Run(t.Context(), c); status != 125 || !errors.Is(err, broken) {
		t.Errorf("status %d, %v", status, err)
	}
}

func TestContextKillsOnlyItsCommand(t *testing.T) {
	s := start(t, "", sandbox.Config{})
	ctx, cancel := context.WithCancel(t.Context())
	p, err := s.Spawn(ctx, sh("sleep 600 & sleep 600"))
	testenv.Must(t, err)
	cancel()
	if status, err := p.Wait(); status != 137 || !errors.Is(err, context.Canceled) {
		t.Errorf("status %d, %v", status, err)
	}
	if _, err := s.Run(ctx, sh("touch ran")); !errors.Is(err, context.Canceled) {
		t.Errorf("with an ended context: %v", err)
	}
	if status, err := s.Run(t.Context(), sh("test ! -e ran")); status != 0 || err != nil {
		t.Errorf("afterwards: status %d, %v", status, err)
	}
}

func TestCloseEndsCommandsAndRefusesMore(t *testing.T) {
	s := start(t, "", sandbox.Config{})
	p, err := s.Spawn(t.Context(), sh("sleep 600"))
	testenv.Must(t, errors.Join(err, s.Err(), s.Close()))
	<-s.Done()
	_, waitErr := p.Wait()
	_, runErr := s.Run(t.Context(), sh("true"))
	if !errors.Is(waitErr, sandbox.ErrClosed) || !errors.Is(runErr, sandbox.ErrClosed) {
		t.Errorf("%v, %v", waitErr, runErr)
	}
}

func TestCallbackDecidesAndEventsArrive(t *testing.T) {
	var mu sync.Mutex
	var seen []string
	s := start(t, `filesystem: {rules: [{pattern: "*.txt", ask: [create]}]}`, sandbox.Config{
		Approve: func(_ context.Context, e sandbox.Event) bool { return e.Target == "yes.txt" },
		OnEvent: func(e sandbox.Event) {
			mu.Lock()
			defer mu.Unlock()
			if e.Kind == "file" && e.Op == "create" && e.Step > 0 {
				seen = append(seen, e.Target+" "+string(e.Decision))
			}
		},
	})
	_, err := s.Run(t.Context(), sh("true >yes.txt; true >no.txt"))
	testenv.Must(t, errors.Join(err, s.Close()))
	if made, _ := filepath.Glob(s.Workspace() + "/*"); len(made) != 1 || !slices.Equal(seen, []string{"yes.txt allow", "no.txt deny"}) {
		t.Errorf("made %q, saw %q", made, seen)
	}
}

func TestSandboxesLeakNothing(t *testing.T) {
	dir := testenv.Isolate(t)
	cycle := func(yaml string) {
		s, err := sandbox.Start(t.Context(), sandbox.Config{Workspace: dir, Policy: policy.Options{Overrides: []byte(yaml)}})
		if (err == nil) != (yaml == "") {
			t.Fatalf("%q: %v", yaml, err)
		}
		if err == nil {
			_, err = s.Run(t.Context(), sh("echo a >f; mkdir -p d; mv f d; rm -r d; getent hosts denied.test"))
			testenv.Must(t, errors.Join(err, s.Close()))
		}
	}
	descriptors := func() int {
		entries, _ := os.ReadDir("/proc/self/fd")
		return len(entries)
	}
	cycle("")
	named := sandbox.Config{Workspace: dir, Name: "taken"}
	first, err := sandbox.Start(t.Context(), named)
	testenv.Must(t, err)
	defer first.Close()
	fds, goroutines := descriptors(), runtime.NumGoroutine()
	for range 10 {
		cycle("")
		cycle("filesystem: {mounts: [{path: /no/such/folder}]}")
		if _, err := sandbox.Start(t.Context(), named); err == nil { // this fails only once init has built the rest
			t.Fatal("two sandboxes have one name")
		}
	}
	testenv.Eventually(t, "descriptors and goroutines are back to where they were", func() bool {
		return descriptors() <= fds && runtime.NumGoroutine() <= goroutines
	})
}
