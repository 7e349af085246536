package limits

import (
	"path/filepath"
	"strings"
	"testing"
)

const (
	unified = "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"
	legacy  = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" +
		"37 36 0:33 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n" +
		"40 36 0:36 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
)

func TestOwnCgroupIsFoundInEveryLayout(t *testing.T) {
	for _, c := range []struct{ name, mountinfo, membership, want string }{
		{"systemd", unified, "0::/user.slice/a:b.scope\n", "/sys/fs/cgroup/user.slice/a:b.scope"},
		{"root of a namespace", unified, "0::/\n", "/sys/fs/cgroup"},
		{"outside the namespace", unified, "0::/../other\n", ""},
		{"joint v1 controllers", legacy, "3:cpu,cpuacct:/a\n0::/\n", "/sys/fs/cgroup/cpu,cpuacct/a"},
		{"mounted from below the root", legacy, "4:memory:/docker/abc/x\n", "/sys/fs/cgroup/memory/x"},
		{"beside what is mounted", legacy, "4:memory:/docker/abcd\n", ""},
		{"not mounted", legacy, "8:pids:/\n", ""},
		{"a space", `1 2 0:3 / /my\040cgroups rw - cgroup2 none rw`, "0::/a\n", "/my cgroups/a"},
	} {
		var got []string
		for _, h := range parseHierarchies(c.mountinfo, c.membership) {
			got = append(got, h.own)
		}
		if strings.Join(got, " ") != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func FuzzParseHierarchies(f *testing.F) {
	f.Add(unified, "0::/user.slice\n")
	f.Add(legacy, "3:cpu,cpuacct:/a\n4:memory:/docker/abc/../..\n")
	f.Fuzz(func(t *testing.T, mountinfo, membership string) {
		for _, h := range parseHierarchies(mountinfo, membership) {
			if rel, err := filepath.Rel(h.mount, h.own); err != nil || !filepath.IsLocal(rel) {
				t.Errorf("%q is outside its mount %q", h.own, h.mount)
			}
		}
	})
}
