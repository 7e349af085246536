package jail

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func TestMain(m *testing.M) {
	Init()
	testenv.SkipAllInside()
	os.Exit(m.Run())
}

// system returns the mounts that a shell needs.
func system() (mounts []Mount) {
	for _, dir := range []string{"/usr", "/bin", "/lib", "/lib64", "/etc"} {
		if to, err := os.Readlink(dir); err == nil {
			mounts = append(mounts, Mount{Kind: Symlink, Source: to, Target: dir})
		} else if _, err := os.Stat(dir); err == nil {
			mounts = append(mounts, Mount{Kind: System, Source: dir, Target: dir})
		}
	}
	return mounts
}

func build(t *testing.T, more ...Mount) (*Jail, error) {
	t.Helper()
	j, err := Start(Options{})
	testenv.Must(t, err)
	t.Cleanup(j.Close)
	return j, j.Build(Spec{Mounts: append(system(), more...)})
}

func shell(t *testing.T, j *Jail, script string) (string, syscall.WaitStatus) {
	t.Helper()
	r, w, err := os.Pipe()
	testenv.Must(t, err)
	defer r.Close()
	p, err := j.Spawn(Command{Argv: []string{"sh", "-c", script}, Dir: "/", Terminal: -1}, [3]int{int(r.Fd()), int(w.Fd()), int(w.Fd())})
	testenv.Must(t, errors.Join(err, w.Close()))
	out, err := io.ReadAll(r)
	testenv.Must(t, err)
	return strings.TrimSpace(string(out)), <-p.Ended
}

// It is for the race detector.
func TestDescriptorsCanBeAskedForDuringTheBuild(t *testing.T) {
	j, err := Start(Options{})
	testenv.Must(t, err)
	defer j.Close()
	built := make(chan error, 1)
	go func() { built <- j.Build(Spec{Mounts: system()}) }()
	testenv.Eventually(t, "there are descriptors", func() bool { return j.Proc() >= 0 && j.Root() >= 0 })
	testenv.Must(t, <-built)
}

func TestCommandsHaveNoPrivileges(t *testing.T) {
	j, err := build(t)
	testenv.Must(t, err)
	out, _ := shell(t, j, "cat /proc/self/status")
	for _, want := range []string{"CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"} {
		if !strings.Contains(out, want+":\t0000000000000000") {
			t.Errorf("%s is not empty in\n%s", want, out)
		}
	}
	if !strings.Contains(out, "NoNewPrivs:\t1") {
		t.Errorf("no_new_privs is not set in\n%s", out)
	}
	if out, _ := shell(t, j, "grep -h CapPrm /proc/1/task/*/status | sort -u"); out != "CapPrm:\t0000000000000000" {
		t.Errorf("init's threads: %s", out)
	}
}

func TestAllSevenNamespacesAreNew(t *testing.T) {
	j, err := build(t)
	testenv.Must(t, err)
	for _, name := range []string{"user", "mnt", "pid", "net", "ipc", "uts", "cgroup"} {
		ours, err := os.Readlink("/proc/self/ns/" + name)
		testenv.Must(t, err)
		if theirs, _ := shell(t, j, "readlink /proc/self/ns/"+name); theirs == ours || !strings.HasPrefix(theirs, name+":") {
			t.Errorf("inside %q, outside %q", theirs, ours)
		}
	}
}

func TestSymlinkInTheHomeDoesNotSteerAMount(t *testing.T) {
	home, victim, tool := testenv.Scratch(t), testenv.Scratch(t), testenv.Scratch(t)
	testenv.Write(t, tool, map[string]string{"file": "tool"})
	testenv.Must(t, os.Symlink(victim, filepath.Join(home, ".local")))
	j, err := build(t, Mount{Kind: Home, Source: home, Target: "/home/u"}, Mount{Kind: ReadOnly, Source: tool, Target: "/home/u/.local/bin"})
	testenv.Must(t, err)
	if out, _ := shell(t, j, "cat /home/u/.local/bin/file"); out != "tool" {
		t.Errorf("got %q", out)
	}
	if made, _ := os.ReadDir(victim); len(made) > 0 {
		t.Errorf("made %v on the host", made)
	}
}

func TestSymlinkAsASourceFailsTheBuild(t *testing.T) {
	dir := testenv.Scratch(t)
	testenv.Must(t, os.Symlink("/etc", dir+"/link"))
	j, err := build(t, Mount{Kind: ReadOnly, Source: dir + "/link", Target: "/data"})
	if !errors.Is(err, syscall.ELOOP) {
		t.Fatalf("got %v", err)
	}
	if _, err := j.Spawn(Command{Argv: []string{"true"}, Dir: "/", Terminal: -1}, [3]int{0, 1, 2}); err == nil {
		t.Error("a command ran after a failed build")
	}
}

func TestManyRequestsOutliveACollection(t *testing.T) {
	j, err := build(t)
	testenv.Must(t, err)
	for range 2 * collectEvery {
		if _, err := j.Resolve("/missing"); !errors.Is(err, fs.ErrNotExist) {
			t.Fatal(err)
		}
	}
	if _, status := shell(t, j, "exit 7"); status.ExitStatus() != 7 {
		t.Errorf("status %v", status)
	}
}

func TestHostMountsShowUntilTheBuildAndNotAfter(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can mount on the host")
	}
	dir := testenv.Scratch(t)
	mount := func(name string) {
		testenv.Must(t, os.MkdirAll(dir+name, 0o755))
		testenv.Must(t, syscall.Mount("", dir+name, "tmpfs", 0, ""))
		t.Cleanup(func() { testenv.Must(t, syscall.Unmount(dir+name, syscall.MNT_DETACH)) })
		testenv.Write(t, dir+name, map[string]string{"mounted": ""})
	}
	mount("")
	testenv.Must(t, syscall.Mount("", dir, "", syscall.MS_SHARED, ""))
	j, err := Start(Options{})
	testenv.Must(t, err)
	defer j.Close()
	_, _ = j.Spawn(Command{}, [3]int{0, 1, 2}) // refused, once init has done all that it can without a Spec
	mount("/early")
	testenv.Must(t, j.Build(Spec{Mounts: append(system(), Mount{Kind: ReadOnly, Source: dir, Target: "/host"})}))
	mount("/late")
	if out, _ := shell(t, j, "echo /host/*/mounted"); out != "/host/early/mounted" {
		t.Errorf("the sandbox sees %s", out)
	}
}

func TestAFailedBuildKeepsNoDescriptor(t *testing.T) {
	refuse := func(fd int) error { return errors.Join(syscall.Close(fd), io.ErrNoProgress) }
	if _, err := build(t, Mount{Kind: Fuse, Target: "/a", Serve: refuse}, Mount{Kind: Fuse, Target: "/b", Serve: refuse}); !errors.Is(err, io.ErrNoProgress) {
		t.Errorf("got %v", err)
	}
	fds, _ := filepath.Glob("/proc/self/fd/*")
	for _, fd := range fds {
		if to, _ := os.Readlink(fd); strings.Contains(to, "fuse") {
			t.Errorf("%s is still open", to)
		}
	}
}
