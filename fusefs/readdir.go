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

// ReadDirPlus lists a folder with each entry's attributes, which spares the kernel a lookup for each.
func (f *fileSystem) ReadDirPlus(cancel <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	if in.Offset == endPosition {
		return fuse.OK
	}
	c, dir := f.begin(cancel, &in.InHeader)
	return c.run(func() error {
		here, err := c.at(dir, "")
		if displaced(err) {
			return unix.ENOENT // what a deleted folder answers
		} else if err != nil {
			return err
		}
		entries, err := c.listing(here, in.Offset)
		if err != nil {
			return err
		}
		for i, e := range entries {
			if i == len(entries)-1 {
				e.position = endPosition
			}
			if !c.addEntry(here, e, out) {
				return nil
			}
		}
		c.mu.Lock()
		dir.folder.listing = nil
		c.mu.Unlock()
		return nil
	})
}

// listing returns the entries after a position. It reads the folder once for a whole pass.
func (c *call) listing(here place, after uint64) ([]listed, error) {
	dir := here.name.parent
	c.mu.Lock()
	entries := dir.folder.listing
	c.watcher.pollIfUnwatched(dir)
	c.mu.Unlock()
	if entries == nil || after == 0 {
		var err error
		if entries, err = c.readFolder(here.Dir, "."); err != nil {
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
	p := here
	p.Name, p.name.base, p.Path = e.base, e.base, join(here.Path, e.base)
	st, err := c.statVisible(p)
	if err != nil {
		// A folder with no search permission gives names and nothing else.
		if displaced(err) || c.hidden(p.Path, true) || c.hidden(p.Path, false) {
			return true
		}
		return out.AddDirLookupEntry(entry) != nil
	}
	entry.Mode, entry.Ino = uint32(st.Mode), c.inodeNumber(&st)
	reply := out.AddDirLookupEntry(entry)
	if reply != nil {
		_, _ = c.enter(p, &st, reply) // on failure the entry has no node, and the kernel looks it up if it cares
	}
	return reply != nil
}

// readFolder returns all entries of a host folder, "." and ".." included.
func (f *fileSystem) readFolder(dir int, base string) ([]listed, error) {
	fd, err := openAt(dir, base, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	buf := f.buffers.Get().(*[bufferSize]byte)
	defer f.buffers.Put(buf)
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

// FsyncDir makes a folder's entries durable.
func (f *fileSystem) FsyncDir(cancel <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	c, dir := f.begin(cancel, &in.InHeader)
	var fd int
	if status := c.run(func() (err error) {
		fd, _, err = c.openNode(dir, unix.O_RDONLY|unix.O_DIRECTORY)
		return err
	}); !status.Ok() {
		return status
	}
	defer unix.Close(fd)
	return status(unix.Fsync(fd))
}
