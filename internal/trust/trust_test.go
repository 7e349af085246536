package trust

import (
	"io"
	"os"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

func load(t *testing.T, root, yaml string, presets ...string) (*state.Workspace, *policy.Policy) {
	t.Helper()
	testenv.Write(t, root, map[string]string{"belay.yaml": yaml})
	ws, err := state.Open(root)
	testenv.Must(t, err)
	p, err := policy.Load(policy.Options{Workspace: root, Presets: presets})
	testenv.Must(t, err)
	return ws, p
}

func TestTrustIsPerWorkspaceAndGrant(t *testing.T) {
	root := testenv.Isolate(t)
	ws, p := load(t, root, "network: {allowed: [a.test, b.test]}")
	if err := Check(ws, p); !strings.Contains(hint.Of(err), "`belay trust`") {
		t.Fatalf("got %v", err)
	}
	testenv.Must(t, Add(ws, p.Grants()))
	testenv.Must(t, Check(load(t, root, "\nnetwork: {allowed: [{domain: B.test, reason: docs}]}")))
	if Check(load(t, root, "network: {allowed: ['b.test:22']}")) == nil {
		t.Error("a wider entry was trusted")
	}
	if Check(load(t, root+"2", "network: {allowed: [a.test]}")) == nil {
		t.Error("another workspace was trusted")
	}
	testenv.Must(t, Revoke(ws))
	if Check(ws, p) == nil {
		t.Error("still trusted")
	}
}

func TestConfirmNeedsAYesAndReadsNoFurther(t *testing.T) {
	ws, p := load(t, testenv.Isolate(t), `env: {set: {A: "\e[2J\nB: c"}}`)
	for _, answer := range []string{"", "\n", "n\n", "yikes\n"} {
		if Confirm(ws, p, strings.NewReader(answer), io.Discard) == nil || Check(ws, p) == nil {
			t.Fatalf("%q was taken for yes", answer)
		}
	}
	var out strings.Builder
	in := strings.NewReader("Y\r\nls\n")
	testenv.Must(t, Confirm(ws, p, in, &out))
	testenv.Must(t, Check(ws, p))
	if in.Len() != len("ls\n") || !strings.Contains(out.String(), `env.set: A: "\x1b[2J\nB: c"`) {
		t.Errorf("%d bytes left after %q", in.Len(), out.String())
	}
}

func TestTheHintNamesThePresetThatMakesAGrant(t *testing.T) {
	root := testenv.Isolate(t)
	testenv.Write(t, os.Getenv("HOME"), map[string]string{".config/belay/policy.yaml": "network: {mode: open}"})
	testenv.Must(t, Check(load(t, root, "network: {allowed: a.test}")))
	if got := hint.Of(Check(load(t, root, "network: {allowed: a.test}", "strict"))); !strings.Contains(got, "`belay trust --preset strict`") {
		t.Errorf("got %q", got)
	}
}
