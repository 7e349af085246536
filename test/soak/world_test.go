package soak

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/sandbox"
)

// The names under which the test binary plays its parts.
const (
	reaperName     = "soak-reaper"
	testName       = "soak-test"
	supervisorName = "soak-supervisor"
	agentName      = "soak-agent"
)

func TestMain(m *testing.M) {
	sandbox.Init()
	switch filepath.Base(os.Args[0]) {
	case reaperName:
		os.Exit(reap())
	case supervisorName:
		supervise()
	case agentName:
		os.Exit(act(os.Args[1]))
	default:
		os.Exit(m.Run())
	}
}

// inOwnWorld reports whether this is the run of the test that has its own users, mounts, network and
// processes. If it is not, it has made that run.
func inOwnWorld(t *testing.T, timeout time.Duration) bool {
	if os.Args[0] == testName && os.Getppid() == 1 {
		return true
	}
	testenv.SkipInside(t)
	scratch := testenv.Scratch(t)
	output, w, err := os.Pipe()
	testenv.Must(t, err)
	defer output.Close()
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{reaperName, "-test.run=^" + t.Name() + "$", "-test.v", "-test.timeout=" + timeout.String()},
		Env: append(os.Environ(), "TMPDIR="+scratch), Stdout: w, Stderr: w,
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWPID,
		UidMappings: sameIDs(os.Getuid()), GidMappings: sameIDs(os.Getgid()), GidMappingsEnableSetgroups: os.Getuid() == 0,
		AmbientCaps: []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_SYS_RESOURCE},
		Pdeathsig:   unix.SIGKILL,
	}
	runtime.LockOSThread() // for good: Pdeathsig follows the thread, and so does a mount namespace
	testenv.Must(t, showFUSEConnections())
	testenv.Must(t, errors.Join(cmd.Start(), w.Close(), output.SetReadDeadline(time.Now().Add(timeout+patience))))
	if _, err := io.Copy(t.Output(), output); err != nil {
		t.Error(err, cmd.Process.Kill())
	}
	// Process 1 ends only after all others, so one that is stuck in the kernel would hold Wait for ever.
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	select {
	case err := <-ended:
		testenv.Must(t, err)
	case <-time.After(patience):
		t.Fatalf("processes outlive SIGKILL, and docs/troubleshooting.md says how to release them:\n%s", waiting(descendants(cmd.Process.Pid)))
	}
	return false
}

// showFUSEConnections mounts fusectl for this thread and its children, as systemd does for a machine. belay needs it
// to end after a kill, and cannot mount it in a user namespace.
func showFUSEConnections() error {
	if os.Getuid() != 0 {
		return nil
	}
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	if err := unix.Mount("fusectl", "/sys/fs/fuse/connections", "fusectl", 0, ""); !errors.Is(err, unix.EBUSY) {
		return err
	}
	return nil // it was mounted already
}

func sameIDs(own int) []syscall.SysProcIDMap {
	if os.Getuid() == 0 {
		return []syscall.SysProcIDMap{{Size: 1 << 16}}
	}
	return []syscall.SysProcIDMap{{ContainerID: own, HostID: own, Size: 1}}
}

// reap is process 1 of that world. It collects the orphans, and returns the test's status.
func reap() int {
	test, err := furnish()
	for err == nil {
		var status unix.WaitStatus
		var pid int
		if pid, err = unix.Wait4(-1, &status, 0, nil); pid == test {
			return status.ExitStatus()
		} else if err == unix.EINTR { //nolint:errorlint // never wrapped
			err = nil
		}
	}
	fmt.Fprintln(os.Stderr, err)
	return 1
}

func furnish() (test int, err error) {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return 0, fmt.Errorf("making the mounts private: %w", err)
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return 0, fmt.Errorf("mounting /proc: %w", err)
	}
	if out, err := exec.Command("ip", "link", "set", "lo", "up").CombinedOutput(); err != nil {
		return 0, fmt.Errorf("ip: %w: %s", err, out)
	}
	return syscall.ForkExec("/proc/self/exe", append([]string{testName}, os.Args[1:]...),
		&syscall.ProcAttr{Env: os.Environ(), Files: []uintptr{0, 1, 2}})
}

// startPlain starts a program without the capabilities that an ordinary user has only for the test's sake.
func startPlain(cmd *exec.Cmd) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0); err != nil {
		return err
	}
	return cmd.Start()
}
