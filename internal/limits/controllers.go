package limits

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/text"
)

const slowed = "the sandbox is being slowed"

func memoryLimit(bytes int64) limit {
	return limit{
		Hit: Hit{"memory", text.Bytes(bytes), "a process was killed", true}, controller: "memory",
		apply: func(cg *cgroup) error { return cg.limitMemory(bytes) },
		// oom_kill also counts the victims of a machine or a container that is out of memory.
		timesHit: func(cg *cgroup) int64 {
			if cg.v2 {
				return min(1, cg.count("memory.events", "oom")) * cg.count("memory.events", "oom_kill")
			}
			const lastCharge = 1 << 20 // the one that failed is not in the peak
			if max(number(cg.dir, "memory.max_usage_in_bytes", ""), number(cg.dir, "memory.memsw.max_usage_in_bytes", ""))+lastCharge < bytes {
				return 0
			}
			return cg.count("memory.oom_control", "oom_kill")
		},
	}
}

func (cg *cgroup) limitMemory(bytes int64) error {
	limit := strconv.FormatInt(bytes, 10)
	file, swapFile, swap := "memory.max", "memory.swap.max", "0"
	if !cg.v2 {
		file, swapFile, swap = "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", limit
	}
	if err := cg.set(file, limit); err != nil {
		return err
	}
	if err := cg.set(swapFile, swap); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// Without swap accounting, a sandbox at its limit would carry on in swap.
	if strings.Count(read("/proc", "swaps"), "\n") > 1 {
		return hint.Errorf("boot with swapaccount=1", "this machine has swap, and its kernel does not account for it")
	}
	return nil
}

func pidsLimit(n int64) limit {
	const kernelMax = 4 << 20 // pids.max refuses more, and no machine can have more
	return limit{
		Hit: Hit{"pids", strconv.FormatInt(n, 10), "no more processes or threads could start", true}, controller: "pids",
		apply: func(cg *cgroup) error { return cg.set("pids.max", strconv.FormatInt(min(n, kernelMax), 10)) },
		// The count may include the forks that a container's lower limit refused. There is a peak since Linux 6.1.
		timesHit: func(cg *cgroup) int64 {
			if peak := number(cg.dir, "pids.peak", ""); peak > 0 && peak < n {
				return 0
			}
			return cg.count("pids.events", "max")
		},
	}
}

func cpuLimit(cores float64) limit {
	return limit{
		Hit: Hit{"cpu", strconv.FormatFloat(cores, 'g', -1, 64), slowed, false}, controller: "cpu",
		apply:    func(cg *cgroup) error { return cg.limitCPU(cores) },
		timesHit: func(cg *cgroup) int64 { return min(1, cg.count("cpu.stat", "nr_throttled")) },
	}
}

func (cg *cgroup) limitCPU(cores float64) error {
	const period = 100_000 // microseconds: the default in both versions
	quota := int64(cores * period)
	if cg.v2 {
		return cg.set("cpu.max", strconv.FormatInt(quota, 10))
	}
	// Where v2 takes the lower of the two, v1 refuses a quota above an ancestor's.
	for dir := cg.dir; dir != cg.mount && dir != "/"; {
		dir = filepath.Dir(dir)
		if q, p := number(dir, "cpu.cfs_quota_us", ""), number(dir, "cpu.cfs_period_us", ""); q > 0 && p > 0 {
			quota = min(quota, q*period/p)
		}
	}
	return cg.set("cpu.cfs_quota_us", strconv.FormatInt(quota, 10))
}

// diskLimit is the limit on "read" or "write". The kernel keeps no count of its own slowing.
func diskLimit(direction string, p *pacer) limit {
	return limit{
		Hit: Hit{"io_" + direction, text.Bytes(p.rate) + "/s", slowed, false}, controller: "io",
		apply:    func(cg *cgroup) error { return cg.limitDisks(direction, p.rate) },
		timesHit: func(*cgroup) int64 { return min(1, p.waits.Load()) },
	}
}

// limitDisks limits every disk: the kernel has no limit for all of them together.
func (cg *cgroup) limitDisks(direction string, rate int64) error {
	disks, _ := os.ReadDir("/sys/block")
	limited := false
	for _, disk := range disks {
		dir := filepath.Join("/sys/block", disk.Name())
		dev := words(dir, "dev")
		if len(dev) == 0 || number(dir, "size", "") == 0 {
			continue
		}
		var err error
		if cg.v2 {
			err = cg.set("io.max", fmt.Sprintf("%s %cbps=%d", dev[0], direction[0], rate))
		} else { // v1 rates are not inherited
			err = cg.set(inner+"/blkio.throttle."+direction+"_bps_device", fmt.Sprintf("%s %d", dev[0], rate))
		}
		if err != nil && !errors.Is(err, unix.ENODEV) { // ENODEV: one path of a multipath disk
			return err
		}
		limited = limited || err == nil
	}
	if !limited {
		return errors.New("/sys/block shows no disk to limit")
	}
	return nil
}
