// Package kernel boots an old kernel with cgroup v2 and systemd under QEMU, and runs belay there, as root and
// rootless. The guest has no network device, a scratch disk, and the host's /usr read-only.
package kernel

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func TestBelayWorksOnAnOldKernelWithCgroupV2(t *testing.T) {
	testenv.Long(t)
	if runtime.GOARCH != "amd64" {
		t.Skip("the guest runs the host's programs, and is amd64")
	}
	for _, tool := range []string{"qemu-system-x86_64", "busybox", "cpio", "mkfs.ext4", "busctl", "dbus-daemon", "git", "curl"} {
		testenv.Need(t, tool)
	}
	kernel := filepath.Join(testenv.Repo(t), ".tools/kernel")
	if _, err := os.Stat(filepath.Join(kernel, "vmlinuz")); err != nil {
		testenv.Lacks(t, "a kernel: run test/kernel/fetch")
	}
	// BELAY_KERNEL_CASES is a glob of other cases, for running only some.
	pattern := os.Getenv("BELAY_KERNEL_CASES")
	if pattern == "" {
		pattern = "testdata/cases/*.sh"
	}
	cases, err := filepath.Glob(pattern)
	if err != nil || len(cases) == 0 {
		t.Fatalf("no case matches %s", pattern)
	}

	console := boot(t, kernel, initramfs(t, kernel), disk(t, kernel, cases))

	results := map[string]string{}
	for _, section := range strings.Split(console, "\n@@ ")[1:] {
		head, log, _ := strings.Cut(section, "\n")
		if fields := strings.Fields(head); len(fields) == 4 && fields[0] == "case" {
			results[fields[2]] = fields[1] + "\n" + log
		}
	}
	if len(results) != 2*len(cases) {
		t.Fatalf("%d of %d cases ran; the console:\n%s", len(results), 2*len(cases), console)
	}
	for name, result := range results {
		t.Run(name, func(t *testing.T) {
			if !strings.HasPrefix(result, "pass\n") {
				t.Error(result)
			}
		})
	}
}

func shell(t *testing.T, script string, args ...string) {
	t.Helper()
	cmd := exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
}

func initramfs(t *testing.T, kernel string) string {
	dir := t.TempDir()
	shell(t, `
		mkdir "$1/root"
		cp -R testdata/init "$(command -v busybox)" "$2/lib" "$1/root"
		cd "$1/root"
		find . | cpio --quiet -o -H newc -R 0:0 >../image`, dir, kernel)
	return filepath.Join(dir, "image")
}

func disk(t *testing.T, kernel string, cases []string) string {
	dir := t.TempDir()
	shell(t, `
		image=$1/image root=$1/root kernel=$2
		shift 2
		umask 022
		cp -R testdata/root "$root"
		for dir in cases dev home/tester opt/bin proc root run sys tmp usr var/tmp; do mkdir -p "$root/$dir"; done
		for dir in bin sbin lib lib64; do ln -s usr/$dir "$root/$dir"; done
		ln -s ../run "$root/var/run"
		cp "$@" "$root/cases"
		cp -R "$kernel/apparmor/etc/apparmor.d" "$root/etc"
		find "$kernel/apparmor" -type f -name apparmor_parser -exec cp {} "$root/opt/bin" \;
		go build -o "$root/opt/bin" ../../cmd/belay
		go test -c -o "$root/opt/bin" ../../internal/limits
		chmod -R a+rX "$root"
		mkfs.ext4 -q -d "$root" "$image" 1G`, append([]string{dir, kernel}, cases...)...)
	return filepath.Join(dir, "image")
}

// boot runs the guest until it powers off, and returns what it printed.
func boot(t *testing.T, kernel, initramfs, disk string) string {
	ctx, cancel := context.WithTimeout(t.Context(), 35*time.Minute)
	defer cancel()
	qemu := exec.CommandContext(ctx, "qemu-system-x86_64",
		"-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot",
		// The guest's clock counts instructions, so that a busy host trips no timeout in it.
		"-accel", "tcg", "-icount", "shift=0", "-m", "1536",
		"-kernel", filepath.Join(kernel, "vmlinuz"), "-initrd", initramfs,
		// no_timer_check: the kernel's test of its timer fails when the host is busy.
		"-append", "console=ttyS0 loglevel=1 panic=-1 no_timer_check mitigations=off cryptomgr.notests "+
			"systemd.show_status=error systemd.default_timeout_start_sec=1200",
		"-drive", fmt.Sprintf("file=%s,format=raw,if=virtio,cache=unsafe", disk),
		"-virtfs", "local,path=/usr,mount_tag=usr,security_model=none,readonly=on,multidevs=remap",
	)
	var out strings.Builder
	var w io.Writer = &out
	if testing.Verbose() {
		w = io.MultiWriter(w, t.Output())
	}
	qemu.Stdout, qemu.Stderr = w, w
	err := qemu.Run()
	console := "\n" + strings.ReplaceAll(out.String(), "\r", "")
	if err != nil {
		t.Fatalf("QEMU: %v%s", err, console)
	}
	return console
}
