package jail

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// Such an orphan would keep what belay had inherited, such as a lock or a pipe that a shell waits on.
func TestAKilledSupervisorLeavesNoTracedChild(t *testing.T) {
	if os.Getenv("BELAY_TEST_CLONING") != "" {
		for range 8 {
			go func() {
				for {
					unix.Close(strangerNamespace())
				}
			}()
		}
		time.Sleep(5 * time.Millisecond)
		t.Fatal(unix.Kill(os.Getpid(), unix.SIGKILL))
	}
	r, w, err := os.Pipe()
	testenv.Must(t, err)
	defer r.Close()
	for range 30 {
		cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env, cmd.ExtraFiles = append(os.Environ(), "BELAY_TEST_CLONING=1"), []*os.File{w}
		if err := cmd.Run(); fmt.Sprint(err) != "signal: killed" {
			t.Fatalf("the supervisor ended with %v", err)
		}
	}
	testenv.Must(t, errors.Join(w.Close(), r.SetDeadline(time.Now().Add(30*time.Second))))
	if _, err := io.ReadAll(r); err != nil {
		t.Errorf("a process still holds the inherited pipe: %v", err)
	}
}
