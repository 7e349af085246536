package fusefs

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"math"
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// Folders have no handles here, which saves two round trips for each and lets the kernel cache listings.
// So a position must mean the same in every listing of a folder, whatever was added or removed in between:
// entries are ordered by a hash of their name, and that hash is the position.

type listed struct {
	base     string
	position uint64
	ino      uint64
}

const (
	firstPosition = 3             // after "." and ".."
	endPosition   = math.MaxInt64 // given to the last entry, so that the request after it needs no work
)

func position(base string) uint64 {
	switch base {
	case ".":
		return 1
	case "..":
		return 2
	}
	hash := uint64(14695981039346656037) // FNV-1a
	for i := range len(base) {
		hash = (hash ^ uint64(base[i])) * 1099511628211
	}
	return firstPosition + (hash^hash>>32)&(1<<62-1)
}

// list replies with a folder's entries and their attributes, which spares the kernel a lookup for each.
func (c *call) list(in *fuse.ReadIn) error {
	if in.Offset == endPosition {
		return nil
	}
	here, err := c.at(c.node, "")
	if displaced(err) {
		return unix.ENOENT // what a deleted folder answers
	} else if err != nil {
		return err
	}
	entries, err := c.listing(here, in.Offset)
	if err != nil {
		return err
	}
	out := fuse.NewDirEntryList(c.room(in.Size), in.Offset)
	defer func() { c.keep(len(out.Bytes())) }()
	for i, e := range entries {
		if i == len(entries)-1 {
			e.position = endPosition
		}
		if !c.addEntry(here, e, out) {
			return nil
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.node.folder.listing = nil
	return nil
}

// listing returns the entries after a position. It reads the folder once for a whole pass.
func (c *call) listing(here place, after uint64) ([]listed, error) {
	dir := here.parent
	c.mu.Lock()
	entries := dir.folder.listing
	c.pollIfUnwatched(dir)
	c.mu.Unlock()
	if entries == nil || after == 0 {
		var err error
		if entries, err = readFolder(here.dir, "."); err != nil {
			return nil, err
		}
		slices.SortFunc(entries, func(a, b listed) int { return cmp.Compare(a.position, b.position) })
		c.mu.Lock()
		dir.folder.listing = entries
		c.mu.Unlock()
	}
	start, _ := slices.BinarySearchFunc(entries, after+1, func(e listed, at uint64) int { return cmp.Compare(e.position, at) })
	return entries[start:], nil
}

// addEntry adds one entry to a reply, unless it is hidden or gone. It returns false when the reply is full.
func (c *call) addEntry(here place, e listed, out *fuse.DirEntryList) bool {
	entry := fuse.DirEntry{Name: e.base, Off: e.position, Ino: e.ino}
	if e.base == "." || e.base == ".." {
		entry.Mode = unix.S_IFDIR
		return out.AddDirLookupEntry(entry) != nil
	}
	p := place{name{here.parent, e.base}, here.dir, join(here.path, e.base), here.losses}
	if c.isDescribed(p.name, e.ino) {
		entry.Mode = unix.S_IFREG
		return c.hidden(p.path, false) || out.AddDirLookupEntry(entry) != nil
	}
	st, err := c.statVisible(p)
	if err != nil {
		// A folder with no search permission gives names and nothing else.
		return displaced(err) || c.mayBeHidden(p.path) || out.AddDirLookupEntry(entry) != nil
	}
	entry.Mode, entry.Ino = uint32(st.Mode), c.describe(&st).Ino
	reply := out.AddDirLookupEntry(entry)
	if reply != nil {
		_, _ = c.enter(p, &st, reply) // on failure the entry has no node, and the kernel looks it up if it cares
	}
	return reply != nil
}

// isDescribed reports whether a name leads to a regular file whose attributes a listing can leave out. If the
// kernel lacks them after all, it asks.
func (f *fileSystem) isDescribed(at name, ino uint64) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	n := at.parent.folder.children[at.base]
	return n != nil && n.described && n.lookups > 0 && n.kind == unix.S_IFREG && n.inode.ino == ino && !n.linked
}

// readFolder returns all entries of a host folder, "." and ".." included.
func readFolder(dir int, base string) ([]listed, error) {
	fd, err := openAt(dir, base, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	var buf [8 << 10]byte
	entries := make([]listed, 0, 16)
	for {
		size, err := unix.Getdents(fd, buf[:])
		if size <= 0 {
			return entries, err
		}
		// struct linux_dirent64: inode (8 bytes), offset (8), length (2), type (1), name.
		for rest := buf[:size]; len(rest) > 0; rest = rest[binary.NativeEndian.Uint16(rest[16:]):] {
			base := string(rest[19 : 19+bytes.IndexByte(rest[19:], 0)])
			entries = append(entries, listed{base, position(base), binary.NativeEndian.Uint64(rest)})
		}
	}
}
