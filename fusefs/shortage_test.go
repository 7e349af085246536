package fusefs

import (
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// withoutDescriptors runs do while the server can open nothing.
func (m *mount) withoutDescriptors(do func()) {
	var usual unix.Rlimit
	pid := m.server.Process.Pid
	m.must(unix.Prlimit(pid, unix.RLIMIT_NOFILE, nil, &usual))
	m.must(unix.Prlimit(pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: usual.Max}, nil))
	do()
	m.must(unix.Prlimit(pid, unix.RLIMIT_NOFILE, &usual, nil))
}

func TestHostEditsShowOnceThereAreDescriptorsAgain(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"d/f": "old", "moved/f": "", "last": ""})
	m.sh("cat d/f moved/f last")
	m.withoutDescriptors(func() {
		m.must(os.Rename(m.out("moved"), m.out("elsewhere"))) // the server lets go of its open folders
		m.must(write(m.out("d/f"), "newer"))
		m.must(os.Chmod(m.out("last"), 0o700))
		testenv.Eventually(t, "the events have been read", func() bool {
			info, err := os.Stat(m.in("last"))
			return err == nil && info.Mode() == 0o700
		})
	})
	testenv.Eventually(t, "the size follows", func() bool { // an open would look afresh
		info, err := os.Stat(m.in("d/f"))
		return err == nil && info.Size() == 5
	})
}

func TestFileHeldForARetryThatNeverComesIsLetGo(t *testing.T) {
	var r retries
	fd, err := unix.Open("/dev/null", unix.O_PATH|unix.O_CLOEXEC, 0)
	testenv.Must(t, err)
	slot := r.slot(5)
	slot.reset(5)
	slot.pinned, slot.fd = true, fd
	r.clear(slot.since.Add(-time.Second))
	equal(t, "held while it is recent", slot.pinned, true)
	r.clear(slot.since.Add(time.Second))
	equal(t, "held later", slot.pinned, false)
}

func TestHostErrorsNeverSwitchAnOperationOffOrHangIt(t *testing.T) {
	const notSupp = unix.Errno(524) // the kernel's own ENOTSUPP
	for host, want := range map[unix.Errno]unix.Errno{unix.ENOSYS: unix.EOPNOTSUPP, notSupp: unix.EIO, unix.ENOSPC: unix.ENOSPC} {
		equal(t, host.Error(), status(host), want)
	}
}
