package soak

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/control"
)

// A fault strikes once, and has put everything back when it returns. Each is repeated by a goroutine of its own,
// which rests for up to the given time in between.
type fault struct {
	strike func()
	rest   time.Duration
}

func (w *world) faults() map[string]fault {
	const ms = time.Millisecond
	return map[string]fault{
		"host edit":        {w.editOnHost, 20 * ms},
		"policy edit":      {w.editPolicy, 900 * ms},
		"full disk":        {w.fillDisk, 4000 * ms},
		"no descriptors":   {w.takeDescriptors, 300 * ms},
		"no watches":       {w.takeWatches, 3000 * ms},
		"stalled resolver": {w.stallResolver, 5000 * ms},
		"stalled upstream": {w.stallUpstream, 5000 * ms},
		"stopped process":  {w.stopProcess, 200 * ms},
		"killed command":   {w.killCommand, 700 * ms},
		"belay stop":       {w.stopSession, 3000 * ms},
		"killed belay":     {w.killBelay, 2500 * ms},
	}
}

func pause(most time.Duration) { time.Sleep(rand.N(most)) }

func oneOf[T any](list ...T) T { return list[rand.N(len(list))] }

// editOnHost ignores errors, as the disk may be full.
func (w *world) editOnHost() {
	dir := fmt.Sprintf("%s/host/%d", oneOf(w.lanes...).Workspace, rand.N(4))
	file, content := fmt.Sprintf("%s/%d", dir, rand.N(4)), []byte(fmt.Sprintf("%020d", rand.Uint64()))
	_ = os.MkdirAll(dir, 0o755)
	switch rand.N(10) {
	case 0:
		_ = os.RemoveAll(dir)
	case 1:
		_ = os.Rename(dir, filepath.Join(dir, "..", fmt.Sprint(rand.N(6))))
	case 2:
		_ = os.Remove(file)
	case 3, 4, 5:
		_ = os.WriteFile(file+"~", content, 0o644)
		_ = os.Rename(file+"~", file)
	default:
		_ = os.WriteFile(file, content, 0o644)
	}
}

func (w *world) editPolicy() {
	good := w.policy(rand.N(2) == 0)
	w.savePolicy(oneOf(good, good, good, good+"unknown: {}\n", strings.Replace(good, "[read]", "[read", 1)))
}

// fillDisk shrinks a disk to about what it holds, in bytes or in files, and takes away whatever is freed.
func (w *world) fillDisk() {
	disk, bytes := oneOf(w.disks...), rand.N(4) > 0
	for range 1 + rand.N(20) {
		var st unix.Statfs_t
		w.check(unix.Statfs(disk, &st))
		option := fmt.Sprintf("nr_inodes=%d", st.Files-st.Ffree+rand.N[uint64](3))
		if bytes {
			option = fmt.Sprintf("nr_blocks=%d", st.Blocks-st.Bfree+rand.N[uint64](8))
		}
		_ = unix.Mount("", disk, "", unix.MS_REMOUNT, option) // fails if it holds more by now
		pause(150 * time.Millisecond)
	}
	w.check(unix.Mount("", disk, "", unix.MS_REMOUNT, diskSize))
}

// limitDescriptors does nothing to a supervisor that has gone.
func limitDescriptors(pid, n int) {
	_ = unix.Prlimit(pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(n), Max: descriptorLimit}, nil)
}

// takeDescriptors leaves a supervisor a few, so that an operation can fail at any of its steps.
func (w *world) takeDescriptors() {
	l := oneOf(w.lanes...)
	l.shortages.Add(1)
	defer l.shortages.Add(1)
	pid := l.pid()
	for range 1 + rand.N(10) {
		limitDescriptors(pid, max(len(descriptors(pid))-4+rand.N(10), fewestDescriptors))
		pause(100 * time.Millisecond)
	}
	limitDescriptors(pid, descriptorLimit)
}

// starveReload saves a policy, and has the descriptors come and go faster than it loads.
func (w *world) starveReload(shut bool) {
	w.savePolicy(w.policy(shut))
	for end := time.Now().Add(2 * time.Second); time.Now().Before(end); pause(100 * time.Microsecond) {
		for _, l := range w.lanes {
			limitDescriptors(l.pid(), oneOf(fewestDescriptors, descriptorLimit, descriptorLimit))
		}
	}
	w.limitAll(descriptorLimit)
}

// starveWatchers edits on the host while no supervisor can open a folder to look.
func (w *world) starveWatchers() {
	w.limitAll(fewestDescriptors)
	defer w.limitAll(descriptorLimit)
	for range 100 {
		w.editOnHost()
		pause(4 * time.Millisecond)
	}
}

func (w *world) limitAll(descriptors int) {
	for _, l := range w.lanes {
		limitDescriptors(l.pid(), descriptors)
	}
}

// takeWatches lowers a limit of the test's own user namespace.
func (w *world) takeWatches() {
	limit := "/proc/sys/user/" + oneOf("max_fanotify_marks", "max_fanotify_marks", "max_fanotify_groups")
	usual, err := os.ReadFile(limit)
	w.check(err)
	w.check(os.WriteFile(limit, []byte("0"), 0))
	pause(3 * time.Second)
	w.check(os.WriteFile(limit, usual, 0))
}

func (w *world) stallResolver() {
	w.resolverStalled.Store(true)
	defer w.resolverStalled.Store(false)
	pause(4 * time.Second)
}

func (w *world) stallUpstream() {
	w.upstreamStall.Lock()
	defer w.upstreamStall.Unlock()
	pause(4 * time.Second)
}

// Signals can only reach the test's own pid namespace, and their errors only say that the process has gone.

func (w *world) stopProcess() {
	supervisor := oneOf(w.lanes...).pid()
	pid := oneOf(append(descendants(supervisor), supervisor, supervisor)...)
	_ = unix.Kill(pid, unix.SIGSTOP)
	pause(time.Second)
	_ = unix.Kill(pid, unix.SIGCONT)
}

func (w *world) killCommand() {
	for _, init := range children(oneOf(w.lanes...).pid()) {
		if commands := descendants(init); len(commands) > 0 {
			_ = unix.Kill(oneOf(commands...), oneOf(unix.SIGKILL, unix.SIGTERM))
		}
	}
}

func (w *world) killBelay() {
	l := oneOf(w.lanes[steadyLanes:]...)
	victims := children(l.pid())
	if l.mortal {
		victims = append(victims, l.pid(), l.pid())
	}
	if len(victims) > 0 {
		_ = unix.Kill(oneOf(victims...), unix.SIGKILL)
	}
}

func (w *world) stopSession() {
	sessions, _ := control.Sessions() // the disk may be full
	pid := oneOf(w.lanes[steadyLanes:]...).pid()
	for _, s := range sessions {
		if s.PID != pid {
			continue
		}
		if conn, err := control.Dial(s, control.OpStop); err == nil {
			_ = conn.Close()
		}
	}
}
