// Package limits bounds and measures the memory, CPU, processes and disk traffic of one sandbox, through
// cgroup v2 or v1, whichever holds each controller. It trusts the kernel and systemd, and nothing inside.
package limits

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/text"
)

// Config is what the user asked for. Zero is no limit.
type Config struct {
	Memory          int64   // bytes, swap included
	CPU             float64 // cores
	Pids            int64   // processes and threads
	IORead, IOWrite int64   // bytes a second

	// DefaultPids applies when Pids is zero, but only where it is cheap to have, and is never an error.
	DefaultPids int64
	// Shared says that the sandbox has no user namespace, so an rlimit would count all of the user's processes.
	Shared bool
}

// Group is the limits of one sandbox. Its first process has to take up Cgroup, Tasks and Rlimit.
type Group struct {
	config      Config
	cgroups     []*cgroup
	rlimit      uint64
	read, write pacer
	watch       watch
}

// A limit is one key of the policy's limits section.
type limit struct {
	key        string
	controller string // its v2 name
	value      string // for people
	apply      func(*cgroup) error
}

// asked lists the limits that are set.
func (c Config) asked() []limit {
	var list []limit
	add := func(set bool, l limit) {
		if set {
			list = append(list, l)
		}
	}
	add(c.Memory > 0, limit{"memory", "memory", text.Bytes(c.Memory),
		func(cg *cgroup) error { return cg.limitMemory(c.Memory) }})
	add(c.CPU > 0, limit{"cpu", "cpu", strconv.FormatFloat(c.CPU, 'g', -1, 64),
		func(cg *cgroup) error { return cg.limitCPU(c.CPU) }})
	add(c.IORead > 0, limit{"io_read", "io", text.Bytes(c.IORead) + "/s",
		func(cg *cgroup) error { return cg.limitDisks("rbps", "read_bps_device", c.IORead) }})
	add(c.IOWrite > 0, limit{"io_write", "io", text.Bytes(c.IOWrite) + "/s",
		func(cg *cgroup) error { return cg.limitDisks("wbps", "write_bps_device", c.IOWrite) }})
	add(c.Pids > 0, pidsLimit(c.Pids))
	return list
}

func pidsLimit(n int64) limit {
	const kernelMax = 4 << 20 // pids.max refuses more, and no machine can have more
	return limit{"pids", "pids", strconv.FormatInt(n, 10),
		func(cg *cgroup) error { return cg.set("pids.max", strconv.FormatInt(min(n, kernelMax), 10)) }}
}

// Open prepares the limits. If one that was asked for cannot be enforced, the error says which and why.
// On cgroup v2 it may move the calling process to another cgroup: see claim.
func Open(c Config) (*Group, error) {
	g := &Group{config: c, read: pacer{rate: c.IORead}, write: pacer{rate: c.IOWrite}}
	asked, rlimitHolds := c.asked(), !c.Shared && !realRoot()
	if len(asked) == 0 && rlimitHolds {
		g.rlimit = uint64(c.DefaultPids)
		return g, nil
	}
	mounted := hierarchies()
	for _, l := range asked {
		err := g.enforce(mounted, l, true)
		if err != nil && l.key == "pids" && rlimitHolds {
			g.rlimit, err = uint64(c.Pids), nil
		}
		if err != nil {
			_ = g.Close()
			fix := "remove limits." + l.key + " from the policy to run without it"
			if other := hint.Of(err); other != "" {
				fix = other + "; or " + fix
			}
			return nil, hint.Errorf(fix, "cannot enforce limits.%s: %w", l.key, err)
		}
	}
	if c.Pids == 0 && c.DefaultPids > 0 {
		if rlimitHolds {
			g.rlimit = uint64(c.DefaultPids)
		} else {
			_ = g.enforce(mounted, pidsLimit(c.DefaultPids), false)
		}
	}
	g.account(mounted)
	return g, nil
}

// enforce applies one limit in the hierarchy that has its controller. Unless insist is set, it does
// nothing that is slow or that moves a process.
func (g *Group) enforce(mounted []hierarchy, l limit, insist bool) error {
	cg, err := g.cgroupFor(mounted, l.controller, insist)
	if err != nil {
		return err
	}
	if err := cg.enable(l.controller); err != nil {
		return err
	}
	if err := l.apply(cg); err != nil {
		return err
	}
	cg.limits = append(cg.limits, l)
	return nil
}

// cgroupFor returns the sandbox's cgroup in the hierarchy that has a controller, making it if need be.
func (g *Group) cgroupFor(mounted []hierarchy, controller string, insist bool) (*cgroup, error) {
	h, ok := holder(mounted, controller)
	if !ok {
		return nil, hint.Errorf(fixContainer, "no mounted cgroup hierarchy has the %s controller", controller)
	}
	for _, cg := range g.cgroups {
		if cg.mount == h.mount {
			return cg, nil
		}
	}
	parent := h.own
	if h.v2 {
		var err error
		if parent, err = claim(h, insist); err != nil {
			return nil, err
		}
	}
	cg, err := create(h, parent)
	if err != nil {
		if !h.v2 && errors.Is(err, fs.ErrPermission) {
			return nil, hint.Errorf(fixV1, "this machine has cgroup v1, which only root may use")
		}
		return nil, hint.Errorf(fixContainer, "making a cgroup: %w", err)
	}
	g.cgroups = append(g.cgroups, cg)
	return cg, nil
}

// account turns on what counts CPU time and memory for the whole sandbox, if it has to pay for cgroups anyway.
// Usage has a fallback, so failure does not matter.
func (g *Group) account(mounted []hierarchy) {
	if g.config.Memory == 0 && g.config.CPU == 0 {
		return
	}
	for _, controller := range []string{"memory", "cpuacct"} {
		if cg, err := g.cgroupFor(mounted, controller, false); err == nil {
			_ = cg.enable(controller)
		}
	}
}

// Cgroup returns the v2 cgroup to clone the first process into, or nil.
func (g *Group) Cgroup() *os.File {
	for _, cg := range g.cgroups {
		if cg.v2 {
			return cg.entry
		}
	}
	return nil
}

// Tasks returns the "tasks" files of the v1 cgroups. The thread that starts commands writes "0" to each:
// a thread that moves only itself is spared the kernel's global lock, which takes milliseconds.
func (g *Group) Tasks() []*os.File {
	var files []*os.File
	for _, cg := range g.cgroups {
		if !cg.v2 {
			files = append(files, cg.entry)
		}
	}
	return files
}

// Rlimit returns the RLIMIT_NPROC to set inside the sandbox's user namespace, or 0.
func (g *Group) Rlimit() uint64 { return g.rlimit }

// Mechanism says how a key such as "memory" is enforced, or "" if it is not.
func (g *Group) Mechanism(key string) string {
	if key == "pids" && g.rlimit > 0 {
		return "RLIMIT_NPROC"
	}
	for _, cg := range g.cgroups {
		if slices.ContainsFunc(cg.limits, func(l limit) bool { return l.key == key }) {
			if cg.v2 {
				return "cgroup v2"
			}
			return "cgroup v1"
		}
	}
	return ""
}

// Caveat returns what the user should be told about a limit that holds only in part, or "".
func (g *Group) Caveat() string {
	if g.Mechanism("io_write") == "cgroup v1" {
		return "limits.io_write holds in the workspace; elsewhere cgroup v1 slows only direct and synced writes"
	}
	return ""
}

// Close removes the cgroups. The sandbox's processes must be dead or dying.
func (g *Group) Close() error {
	var errs []error
	for _, cg := range g.cgroups {
		if err := cg.remove(); err != nil {
			errs = append(errs, fmt.Errorf("removing the sandbox's cgroup: %w", err))
		}
	}
	return errors.Join(errs...)
}

// realRoot reports whether this is the machine's own root, whom RLIMIT_NPROC does not bind. Root in a user
// namespace is bound: the kernel's own files then belong to somebody else.
func realRoot() bool {
	if os.Getuid() != 0 {
		return false
	}
	uid, err := owner("/proc/version")
	return err != nil || uid == 0
}
