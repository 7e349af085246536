package limits

import (
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// A Hit is a limit that the sandbox ran into.
type Hit struct {
	Key     string // as in the policy: "memory"
	Value   string // "4 GiB"
	Effect  string // what the kernel did about it
	Refused bool   // something failed, rather than took longer
}

// Hits returns the limits run into since the last call. One that only slows things is returned once.
// proc is the sandbox's own /proc, or nil: an rlimit has no counter, so its processes are counted instead.
func (g *Group) Hits(proc fs.FS) []Hit {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.reported == nil {
		g.reported = map[string]int64{}
	}
	var hits []Hit
	report := func(l limit, count int64) {
		if count > g.reported[l.Key] {
			g.reported[l.Key] = count
			hits = append(hits, l.Hit)
		}
	}
	for _, cg := range g.cgroups {
		for _, l := range cg.limits {
			report(l, l.timesHit(cg))
		}
	}
	if g.rlimit > 0 && proc != nil {
		// One short of the limit, because the process whose fork failed has usually just exited.
		if tasks(proc)+1 >= g.rlimit {
			report(pidsLimit(int64(g.rlimit)), 1)
		} else {
			g.reported["pids"] = 0
		}
	}
	return hits
}

func (h Hit) String() string {
	return fmt.Sprintf("reached limits.%s (%s): %s", h.Key, h.Value, h.Effect)
}

// tasks counts the threads in a /proc, where a task folder has one link for each, and two more.
func tasks(proc fs.FS) uint64 {
	entries, _ := fs.ReadDir(proc, ".")
	var n uint64
	for _, e := range entries {
		if name := e.Name(); name[0] >= '1' && name[0] <= '9' {
			if info, err := fs.Stat(proc, name+"/task"); err == nil {
				n += max(uint64(info.Sys().(*syscall.Stat_t).Nlink), 3) - 2 //nolint:unconvert // 32 bits on arm64
			}
		}
	}
	return n
}

// Usage is what a sandbox consumed.
type Usage struct {
	CPU           time.Duration
	PeakMemory    int64 // of the whole sandbox if it has a memory cgroup, else of its largest process
	Read, Written int64 // through the workspace, and to disks directly
}

// Usage returns the totals so far. reaped is the rusage of the processes that have ended, which stands in
// where no cgroup counts.
func (g *Group) Usage(reaped syscall.Rusage) Usage {
	const block = 512
	u := Usage{
		CPU:     time.Duration(reaped.Utime.Nano() + reaped.Stime.Nano()),
		Read:    g.read.total.Load() + reaped.Inblock*block,
		Written: g.write.total.Load() + reaped.Oublock*block,
	}
	for _, cg := range g.cgroups {
		if cg.v2 {
			u.CPU = max(u.CPU, time.Duration(number(cg.dir, "cpu.stat", "usage_usec"))*time.Microsecond)
			u.PeakMemory = max(u.PeakMemory, number(cg.dir, "memory.peak", "")) // since Linux 5.19
		} else {
			u.CPU = max(u.CPU, time.Duration(number(cg.dir, "cpuacct.usage", "")))
			u.PeakMemory = max(u.PeakMemory, number(cg.dir, "memory.max_usage_in_bytes", ""))
		}
	}
	if u.PeakMemory == 0 {
		u.PeakMemory = reaped.Maxrss * 1024
	}
	return u
}

// Read counts n bytes read from the workspace, and sleeps if that is over the rate. The supervisor does the
// workspace's I/O, outside the sandbox's cgroup, so the kernel cannot.
func (g *Group) Read(n int) { time.Sleep(g.read.take(n, time.Now)) }

// Write is Read for writes.
func (g *Group) Write(n int) { time.Sleep(g.write.take(n, time.Now)) }

// A pacer counts bytes and spreads them over time.
type pacer struct {
	rate         int64 // bytes a second; 0 only counts
	total, waits atomic.Int64

	mu   sync.Mutex
	paid time.Time // when the bytes so far will have been due
}

// burst is how far ahead of its rate a pacer may run, so that small files never wait.
const burst = 100 * time.Millisecond

// take returns how long to wait after moving n bytes.
func (p *pacer) take(n int, clock func() time.Time) time.Duration {
	p.total.Add(int64(n))
	if p.rate == 0 {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	now := clock()
	if p.paid.Before(now) {
		p.paid = now
	}
	p.paid = p.paid.Add(time.Duration(float64(n) / float64(p.rate) * float64(time.Second)))
	wait := max(0, p.paid.Sub(now)-burst)
	if wait > 0 {
		p.waits.Add(1)
	}
	return wait
}
