// Package seccomp builds the sandbox's system call filter, and says why it refused a call.
// It trusts the register values that the kernel reports, and nothing that they point to.
package seccomp

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
)

// Options adjusts the default filter.
type Options struct {
	Allow, Deny []string // names of calls; Deny wins
	Kill        bool     // a refused call is fatal
	Nested      bool     // allow what bubblewrap needs
	Exec        bool     // report every exec to the listener
	Root        bool     // commands run as root
	HostNetwork bool     // there is no network namespace, so only Landlock stands before the host's network
}

// A rule refuses one call, always or for some values of one argument. Only the low 32 bits of that argument
// count, because the kernel ignores the rest.
type rule struct {
	reason string
	hint   string // if there is a better one than to allow the call
	probe  bool   // programs try it and do without, so it looks absent and is never fatal
	listed bool   // from Options.Deny

	arg    uint32
	format string   // describes the argument
	bits   uint32   // refuse if one of these is set
	among  []uint32 // refuse these values
	except []uint32 // refuse all other values
}

const (
	unameFlag, linux32, noRandomize, queryPersonality = 0x20000, 0x8, 0x40000, 0xffffffff

	ptraceGetRegs                          = 12 // x/sys names it on x86 only
	socketcallSocket, socketcallSocketpair = 1, 8
)

func defaults(o Options) map[string]rule {
	rules := make(map[string]rule, 64)
	add := func(names string, r rule) {
		for name := range strings.FieldsSeq(names) {
			rules[name] = r
		}
	}
	const inspects = "it reaches into other processes"
	add("process_vm_readv process_vm_writev pidfd_getfd", rule{reason: inspects})
	// These requests work only on a process that is already attached, which the listener allows for LeakSanitizer.
	add("ptrace", rule{reason: inspects, except: []uint32{ptraceGetRegs, unix.PTRACE_GETREGSET, unix.PTRACE_DETACH}})
	switch {
	case !o.Nested:
		const needs, nest = ", which needs syscalls.nested_sandboxes", "set syscalls.nested_sandboxes: true, or turn off the program's own sandbox"
		add("mount umount umount2 pivot_root fsopen fsconfig fsmount fspick move_mount open_tree open_tree_attr mount_setattr",
			rule{reason: "it changes mounts" + needs, hint: nest})
		add("setns", rule{reason: "it enters another namespace" + needs, hint: nest})
		add("clone unshare", rule{reason: "it makes a user namespace" + needs, hint: nest, bits: unix.CLONE_NEWUSER})
	case o.Root:
		// A cgroup's files check the user and no capability, and mounting them takes a cgroup namespace of one's own.
		add("clone unshare", rule{
			reason: "a cgroup namespace would let root change its own limits and the host's", bits: unix.CLONE_NEWCGROUP,
			hint: "run belay as an ordinary user, or bubblewrap without --unshare-all and --unshare-cgroup",
		})
	}
	add("reboot kexec_load kexec_file_load init_module finit_module delete_module swapon swapoff acct iopl ioperm "+
		"settimeofday stime clock_settime clock_settime64 syslog quotactl quotactl_fd open_by_handle_at",
		rule{reason: "it administers the machine"})
	add("keyctl add_key request_key", rule{reason: "it reaches the user's kernel keyrings"})
	const risky = "it opens a large part of the kernel to attack"
	add("bpf userfaultfd perf_event_open uselib vm86 vm86old", rule{reason: risky})
	add("io_uring_setup io_uring_enter io_uring_register", rule{reason: risky, probe: true})
	// Sanitizers and debuggers turn address randomisation off.
	add("personality", rule{reason: "it selects an unusual execution domain", format: "(%#x)", except: []uint32{
		0, linux32, unameFlag, unameFlag | linux32, noRandomize, noRandomize | linux32, queryPersonality,
	}})
	add("socket socketpair", rule{
		reason: "only unix, IP and netlink sockets stay inside the sandbox", format: "(family %d)",
		except: []uint32{unix.AF_UNIX, unix.AF_INET, unix.AF_INET6, unix.AF_NETLINK},
	})
	const unseen = "a filter cannot see its arguments"
	add("socketcall", rule{reason: unseen, among: []uint32{socketcallSocket, socketcallSocketpair}})
	if o.HostNetwork {
		const fastOpen = "TCP Fast Open connects without Landlock seeing it"
		add("sendmsg", rule{reason: fastOpen, arg: 2, bits: unix.MSG_FASTOPEN})
		add("sendto sendmmsg", rule{reason: fastOpen, arg: 3, bits: unix.MSG_FASTOPEN})
		add("socketcall", rule{reason: unseen})
	}
	add("ioctl", rule{reason: "it types into a terminal", arg: 1, format: "(%#x)", among: []uint32{unix.TIOCSTI, unix.TIOCLINUX}})
	return rules
}

// vital calls are made by the thread of init that starts commands, which is under the filter itself. Refusing one
// would fail every command, or hang init before it has handed the listener over.
const vital = "execve clone pipe2 dup3 fcntl chdir setsid setpgid faccessat newfstatat sendmsg read write close " +
	"exit exit_group futex sched_yield nanosleep getpid tgkill mmap madvise rt_sigaction rt_sigprocmask rt_sigreturn"

// rulesFor applies the options to the default rules.
func rulesFor(o Options) (map[string]rule, error) {
	for _, name := range slices.Concat(o.Allow, o.Deny) {
		if !Known(name) {
			return nil, hint.Errorf("`man 2 syscalls` lists the names", "syscalls: there is no system call named %q", name)
		}
	}
	rules := defaults(o)
	for _, name := range o.Allow {
		delete(rules, name)
	}
	for _, name := range o.Deny {
		if hasWord(vital, name) {
			return nil, hint.Errorf("remove it from syscalls.deny", "syscalls: belay cannot start a command without %s", name)
		}
		for _, spelling := range spellings(name) {
			rules[spelling] = rule{reason: "the policy lists " + name + " in syscalls.deny", hint: "remove it from syscalls.deny", listed: true}
		}
	}
	return rules, nil
}

// spellings returns the names under which the 32-bit ABIs also offer a call.
func spellings(name string) []string {
	names := []string{name, name + "32", name + "64", name + "_time64"}
	switch {
	case hasWord("socket socketpair bind connect listen accept accept4 getsockname getpeername sendto recvfrom "+
		"shutdown setsockopt getsockopt sendmsg recvmsg sendmmsg recvmmsg", name):
		return append(names, "socketcall")
	case strings.HasPrefix(name, "sem"), strings.HasPrefix(name, "shm"), strings.HasPrefix(name, "msg"):
		return append(names, "ipc")
	case name == "umount2":
		return append(names, "umount")
	}
	return names
}

func hasWord(list, word string) bool { return slices.Contains(strings.Fields(list), word) }
