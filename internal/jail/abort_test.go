package jail

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// silent never answers a read, during which the kernel keeps the page locked.
type silent struct {
	fuse.RawFileSystem
	asked chan struct{}
}

func (s silent) GetAttr(_ <-chan struct{}, _ *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.Mode = fuse.S_IFDIR | 0o755
	return fuse.OK
}

func (s silent) Lookup(_ <-chan struct{}, _ *fuse.InHeader, _ string, out *fuse.EntryOut) fuse.Status {
	out.NodeId, out.Mode, out.Size, out.AttrValid = 2, fuse.S_IFREG|0o644, 1, 3600
	return fuse.OK
}

func (s silent) Read(<-chan struct{}, *fuse.ReadIn, []byte) (fuse.ReadResult, fuse.Status) {
	close(s.asked)
	select {}
}

// getStuck is a supervisor that ends up in a notification which waits for that lock.
func getStuck(t *testing.T) {
	fs := silent{fuse.NewDefaultRawFileSystem(), make(chan struct{})}
	servers := make(chan *fuse.Server, 1)
	j, err := build(t, Mount{Kind: Fuse, Target: "/w", Serve: func(fd int) error {
		server, err := fuse.NewServer(fs, fmt.Sprintf("/dev/fd/%d", fd), nil)
		if err == nil {
			servers <- server
			go server.Serve()
		}
		return err
	}})
	testenv.Must(t, err)
	_, err = j.Spawn(Command{Argv: []string{"cat", "/w/file"}, Dir: "/", Terminal: -1}, [3]int{0, 2, 2})
	testenv.Must(t, err)
	<-fs.asked
	time.Sleep(20 * abortDelay)
	fmt.Println("notifying")
	(<-servers).InodeNotify(2, 0, 0)
	select {}
}

func TestASupervisorKilledInACacheNotificationEnds(t *testing.T) {
	if os.Getenv("BELAY_TEST_STUCK") != "" {
		getStuck(t)
		return
	}
	if mounts, _ := os.ReadFile("/proc/self/mounts"); os.Geteuid() != 0 && !strings.Contains(string(mounts), " fusectl ") {
		t.Skip("fusectl is not mounted")
	}
	cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), "BELAY_TEST_STUCK=1")
	out, err := cmd.StdoutPipe()
	testenv.Must(t, err)
	testenv.Must(t, cmd.Start())
	defer cmd.Process.Kill() //nolint:errcheck // it has ended, unless the test failed
	if line, _ := bufio.NewReader(out).ReadString('\n'); line != "notifying\n" {
		t.Fatalf("the supervisor said %q", line)
	}
	testenv.Eventually(t, "a thread waits in the kernel", func() bool {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", cmd.Process.Pid))
		for _, thread := range threads {
			if stat, _ := os.ReadFile(thread); strings.Contains(string(stat), ") D ") {
				return true
			}
		}
		return false
	})
	testenv.Must(t, cmd.Process.Kill())
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	select {
	case err := <-ended:
		if err == nil || !strings.Contains(err.Error(), "killed") {
			t.Errorf("the supervisor ended with %v", err)
		}
	case <-time.After(time.Minute):
		t.Error("the killed supervisor is still there")
	}
}

func TestOnlyADyingSupervisorLosesItsConnections(t *testing.T) {
	stat := func(state string, pending int) []byte {
		return fmt.Appendf(nil, "7 (a) Z (b) %s%s %d 256 256\n", state, strings.Repeat(" 256", 27), pending)
	}
	own, err := os.ReadFile("/proc/self/stat")
	testenv.Must(t, err)
	if dying(own) || dying(stat("T", 1<<14)) || dying(stat("D", 0)) || !dying(stat("Z", 0)) || !dying(stat("D", 1<<8)) {
		t.Error("dying is wrong")
	}
}
