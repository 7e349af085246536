package jail

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
	"kernel.org/pub/linux/libs/security/libcap/psx"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/seccomp/notify"
)

// confine gives up init's privileges, and puts on the calling thread everything that commands inherit. It returns
// the seccomp listener, or -1.
func confine(spec *Spec, tasks []int, shared bool) (int, error) {
	if err := limit(spec, tasks, shared); err != nil {
		return -1, err
	}
	rules, err := landlockRules(spec, shared)
	if err != nil {
		return -1, err
	}
	defer unix.Close(rules)
	var keep uint32
	if spec.Nested && !shared && unix.Getuid() == 0 {
		keep = 1 << unix.CAP_SETFCAP // without it root cannot map itself into a nested user namespace
	}
	if err := dropPrivileges(keep); err != nil {
		return -1, fmt.Errorf("cannot give up privileges: %w", err)
	}
	if err := landlockRestrict(rules); err != nil {
		return -1, err
	}
	if len(spec.Filter) == 0 {
		return -1, nil
	}
	listener, err := notify.Install(spec.Filter, spec.Listen)
	if err != nil {
		return -1, hint.Errorf(askDoctor, "cannot install the system call filter: %w", err)
	}
	return listener, nil
}

func limit(spec *Spec, tasks []int, shared bool) error {
	spareThreads()
	for _, fd := range tasks {
		if _, err := unix.Write(fd, []byte("0")); err != nil {
			return fmt.Errorf("cannot enter the sandbox's cgroup: %w", err)
		}
	}
	if len(tasks) > 0 && !shared {
		if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
			return fmt.Errorf("cannot hide the sandbox's cgroup: %w", err)
		}
	}
	// Set after the clone, this counts the processes of the user namespace rather than all of the user's.
	var now unix.Rlimit
	if n := spec.Processes; n > 0 && unix.Getrlimit(unix.RLIMIT_NPROC, &now) == nil {
		if err := unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: min(n, now.Cur), Max: min(n, now.Max)}); err != nil {
			return fmt.Errorf("cannot limit processes: %w", err)
		}
	}
	return nil
}

// spareThreads makes the runtime start some threads while it can. Init may share the limit on processes with a
// fork bomb, and Go ends a program that is refused a thread.
func spareThreads() {
	const spare = 4
	var locked sync.WaitGroup
	locked.Add(spare)
	for range spare {
		go func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			locked.Wait()
		}()
	}
}

func dropPrivileges(keep uint32) error {
	// Only a thread that execs needs an empty bounding set. The list ends with EINVAL; without namespaces there may
	// be no right to shrink it (EPERM), and then no_new_privs alone keeps an exec from gaining anything.
	for c := uintptr(0); ; c++ {
		if keep>>c&1 != 0 {
			continue
		}
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, c, 0, 0, 0); errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPERM) {
			break
		} else if err != nil {
			return err
		}
	}
	// Not dumpable: no command may read this process's memory or take its descriptors.
	if err := errors.Join(unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)); err != nil {
		return err
	}
	// Capabilities are per thread, and the errands run on any.
	header := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	want := [2]unix.CapUserData{{Permitted: keep}}
	caps := new(want)
	if _, _, errno := psx.Syscall3(unix.SYS_CAPSET, uintptr(unsafe.Pointer(header)), uintptr(unsafe.Pointer(caps)), 0); errno != 0 {
		return errno
	}
	if err := unix.Capget(header, &caps[0]); err != nil || *caps != want {
		return errors.Join(errors.New("capabilities remain"), err)
	}
	return nil
}
