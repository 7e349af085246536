// Package limits bounds and measures the memory, CPU, processes and disk traffic of one sandbox, through
// cgroup v2 or v1, whichever holds each controller. It trusts the kernel and systemd, and nothing inside.
package limits

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"

	"github.com/belay-sandbox/belay/internal/hint"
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
	cgroups     []*cgroup
	rlimit      uint64
	read, write pacer

	mu       sync.Mutex
	reported map[string]int64 // by key, how many hits Hits has told of
}

// A limit is one key of the policy's limits section.
type limit struct {
	Hit
	controller string // its v2 name
	apply      func(*cgroup) error
	timesHit   func(*cgroup) int64
}

// asked lists the limits that are set.
func (g *Group) asked(c Config) (list []limit) {
	if c.Memory > 0 {
		list = append(list, memoryLimit(c.Memory))
	}
	if c.CPU > 0 {
		list = append(list, cpuLimit(c.CPU))
	}
	if c.IORead > 0 {
		list = append(list, diskLimit("read", &g.read))
	}
	if c.IOWrite > 0 {
		list = append(list, diskLimit("write", &g.write))
	}
	if c.Pids > 0 {
		list = append(list, pidsLimit(c.Pids))
	}
	return list
}

// Open prepares the limits. If one that was asked for cannot be enforced, the error says which and why.
// On cgroup v2 it may move the calling process to another cgroup: see claim.
func Open(c Config) (*Group, error) {
	g := &Group{read: pacer{rate: c.IORead}, write: pacer{rate: c.IOWrite}}
	mounted, rlimitHolds := sync.OnceValue(hierarchies), !c.Shared && !realRoot()
	for _, l := range g.asked(c) {
		err := g.enforce(mounted(), l, true)
		if err != nil && l.Key == "pids" && rlimitHolds {
			g.rlimit, err = uint64(c.Pids), nil
		}
		if err != nil {
			_ = g.Close()
			fix := "remove limits." + l.Key + " from the policy to run without it"
			if other := hint.Of(err); other != "" {
				fix = other + "; or " + fix
			}
			return nil, hint.Errorf(fix, "cannot enforce limits.%s: %w", l.Key, err)
		}
	}
	if c.Pids == 0 && c.DefaultPids > 0 {
		if rlimitHolds {
			g.rlimit = uint64(c.DefaultPids)
		} else {
			_ = g.enforce(mounted(), pidsLimit(c.DefaultPids), false)
		}
	}
	if c.Memory > 0 || c.CPU > 0 {
		// With cgroups paid for anyway, they may as well count. Usage has a fallback, so failure does not matter.
		_, _ = g.cgroupFor(mounted(), "memory", false)
		_, _ = g.cgroupFor(mounted(), "cpuacct", false)
	}
	return g, nil
}

// enforce applies one limit in the hierarchy that has its controller. Unless insist is set, it does
// nothing that is slow or that moves a process.
func (g *Group) enforce(mounted []hierarchy, l limit, insist bool) error {
	cg, err := g.cgroupFor(mounted, l.controller, insist)
	if err != nil {
		return err
	}
	if err := l.apply(cg); err != nil {
		return err
	}
	cg.limits = append(cg.limits, l)
	return nil
}

// cgroupFor returns the sandbox's cgroup that has a controller, making it if need be.
func (g *Group) cgroupFor(mounted []hierarchy, controller string, insist bool) (*cgroup, error) {
	h, ok := holder(mounted, controller)
	if !ok {
		return nil, hint.Errorf(fixContainer, "no mounted cgroup hierarchy has the %s controller", controller)
	}
	for _, cg := range g.cgroups {
		if cg.mount == h.mount {
			return cg, cg.enable(controller)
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
	return cg, cg.enable(controller)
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
		if slices.ContainsFunc(cg.limits, func(l limit) bool { return l.Key == key }) {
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
