package sandbox_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/sandbox"
)

func ExampleSandbox_Undo() {
	dir := project()
	defer os.RemoveAll(dir)
	ctx := context.Background()
	s, err := sandbox.Start(ctx, sandbox.Config{Workspace: dir})
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()

	_, _ = s.Run(ctx, sandbox.Cmd{Args: []string{"sh", "-c", "echo hello > notes.txt"}})
	_ = s.Diff(os.Stdout, sandbox.Selection{})
	fmt.Println(s.Undo(sandbox.Selection{}, false))
	status, _ := s.Run(ctx, sandbox.Cmd{Args: []string{"test", "-e", "notes.txt"}})
	fmt.Println(status)
	// Output:
	// diff --git a/notes.txt b/notes.txt
	// new file mode 100644
	// --- /dev/null
	// +++ b/notes.txt
	// @@ -0,0 +1,1 @@
	// +hello
	// <nil>
	// 1
}

func TestNextCommandSeesAnUndoAtOnce(t *testing.T) {
	s := start(t, "", sandbox.Config{})
	run := func(script string) {
		t.Helper()
		if status, err := s.Run(t.Context(), sh(script)); status != 0 || err != nil {
			t.Fatalf("%s: status %d, %v", script, status, err)
		}
	}
	testenv.Must(t, s.Undo(sandbox.Selection{}, false))
	testenv.Write(t, s.Workspace(), map[string]string{"f": "old\n", "d/gone": "here\n", "d/moved": "m\n"})
	for range 20 {
		run(`echo new > f; rm d/gone; mv d e; touch made; test "$(cat f; ls . e)" && test ! -e d`)
		testenv.Must(t, s.Undo(sandbox.Selection{}, false))
		run(`test "$(echo $(cat f d/gone) * d/*)" = "old here d f d/gone d/moved" && test ! -e made`)
	}

	run("echo new > f; rm d/gone")
	testenv.Must(t, s.Close())
	testenv.Write(t, s.Workspace(), map[string]string{"f": "the user's"})
	if _, ok := errors.AsType[*sandbox.ConflictError](s.Undo(sandbox.Selection{}, false)); !ok {
		t.Error("no conflict")
	}
	testenv.Must(t, s.Undo(sandbox.Selection{Paths: []string{"./d/"}}, false))
	_, err := os.Stat(s.Workspace() + "/d/gone")
	testenv.Must(t, err)
}

func TestUndoWithoutHistoryFails(t *testing.T) {
	if start(t, "filesystem: {soft_delete: {enabled: false}}", sandbox.Config{}).Undo(sandbox.Selection{}, false) == nil {
		t.Error("it claims to have undone everything")
	}
}
