package soak

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// All of these return nothing for a process that has gone.

func children(pid int) (pids []int) {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	for _, list := range lists {
		data, _ := os.ReadFile(list)
		for field := range strings.FieldsSeq(string(data)) {
			child, _ := strconv.Atoi(field)
			pids = append(pids, child)
		}
	}
	return pids
}

func descendants(pid int) []int {
	pids := children(pid)
	for i := 0; i < len(pids); i++ {
		pids = append(pids, children(pids[i])...)
	}
	return pids
}

func descriptors(pid int) (targets []string) {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, link := range links {
		if target, err := os.Readlink(link); err == nil {
			targets = append(targets, target)
		}
	}
	return targets
}

func statusField(pid int, name string) (n int) {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(data), "\n"+name+":")
	_, _ = fmt.Sscan(rest, &n)
	return n
}

// waiting says where each thread of the processes is waiting.
func waiting(pids []int) string {
	var table strings.Builder
	for _, pid := range pids {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*", pid))
		for _, thread := range threads {
			stat, _ := os.ReadFile(thread + "/stat")
			where, _ := os.ReadFile(thread + "/wchan")
			if !strings.Contains(string(where), "futex") {
				fmt.Fprintf(&table, "%s: %.40s %s\n", thread, stat, where)
			}
		}
	}
	return table.String()
}
