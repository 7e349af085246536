// Package seccomp builds the sandbox's system call filter, and says why it refused a call.
// It trusts the register values that the kernel reports, and nothing that they point to.
package seccomp

import (
	"fmt"
	"slices"
	"strings"

	"github.com/elastic/go-seccomp-bpf/arch"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
)

// Options adjusts the default filter.
type Options struct {
	Allow, Deny []string // names of calls; Deny wins
	Kill        bool     // a refused call is fatal
	Nested      bool     // allow what bubblewrap needs
	Exec        bool     // report every exec to the listener
}

// A rule refuses one call, always or for some values of one argument. Only the low 32 bits of that argument
// count, because the kernel ignores the rest.
type rule struct {
	reason string
	nests  bool // lifted by Options.Nested
	probe  bool // programs try it and do without, so it looks absent and is never fatal
	listed bool // from Options.Deny

	arg    uint32
	format string   // describes the argument
	bits   uint32   // refuse if one of these is set
	among  []uint32 // refuse these values
	except []uint32 // refuse all other values
}

const (
	unameFlag, linux32, noRandomize, queryPersonality = 0x20000, 0x8, 0x40000, 0xffffffff

	ptraceGetRegs    = 12 // x/sys names it on x86 only
	socketcallSocket = 1
)

func defaults() map[string]rule {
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
	add("mount umount umount2 pivot_root fsopen fsconfig fsmount fspick move_mount open_tree open_tree_attr mount_setattr",
		rule{reason: "it changes mounts", nests: true})
	add("setns", rule{reason: "it enters another namespace", nests: true})
	add("clone unshare", rule{reason: "it makes a user namespace", nests: true, bits: unix.CLONE_NEWUSER})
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
	add("socketcall", rule{reason: "a filter cannot see which kind of socket it makes", among: []uint32{socketcallSocket}})
	add("ioctl", rule{reason: "it types into a terminal", arg: 1, format: "(%#x)", among: []uint32{unix.TIOCSTI, unix.TIOCLINUX}})
	return rules
}

// rulesFor applies the options to the default rules.
func rulesFor(o Options) (map[string]rule, error) {
	for _, name := range slices.Concat(o.Allow, o.Deny) {
		if !Known(name) {
			return nil, hint.Errorf("`man 2 syscalls` lists the names", "syscalls: there is no system call named %q", name)
		}
	}
	rules := defaults()
	for name, r := range rules {
		if r.nests && o.Nested || slices.Contains(o.Allow, name) {
			delete(rules, name)
		}
	}
	for _, name := range o.Deny {
		if hasWord("execve clone futex mmap read write close exit exit_group rt_sigreturn rt_sigprocmask", name) {
			return nil, hint.Errorf("remove it from syscalls.deny", "syscalls: no program can start without %s", name)
		}
		for _, spelling := range spellings(name) {
			rules[spelling] = rule{reason: fmt.Sprintf("the policy lists %s in syscalls.deny", name), listed: true}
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

// Known reports whether any supported architecture has a call of this name, so that one policy serves them all.
func Known(name string) bool {
	return slices.ContainsFunc([]*arch.Info{arch.X86_64, arch.I386, arch.AARCH64, arch.ARM}, func(a *arch.Info) bool {
		_, ok := a.SyscallNames[name]
		return ok
	})
}
