// Package fusefs serves a host folder to a sandbox over FUSE. It judges every operation by the policy, sends
// every change through the journal, and keeps the kernel's caches true while the host edits the same files.
//
// It trusts the kernel and the host, and nothing that the sandbox says or has stored. The serving process must
// never touch the mount itself.
package fusefs

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/internal/journal"
)

// Config says what to serve. Only Root and Gate are required.
type Config struct {
	Root    string // the host folder
	Prefix  string // the name under which the policy and the log know Root; empty for the workspace
	Gate    *gate.Gate
	Journal *journal.Recorder

	// Hide lists host paths that are absent inside and cannot be made, whatever the policy says. Pin lists those
	// that have something mounted on them. Neither kind, nor a folder above one, can be moved or replaced.
	Hide, Pin []string
	// Freeze lists the files of other git worktrees, which can only be read.
	Freeze []string

	// AllIDs says that the sandbox's user namespace maps every uid and gid. Otherwise all files appear as the
	// user's own, because the kernel refuses to change a file whose owner it cannot name.
	AllIDs bool

	Step func(pid uint32) uint64 // the step that a thread of the sandbox belongs to
	Proc func() int              // a descriptor of the sandbox's /proc

	// OnRead and OnWrite hear of the bytes moved, and may sleep.
	OnRead, OnWrite func(n int)

	// Touch is called with each path that the host changed. If it sets that path's mtime to TouchTime through
	// the mount, which changes nothing, the kernel tells the file watchers inside.
	Touch func(path string)
}

// A Server answers the requests of one mount.
type Server struct {
	fs   *fileSystem
	once sync.Once
}

// fileSystem holds the state of a mount. Its locks nest in this order: renames, node.change, mu.
type fileSystem struct {
	Config
	watcher
	reserved reserved
	folding  atomic.Pointer[bool] // see folds
	kernel   *device
	owner    fuse.Owner
	pid      int
	life     context.Context // ends with Close
	end      func()

	maxOpened, maxHandles int

	// renames is held from a decision until its operation is over, for writing by whatever changes a path.
	// So the path that was judged is the path that is used.
	renames sync.RWMutex

	mu          sync.Mutex // never held across a call that can block
	root        *node
	nodes       map[uint64]*node
	inodes      map[inode]*node
	handles     map[uint64]*handle
	lastID      uint64
	moves       uint64 // counts the folders that got or lost a name, to date cached paths
	absentNames int
	opened      []*node // the folders that were opened last, oldest first. The root is not one, and stays open
	retries     retries
	routes      map[string]bool // see secureRoute
}

// Serve starts answering on device, an open /dev/fuse that is already mounted, and takes ownership of it.
// It reads nothing of the tree.
func Serve(device int, cfg Config) (*Server, error) {
	return serve(device, cfg, markFolder)
}

func serve(device int, cfg Config, mark markFunc) (*Server, error) {
	f, err := newFileSystem(cfg, mark)
	if err != nil {
		unix.Close(device)
		return nil, fmt.Errorf("opening %s: %w", cfg.Root, err)
	}
	f.kernel = newDevice(device, f)
	if err := f.kernel.summon(); err != nil {
		f.kernel.file.Close()
		f.close()
		return nil, fmt.Errorf("starting the FUSE server: %w", err)
	}
	go f.listen()
	go f.poll()
	go f.relayTouches()
	return &Server{fs: f}, nil
}

func newFileSystem(cfg Config, mark markFunc) (*fileSystem, error) {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return nil, err
	}
	fd, err := unix.Open(cfg.Root, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	st, err := stat(fd, "")
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	available := int(min(limit.Cur, 1<<20))
	f := &fileSystem{
		Config: cfg,
		watcher: watcher{
			group: newGroup(), mark: mark, touches: make(chan string, 1024), folders: map[string]*node{}, polled: map[*node]bool{},
		},
		reserved: reserved{cfg.beneathRoot(cfg.Hide), cfg.beneathRoot(cfg.Pin), cfg.beneathRoot(cfg.Freeze)},
		owner:    fuse.Owner{Uid: uint32(os.Getuid()), Gid: uint32(os.Getgid())},
		pid:      os.Getpid(),
		nodes:    map[uint64]*node{},
		inodes:   map[inode]*node{},
		handles:  map[uint64]*handle{},
		routes:   map[string]bool{},
		moves:    1,
		// The other descriptors are kept for the proxy, the journal and the log, which share the process.
		maxOpened: max(1, min(available/8, 128)), maxHandles: available * 5 / 8,
	}
	f.life, f.end = context.WithCancel(context.Background())
	f.root = f.newNode(&st)
	f.root.lookups, f.root.former = 1, cmp.Or(cfg.Prefix, ".")
	f.root.folder.descriptor = &descriptor{fd: fd, users: 1}
	f.watch(f.root, fd)
	return f, nil
}

func (cfg *Config) beneathRoot(hostPaths []string) (paths []string) {
	for _, path := range hostPaths {
		if rel, err := filepath.Rel(cfg.Root, path); err == nil && rel != "." && filepath.IsLocal(rel) {
			paths = append(paths, filepath.Join(cfg.Prefix, rel))
		}
	}
	return paths
}

// Reload applies the gate's current policy to what the kernel has cached, open files included.
func (s *Server) Reload() {
	f := s.fs
	f.mu.Lock()
	open := slices.Collect(maps.Values(f.handles))
	f.mu.Unlock()
	for _, h := range open {
		f.dropContent(h.node)
	}
	f.recheckAll(0)
}

// Close finishes the journal's records of open files and lets go of the host folder. Later requests fail.
// The device is closed when the mount goes away.
func (s *Server) Close() { s.once.Do(s.fs.close) }

func (f *fileSystem) close() {
	f.end()
	f.renames.Lock()   // waits for the calls that began before
	f.renames.Unlock() //nolint:staticcheck // so the section is empty
	f.group.close()

	f.mu.Lock()
	open := slices.Collect(maps.Keys(f.handles))
	f.dropDescriptors()
	f.root.folder.descriptor.release()
	f.retries.clear(time.Now())
	f.mu.Unlock()
	for _, id := range open {
		f.release(id)
	}
}

// pause sleeps, and reports whether ctx is still going.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
