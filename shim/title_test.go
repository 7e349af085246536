package shim

import (
	"testing"

	"github.com/belay-sandbox/belay/internal/text"
)

func TestStepsAreTitledWithTheModelsCommand(t *testing.T) {
	for _, script := range []string{
		`source /h/snapshot.sh || true && eval 'echo '"'"'a b'"'"' >f' < /dev/null && pwd -P >| /tmp/claude-cwd`,
		"__CODEX_SNAPSHOT_OVERRIDE_0=1\n\nexec '/bin/bash' -c 'echo '\"'\"'a b'\"'\"' >f'",
		"shopt -u promptvars; f=x\n(\n  trap 'jobs -p' EXIT\necho 'a b' >f\n)\n__code=$?\nexit $__code",
	} {
		if got := titleOf([]string{"bash", "-c", script}); got != "echo 'a b' >f" {
			t.Errorf("%q is titled %q", script, got)
		}
	}
	for _, argv := range [][]string{nil, {"sh", "-c", "make && eval 'x' y"}, {"sh", "-c", "a && pwd -P >| f"}} {
		if got := titleOf(argv); got != text.Command(argv) {
			t.Errorf("%q is titled %q", argv, got)
		}
	}
}
