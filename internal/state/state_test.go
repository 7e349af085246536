package state

import (
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func open(t *testing.T, root string) *Workspace {
	t.Helper()
	ws, err := Open(root)
	testenv.Must(t, err)
	return ws
}

func TestStateFollowsAMoveAndNotANewClone(t *testing.T) {
	dir := testenv.Isolate(t)
	a, b := filepath.Join(dir, "a"), filepath.Join(dir, "b")
	testenv.Must(t, os.Mkdir(a, 0o755))
	first := open(t, a)
	testenv.Must(t, os.Rename(a, b))
	if moved := open(t, b); moved.Dir != first.Dir || moved.Root != b {
		t.Errorf("after a move: %+v, before: %+v", moved, first)
	}
	testenv.Must(t, os.Remove(b))
	time.Sleep(20 * time.Millisecond) // birth times advance by the kernel's tick
	testenv.Must(t, os.Mkdir(b, 0o755))
	if open(t, b).Dir == first.Dir {
		t.Error("a new folder at an old path inherited its state")
	}
	all, err := All()
	testenv.Must(t, err)
	if len(all) != 2 || all[0].Present() == all[1].Present() {
		t.Errorf("want one present and one replaced workspace, got %+v", all)
	}
}

func TestFindStopsShortOfHome(t *testing.T) {
	testenv.Isolate(t)
	home := os.Getenv("HOME")
	testenv.Write(t, home, map[string]string{".git/HEAD": "", "loose/x": "", "repo/.git": "", "repo/a/b/x": ""})
	for cwd, want := range map[string]string{"loose": "loose", "repo/a/b": "repo", "repo": "repo"} {
		if got, err := Find(filepath.Join(home, cwd)); err != nil || got != filepath.Join(home, want) {
			t.Errorf("Find(%s) = %s, %v; want %s", cwd, got, err, want)
		}
	}
}

func TestStepNumbersAreNeverShared(t *testing.T) {
	ws := open(t, testenv.Isolate(t))
	var seen sync.Map
	var wg sync.WaitGroup
	for range 200 {
		wg.Go(func() {
			n, err := ws.NextStep()
			if _, again := seen.LoadOrStore(n, true); again || err != nil || n < 1 || n > 200 {
				t.Errorf("step %d, seen before: %v, %v", n, again, err)
			}
		})
	}
	wg.Wait()
}
