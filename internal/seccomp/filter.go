package seccomp

import (
	"cmp"
	"fmt"
	"maps"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/seccomp/notify"
)

// A Filter is a set of refused calls, for this machine's 64-bit ABI and its 32-bit one.
type Filter struct {
	options Options
	rules   map[string]rule
	abis    [2]abi
	names   map[call]string // of the calls that a listener can receive
}

type call struct{ abi, number uint32 }

// New checks the options and returns their filter.
func New(o Options) (*Filter, error) {
	rules, err := rulesFor(o)
	if err != nil {
		return nil, err
	}
	f := &Filter{options: o, rules: rules, abis: [2]abi{amd64, i386}, names: make(map[call]string, 2*len(rules))}
	if runtime.GOARCH == "arm64" {
		f.abis = [2]abi{arm64, arm}
	}
	for _, name := range slices.AppendSeq([]string{"execve", "execveat"}, maps.Keys(rules)) {
		for _, a := range f.abis {
			if number, ok := a.number(name); ok {
				f.names[call{a.id, number}] = name
			}
		}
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

// Name returns the name of a call that the listener received, and the size of its caller's pointers.
func (f *Filter) Name(c *notify.Call) (name string, pointer int) {
	name = f.names[call{c.Arch, uint32(c.Number)}]
	if c.Arch == f.abis[0].id {
		return name, 8
	}
	return name, 4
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
