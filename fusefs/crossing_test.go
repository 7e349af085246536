package fusefs

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

// A lookup and a host edit cross within microseconds, which no test on a mount can arrange. These tests take the
// steps of both by hand, and a socket stands where the kernel would.
type crossing struct {
	*call
	t             *testing.T
	notifications *os.File
}

func newCrossing(t *testing.T, mark markFunc, files map[string]string) crossing {
	root := testenv.Scratch(t)
	testenv.Write(t, root, files)
	p, err := policy.Parse(nil)
	testenv.Must(t, err)
	f, err := newFileSystem(Config{Root: root, Gate: gate.New(p, gate.Hooks{})}, mark)
	testenv.Must(t, err)
	t.Cleanup(f.close)
	if !f.root.watched() {
		testenv.Lacks(t, "fanotify on "+root)
	}
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	testenv.Must(t, err)
	f.kernel = newDevice(ends[0], f)
	c := crossing{&call{fileSystem: f, node: f.root, policy: p}, t, os.NewFile(uintptr(ends[1]), "kernel")}
	t.Cleanup(func() {
		c.giveBack(0)
		f.kernel.file.Close()
		c.notifications.Close()
	})
	return c
}

func (c crossing) host(path string) string { return filepath.Join(c.Root, path) }

// expectExpiry waits until the kernel is told to forget a name in the root, and returns all such names so far.
func (c crossing) expectExpiry(base string) (expired []string) {
	c.t.Helper()
	testenv.Must(c.t, c.notifications.SetReadDeadline(time.Now().Add(time.Minute)))
	const code, parent, name = 4, 16, 32
	for buf := make([]byte, 512); !slices.Contains(expired, base); {
		size, err := c.notifications.Read(buf)
		testenv.Must(c.t, err)
		if binary.LittleEndian.Uint32(buf[code:]) == -fuse.NOTIFY_INVAL_ENTRY && binary.LittleEndian.Uint64(buf[parent:]) == c.root.id {
			expired = append(expired, string(buf[name:size-1]))
		}
	}
	return expired
}

func TestNameThatGoesDuringItsLookupIsNotKept(t *testing.T) {
	c := newCrossing(t, markFolder, map[string]string{"f": ""})
	p, err := c.at(c.root, "f")
	testenv.Must(t, err)
	st, err := p.stat()
	testenv.Must(t, stricter(err, os.Remove(c.host("f"))))
	c.group.drain(c.apply)
	_, err = c.enter(p, &st, new(fuse.EntryOut))
	testenv.Must(t, err)
	c.expectExpiry("f")
}

func TestFolderThatALookupFindsBeforeTheWatcherLosesItsOldName(t *testing.T) {
	c := newCrossing(t, markFolder, map[string]string{"old/f": ""})
	testenv.Must(t, c.lookup("old", new(fuse.EntryOut)))
	testenv.Must(t, os.Rename(c.host("old"), c.host("new")))
	testenv.Must(t, c.lookup("new", new(fuse.EntryOut)))
	c.group.drain(c.apply)
	c.expectExpiry("old")
}

// Expiring the name of a folder that is in use breaks getcwd there.
func TestOldNameOfAMovedFolderIsKeptOnceItLeadsToANewOne(t *testing.T) {
	c := newCrossing(t, markFolder, map[string]string{"old/f": "", "last": ""})
	testenv.Must(t, c.lookup("old", new(fuse.EntryOut)))
	testenv.Must(t, stricter(os.Rename(c.host("old"), c.host("new")), os.Mkdir(c.host("old"), 0o755)))
	testenv.Must(t, stricter(c.lookup("new", new(fuse.EntryOut)), c.lookup("old", new(fuse.EntryOut))))
	c.group.drain(c.apply)
	c.expire(c.root, "last")
	if expired := c.expectExpiry("last"); slices.Contains(expired, "old") {
		t.Errorf("expired %q", expired)
	}
}

func TestOpenWaitsForContentThatIsBeingDropped(t *testing.T) {
	c := newCrossing(t, markFolder, map[string]string{"f": ""})
	var entry fuse.EntryOut
	testenv.Must(t, c.lookup("f", &entry))
	n := c.nodeByID(entry.NodeId)
	// A full socket stands for a kernel that is slow to act.
	for c.kernel.expire(c.root.id, "filler") == nil {
	}
	testenv.Must(t, unix.SetNonblock(c.kernel.fd, false))
	c.markStale(n)
	var refreshes sync.WaitGroup
	for range 2 { // the watcher's, and then an open's
		c.mu.Lock()
		n.described = true // until it is about to notify
		c.mu.Unlock()
		refreshes.Go(func() { c.refresh(n) })
		testenv.Eventually(t, "it waits for the kernel", func() bool {
			c.mu.Lock()
			defer c.mu.Unlock()
			return !n.described
		})
	}
	c.notifications.Close()
	refreshes.Wait()
}

func TestFolderThatLosesItsWatchIsLookedUpAgain(t *testing.T) {
	var full error
	c := newCrossing(t, func(group, folder int) error { return stricter(full, markFolder(group, folder)) }, map[string]string{"d/f": ""})
	testenv.Must(t, c.lookup("d", new(fuse.EntryOut)))
	full = unix.ENOSPC
	c.recheck(name{c.root, "d"}, suspectName)
	c.expectExpiry("d")
}

// A write through a mapping, or one in the midst of the sandbox's own, leaves the size and the time as they were seen.
func TestEditOfAFileThatTheSandboxThenRenamesIsNotLost(t *testing.T) {
	c := newCrossing(t, markFolder, map[string]string{"old": "one"})
	var entry fuse.EntryOut
	testenv.Must(t, c.lookup("old", &entry))
	c.nodeByID(entry.NodeId).cached = true
	modified := time.Unix(int64(entry.Mtime), int64(entry.Mtimensec))
	testenv.Must(t, stricter(write(c.host("old"), "two"), os.Chtimes(c.host("old"), time.Time{}, modified)))
	c.alone = true
	testenv.Must(t, c.rename(c.root.id, "old", "new", 0))
	c.group.drain(c.apply)
	equal(t, "content is still cached", c.nodeByID(entry.NodeId).cached, false)
}
