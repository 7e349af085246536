package fusefs

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

// The tests run in a mount namespace of their own and are the client. Each mount's server is another process.

const roleVariable = "FUSEFS_TEST_ROLE"

func TestMain(m *testing.M) {
	switch os.Getenv(roleVariable) {
	case "server":
		runServer()
	case "client":
		os.Exit(m.Run())
	default:
		cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
		cmd.Env = append(os.Environ(), roleVariable+"=client")
		cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL}
		if uid, gid := os.Getuid(), os.Getgid(); uid != 0 {
			cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWUSER
			cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}}
			cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}}
			cmd.SysProcAttr.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN}
		}
		if slices.ContainsFunc(os.Args, func(arg string) bool { return strings.HasPrefix(arg, "-test.fuzz") }) {
			os.Exit(m.Run()) // fuzzing mounts nothing, and its workers talk through inherited descriptors
		}
		testenv.SkipAllInside()
		if err := cmd.Run(); cmd.ProcessState == nil {
			log.Fatal("the tests need a mount namespace: ", err)
		}
		os.Exit(cmd.ProcessState.ExitCode())
	}
}

// setup is what a test tells its server.
type setup struct {
	Root        string
	Policy      string
	Hide, Pin   []string // from Root
	NoWatch     bool     // as if fanotify's limit on marks were reached
	Descriptors uint64   // the server's limit
}

// An order is one line to the server, which answers with everything that it has logged.
type order struct {
	Policy *string
	Answer *bool
}

func runServer() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	var s setup
	check(in.Decode(&s))
	if s.Descriptors != 0 {
		check(unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: s.Descriptors, Max: s.Descriptors}))
	}
	unix.Umask(0o077) // which must not show inside
	load := func(yaml string) *policy.Policy {
		p, err := policy.Load(policy.Options{Workspace: s.Root, Overrides: []byte(yaml)})
		check(err)
		return p
	}
	var mu sync.Mutex
	var events []audit.Event
	record := func(e audit.Event) {
		mu.Lock()
		defer mu.Unlock()
		events = append(events, e)
	}
	answers := make(chan bool, 16)
	g := gate.New(load(s.Policy), gate.Hooks{Record: record, Ask: func(ctx context.Context, _ policy.Decision, e audit.Event) (bool, string) {
		e.Kind = audit.Approval
		record(e)
		select {
		case yes := <-answers:
			return yes, "the test said no"
		case <-ctx.Done():
			return false, "withdrawn"
		}
	}})
	ws, err := state.Open(s.Root)
	check(err)
	history := journal.Open(ws, journal.Config{Session: state.NewSession()})
	recorder, err := history.Recorder(s.Root)
	check(err)
	mark := markFolder
	if s.NoWatch {
		mark = func(int, int) error { return unix.ENOSPC }
	}
	proc, err := unix.Open("/proc", unix.O_PATH, 0)
	check(err)
	for _, paths := range [][]string{s.Hide, s.Pin} {
		for i := range paths {
			paths[i] = filepath.Join(s.Root, paths[i])
		}
	}
	server, err := serve(3, Config{
		Hide: s.Hide, Pin: s.Pin,
		Root: s.Root, Gate: g, Journal: recorder, AllIDs: os.Getuid() == 0, Proc: func() int { return proc },
		Step: func(uint32) uint64 { return 7 },
	}, mark)
	check(err)
	for o := (order{}); in.Decode(&o) == nil; o = (order{}) {
		if o.Policy != nil {
			g.SetPolicy(load(*o.Policy))
			server.Reload()
		}
		if o.Answer != nil {
			answers <- *o.Answer
		}
		mu.Lock()
		check(out.Encode(events))
		mu.Unlock()
	}
	server.Close()
	check(history.Close())
}

// A mount is a host folder and its view through a server.
type mount struct {
	t         *testing.T
	host, dir string
	server    *exec.Cmd
	orders    io.WriteCloser
	replies   *json.Decoder
}

// newMount serves a fresh folder with the given files.
func newMount(t *testing.T, s setup, files map[string]string) *mount {
	t.Helper()
	s.Root = testenv.Isolate(t)
	testenv.Write(t, s.Root, files)
	return mountFolder(t, s)
}

func mountFolder(t *testing.T, s setup) *mount {
	t.Helper()
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		testenv.Lacks(t, "/dev/fuse: "+err.Error())
	}
	file := os.NewFile(uintptr(device), "/dev/fuse")
	defer file.Close()
	m := &mount{t: t, host: s.Root, dir: testenv.Scratch(t), server: exec.Command("/proc/self/exe")}
	m.must(unix.Mount("belay", m.dir, "fuse.belay", unix.MS_NOSUID|unix.MS_NODEV,
		fmt.Sprintf("fd=%d,rootmode=40000,user_id=%d,group_id=%d,max_read=%d", device, os.Getuid(), os.Getgid(), maxTransfer)))
	t.Cleanup(func() {
		m.must(unix.Unmount(m.dir, unix.MNT_DETACH))
		m.orders.Close()
		if err := m.server.Wait(); err != nil {
			t.Error("server:", err)
		}
	})
	m.server.Env = append(os.Environ(), roleVariable+"=server")
	m.server.ExtraFiles, m.server.Stderr = []*os.File{file}, os.Stderr
	m.orders, err = m.server.StdinPipe()
	m.must(err)
	replies, err := m.server.StdoutPipe()
	m.must(err)
	m.replies = json.NewDecoder(bufio.NewReader(replies))
	m.must(m.server.Start())
	m.must(json.NewEncoder(m.orders).Encode(s))
	m.send(order{})
	_, err = os.Stat(m.dir)
	m.must(err)
	return m
}

func (m *mount) must(err error) {
	m.t.Helper()
	testenv.Must(m.t, err)
}

func (m *mount) send(o order) (events []audit.Event) {
	m.t.Helper()
	m.must(json.NewEncoder(m.orders).Encode(o))
	m.must(m.replies.Decode(&events))
	return events
}

func (m *mount) reload(yaml string) { m.send(order{Policy: &yaml}) }
func (m *mount) answer(yes bool)    { m.send(order{Answer: &yes}) }

// log returns the events so far as "decision op target", with "ask" as the decision of a question.
func (m *mount) log() (lines []string) {
	for _, e := range m.send(order{}) {
		if e.Kind == audit.Approval {
			e.Decision = "ask"
		}
		lines = append(lines, strings.TrimSpace(fmt.Sprint(e.Decision, " ", e.Op, " ", e.Target, " ", e.To)))
	}
	return lines
}

func (m *mount) waitForLog(line string) {
	m.t.Helper()
	testenv.Eventually(m.t, "the log has "+line, func() bool { return slices.Contains(m.log(), line) })
}

// whileStopped makes the server hear of edit only when it is over. edit must not touch the mount.
func (m *mount) whileStopped(edit func()) {
	m.t.Helper()
	m.must(m.server.Process.Signal(unix.SIGSTOP))
	defer func() { m.must(m.server.Process.Signal(unix.SIGCONT)) }()
	var stopped unix.Siginfo
	m.must(unix.Waitid(unix.P_PID, m.server.Process.Pid, &stopped, unix.WSTOPPED, nil))
	edit()
}

func (m *mount) in(path string) string  { return filepath.Join(m.dir, path) }
func (m *mount) out(path string) string { return filepath.Join(m.host, path) }

// contentOf returns a file's content, or the text of the error that reading it gives.
func contentOf(path string) string {
	data, err := os.ReadFile(path)
	if err != nil {
		return errnoOf(err).Error()
	}
	return string(data)
}

func errnoOf(err error) unix.Errno {
	errno, _ := errors.AsType[unix.Errno](err)
	return errno
}

func write(path, content string) error { return os.WriteFile(path, []byte(content), 0o644) }

func namesIn(dir string) string {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return errnoOf(err).Error()
	}
	var names []string
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return strings.Join(names, " ")
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func (m *mount) eventually(path, content string) {
	m.t.Helper()
	testenv.Eventually(m.t, path+" holds "+content, func() bool { return contentOf(m.in(path)) == content })
}

func (m *mount) open(path string, flags int) *os.File {
	m.t.Helper()
	file, err := os.OpenFile(path, flags, 0o644)
	m.must(err)
	m.t.Cleanup(func() { file.Close() })
	return file
}

// try runs a shell script in the mount.
func (m *mount) try(script string) (string, error) {
	out, err := exec.Command("sh", "-ec", "cd \"$0\"\n"+script, m.dir).CombinedOutput()
	return string(out), err
}

func (m *mount) sh(script string) string {
	m.t.Helper()
	out, err := m.try(script)
	if err != nil {
		m.t.Fatalf("%s\n%v: %s\nlog: %q", script, err, out, slices.DeleteFunc(m.log(), func(l string) bool { return !strings.HasPrefix(l, "deny") }))
	}
	return out
}

func (m *mount) descriptors() int {
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", m.server.Process.Pid))
	m.must(err)
	return len(entries)
}

const noGuards = "filesystem: {guards: {secrets: false, host_executed: false}}"
