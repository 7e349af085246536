package fusefs

import (
	"cmp"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// A node is a host inode that the kernel knows. Hard links share one, or their caches would disagree.
// The fields that vary are guarded by fileSystem.mu.
type node struct {
	id     uint64
	inode  inode
	born   int64 // tells a reused inode number apart
	folder *folder
	kind   uint16 // S_IFREG and so on

	own     bool // made by this session, and not changed by the host since
	linked  bool // has been seen with more than one link
	removed bool // lost its last name to the sandbox
	cached  bool // the kernel may hold some of its content
	stale   bool // and that content is out of date

	described bool // the kernel probably has its current attributes

	links    uint32 // the count that the kernel was last told, whose changes have no event
	dropping int32  // notifications to drop its content that the kernel has not finished
	held     int32  // requests or notifications that may keep the kernel's lock on it for long
	lookups  uint64
	names    []name
	former   string // its path while it has no name: the root's, or the last one, which stays the one to judge
	handles  []*handle
	locks    *lockTable
	overdue  *[]string // invalidations put off while it is held

	// change is held while the sandbox changes the file, so that any other difference from stamp is the host's.
	change sync.Mutex
	stamp  stamp
}

type inode struct{ dev, ino uint64 }

type name struct {
	parent *node
	base   string
}

type stamp struct {
	modified int64
	size     uint64
}

// folder is the part of a node that only folders have.
type folder struct {
	children   map[string]*node
	absent     map[string]bool  // names that the kernel may remember as missing
	outdated   map[string]*node // names that it may remember as leading elsewhere, and where
	listing    []listed
	descriptor *descriptor
	watch      string // its key in watcher.folders; empty if host edits go unreported
	path       string
	pathDate   uint64 // path is current if this equals fileSystem.moves
	losses     uint64 // counts the names that a recheck found gone, to date what a lookup has seen
}

func inodeOf(st *unix.Statx_t) inode {
	return inode{unix.Mkdev(st.Dev_major, st.Dev_minor), st.Ino}
}

func kindOf(st *unix.Statx_t) uint16 { return st.Mode & unix.S_IFMT }

func nanoseconds(t unix.StatxTimestamp) int64 { return t.Sec*1e9 + int64(t.Nsec) }

func stampOf(st *unix.Statx_t) stamp { return stamp{nanoseconds(st.Mtime), st.Size} }

func (n *node) is(st *unix.Statx_t) bool {
	return n.inode == inodeOf(st) && n.kind == kindOf(st) && n.born == nanoseconds(st.Btime)
}

func (f *fileSystem) nodeByID(id uint64) *node {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.nodes[id]
}

// forget drops references that the kernel no longer needs.
func (f *fileSystem) forget(id, lookups uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if n := f.nodes[id]; n != nil && n != f.root {
		n.lookups -= min(lookups, n.lookups)
		f.collect(n)
	}
}

func (f *fileSystem) isRemoved(n *node) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return n.removed
}

// currentPath returns a current path of n, or its last one and false.
func (f *fileSystem) currentPath(n *node) (path string, named bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	path = n.former
	for _, at := range n.names {
		if path, named = f.pathOf(at); named {
			break
		}
	}
	return path, named || n == f.root
}

func join(dir, base string) string {
	switch {
	case base == "":
		return dir
	case dir == ".":
		return base
	}
	return dir + "/" + base
}

// fromRoot takes Prefix off a path, for the journal and the mount. All other paths are as the policy knows them.
func (f *fileSystem) fromRoot(path string) string {
	if f.Prefix == "" {
		return path
	}
	return cmp.Or(strings.TrimPrefix(path[len(f.Prefix):], "/"), ".")
}
