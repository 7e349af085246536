package fusefs

import (
	"cmp"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/policy"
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

// The functions below need f.mu.

func (f *fileSystem) newNode(st *unix.Statx_t) *node {
	f.lastID++
	n := &node{id: f.lastID, inode: inodeOf(st), born: nanoseconds(st.Btime), kind: kindOf(st), stamp: stampOf(st)}
	if n.kind == unix.S_IFDIR {
		n.folder = &folder{children: map[string]*node{}}
	}
	f.nodes[n.id], f.inodes[n.inode] = n, n
	return n
}

// known returns the node of a host file, or nil.
func (f *fileSystem) known(st *unix.Statx_t) *node {
	if n := f.inodes[inodeOf(st)]; n != nil && n.is(st) {
		return n
	}
	return nil
}

// collect frees a node that the kernel has forgotten, unless a verdict depends on remembering it.
func (f *fileSystem) collect(n *node) {
	if n == nil || n.lookups > 0 || f.nodes[n.id] != n || len(n.names) > 1 || n.folder != nil && len(n.folder.children) > 0 {
		return
	}
	if len(n.names) == 1 {
		only := n.names[0]
		if path, ok := f.pathOf(only); ok && n.own && f.ownershipMatters(path) {
			return
		}
		f.detach(only)
		defer f.collect(only.parent)
	}
	delete(f.nodes, n.id)
	f.unindex(n)
}

func (f *fileSystem) ownershipMatters(path string) bool {
	p := f.Gate.Policy()
	return p.File(policy.Entry{Path: path, Own: true}, policy.Read).Effect != p.File(policy.Entry{Path: path}, policy.Read).Effect
}

// unindex makes sure that no later lookup or event leads to n.
func (f *fileSystem) unindex(n *node) {
	if f.inodes[n.inode] == n {
		delete(f.inodes, n.inode)
	}
	if n.folder != nil {
		f.absentNames -= len(n.folder.absent)
		n.folder.absent = nil
		f.unwatch(n)
	}
}

// attach records that a name leads to n. It refuses to put a folder inside itself, which the table could
// otherwise come to say while it lags behind the host's renames.
func (f *fileSystem) attach(at name, n *node) bool {
	siblings := at.parent.folder
	if siblings.children[at.base] == n {
		return true
	}
	if n.folder != nil {
		for above := at.parent; ; above = above.names[0].parent {
			if above == n || n == f.root {
				return false
			}
			if len(above.names) == 0 {
				break
			}
		}
		if len(n.names) > 0 {
			n.names[0].outdate(n) // or its event would find nothing left to correct
			f.detach(n.names[0])
		}
	}
	f.collect(f.detach(at))
	siblings.children[at.base] = n
	n.names = append(n.names, at)
	n.former, n.removed, n.described = "", false, false
	if siblings.absent[at.base] {
		delete(siblings.absent, at.base)
		f.absentNames--
	}
	return true
}

// outdate notes that the kernel has a name lead to n, which may be none, though the table no longer does. The name's
// next event expires it.
func (at name) outdate(n *node) {
	if dir := at.parent.folder; at.parent.watched() && !at.isOutdated() { // without a watch its timeout is short
		if dir.outdated == nil {
			dir.outdated = map[string]*node{}
		}
		dir.outdated[at.base] = n
	}
}

func (at name) isOutdated() bool {
	_, found := at.parent.folder.outdated[at.base]
	return found
}

// detach records that a name is gone, and returns the node that it led to, if any.
func (f *fileSystem) detach(at name) *node {
	n := at.parent.folder.children[at.base]
	if n == nil {
		return nil
	}
	if len(n.names) == 1 {
		n.former, _ = f.pathOf(at)
	}
	delete(at.parent.folder.children, at.base)
	n.stale = n.stale || n.cached // an event for this name may be on its way, and will not find the file
	n.names = slices.DeleteFunc(n.names, func(other name) bool { return other == at })
	if n.folder != nil {
		f.moves++
	}
	return n
}

// remove is detach for a name that the sandbox deleted. The inode may live on in the trash, and if it is
// restored it needs a new node: the kernel has marked this one dead.
func (f *fileSystem) remove(at name) {
	if mistaken := at.parent.folder.outdated[at.base]; mistaken != nil && mistaken.folder != nil {
		f.unindex(mistaken) // the host has moved it, but the kernel could not be told in time
	}
	n := f.detach(at)
	if n != nil && len(n.names) == 0 && !n.linked {
		n.removed = true
		f.unindex(n)
	}
	f.collect(n)
}

// move records a rename by the sandbox. The kernel moves what it takes each name for, which may be outdated: it
// cannot be told otherwise while it holds the folder for this rename.
func (f *fileSystem) move(from, to name, exchange bool) {
	leaving, wrongLeaves := from.parent.folder.outdated[from.base]
	returning, wrongReturns := to.parent.folder.outdated[to.base]
	moved := f.detach(from)
	if !exchange {
		f.remove(to)
	} else if other := f.detach(to); other != nil {
		f.attach(from, other)
	}
	if moved != nil {
		f.attach(to, moved)
	}
	delete(from.parent.folder.outdated, from.base)
	delete(to.parent.folder.outdated, to.base)
	if wrongLeaves {
		to.outdate(leaving)
	}
	if wrongReturns && exchange {
		from.outdate(returning)
	}
}

// pathOf returns the path of a name. It fails if a folder above has lost its own name.
func (f *fileSystem) pathOf(at name) (string, bool) {
	dir, ok := f.folderPath(at.parent)
	return join(dir, at.base), ok
}

func (f *fileSystem) folderPath(n *node) (string, bool) {
	if n.folder.pathDate == f.moves {
		return n.folder.path, true
	}
	if len(n.names) == 0 {
		return n.former, n == f.root
	}
	path, ok := f.pathOf(n.names[0])
	if ok {
		n.folder.path, n.folder.pathDate = path, f.moves
	}
	return path, ok
}

// watched reports whether a host edit of n would be heard of.
func (n *node) watched() bool {
	if n.folder != nil {
		return n.folder.watch != ""
	}
	return !slices.ContainsFunc(n.names, func(at name) bool { return at.parent.folder.watch == "" })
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
