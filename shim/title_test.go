package shim

import (
	"strings"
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

func FuzzTitleAndLinks(f *testing.F) {
	for _, seed := range []string{
		"a && eval 'b' && pwd -P >| c", "__CODEX_SNAPSHOT_\nexec 'sh' -c 'a'", "shopt -u promptvars' EXIT\na\n)\n__code=",
		"/proc/self/fd/3/a", "/dev/fd/3", "/proc/thread-self/exe",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, s string) {
		if titleOf([]string{"sh", "-c", s}) == "" {
			t.Error("no title")
		}
		if link, rest, ok := ownLink(s); ok && (strings.Contains(link, ".") || !strings.HasSuffix(s, rest)) {
			t.Errorf("the link %q, and then %q", link, rest)
		}
	})
}
