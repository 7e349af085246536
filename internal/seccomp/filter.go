package seccomp

import (
	"cmp"
	"fmt"
	"maps"
	"runtime"
	"slices"

	elastic "github.com/elastic/go-seccomp-bpf"
	"github.com/elastic/go-seccomp-bpf/arch"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/seccomp/notify"
)

// A Filter is a set of refused calls, for this machine's 64-bit ABI and its 32-bit one.
type Filter struct {
	options Options
	rules   map[string]rule
	abis    [2]*arch.Info
}

// New checks the options and returns their filter.
func New(o Options) (*Filter, error) {
	rules, err := rulesFor(o)
	if err != nil {
		return nil, err
	}
	f := &Filter{options: o, rules: rules, abis: [2]*arch.Info{arch.X86_64, arch.I386}}
	if runtime.GOARCH == "arm64" {
		f.abis = [2]*arch.Info{arch.AARCH64, arch.ARM}
	}
	return f, nil
}

// Nests reports whether a process can make a user namespace, and so give itself another root.
func (f *Filter) Nests() bool {
	return f.options.Nested || slices.ContainsFunc(f.options.Allow, func(name string) bool { return hasWord("clone clone3 unshare", name) })
}

// Mounts reports whether a process can mount.
func (f *Filter) Mounts() bool {
	_, refused := f.rules["mount"]
	return !refused
}

// Offsets in the kernel's struct seccomp_data.
const numberOffset, archOffset, argumentsOffset = 0, 4, 16

const absent = elastic.ActionErrno | elastic.Action(unix.ENOSYS)

// Program assembles the filter. With a listener, refused calls go there to be logged and explained; without
// one the kernel refuses them itself.
func (f *Filter) Program(listener bool) ([]unix.SockFilter, error) {
	program := []bpf.Instruction{bpf.LoadAbsolute{Off: archOffset, Size: 4}}
	for _, abi := range f.abis {
		section, err := f.section(abi, listener)
		if err != nil {
			return nil, fmt.Errorf("assembling the %s system call filter: %w", abi.Name, err)
		}
		if f.options.HostNetwork {
			section = append(onlyTCPAndUDP(abi), section...)
		}
		program = append(program,
			bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(abi.ID), SkipTrue: 1},
			bpf.Jump{Skip: uint32(len(section) + 1)},
			bpf.LoadAbsolute{Off: numberOffset, Size: 4})
		program = append(program, section...)
	}
	raw, err := bpf.Assemble(append(program, bpf.RetConstant{Val: uint32(elastic.ActionKillProcess)}))
	if err != nil {
		return nil, fmt.Errorf("assembling the system call filter: %w", err)
	}
	out := make([]unix.SockFilter, len(raw))
	for i, r := range raw {
		out[i] = unix.SockFilter{Code: r.Op, Jt: r.Jt, Jf: r.Jf, K: r.K}
	}
	return out, nil
}

// section judges a call of one ABI, whose number is in the accumulator. The library's own Policy type cannot
// do this: it knows only the native ABI, and lets the others through.
func (f *Filter) section(abi *arch.Info, listener bool) ([]bpf.Instruction, error) {
	p := elastic.NewProgram()
	if abi == arch.X86_64 {
		// x32 shares this ABI's identifier. It is refused whole, as on a kernel built without it.
		native := p.NewLabel()
		p.JmpIfTrue(bpf.JumpLessThan, uint32(arch.X32.SeccompMask), native)
		p.Ret(absent)
		p.SetLabel(native)
	}
	plain := map[elastic.Action][]uint32{}
	for _, name := range slices.Sorted(maps.Keys(f.rules)) {
		r := f.rules[name]
		number, ok := abi.SyscallNames[name]
		switch action := f.action(r, listener); {
		case !ok:
		case r.bits == 0 && r.among == nil && r.except == nil:
			plain[action] = append(plain[action], uint32(number))
		default:
			r.assemble(&p, uint32(number), action)
		}
	}
	if _, judged := f.rules["clone"]; judged && !f.rules["clone3"].listed && !slices.Contains(f.options.Allow, "clone3") {
		// Its flags are in memory, out of a filter's sight. Every C library falls back to clone.
		plain[absent] = append(plain[absent], uint32(abi.SyscallNames["clone3"]))
	}
	if listener && f.options.Exec {
		plain[elastic.ActionUserNotify] = append(plain[elastic.ActionUserNotify],
			uint32(abi.SyscallNames["execve"]), uint32(abi.SyscallNames["execveat"]))
	}
	for _, action := range slices.Sorted(maps.Keys(plain)) {
		for numbers := range slices.Chunk(plain[action], 250) { // a conditional jump spans 255 instructions
			returnIfAmong(&p, numbers, action)
		}
	}
	p.Ret(elastic.ActionAllow)
	return p.Assemble()
}

// onlyTCPAndUDP makes the other IP protocols look absent: Landlock does not judge them, and MPTCP talks to any TCP
// server. They are not reported, because Go tries MPTCP for every listener. All else goes on to what follows.
func onlyTCPAndUDP(abi *arch.Info) []bpf.Instruction {
	const otherTypes = 0xc // SOCK_STREAM, SOCK_DGRAM and their flags have neither bit
	argument := func(n uint32) bpf.Instruction { return bpf.LoadAbsolute{Off: argumentsOffset + 8*n, Size: 4} }
	return []bpf.Instruction{
		bpf.JumpIf{Cond: bpf.JumpNotEqual, Val: uint32(abi.SyscallNames["socket"]), SkipTrue: 10},
		argument(0),
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.AF_INET, SkipTrue: 1},
		bpf.JumpIf{Cond: bpf.JumpNotEqual, Val: unix.AF_INET6, SkipTrue: 7},
		argument(1),
		bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: otherTypes, SkipTrue: 4},
		argument(2),
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: 0, SkipTrue: 3},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_TCP, SkipTrue: 2},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_UDP, SkipTrue: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(unix.EPROTONOSUPPORT)},
		bpf.LoadAbsolute{Off: numberOffset, Size: 4},
	}
}

func (f *Filter) action(r rule, listener bool) elastic.Action {
	switch {
	case listener:
		return elastic.ActionUserNotify
	case r.probe:
		return absent
	case f.options.Kill:
		return elastic.ActionKillProcess
	}
	return elastic.ActionErrno // the library adds EPERM
}

func (r rule) assemble(p *elastic.Program, number uint32, refuse elastic.Action) {
	other := p.NewLabel()
	p.JmpIfTrue(bpf.JumpNotEqual, number, other)
	p.LdLo(r.arg)
	switch {
	case r.bits != 0:
		harmless := p.NewLabel()
		p.JmpIfTrue(bpf.JumpBitsNotSet, r.bits, harmless)
		p.Ret(refuse)
		p.SetLabel(harmless)
		p.Ret(elastic.ActionAllow)
	case r.among != nil:
		returnIfAmong(p, r.among, refuse)
		p.Ret(elastic.ActionAllow)
	default:
		returnIfAmong(p, r.except, elastic.ActionAllow)
		p.Ret(refuse)
	}
	p.SetLabel(other)
}

func returnIfAmong(p *elastic.Program, values []uint32, action elastic.Action) {
	found, missing := p.NewLabel(), p.NewLabel()
	last := len(values) - 1
	for _, v := range values[:last] {
		p.JmpIfTrue(bpf.JumpEqual, v, found)
	}
	p.JmpIf(bpf.JumpEqual, values[last], found, missing)
	p.SetLabel(found)
	p.Ret(action)
	p.SetLabel(missing)
}

// Name returns the name of a call that the listener received, and the size of its caller's pointers.
func (f *Filter) Name(c *notify.Call) (name string, pointer int) {
	if c.Arch == uint32(f.abis[0].ID) {
		return f.abis[0].SyscallNumbers[int(c.Number)], 8
	}
	return f.abis[1].SyscallNumbers[int(c.Number)], 4
}

// A Refusal says what the filter stopped, and how the call should end.
type Refusal struct {
	Target, Rule, Reason, Hint string

	Probe  bool // it should look absent, and needs no explanation
	Fatal  bool
	Attach bool // a ptrace attach, which is harmless between threads that share their memory
}

// Refusal returns why the listener received a call. It reports false for an exec that is only being reported.
func (f *Filter) Refusal(c *notify.Call) (Refusal, bool) {
	name, _ := f.Name(c)
	r, refused := f.rules[name]
	if !refused {
		return Refusal{}, false
	}
	out := Refusal{
		Target: name, Rule: "syscalls", Reason: r.reason, Hint: cmp.Or(r.hint, "add "+name+" to syscalls.allow"),
		Probe: r.probe, Fatal: f.options.Kill && !r.probe,
		Attach: name == "ptrace" && !r.listed && c.Args[0] == unix.PTRACE_ATTACH,
	}
	if r.format != "" {
		out.Target += fmt.Sprintf(r.format, uint32(c.Args[r.arg]))
	}
	if r.listed {
		out.Rule = "syscalls.deny"
	}
	return out, true
}
