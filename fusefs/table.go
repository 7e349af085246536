package fusefs

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/policy"
)

// The table says which names lead to which nodes, as far as the kernel knows them. All functions here need f.mu.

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
