package limits

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
)

const (
	fixContainer = "in a container, make /sys/fs/cgroup writable, or set the limit on the container itself"
	fixV1        = "run belay as root, or boot with systemd.unified_cgroup_hierarchy=1"
	fixSession   = "log in through systemd (install dbus-user-session; without a login, run " +
		"`sudo loginctl enable-linger $USER` and set XDG_RUNTIME_DIR=/run/user/$(id -u)), or give the service Delegate=yes"
	fixDelegate = "put `[Service]` and `Delegate=cpu io memory pids` on two lines of " +
		"/etc/systemd/system/user@.service.d/delegate.conf, run `sudo systemctl daemon-reload` and log in again"
)

// hostLeaf is where the processes of a claimed cgroup go: a v2 cgroup that hands controllers to its children
// may hold no process itself.
const hostLeaf = "belay-host"

// claiming guards what every sandbox of this process shares: the cgroup that the process is in.
var claiming sync.Mutex

// claim returns a v2 cgroup beneath which sandboxes can have theirs. That is the one this process is in, or,
// if that belongs to systemd, a new scope that the process moves to. A move takes milliseconds, so it is made
// only if insist is set, and once.
func claim(h hierarchy, insist bool) (string, error) {
	if !insist {
		if dir, ok := claimed(h.own); ok {
			return dir, nil
		}
		return "", errors.New("no cgroup is ready")
	}
	claiming.Lock()
	defer claiming.Unlock()
	own := ownV2()
	if dir, ok := claimed(own); ok {
		return dir, nil
	}
	if systemdRuns() && !delegated(own) {
		scope, err := enterScope()
		// Before version 251 systemd left no mark on what it delegated, other than handing it to the user.
		if uid, _ := owner(own); err != nil && (uid == 0 || int(uid) != os.Getuid() || strings.Contains(own, "/user@")) {
			return "", hint.Errorf(fixSession, "systemd gave no scope: %w", err)
		} else if err == nil {
			own = scope
		}
	}
	if err := vacate(own); err != nil {
		return "", hint.Errorf(fixContainer, "the cgroup that belay runs in is not delegated to it: %w", err)
	}
	return own, nil
}

// claimed returns the cgroup to use if nothing has to move first.
func claimed(own string) (string, bool) {
	if filepath.Base(own) == hostLeaf {
		own = filepath.Dir(own)
	} else if len(words(own, "cgroup.type")) > 0 || systemdRuns() {
		return "", false // only the machine's root cgroup has no type, and it alone may keep its processes
	}
	return own, unix.Access(own, unix.W_OK) == nil
}

func ownV2() string {
	for _, h := range hierarchies() {
		if h.v2 {
			return h.own
		}
	}
	return ""
}

func systemdRuns() bool {
	_, err := os.Stat("/run/systemd/system")
	return err == nil
}

// delegated reports whether systemd has promised to leave alone what is beneath a cgroup.
func delegated(dir string) bool {
	for _, name := range []string{"user.delegate", "trusted.delegate"} {
		if n, err := unix.Getxattr(dir, name, nil); err == nil && n > 0 {
			return true
		}
	}
	return false
}

// enterScope has systemd move this process to a delegated scope, which systemd removes when it is empty. Only
// systemd can: a login session's cgroup and the user's own have no common ancestor that the user may write.
func enterScope() (string, error) {
	busctl, err := findBusctl()
	if err != nil {
		return "", err
	}
	bus := "--user"
	if os.Getuid() == 0 {
		bus = "--system"
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	unit := fmt.Sprintf("belay-%016x.scope", rand.Uint64())
	cmd := exec.CommandContext(ctx, busctl, bus, "--timeout=120", "call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1",
		"org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", "4",
		"PIDs", "au", "1", strconv.Itoa(os.Getpid()), "Delegate", "b", "true",
		"Description", "s", "belay sandbox", "CollectMode", "s", "inactive-or-failed", "0")
	cmd.Dir = "/"
	if out, err := cmd.CombinedOutput(); err != nil {
		reason, _, _ := strings.Cut(string(out), "\n")
		return "", fmt.Errorf("busctl: %s (%w)", reason, err)
	}
	// The call only queues a job.
	for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
		if own := ownV2(); filepath.Base(own) == unit {
			return own, nil
		}
	}
	return "", fmt.Errorf("%s did not start", unit)
}

// findBusctl does not search PATH, which may name a folder that a sandbox can write.
func findBusctl() (string, error) {
	for _, path := range []string{"/usr/bin/busctl", "/bin/busctl", "/run/current-system/sw/bin/busctl"} {
		if unix.Access(path, unix.X_OK) == nil {
			return path, nil
		}
	}
	return "", errors.New("busctl is not installed")
}

// vacate moves the processes of a cgroup one level down, where the same limits apply to them.
func vacate(dir string) error {
	leaf := filepath.Join(dir, hostLeaf)
	if err := os.Mkdir(leaf, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	for range 100 { // they may be forking meanwhile
		pids := words(dir, "cgroup.procs")
		if len(pids) == 0 {
			return nil
		}
		for _, pid := range pids {
			if err := write(leaf, "cgroup.procs", pid); err != nil && !errors.Is(err, unix.ESRCH) {
				return err
			}
		}
	}
	return fmt.Errorf("%s holds processes that belay cannot move", dir)
}
