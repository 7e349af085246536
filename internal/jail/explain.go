package jail

import (
	"errors"
	"os"
	"strings"
	"syscall"

	"github.com/belay-sandbox/belay/internal/hint"
)

const askDoctor = "`belay doctor` says what this machine lacks, and how to get it"

func sysctlIs(name, value string) bool {
	data, err := os.ReadFile("/proc/sys/" + name)
	return err == nil && strings.TrimSpace(string(data)) == value
}

func explainClone(err error, shared bool) error {
	var errno syscall.Errno
	errors.As(err, &errno)
	fix := askDoctor
	switch {
	case errno == syscall.EAGAIN:
		fix = "there are too many processes: raise the limit with ulimit -u"
	case errno == syscall.ENOENT:
		fix = "belay needs /proc to be mounted"
	case shared:
	case errno == syscall.ENOSPC:
		fix = "raise the limits on namespaces: sysctl user.max_user_namespaces=15000 (likewise mnt, pid, net, ipc, uts, cgroup)"
	case errno == syscall.EINVAL || errno == syscall.ENOSYS:
		fix = "this kernel has no user namespaces: under WSL, use version 2; or ask for less with --isolation minimal"
	case sysctlIs("kernel/unprivileged_userns_clone", "0"):
		fix = "allow them with sysctl kernel.unprivileged_userns_clone=1"
	default:
		fix = privilegeHint()
	}
	return hint.Errorf(fix, "cannot make the sandbox's namespaces: %w", errno)
}

// privilegeHint explains being refused something that the owner of a user namespace normally may do.
func privilegeHint() string {
	if os.Getenv("BELAY_SESSION") != "" {
		return "this is already inside a belay sandbox: run it outside"
	}
	if sysctlIs("kernel/apparmor_restrict_unprivileged_userns", "1") {
		return "AppArmor restricts user namespaces here: `belay doctor` prints the profile that allows them for belay"
	}
	return "a container or another sandbox forbids it: `belay doctor` prints the flags that Docker needs"
}

func explainFuse(err error) error {
	fix := "let your user open it (chmod 666 /dev/fuse; in Docker, --device /dev/fuse)"
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, syscall.ENODEV) {
		fix = "load it with modprobe fuse (in Docker, pass --device /dev/fuse)"
	}
	return hint.Errorf(fix+", or do without file rules and undo: --isolation partial", "cannot open /dev/fuse: %w", err)
}
