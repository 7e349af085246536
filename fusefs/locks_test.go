package fusefs

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func tryLock(file *os.File, kind string) error {
	if kind == "flock" {
		return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	}
	return unix.FcntlFlock(file.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
}

func TestLocksExcludeAcrossTheMount(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"f": ""})
	for _, kind := range []string{"flock", "fcntl"} {
		for _, flags := range []int{os.O_WRONLY, os.O_RDWR} {
			inside, outside := m.open(m.in("f"), flags), m.open(m.out("f"), flags)
			m.must(tryLock(inside, kind))
			equal(t, kind+" on the host", errnoOf(tryLock(outside, kind)), unix.EAGAIN)
			inside.Close()
			testenv.Eventually(t, "closing unlocks", func() bool { return tryLock(outside, kind) == nil })
			inside = m.open(m.in("f"), flags)
			equal(t, kind+" inside", errnoOf(tryLock(inside, kind)), unix.EAGAIN)
			inside.Close()
			outside.Close()
		}
	}
}

func TestLateReleaseLeavesANewerLockAlone(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"f": ""})
	first := m.open(m.in("f"), os.O_WRONLY)
	m.must(tryLock(first, "fcntl"))
	child := exec.Command("sleep", "600")
	child.ExtraFiles = []*os.File{first}
	m.must(child.Start())
	m.must(first.Close())
	m.must(tryLock(m.open(m.in("f"), os.O_WRONLY), "fcntl"))
	before := m.descriptors()
	m.must(child.Process.Kill())
	_ = child.Wait() // it reports the signal
	testenv.Eventually(t, "the first handle is released", func() bool { return m.descriptors() < before })
	equal(t, "locking on the host", errnoOf(tryLock(m.open(m.out("f"), os.O_WRONLY), "fcntl")), unix.EAGAIN)
}

func TestWaitForALockCanBeKilled(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"f": ""})
	m.must(tryLock(m.open(m.out("f"), os.O_RDWR), "flock"))
	equal(t, "status", m.sh("timeout 0.2 flock f true || echo $?"), "124\n")
}

func TestCounterUnderALockLosesNoUpdate(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"n": "0000"})
	var wg sync.WaitGroup
	for _, path := range []string{m.in("n"), m.in("n"), m.out("n")} {
		file := m.open(path, os.O_RDWR)
		wg.Go(func() {
			lock := func(kind int16) error {
				return unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLKW, &unix.Flock_t{Type: kind})
			}
			for range 100 {
				buf := make([]byte, 4)
				locked := lock(unix.F_WRLCK)
				_, read := file.ReadAt(buf, 0)
				count, _ := strconv.Atoi(string(buf))
				_, written := file.WriteAt(fmt.Appendf(nil, "%04d", count+1), 0)
				if err := stricter(locked, read, written, lock(unix.F_UNLCK)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	equal(t, "count", contentOf(m.out("n")), "0300")
}

func sqlite(path, statements string) (string, error) {
	out, err := exec.Command("sqlite3", path, statements).CombinedOutput()
	return strings.TrimSpace(string(out)), err
}

// holdDatabase commits one row and keeps the connection until the result is called.
func holdDatabase(t *testing.T, path string) (release func()) {
	cmd := exec.Command("sqlite3", path)
	in, err := cmd.StdinPipe()
	testenv.Must(t, err)
	out, err := cmd.StdoutPipe()
	testenv.Must(t, err)
	testenv.Must(t, cmd.Start())
	fmt.Fprintln(in, "pragma busy_timeout=30000; insert into t values (1); select 'ready';")
	for lines := bufio.NewScanner(out); lines.Scan() && lines.Text() != "ready"; {
	}
	return func() {
		in.Close()
		testenv.Must(t, cmd.Wait())
	}
}

func newDatabase(t *testing.T) (one, two *mount) {
	testenv.Need(t, "sqlite3")
	one = newMount(t, setup{}, nil)
	_, err := sqlite(one.out("db"), "pragma journal_mode=wal; create table t (x)")
	one.must(err)
	return one, mountFolder(t, setup{Root: one.host})
}

func TestSecondSideOfAWALDatabaseGetsALockError(t *testing.T) {
	one, two := newDatabase(t)
	host := one.out("db")
	for _, sides := range [][2]string{{host, one.in("db")}, {one.in("db"), host}, {one.in("db"), two.in("db")}} {
		release := holdDatabase(t, sides[0])
		if out, err := sqlite(sides[1], "insert into t values (2)"); err == nil || !strings.Contains(out, "database is locked") {
			t.Errorf("%s while %s is open: %v, %s", sides[1], sides[0], err, out)
		}
		for _, path := range sides { // the same side may, and after the release so may the other
			if out, err := sqlite(path, "pragma busy_timeout=30000; insert into t values (3)"); err != nil {
				t.Errorf("%s: %v, %s", path, err, out)
			}
			release()
			release = func() {}
		}
	}
	count, _ := sqlite(host, "select count(*) from t; pragma integrity_check")
	equal(t, "rows", count, "9\nok")
}

func TestWALDatabaseWrittenFromAllSidesLosesNoCommit(t *testing.T) {
	one, two := newDatabase(t)
	var wg sync.WaitGroup
	committed := make([]int, 4)
	for i, path := range []string{one.out("db"), one.in("db"), one.in("db"), two.in("db")} {
		wg.Go(func() {
			for range 25 {
				if _, err := sqlite(path, "pragma busy_timeout=100; pragma synchronous=off; insert into t values (1)"); err == nil {
					committed[i]++
				}
			}
		})
	}
	wg.Wait()
	count, _ := sqlite(one.out("db"), "select count(*) from t; pragma integrity_check")
	equal(t, fmt.Sprint("rows after ", committed), count, fmt.Sprint(committed[0]+committed[1]+committed[2]+committed[3], "\nok"))
}
