package control

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/internal/wire"
)

const upper Call[string, string] = "upper"

func listen(t *testing.T, s Session) *Server {
	t.Helper()
	srv, err := Listen(s)
	testenv.Must(t, err)
	t.Cleanup(func() { srv.Close() })
	handlers := Handlers{}
	upper.Handle(handlers, func(s string) (string, error) {
		if s == "" {
			return "", hint.Errorf("say something", "nothing to do")
		}
		return strings.ToUpper(s), nil
	})
	go srv.Serve(handlers)
	return srv
}

func TestCallsReachASessionWhoseStateFolderIsTooLongForASocketPath(t *testing.T) {
	t.Setenv("XDG_STATE_HOME", filepath.Join(testenv.Isolate(t), strings.Repeat("long", 50)))
	listen(t, Session{ID: "a1", Name: "web"})
	s, err := Find("web")
	testenv.Must(t, err)
	if got, err := upper.Make(s, "hi"); got != "HI" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
	if _, err := upper.Make(s, ""); err == nil || err.Error() != "nothing to do" || hint.Of(err) != "say something" {
		t.Errorf("the error became %v, with the hint %q", err, hint.Of(err))
	}
	if _, err := Dial(s, "other"); err == nil || !strings.Contains(err.Error(), `"other"`) {
		t.Errorf("an unknown op gave %v", err)
	}
}

func TestOnlyOneOfManyGetsAName(t *testing.T) {
	testenv.Isolate(t)
	var won atomic.Int32
	var wg sync.WaitGroup
	for i := range 8 {
		wg.Go(func() {
			if srv, err := Listen(Session{ID: fmt.Sprint("a", i), Name: "same"}); err == nil {
				won.Add(1)
				t.Cleanup(func() { srv.Close() })
			} else if !strings.Contains(hint.Of(err), "belay stop same") {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if won.Load() != 1 {
		t.Errorf("%d sessions got the name", won.Load())
	}
}

func TestOddNamesAreRefused(t *testing.T) {
	for _, name := range []string{"a b", "../x", "-x", "a\x1b[2J", strings.Repeat("a", 65)} {
		if CheckName(name) == nil {
			t.Errorf("%q was accepted", name)
		}
	}
	testenv.Must(t, CheckName("task-1.b_c"))
}

func TestAClosedSessionLeavesNothing(t *testing.T) {
	testenv.Isolate(t)
	s := Session{ID: "a1"}
	testenv.Must(t, listen(t, s).Close())
	dir, _ := registryDir()
	if left, _ := os.ReadDir(dir); len(left) != 0 || Running("a1") {
		t.Errorf("left %v", left)
	}
	if _, err := Dial(s, "upper"); err == nil || !strings.Contains(err.Error(), "has ended") {
		t.Errorf("got %v", err)
	}
}

func TestTheRecordOfAKilledSessionIsCleared(t *testing.T) {
	if os.Getenv("BELAY_TEST_SESSION") != "" {
		listen(t, Session{ID: "a1", Name: "victim"})
		fmt.Println("ready")
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}
	testenv.Isolate(t)
	child := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), "BELAY_TEST_SESSION=1")
	_, _ = child.StdinPipe()
	out, _ := child.StdoutPipe()
	testenv.Must(t, child.Start())
	_, _ = bufio.NewReader(out).ReadString('\n')
	_, err := Find("victim")
	testenv.Must(t, errors.Join(err, child.Process.Kill()))
	_ = child.Wait()

	all, err := Sessions()
	dir, _ := registryDir()
	if left, _ := os.ReadDir(dir); len(all) != 0 || len(left) != 0 || err != nil {
		t.Errorf("sessions %v, files %v, error %v", all, left, err)
	}
	listen(t, Session{ID: "a2", Name: "victim"})
}

func TestTheSocketServesOnlyThoseWhoCanReadTheRecord(t *testing.T) {
	testenv.Isolate(t)
	srv := listen(t, Session{ID: "a1"})
	for key, served := range map[string]bool{srv.key: true, "": false, "guess": false} {
		socket, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: srv.socket})
		testenv.Must(t, err)
		conn := wire.New(socket)
		testenv.Must(t, conn.Send(hello{key, "upper"}))
		if err := receiveFailure(conn); (err == nil) != served {
			t.Errorf("key %q: %v", key, err)
		}
		conn.Close()
	}
}

func TestASessionOfAnotherVersionIsListedButNotSpokenTo(t *testing.T) {
	testenv.Isolate(t)
	srv := listen(t, Session{ID: "a1"})
	testenv.Must(t, os.WriteFile(srv.record.Name(), []byte(`{"v":1,"id":"a1"}`), 0o600))
	s, err := Find("a1")
	testenv.Must(t, err)
	if _, err := Dial(s, "upper"); err == nil || !strings.Contains(err.Error(), "another version") {
		t.Errorf("got %v", err)
	}
}

func TestAPortIsAPageOnlyWhileMarked(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Must(t, err)
	defer l.Close()
	port := l.Addr().(*net.TCPAddr).AddrPort().Port()
	before := IsPage(port)
	mark, err := MarkPage(port)
	testenv.Must(t, err)
	during := IsPage(port)
	mark.Close()
	if before || !during || IsPage(port) {
		t.Errorf("before %v, during %v, after %v", before, during, IsPage(port))
	}
}
