package jail

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
)

// cloneInit starts init, with the crash file as its three streams and socket as supervisorFD.
func (j *Jail) cloneInit(cgroup *os.File, socket int) (err error) {
	sys := &syscall.SysProcAttr{Setsid: true}
	args := []string{initName, sharedArg}
	if !j.shared {
		args = args[:1]
		sys.Cloneflags = unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET |
			unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP
		// An exec takes away all of the new namespace's capabilities but these. Overlays act with the second three.
		sys.AmbientCaps = []uintptr{
			unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_SETPCAP, unix.CAP_DAC_OVERRIDE, unix.CAP_CHOWN, unix.CAP_FOWNER,
			unix.CAP_SETFCAP,
		}
	}
	if cgroup != nil {
		sys.UseCgroupFD, sys.CgroupFD = true, int(cgroup.Fd())
	}
	crash := j.crash.Fd()
	j.pid, err = startSelf(args, &syscall.ProcAttr{
		// A thread in vfork keeps its P, and would hold up a collection until the exec: see runSpawner.
		Env:   []string{"GOMAXPROCS=2", "GOGC=off", "GORACE=halt_on_error=1", "GODEBUG=containermaxprocs=0,updatemaxprocs=0"},
		Files: []uintptr{crash, crash, crash, uintptr(socket)},
		Sys:   sys,
	})
	if err != nil {
		return explainClone(err, j.shared)
	}
	if j.shared {
		return nil
	}
	// The user and group map to themselves: any other number would make git's whole index stale.
	uids, gids := fmt.Sprintf("%[1]d %[1]d 1", os.Geteuid()), fmt.Sprintf("%[1]d %[1]d 1", os.Getegid())
	if j.allIDs {
		uids, gids = identity("/proc/self/uid_map"), identity("/proc/self/gid_map")
	}
	if err := mapIDs(j.pid, uids, gids); err != nil {
		return hint.Errorf(privilegeHint(), "cannot make the sandbox's namespaces: %w", err)
	}
	return nil
}

// startSelf runs this binary again. Asked to map IDs, Go would copy the whole address space for a child that
// waits to be mapped. Mapping them after the exec saves a millisecond.
func startSelf(args []string, attr *syscall.ProcAttr) (pid int, err error) {
	attr.Dir = "/"
	attr.Sys.Cloneflags |= unix.CLONE_VM | unix.CLONE_VFORK
	return syscall.ForkExec("/proc/self/exe", args, attr)
}

func mapIDs(pid int, uids, gids string) error {
	for _, setting := range [][2]string{{"uid_map", uids}, {"setgroups", "deny"}, {"gid_map", gids}} {
		if err := os.WriteFile(fmt.Sprintf("/proc/%d/%s", pid, setting[0]), []byte(setting[1]), 0); err != nil {
			return err
		}
	}
	return nil
}

// canMapAllIDs reports whether root can have every ID inside. The kernel refuses a chown to one that is not
// mapped, and tar would fail.
func canMapAllIDs() bool {
	var caps [2]unix.CapUserData
	const needed = 1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	return os.Geteuid() == 0 && err == nil && caps[0].Effective&needed == needed
}

// identity returns the map that keeps each ID of this process's own map as it is.
func identity(file string) string {
	data, _ := os.ReadFile(file) // an empty map is refused
	var ranges strings.Builder
	for line := range strings.Lines(string(data)) {
		if fields := strings.Fields(line); len(fields) == 3 {
			fmt.Fprintln(&ranges, fields[0], fields[0], fields[2])
		}
	}
	return ranges.String()
}

// strangerNamespace returns a user namespace whose root is the host's nobody, or -1.
func strangerNamespace() int {
	start := func(traced bool) (int, error) {
		// An orphan that asked to be traced would wait for its new parent for ever.
		sys := &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER, Ptrace: traced, Pdeathsig: unix.SIGKILL}
		return startSelf([]string{initName, idleArg}, &syscall.ProcAttr{Sys: sys})
	}
	pid, err := start(true) // it then stops before Go's runtime has cost anything
	if err != nil {
		pid, err = start(false)
	}
	if err != nil {
		return -1
	}
	_ = unix.Kill(pid, unix.SIGKILL) // a process keeps its user namespace until it is reaped
	defer func() { go reap(pid) }()
	if mapIDs(pid, "0 65534 1", "0 65534 1") != nil {
		return -1
	}
	fd, err := unix.Open(fmt.Sprintf("/proc/%d/ns/user", pid), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1
	}
	return fd
}

func reap(pid int) {
	for {
		var status unix.WaitStatus
		if _, err := unix.Wait4(pid, &status, 0, nil); !errors.Is(err, unix.EINTR) && !status.Stopped() {
			return
		}
	}
}
