package doctor

import (
	_ "embed"
	"fmt"
	"io/fs"
	"strings"

	"github.com/belay-sandbox/belay/internal/text"
)

//go:embed apparmor
var profile string

// packagedPaths is where the profile that ships expects the binary.
const packagedPaths = `"/usr/{,local/}bin/belay"`

// AppArmorProfile returns the profile that lets the binary at exe make user namespaces.
func AppArmorProfile(exe string) string {
	if exe == "/usr/bin/belay" || exe == "/usr/local/bin/belay" {
		return profile
	}
	var literal strings.Builder
	for _, b := range []byte(exe) {
		if b < ' ' || b > '~' || strings.IndexByte(`"\*?[]{}^,@#$`, b) >= 0 {
			fmt.Fprintf(&literal, `\%03o`, b)
		} else {
			literal.WriteByte(b)
		}
	}
	return strings.Replace(profile, packagedPaths, `"`+literal.String()+`"`, 1)
}

// A machine explains why a protection is missing. It only reads.
type machine struct {
	root     fs.FS
	exe      string
	landlock int // its version, or 0
}

const dockerFlags = "--device /dev/fuse --security-opt seccomp=unconfined " +
	"--security-opt apparmor=unconfined --security-opt systempaths=unconfined"

func (m machine) read(path string) string {
	data, _ := fs.ReadFile(m.root, path)
	return strings.TrimSpace(string(data))
}

func (m machine) has(path string) bool {
	_, err := fs.Stat(m.root, path)
	return err == nil
}

func (m machine) release() string { return m.read("proc/sys/kernel/osrelease") }

// WSL1 calls its imitation of a kernel "-Microsoft"; WSL2's real one is "-microsoft-standard".
func (m machine) wsl1() bool { return strings.HasSuffix(m.release(), "-Microsoft") }
func (m machine) wsl2() bool { return strings.Contains(m.release(), "-microsoft-") }

func (m machine) container() bool {
	return m.has(".dockerenv") || m.has("run/.containerenv") || m.has("run/secrets/kubernetes.io")
}

func (m machine) kernel() Check {
	c := Check{Name: "kernel", Detail: "Linux " + m.release(), Essential: true}
	var major, minor int
	_, _ = fmt.Sscanf(m.release(), "%d.%d", &major, &minor) // what cannot be read counts as too old
	switch {
	case m.wsl1():
		c.Detail, c.Fix = "WSL1 has no Linux kernel", []string{"in Windows, run: wsl --set-version YOUR-DISTRIBUTION 2"}
	case major > 5 || major == 5 && minor >= 15:
		c.OK = true
	case m.wsl2():
		c.Fix = []string{"belay needs 5.15 or later; in Windows, run: wsl --update"}
	default:
		c.Fix = []string{"install Linux 5.15 or later"}
	}
	return c
}

// namespaceFix lists everything found that stands in the way, since there is often more than one thing.
func (m machine) namespaceFix() []string {
	var fix []string
	sysctl := func(name, value string) {
		fix = append(fix, fmt.Sprintf("echo %s=%s | sudo tee -a /etc/sysctl.d/60-belay.conf && sudo sysctl --system", name, value))
	}
	if m.container() {
		fix = append(fix, "start the container with: docker run "+dockerFlags)
	}
	if m.read("proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1" {
		if m.container() {
			fix = append(fix, "and on its host: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0")
		} else {
			fix = append(fix,
				text.Quote(m.exe)+" doctor --apparmor-profile | sudo tee /etc/apparmor.d/belay",
				"sudo apparmor_parser -r /etc/apparmor.d/belay")
		}
	}
	if m.read("proc/sys/kernel/unprivileged_userns_clone") == "0" {
		sysctl("kernel.unprivileged_userns_clone", "1")
	}
	for _, kind := range []string{"user", "mnt", "pid", "net", "ipc", "uts", "cgroup"} {
		if m.read("proc/sys/user/max_"+kind+"_namespaces") == "0" {
			sysctl("user.max_"+kind+"_namespaces", "15000")
		}
	}
	return fix
}

func (m machine) fuseFix() []string {
	info, err := fs.Stat(m.root, "dev/fuse")
	switch {
	case m.container():
		return []string{"start the container with: docker run " + dockerFlags}
	case err != nil:
		return []string{"sudo modprobe fuse"}
	case info.Mode().Perm()&0o006 != 0o006:
		return []string{"sudo chmod 666 /dev/fuse",
			`to keep it so: echo 'KERNEL=="fuse", MODE="0666"' | sudo tee /etc/udev/rules.d/60-belay.rules`}
	}
	return nil
}

func (m machine) execGateFix() []string {
	if m.wsl2() {
		return []string{"WSL's mirrored networking holds the one seccomp listener: set networkingMode=NAT " +
			`in %UserProfile%\.wslconfig and run wsl --shutdown; or set commands.gate: shell`}
	}
	return []string{"run belay outside the sandbox or container that holds the one seccomp listener, or set commands.gate: shell"}
}

func (m machine) captureFix() []string {
	fix := "sudo modprobe -a nf_tables nft_chain_nat nft_redir nft_reject_inet"
	if m.container() {
		fix = "on the container's host: " + fix
	}
	return []string{fix}
}

func (m machine) landlockFix() []string {
	if m.container() {
		return []string{"use a container runtime whose seccomp profile allows the landlock calls, on a host with Landlock"}
	}
	if active := m.read("sys/kernel/security/lsm"); active != "" {
		return []string{"add to the kernel's command line: lsm=landlock," + active}
	}
	return []string{"boot a kernel built with CONFIG_SECURITY_LANDLOCK, and with landlock in its lsm= list"}
}
