package seccomp

import (
	"encoding/binary"
	"errors"
	"maps"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/elastic/go-seccomp-bpf/arch"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/seccomp/notify"
	"github.com/belay-sandbox/belay/internal/testenv"
)

const (
	allowed  = unix.SECCOMP_RET_ALLOW
	reported = unix.SECCOMP_RET_USER_NOTIF
	killed   = unix.SECCOMP_RET_KILL_PROCESS
	eperm    = unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)
	enosys   = unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)

	noProtocol = unix.SECCOMP_RET_ERRNO | uint32(unix.EPROTONOSUPPORT)
)

var machines = [][2]*arch.Info{{arch.X86_64, arch.I386}, {arch.AARCH64, arch.ARM}}

// emulate returns a function that runs a machine's filter on one call.
func emulate(t *testing.T, o Options, abis [2]*arch.Info, listener bool) func(id arch.AuditArch, number int, args ...uint64) uint32 {
	t.Helper()
	f, err := New(o)
	testenv.Must(t, err)
	f.abis = [2]abi{ours[abis[0]], ours[abis[1]]}
	program := f.Program(listener)
	var instructions []bpf.Instruction
	for _, i := range program {
		instructions = append(instructions, bpf.RawInstruction{Op: i.Code, Jt: i.Jt, Jf: i.Jf, K: i.K}.Disassemble())
	}
	vm, err := bpf.NewVM(instructions)
	testenv.Must(t, err)
	return func(id arch.AuditArch, number int, args ...uint64) uint32 {
		data := make([]byte, 64) // the emulator loads words in network order
		binary.BigEndian.PutUint32(data, uint32(number))
		binary.BigEndian.PutUint32(data[4:], uint32(id))
		for i, arg := range args {
			binary.BigEndian.PutUint32(data[16+8*i:], uint32(arg))
			binary.BigEndian.PutUint32(data[20+8*i:], uint32(arg>>32))
		}
		verdict, err := vm.Run(data)
		testenv.Must(t, err)
		return uint32(verdict)
	}
}

func TestVerdictsOnEveryABI(t *testing.T) {
	type call struct {
		name string
		args []uint64
		want uint32
	}
	plain := func(want uint32, names string) (calls []call) {
		for name := range strings.FieldsSeq(names) {
			calls = append(calls, call{name, nil, want})
		}
		return calls
	}
	for name, test := range map[string]struct {
		options  Options
		listener bool
		calls    []call
	}{
		"default": {calls: slices.Concat(
			plain(eperm, "ptrace process_vm_readv process_vm_writev pidfd_getfd mount umount umount2 fsopen fsconfig fsmount "+
				"fspick move_mount open_tree open_tree_attr mount_setattr pivot_root setns reboot kexec_load kexec_file_load "+
				"init_module finit_module delete_module bpf keyctl add_key request_key userfaultfd"),
			plain(enosys, "io_uring_setup io_uring_enter io_uring_register clone3"),
			plain(allowed, "read openat execve clone unshare personality ioctl seccomp landlock_restrict_self"),
			[]call{
				{"clone", []uint64{unix.CLONE_NEWUSER | uint64(unix.SIGCHLD)}, eperm},
				{"unshare", []uint64{unix.CLONE_NEWUSER}, eperm},
				{"personality", []uint64{noRandomize}, allowed},
				{"personality", []uint64{0x400000}, eperm},
				{"socket", []uint64{unix.AF_INET6}, allowed},
				{"socket", []uint64{unix.AF_VSOCK}, eperm},
				{"socket", []uint64{unix.AF_ALG}, eperm},
				{"socketpair", []uint64{unix.AF_TIPC}, eperm},
				{"socketcall", []uint64{1}, eperm},
				{"socketcall", []uint64{8}, eperm},
				{"socketcall", []uint64{3}, allowed},
				{"socket", []uint64{unix.AF_INET, unix.SOCK_STREAM, unix.IPPROTO_MPTCP}, allowed},
				{"sendto", []uint64{0, 0, 0, unix.MSG_FASTOPEN}, allowed},
				{"ioctl", []uint64{0, unix.TIOCSTI}, eperm},
				{"ioctl", []uint64{0, 1<<32 | unix.TIOCSTI}, eperm},
				{"ioctl", []uint64{0, unix.TIOCLINUX}, eperm},
				{"ptrace", []uint64{unix.PTRACE_SEIZE}, eperm},
			})},
		"listener": {Options{Exec: true}, true, plain(reported, "execve execveat ptrace io_uring_setup")},
		"no gate":  {Options{}, true, plain(allowed, "execve execveat")},
		"kill":     {Options{Kill: true}, false, slices.Concat(plain(killed, "bpf"), plain(enosys, "io_uring_setup clone3"))},
		"lifted":   {Options{Allow: []string{"ptrace", "bpf"}, Deny: []string{"bpf"}}, false, slices.Concat(plain(allowed, "ptrace"), plain(eperm, "bpf"))},
		"added": {Options{Deny: []string{"chown", "connect", "shmget", "io_uring_setup", "clone3"}}, false,
			plain(eperm, "chown chown32 connect socketcall shmget ipc io_uring_setup clone3")},
		"nested": {Options{Nested: true}, false, slices.Concat(
			plain(allowed, "mount umount2 pivot_root setns clone3"), plain(eperm, "ptrace bpf"),
			[]call{{"clone", []uint64{unix.CLONE_NEWUSER | unix.CLONE_NEWCGROUP}, allowed}})},
		"nested under root": {Options{Nested: true, Root: true}, false, []call{
			{"mount", nil, allowed},
			{"clone3", nil, enosys},
			{"clone", []uint64{unix.CLONE_NEWUSER | unix.CLONE_NEWNS}, allowed},
			{"clone", []uint64{unix.CLONE_NEWUSER | unix.CLONE_NEWCGROUP}, eperm},
			{"unshare", []uint64{unix.CLONE_NEWCGROUP}, eperm},
		}},
		"host network": {Options{HostNetwork: true}, false, []call{
			{"ptrace", nil, eperm},
			{"read", []uint64{unix.AF_INET, unix.SOCK_SEQPACKET}, allowed},
			{"socket", []uint64{unix.AF_INET, unix.SOCK_STREAM | unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK}, allowed},
			{"socket", []uint64{unix.AF_INET6, unix.SOCK_STREAM, unix.IPPROTO_TCP}, allowed},
			{"socket", []uint64{unix.AF_INET, unix.SOCK_DGRAM, unix.IPPROTO_UDP}, allowed},
			{"socket", []uint64{unix.AF_UNIX, unix.SOCK_SEQPACKET}, allowed},
			{"socket", []uint64{unix.AF_VSOCK, unix.SOCK_STREAM}, eperm},
			{"socket", []uint64{unix.AF_INET, unix.SOCK_STREAM, unix.IPPROTO_MPTCP}, noProtocol},
			{"socket", []uint64{unix.AF_INET6, unix.SOCK_DGRAM, unix.IPPROTO_ICMPV6}, noProtocol},
			{"socket", []uint64{unix.AF_INET6, unix.SOCK_SEQPACKET}, noProtocol},
			{"sendto", []uint64{0, 0, 0, unix.MSG_NOSIGNAL}, allowed},
			{"sendto", []uint64{0, 0, 0, unix.MSG_FASTOPEN}, eperm},
			{"sendmsg", []uint64{0, 0, unix.MSG_FASTOPEN}, eperm},
			{"sendmmsg", []uint64{0, 0, 0, unix.MSG_FASTOPEN}, eperm},
			{"socketcall", []uint64{11}, eperm},
		}},
	} {
		for _, abis := range machines {
			run := emulate(t, test.options, abis, test.listener)
			for _, abi := range abis {
				for _, c := range test.calls {
					if !Known(c.name) {
						t.Fatalf("no call is named %s", c.name)
					}
					if number, ok := abi.SyscallNames[c.name]; ok {
						if got := run(abi.ID, number, c.args...); got != c.want {
							t.Errorf("%s: %s %s%x: got %#x, want %#x", name, abi.Name, c.name, c.args, got, c.want)
						}
					}
				}
			}
		}
	}
}

func TestX32AndForeignABIsAreRefusedWhole(t *testing.T) {
	run := emulate(t, Options{Exec: true}, machines[0], true)
	for number := range arch.X32.SyscallNumbers {
		if got := run(arch.X32.ID, number|arch.X32.SeccompMask); got != enosys {
			t.Errorf("x32 call %d: %#x", number, got)
		}
	}
	if got := run(arch.ARM.ID, 1); got != killed {
		t.Errorf("foreign ABI: %#x", got)
	}
}

func TestALongDenyListRefusesExactlyItsCalls(t *testing.T) {
	const spared = vital + " getppid"
	deny := slices.DeleteFunc(slices.Collect(maps.Keys(arch.X86_64.SyscallNames)), func(name string) bool { return hasWord(spared, name) })
	run := emulate(t, Options{Deny: deny}, machines[0], false)
	for _, abi := range machines[0] {
		for name := range arch.X86_64.SyscallNames {
			if number, ok := abi.SyscallNames[name]; ok && (run(abi.ID, number) == allowed) != hasWord(spared, name) {
				t.Errorf("%s %s: %#x", abi.Name, name, run(abi.ID, number))
			}
		}
	}
}

func TestEveryDefaultRuleNamesARealCall(t *testing.T) {
	for name := range defaults(Options{HostNetwork: true}) {
		if !Known(name) {
			t.Error(name)
		}
	}
}

func TestUnknownAndVitalNamesAreErrors(t *testing.T) {
	for _, o := range []Options{{Allow: []string{"ptarce"}}, {Deny: []string{"ptarce"}}, {Deny: []string{"futex"}}, {Deny: []string{"sendmsg"}}} {
		if _, err := New(o); err == nil {
			t.Errorf("%+v was accepted", o)
		}
	}
}

// The filter goes on one thread, which ends with its goroutine.
func TestListenerHoldsACallAndThereIsOnlyOne(t *testing.T) {
	if err := notify.CanListen(); err != nil {
		testenv.Lacks(t, "a seccomp listener")
	}
	f, err := New(Options{Deny: []string{"getppid"}})
	testenv.Must(t, err)
	program := f.Program(true)
	listeners, results := make(chan int, 1), make(chan error, 2)
	var filtered func()
	filtered = func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			done := make(chan bool)
			go func() { filtered(); close(done) }()
			<-done
			return
		}
		fd, _ := notify.Install(program, true)
		listeners <- fd
		_, _, errno := unix.Syscall(unix.SYS_GETPPID, 0, 0, 0)
		results <- errno
		_, err := notify.Install(program, true)
		results <- err
	}
	go filtered()
	l, err := notify.Listen(<-listeners)
	testenv.Must(t, err)
	defer l.Close()
	for answered := false; !answered; {
		call, ok := l.Receive()
		if !ok {
			t.Fatal("no call")
		}
		if r, refused := f.Refusal(call); !refused || r.Target != "getppid" || r.Rule != "syscalls.deny" {
			t.Fatalf("%+v", r)
		}
		answered = l.Answer(call, unix.EXDEV)
	}
	if err := <-results; !errors.Is(err, unix.EXDEV) {
		t.Errorf("the call ended with %v", err)
	}
	if err := <-results; !errors.Is(err, unix.EBUSY) {
		t.Errorf("a second listener: %v", err)
	}
	l.Stop()
	if _, ok := l.Receive(); ok {
		t.Error("received after Stop")
	}
}

func BenchmarkProgram(b *testing.B) {
	for b.Loop() {
		f, _ := New(Options{Exec: true})
		f.Program(true)
	}
}
