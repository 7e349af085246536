package rootfs

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/belay-sandbox/belay/internal/jail"
)

// Shell returns the user's shell.
func Shell() string {
	for _, shell := range []string{os.Getenv("SHELL"), "/bin/bash"} {
		if _, err := os.Stat(shell); err == nil && filepath.IsAbs(shell) {
			return shell
		}
	}
	return "/bin/sh"
}

// accounts replaces the files in /etc that describe the host's users and network.
func (p *Plan) accounts() {
	replace := func(path, content string) {
		p.add(jail.Mount{Kind: jail.File, Target: path, Data: []byte(content), Optional: true})
	}
	// A user known only to LDAP has no line on the host, and ssh and the JVM need one.
	uid, gid := os.Geteuid(), os.Getegid()
	field := strings.NewReplacer(":", "", "\n", "").Replace
	user := field(cmp.Or(nameOf("/etc/passwd", uid), os.Getenv("USER"), "user"))
	group := cmp.Or(nameOf("/etc/group", gid), user)
	passwd := fmt.Sprintf("%s:x:%d:%d::%s:%s\n", user, uid, gid, field(p.hostHome), field(Shell()))
	groups := fmt.Sprintf("%s:x:%d:\n", group, gid)
	if uid != 0 {
		passwd, groups = passwd+"root:x:0:0::/root:/bin/sh\n", groups+"root:x:0:\n"
	}
	replace("/etc/passwd", passwd+"nobody:x:65534:65534::/:/bin/false\n")
	replace("/etc/group", groups+"nogroup:x:65534:\n")
	replace("/etc/hosts", "127.0.0.1 localhost "+jail.Hostname+"\n::1 localhost ip6-localhost\n")
	replace("/etc/resolv.conf", "nameserver 127.0.0.1\n")
	replace("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\nservices: files\nprotocols: files\n")

	// Agents start login shells, and Debian's profile would drop the user's toolchains from PATH.
	if profile, err := os.ReadFile("/etc/profile"); err == nil {
		replace("/etc/profile", "belay_path=$PATH\n"+string(profile)+
			"\n[ \"$PATH\" = \"$belay_path\" ] || PATH=$belay_path:$PATH\nunset belay_path\n")
	}
	// Root's files look like a stranger's inside, and ssh refuses to include those. Copies are the user's own.
	included, _ := filepath.Glob("/etc/ssh/ssh_config.d/*.conf")
	for _, path := range included {
		if info, err := os.Stat(path); err == nil && info.Mode()&0o004 != 0 {
			data, _ := os.ReadFile(path) // an empty file is as good as none
			replace(path, string(data))
		}
	}
}

// nameOf looks an ID up in /etc/passwd or /etc/group.
func nameOf(file string, id int) string {
	data, _ := os.ReadFile(file)
	want := fmt.Sprint(id)
	for line := range strings.Lines(string(data)) {
		if fields := strings.SplitN(line, ":", 4); len(fields) == 4 && fields[2] == want {
			return fields[0]
		}
	}
	return ""
}
