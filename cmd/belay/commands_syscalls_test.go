package main

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/elastic/go-seccomp-bpf/arch"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/testenv"
)

func TestRefusedSyscallsAreLoggedExplainedAndCanBeLifted(t *testing.T) {
	g := newGated(t, "")
	g.probe()
	probes := strings.Fields("ptrace process_vm_readv mount setns unshare keyctl personality socket ioctl")
	if g.runs32() {
		probes = append(probes, "ptrace32", "socketcall32", "personality32", "socket32", "ioctl32")
	}
	script := "for p in " + strings.Join(probes, " ") + "; do ./probe $p; done"
	o := g.bash(script)
	denials := g.denials(audit.Syscall)
	if o.stdout != strings.Repeat("EPERM\n", len(probes)) || len(denials) != len(probes) {
		t.Fatalf("%+v\n%+v", o, denials)
	}
	for i, name := range probes {
		name = strings.TrimSuffix(name, "32")
		if !strings.HasPrefix(denials[i].Target, name) || denials[i].Step == 0 || !strings.Contains(o.stderr, "refused the system call "+name) {
			t.Errorf("%s: %+v\n%s", name, denials[i], o.stderr)
		}
	}
	g.setPolicy("syscalls: {allow: [" + strings.ReplaceAll(strings.Join(probes, ", "), "32", "") + "]}")
	if o := g.bash(script); strings.Count(o.stdout, "\n") != len(probes) || !strings.HasPrefix(o.stdout, "ESRCH\nok\nEFAULT\nEBADF\n") || o.stderr != "" {
		t.Errorf("lifted: %+v", o)
	}
}

// The arguments are all -1, which none of these calls accepts.
func TestEachListedCallIsRefusedOnEachABI(t *testing.T) {
	g := newGated(t, "")
	g.probe()
	const names = `ptrace process_vm_readv process_vm_writev pidfd_getfd mount umount umount2 pivot_root fsopen fsconfig fsmount
		fspick move_mount open_tree mount_setattr setns clone unshare reboot kexec_load kexec_file_load init_module finit_module
		delete_module swapon swapoff acct iopl ioperm settimeofday clock_settime syslog quotactl open_by_handle_at keyctl add_key
		request_key bpf userfaultfd perf_event_open socket socketpair io_uring_setup io_uring_enter io_uring_register`
	native, err := arch.GetInfo("")
	testenv.Must(t, err)
	abis := map[string]*arch.Info{"call": native}
	if g.runs32() {
		abis["call32"] = arch.I386
	}
	for how, abi := range abis {
		var script, want string
		var made, logged []string
		for name := range strings.FieldsSeq(names) {
			if number, ok := abi.SyscallNames[name]; ok {
				errno := "EPERM"
				if strings.HasPrefix(name, "io_uring") {
					errno = "ENOSYS"
				}
				script, want, made = script+fmt.Sprintf("./probe %s %d\n", how, number), want+errno+"\n", append(made, name)
			}
		}
		o := g.bash(script)
		for _, e := range g.denials(audit.Syscall) {
			name, _, _ := strings.Cut(e.Target, "(")
			logged = append(logged, name)
		}
		if o.stdout != want || !slices.Equal(logged, made) || strings.Count(o.stderr, "belay: refused") != strings.Count(want, "EPERM") {
			t.Errorf("%s: %+v\nlogged %q", abi.Name, o, logged)
		}
	}
}

func TestSyscallsCanBeAddedAndMadeFatal(t *testing.T) {
	g := newGated(t, "")
	g.probe()
	const script = "./probe getcpu; echo $?; ./probe io_uring_setup; echo $?"
	for policy, want := range map[string]string{
		"":                                  "ok\n0\nENOSYS\n0\n",
		"deny: [getcpu, io_uring_setup]":    "EPERM\n0\nEPERM\n0\n",
		"deny: [getcpu], action: kill":      "137\nENOSYS\n0\n",
		"deny: [getcpu], allow: [getcpu]":   "EPERM\n0\nENOSYS\n0\n",
		"deny: [getcpu], allow: [no_such_]": "",
		"deny: [sendmsg]":                   "",
	} {
		g.setPolicy("syscalls: {" + policy + "}")
		if o := g.bash(script); o.stdout != want || strings.Contains(o.stderr, "getcpu") != (policy != "" && want != "") {
			t.Errorf("%s: %+v", policy, o)
		}
	}
	if g.setPolicy(""); runtime.GOARCH == "amd64" {
		if o := g.run("./probe", "ptracex32"); o.stdout != "ENOSYS\n" {
			t.Errorf("x32: %+v", o)
		}
	}
}

func TestSanitizersFindTheirBugs(t *testing.T) {
	g := newGated(t, "")
	testenv.Need(t, "gcc")
	g.program("leak.c", "#include <stdlib.h>\nint main(int n, char **v) { for (int i = 1; i < n * n; i++) malloc(7); }\n")
	o := g.bash("gcc -w -fsanitize=address,undefined -o /tmp/leak leak.c && /tmp/leak && echo clean && /tmp/leak a b c")
	if o.stdout != "clean\n" || !strings.Contains(o.stderr, "detected memory leaks") || len(g.denials(audit.Syscall)) != 0 {
		t.Errorf("%+v", o)
	}
}

func TestPtraceOfAnotherProcessIsNotMistakenForASanitizer(t *testing.T) {
	g := newGated(t, "")
	testenv.Need(t, "python3")
	g.program("attach.py", "import ctypes, os\nif os.fork(): os.wait()\nelse: print(ctypes.CDLL(None).ptrace(16, os.getppid(), 0, 0))\n")
	if o := g.run("python3", "attach.py"); o.stdout != "-1\n" || len(g.denials(audit.Syscall)) != 1 {
		t.Errorf("%+v", o)
	}
}

func TestRuntimesRunUnderTheDefaultFilter(t *testing.T) {
	testenv.Long(t)
	const chromium = "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking " +
		"--disable-component-update --disable-sync --user-data-dir=/tmp/profile --no-sandbox --dump-dom file://$PWD/page.html"
	for tool, script := range map[string]string{
		"node":     `node -e 'fs.promises.readFile("page.html").then(() => console.log(6 * 7))'`,
		"java":     "java Main.java",
		"gcc":      "gcc -fsanitize=thread -o /tmp/a main.c && /tmp/a",
		"chromium": chromium,
	} {
		t.Run(tool, func(t *testing.T) {
			g := newGated(t, "network: {mode: none}")
			testenv.Need(t, tool)
			testenv.Write(t, g.dir, map[string]string{
				"page.html": "<script>document.write(6 * 7)</script>",
				"Main.java": "class Main { public static void main(String[] a) { System.out.println(6 * 7); } }",
				"main.c":    "#include <stdio.h>\nint main(void) { printf(\"%d\", 6 * 7); }",
			})
			if o := g.bash(script); o.status != 0 || !strings.Contains(o.stdout, "42") || strings.Contains(o.stderr, "system call") {
				t.Errorf("%+v", o)
			}
		})
	}
}

func TestBubblewrapRunsInsideOnlyIfAllowedAndStaysUnderOurRules(t *testing.T) {
	g := newGated(t, execNoTouch)
	testenv.Need(t, "bwrap")
	testenv.Need(t, "curl")
	testenv.Write(t, g.dir, map[string]string{".env": "A=1\n"})
	const inner = "touch good; touch bad; cat .env; curl -s -o /dev/null -w %{http_code} http://unlisted.test/"
	const script = `bwrap --unshare-user --unshare-pid --ro-bind / / --dev /dev --bind "$PWD" "$PWD" sh -c '` + inner + "'; true"
	if o := g.bash(script); g.has("good") || !strings.Contains(o.stderr, "needs syscalls.nested_sandboxes") {
		t.Errorf("%+v", o)
	}
	g.setPolicy(execNoTouch + "syscalls: {nested_sandboxes: true}")
	if o := g.bash(script); o.stdout != "403" || g.has("bad") || !strings.Contains(o.stderr, "it is bad") {
		t.Errorf("%+v", o)
	}
	g.wantFiles("nested", map[string]string{"good": inner, ".env": inner})
}

// Root owns the files of every cgroup. This only mounts them, and changes none.
func TestRootCannotMountItsCgroupFromANestedSandbox(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root")
	}
	g := newGated(t, "syscalls: {nested_sandboxes: true}")
	testenv.Need(t, "unshare")
	const script = "for flags in -Urm -UrmC; do unshare $flags mount -r -t cgroup2 none /tmp && echo $flags; done"
	if o := g.bash(script); o.stdout != "" || !strings.Contains(o.stderr, "a cgroup namespace") {
		t.Errorf("%+v", o)
	}
	g.setPolicy("syscalls: {nested_sandboxes: true, allow: [unshare]}")
	if o := g.bash(script); o.stdout != "-UrmC\n" {
		t.Errorf("lifted: %+v", o)
	}
}

// Landlock judges only connect, and only for plain TCP.
func TestMinimalIsolationHasNoOtherWayToATCPPort(t *testing.T) {
	if jail.Landlock() < 4 {
		t.Skip("needs Landlock 4, from Linux 6.7")
	}
	g := newGated(t, "")
	testenv.Need(t, "python3")
	l, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Must(t, err)
	defer l.Close()
	g.program("reach.py", `import socket as s, sys
to = "127.0.0.1", int(sys.argv[1])
for name, reach in dict(
    tcp=lambda: s.socket().connect(to),
    mptcp=lambda: s.socket(s.AF_INET, s.SOCK_STREAM, 262).connect(to),
    fastopen=lambda: s.socket().sendto(b"x", s.MSG_FASTOPEN, to),
).items():
    try: reach(); print(name)
    except OSError: pass
print("tried")`)
	port := fmt.Sprint(l.Addr().(*net.TCPAddr).Port)
	if got := mustRun(t, g.dir, "python3", "reach.py", port); !strings.HasPrefix(got, "tcp\n") { // the kernel may lack the others
		t.Fatalf("outside: %q", got)
	}
	if o := runIn(t, g.dir, "belay", "run", "--isolation", "minimal", "--", "python3", "reach.py", port); o.stdout != "tried\n" {
		t.Errorf("%+v", o)
	}
}

// A folder that a host program hands in over a socket is behind no mount, so only Landlock stands before it.
func TestLandlockIsASecondWall(t *testing.T) {
	if jail.Landlock() < 2 {
		t.Skip("needs Landlock 2, from Linux 5.19")
	}
	g := newGated(t, "")
	testenv.Need(t, "python3")
	const script = `import os, socket
folder = socket.recv_fds(socket.socket(fileno=0), 1, 1)[1][0]
os.mkdir("made", dir_fd=folder)`
	for _, nested := range []bool{false, true} { // nested_sandboxes turns Landlock's file rules off
		g.setPolicy(fmt.Sprintf("syscalls: {nested_sandboxes: %v}", nested))
		outside, err := os.Open(testenv.Scratch(t))
		testenv.Must(t, err)
		defer outside.Close()
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		testenv.Must(t, err)
		defer unix.Close(pair[0])
		stdin := os.NewFile(uintptr(pair[1]), "socket")
		defer stdin.Close()
		testenv.Must(t, unix.Sendmsg(pair[0], []byte{0}, unix.UnixRights(int(outside.Fd())), nil, 0))

		cmd := exec.CommandContext(t.Context(), "belay", g.args("python3", "-c", script)...)
		cmd.Dir, cmd.Stdin = g.dir, stdin
		out, _ := cmd.CombinedOutput()
		if _, err := os.Stat(outside.Name() + "/made"); (err == nil) != nested || strings.Contains(string(out), "PermissionError") == nested {
			t.Errorf("nested_sandboxes: %v: %v\n%s", nested, err, out)
		}
	}
}

func TestAHostSocketIsReachableOnlyIfNamed(t *testing.T) {
	g := newGated(t, "")
	testenv.Need(t, "python3")
	mounted := testenv.Scratch(t)
	sockets := []string{
		filepath.Join(testenv.Scratch(t), "named"), filepath.Join(testenv.Scratch(t), "absent"),
		filepath.Join(g.dir, "workspace"), "@" + mounted, filepath.Join(mounted, "mounted"),
	}
	for _, path := range sockets {
		l, err := net.Listen("unix", path)
		testenv.Must(t, err)
		defer l.Close()
	}
	g.program("connect.py", `import socket, sys
print(*(int(socket.socket(socket.AF_UNIX).connect_ex(p.replace("@", "\0")) == 0) for p in sys.argv[1:]))`)
	if got := mustRun(t, g.dir, "python3", append([]string{"connect.py"}, sockets...)...); got != "1 1 1 1 1\n" {
		t.Fatalf("outside: %q", got)
	}
	for _, nested := range []bool{false, true} {
		g.setPolicy(fmt.Sprintf("filesystem: {sockets: [%s], mounts: [{path: %s, access: ro}]}\nsyscalls: {nested_sandboxes: %v}", sockets[0], mounted, nested))
		want := "1 0 0 0 0\n"
		if nested || jail.Landlock() < 9 { // a read-only mount alone does not stop a connect
			want = "1 0 0 0 1\n"
		}
		if o := g.run(append([]string{"python3", "connect.py"}, sockets...)...); o.stdout != want {
			t.Errorf("nested_sandboxes: %v: %+v", nested, o)
		}
	}
}
