// Package gitdir reads the little of a git folder that undo must understand. It
// never runs git, which would obey a configuration that a sandbox wrote, and it
// trusts nothing that it reads.
package gitdir

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"io"
	"path"
	"strings"
)

// Split divides a path within a git folder into that folder and the rest. For a
// submodule the folder is its own, below modules/. rootIsGit says that paths
// start in a git folder, as in the second root of a linked worktree.
func Split(p string, rootIsGit bool) (dir, rest string, ok bool) {
	if !rootIsGit && !strings.Contains(p, ".git/") {
		return "", "", false
	}
	if before, after, found := strings.Cut("/"+p, "/.git/"); found {
		dir, rest = path.Join(".", before, ".git"), after
	} else if dir, rest = ".", p; !rootIsGit {
		return "", "", false
	}
	if strings.HasPrefix(rest, "modules/") {
		// A submodule's name may hold slashes, so it ends at the first name that is git's.
		parts := strings.Split(rest, "/")
		for i := 2; i < len(parts); i++ {
			switch parts[i] {
			case "objects", "lfs", "refs", "logs", "worktrees", "HEAD", "packed-refs", "index", "index.lock":
				return path.Join(dir, path.Join(parts[:i]...)), path.Join(parts[i:]...), true
			}
		}
	}
	return dir, rest, true
}

// IsIndex reports whether p is an index, or the lock file that becomes one.
func IsIndex(p string, rootIsGit bool) bool {
	if name := path.Base(p); name != "index" && name != "index.lock" {
		return false
	}
	_, rest, ok := Split(p, rootIsGit)
	return ok && (path.Dir(rest) == "." || path.Dir(path.Dir(rest)) == "worktrees")
}

// Staged returns a checksum of what an index stages, without the cached stat
// data that `git status` refreshes. It returns 0 for what is not an index.
func Staged(index io.Reader) uint32 {
	sum := uint32(1)
	ok := entries(index, func(e entry) {
		for _, part := range [...][]byte{e.mode, e.object, e.flags, e.name} {
			sum = crc32.Update(sum, crc32.IEEETable, part)
		}
	})
	if !ok {
		return 0
	}
	return max(sum, 1)
}

// An entry holds slices of an index. In version 4 the name is still compressed.
type entry struct{ mode, object, flags, name []byte }

// maxFile bounds what is read of a file that a sandbox wrote.
const maxFile = 256 << 20

// entries visits the entries of an index, and reports whether it is one.
func entries(index io.Reader, visit func(entry)) bool {
	var buf bytes.Buffer
	if _, err := buf.ReadFrom(io.LimitReader(index, maxFile)); err != nil {
		return false
	}
	// The index does not say whether its object names are SHA-1 or SHA-256.
	for _, hashSize := range []int{20, 32} {
		if walkIndex(buf.Bytes(), hashSize, func(entry) {}) {
			return walkIndex(buf.Bytes(), hashSize, visit)
		}
	}
	return false
}

func walkIndex(data []byte, hashSize int, visit func(entry)) bool {
	const (
		statSize   = 40
		extended   = 0x4000
		lengthMask = 0x0fff
	)
	if len(data) < 12 || string(data[:4]) != "DIRC" {
		return false
	}
	version, count := binary.BigEndian.Uint32(data[4:]), binary.BigEndian.Uint32(data[8:])
	for data = data[12:]; count > 0; count-- {
		flagsAt := statSize + hashSize
		nameAt := flagsAt + 2
		if len(data) < nameAt+4 {
			return false
		}
		flags := binary.BigEndian.Uint16(data[flagsAt:])
		if flags&extended != 0 {
			nameAt += 2
		}
		textAt := nameAt
		if version == 4 { // a number comes first: how much of the previous name to drop
			_, n := binary.Uvarint(data[nameAt:])
			textAt += max(n, 0)
		}
		length := bytes.IndexByte(data[textAt:], 0)
		size := textAt + length + 1
		if version != 4 {
			size = (size + 7) &^ 7
		}
		if length < 0 || size > len(data) || version != 4 && min(length, lengthMask) != int(flags&lengthMask) {
			return false
		}
		visit(entry{data[24:28], data[statSize:flagsAt], data[flagsAt:nameAt], data[nameAt : textAt+length]})
		data = data[size:]
	}
	// Extensions, each with its length, lead exactly to the checksum.
	for len(data) >= 8+hashSize {
		data = data[min(8+int(binary.BigEndian.Uint32(data[4:])), len(data)):]
	}
	return len(data) == hashSize
}
