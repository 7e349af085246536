package seccomp

import (
	"maps"
	"slices"

	"golang.org/x/sys/unix"
)

// A block is classic BPF in which every jump stays within the block or goes to its end.
type block = []unix.SockFilter

// Offsets in the kernel's struct seccomp_data.
const numberOffset, archOffset, argumentsOffset = 0, 4, 16

const (
	allow  = unix.SECCOMP_RET_ALLOW
	report = unix.SECCOMP_RET_USER_NOTIF
	kill   = unix.SECCOMP_RET_KILL_PROCESS
	refuse = unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)
	absent = unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)
)

// Program assembles the filter. With a listener, refused calls go there to be logged and explained; without
// one the kernel refuses them itself.
func (f *Filter) Program(listener bool) []unix.SockFilter {
	program := load(archOffset)
	for _, a := range f.abis {
		section := f.section(a, listener)
		// A conditional jump spans only 255 instructions.
		program = slices.Concat(program, block{
			{Code: unix.BPF_JMP | unix.BPF_JEQ, K: a.id, Jt: 1},
			{Code: unix.BPF_JMP | unix.BPF_JA, K: uint32(len(section))},
		}, section)
	}
	return append(program, ret(kill)...)
}

// section judges a call of one ABI.
func (f *Filter) section(a abi, listener bool) block {
	section := load(numberOffset)
	if a == amd64 {
		// x32 shares this ABI's identifier. It is refused whole, as on a kernel built without it.
		const x32 = 0x40000000
		section = append(section, when(unix.BPF_JGE, x32, ret(absent))...)
	}
	if socket, _ := a.number("socket"); f.options.HostNetwork {
		section = append(section, when(unix.BPF_JEQ, socket, onlyTCPAndUDP())...)
	}
	plain := map[uint32][]uint32{} // the calls that get each action, whatever their arguments
	always := func(name string, action uint32) {
		if number, ok := a.number(name); ok {
			plain[action] = append(plain[action], number)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(f.rules)) {
		r := f.rules[name]
		if action := f.action(r, listener); r.bits == 0 && r.among == nil && r.except == nil {
			always(name, action)
		} else if number, ok := a.number(name); ok {
			section = append(section, when(unix.BPF_JEQ, number, r.judge(action))...)
		}
	}
	if _, judged := f.rules["clone"]; judged && !f.rules["clone3"].listed && !slices.Contains(f.options.Allow, "clone3") {
		always("clone3", absent) // its flags are in memory, out of a filter's sight; every C library falls back to clone
	}
	if listener && f.options.Exec {
		always("execve", report)
		always("execveat", report)
	}
	for _, action := range slices.Sorted(maps.Keys(plain)) {
		for numbers := range slices.Chunk(plain[action], 250) {
			section = append(section, whenAmong(numbers, ret(action))...)
		}
	}
	return append(section, ret(allow)...)
}

func (f *Filter) action(r rule, listener bool) uint32 {
	switch {
	case listener:
		return report
	case r.probe:
		return absent
	case f.options.Kill:
		return kill
	}
	return refuse
}

// judge returns action for the arguments that r refuses, and allows the rest.
func (r rule) judge(action uint32) block {
	switch {
	case r.bits != 0:
		return slices.Concat(argument(r.arg), when(unix.BPF_JSET, r.bits, ret(action)), ret(allow))
	case r.among != nil:
		return slices.Concat(argument(r.arg), whenAmong(r.among, ret(action)), ret(allow))
	}
	return slices.Concat(argument(r.arg), whenAmong(r.except, ret(allow)), ret(action))
}

// onlyTCPAndUDP makes the other IP protocols look absent: Landlock does not judge them, and MPTCP talks to any TCP
// server. They are not reported, because Go tries MPTCP for every listener. All else goes on to what follows.
func onlyTCPAndUDP() block {
	const otherTypes = 0xc // SOCK_STREAM, SOCK_DGRAM and their flags have neither bit
	unknown := ret(unix.SECCOMP_RET_ERRNO | uint32(unix.EPROTONOSUPPORT))
	skipNext := block{{Code: unix.BPF_JMP | unix.BPF_JA, K: 1}}
	overIP := slices.Concat(
		argument(1), when(unix.BPF_JSET, otherTypes, unknown),
		argument(2), whenAmong([]uint32{0, unix.IPPROTO_TCP, unix.IPPROTO_UDP}, skipNext), unknown)
	return slices.Concat(argument(0), whenAmong([]uint32{unix.AF_INET, unix.AF_INET6}, overIP), load(numberOffset))
}

func load(offset uint32) block {
	return block{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}}
}

// argument loads the low half of an argument, on a little-endian machine.
func argument(n uint32) block { return load(argumentsOffset + 8*n) }

func ret(action uint32) block { return block{{Code: unix.BPF_RET, K: action}} }

// when runs a short block if the loaded value passes the test.
func when(test uint16, value uint32, then block) block {
	return append(block{{Code: unix.BPF_JMP | test, K: value, Jf: uint8(len(then))}}, then...)
}

// whenAmong runs a short block if the loaded value is one of at most 256.
func whenAmong(values []uint32, then block) (b block) {
	last := len(values) - 1
	for i, value := range values[:last] {
		b = append(b, unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ, K: value, Jt: uint8(last - i)})
	}
	return append(b, when(unix.BPF_JEQ, values[last], then)...)
}
