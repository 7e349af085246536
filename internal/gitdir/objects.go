package gitdir

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"path"
	"sort"
	"strings"
)

// Objects answers whether a repository has an object. Where it cannot tell, it says yes.
type Objects struct {
	exists  func(name string) bool // nil: cannot tell
	indexes [][]byte
}

// Unknown returns Objects that has everything.
func Unknown() *Objects { return &Objects{} }

// NewObjects describes an objects folder. names holds at least the files of its
// pack folder. All names are relative to the objects folder.
func NewObjects(names []string, exists func(name string) bool, read func(name string) ([]byte, error)) *Objects {
	if exists("info/alternates") {
		return Unknown()
	}
	o := &Objects{exists: exists}
	for _, name := range names {
		switch path.Ext(name) {
		case ".promisor": // a partial clone fetches what it lacks
			return Unknown()
		case ".idx":
			data, err := read(name)
			if err != nil || len(data) < packNames || string(data[:8]) != "\xfftOc\x00\x00\x00\x02" {
				return Unknown()
			}
			o.indexes = append(o.indexes, data)
		}
	}
	return o
}

// packNames is where the sorted object names of a pack index start. Their count comes just before.
const packNames = 8 + 256*4

func (o *Objects) has(id []byte) bool {
	if o.exists == nil || len(bytes.Trim(id, "\x00")) == 0 {
		return true
	}
	for _, index := range o.indexes {
		names := index[packNames:]
		count := min(int(binary.BigEndian.Uint32(index[packNames-4:])), len(names)/len(id))
		if _, found := sort.Find(count, func(i int) int { return bytes.Compare(id, names[i*len(id):][:len(id)]) }); found {
			return true
		}
	}
	name := hex.EncodeToString(id)
	return o.exists(name[:2] + "/" + name[2:])
}

// NamesObjects reports whether the file at rest, in a git folder, is one whose objects `git fsck` insists on.
func NamesObjects(rest string) bool {
	if parts := strings.SplitN(rest, "/", 3); len(parts) == 3 && parts[0] == "worktrees" {
		rest = parts[2]
	}
	return rest == "HEAD" || rest == "packed-refs" || rest == "index" || strings.HasPrefix(rest, "refs/") || strings.HasPrefix(rest, "logs/")
}

// HasAll reports whether the repository has each object that data, the content of the file at rest, names.
func (o *Objects) HasAll(rest string, data []byte) bool {
	all := true
	if IsIndex(rest, true) {
		const gitlink = 0o160000 // a submodule's commit is in the submodule
		entries(bytes.NewReader(data), func(e entry) {
			all = all && (binary.BigEndian.Uint32(e.mode) == gitlink || o.has(e.object))
		})
		return all
	}
	for line := range strings.Lines(string(data)) {
		// A reflog's line starts with two objects, the other files' with one.
		words := strings.Fields(strings.TrimPrefix(line, "^"))
		for _, word := range words[:min(len(words), 2)] {
			if id, err := hex.DecodeString(word); err == nil && (len(id) == 20 || len(id) == 32) {
				all = all && o.has(id)
			}
		}
	}
	return all
}
