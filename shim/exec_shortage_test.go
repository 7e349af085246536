package shim

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

func TestExecThatCannotBeResolvedJustNowIsNotLetThrough(t *testing.T) {
	p, err := policy.Parse([]byte("commands: {rules: [{command: nproc, decision: deny}]}"))
	testenv.Must(t, err)
	link := &execution{Exec: policy.Exec{Path: "./alias", Argv: []string{"./alias"}}}
	for cause, want := range map[unix.Errno]unix.Errno{unix.ENOENT: 0, unix.EMFILE: unix.EMFILE, unix.EIO: unix.EIO} {
		if got := new(Commands).verdictUnseen(p, link, cause, 0); got != want {
			t.Errorf("after %q: got errno %d, want %d", cause, got, want)
		}
	}
}
