// Package snapshot describes a tree of files, so that a test can tell whether an undo put all of it back.
package snapshot

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// An Entry is what counts about a file.
type Entry struct {
	Mode    fs.FileMode
	Mtime   int64
	Content string // a digest, or a symlink's target
	SameAs  string // the first name of its inode, if that is another
}

// A Tree maps relative paths to entries. The top folder is not in it.
type Tree map[string]Entry

// Take reads the tree at root, without the folders in skip.
func Take(t testing.TB, root string, skip ...string) Tree {
	t.Helper()
	tree, inodes := Tree{}, map[uint64]string{}
	testenv.Must(t, filepath.Walk(root, func(p string, info fs.FileInfo, err error) error {
		if err != nil || p == root {
			return err
		}
		name, inode := p[len(root)+1:], info.Sys().(*syscall.Stat_t).Ino
		if slices.Contains(skip, name) {
			return filepath.SkipDir
		}
		e := Entry{Mode: info.Mode(), Mtime: info.ModTime().UnixNano(), SameAs: inodes[inode]}
		if e.SameAs == "" {
			inodes[inode] = name
		}
		if e.Mode.IsRegular() {
			e.Content, err = digest(p, info.Size())
		} else if e.Mode&fs.ModeSymlink != 0 {
			e.Content, err = os.Readlink(p)
		}
		tree[name] = e
		return err
	}))
	return tree
}

// digest skips blocks of zeros, and so does not have to read holes.
func digest(p string, size int64) (string, error) {
	f, err := os.Open(p)
	if err != nil {
		return "", err
	}
	defer f.Close()
	sum, block := sha256.New(), make([]byte, 4096)
	for off := int64(0); off < size; off += 4096 {
		if off, err = f.Seek(off, unix.SEEK_DATA); err != nil {
			break
		}
		n, _ := f.ReadAt(block, off)
		if bytes.Count(block[:n], []byte{0}) < n {
			fmt.Fprintln(sum, off)
			sum.Write(block[:n])
		}
	}
	return fmt.Sprintf("%d bytes %x", size, sum.Sum(nil)[:8]), nil
}

// ForGit keeps only what a patch can carry.
func (tree Tree) ForGit() Tree {
	kept := Tree{}
	for name, e := range tree {
		if e.Mode.IsRegular() || e.Mode&fs.ModeSymlink != 0 {
			kept[name] = Entry{Mode: e.Mode & (fs.ModeSymlink | 0o100), Content: e.Content}
		}
	}
	return kept
}

// Without leaves out the paths that start with prefix.
func (tree Tree) Without(prefix string) Tree {
	kept := maps.Clone(tree)
	maps.DeleteFunc(kept, func(name string, _ Entry) bool { return strings.HasPrefix(name, prefix) })
	return kept
}

// Diff returns a line for each path at which got differs.
func (tree Tree) Diff(got Tree) string {
	var lines []string
	both := maps.Clone(tree)
	maps.Copy(both, got)
	for _, name := range slices.Sorted(maps.Keys(both)) {
		if tree[name] != got[name] {
			lines = append(lines, fmt.Sprintf("%q: got %v, want %v", name, got[name], tree[name]))
		}
	}
	return strings.Join(lines, "\n")
}

// Lost returns the regular files whose content is in none of the others.
func (tree Tree) Lost(others ...Tree) (names []string) {
	found := map[string]bool{}
	for _, other := range others {
		for _, e := range other {
			found[e.Content] = true
		}
	}
	for name, e := range tree {
		if e.Mode.IsRegular() && !found[e.Content] {
			names = append(names, name)
		}
	}
	return names
}
