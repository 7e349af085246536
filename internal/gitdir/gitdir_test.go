package gitdir

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func TestSplit(t *testing.T) {
	for p, want := range map[string][2]string{
		"src/main.go":                     {},
		"x.git/HEAD":                      {},
		".git/refs/heads/objects/x":       {".git", "refs/heads/objects/x"},
		"sub/.git/index":                  {"sub/.git", "index"},
		".git/modules/lib/a/objects/ab/c": {".git/modules/lib/a", "objects/ab/c"},
	} {
		if dir, rest, _ := Split(p, false); [2]string{dir, rest} != want {
			t.Errorf("%s: %q, %q", p, dir, rest)
		}
	}
}

func TestAgainstGit(t *testing.T) {
	testenv.Need(t, "git")
	for _, variant := range [][2]string{{"sha1", "2"}, {"sha1", "4"}, {"sha256", "2"}, {"sha256", "4"}} {
		dir := testenv.Isolate(t)
		read := func(name string) ([]byte, error) { return os.ReadFile(filepath.Join(dir, ".git/objects", name)) }
		indexAfter := func(script string) []byte {
			cmd := exec.Command("sh", "-ec", script, "sh", variant[0], variant[1])
			cmd.Dir = dir
			if out, err := cmd.CombinedOutput(); err != nil {
				t.Fatalf("%s: %s", script, out)
			}
			index, err := read("../index")
			testenv.Must(t, err)
			return index
		}
		hasAll := func(index []byte) bool {
			packs, _ := filepath.Glob(dir + "/.git/objects/pack/*")
			for i := range packs {
				packs[i] = "pack/" + filepath.Base(packs[i])
			}
			exists := func(name string) bool { _, err := read(name); return err == nil }
			return NewObjects(packs, exists, read).HasAll("index", index)
		}
		staged := func(index []byte) uint32 { return Staged(bytes.NewReader(index)) }

		first := indexAfter("git init -q --object-format=$1; echo a >a; echo b >ab; git add .; git update-index --index-version $2; git commit -qm 1")
		refreshed := indexAfter("touch -d 2001-01-01 a; git status")
		changed := indexAfter("echo c >a; git add a")
		if bytes.Equal(first, refreshed) || staged(first) == 0 || staged(first) != staged(refreshed) || staged(first) == staged(changed) {
			t.Errorf("%v: %x, refreshed %x, changed %x", variant, staged(first), staged(refreshed), staged(changed))
		}
		loose := hasAll(changed)
		indexAfter("git reset -q --hard; git gc -q --prune=now")
		if !loose || !hasAll(first) || hasAll(changed) {
			t.Errorf("%v: loose %v, packed %v, pruned %v", variant, loose, hasAll(first), hasAll(changed))
		}
	}
}

func FuzzGitFiles(f *testing.F) {
	f.Add(append([]byte("DIRC\x00\x00\x00\x04\x00\x00\x00\x01"), make([]byte, 100)...))
	f.Add(append([]byte("\xfftOc\x00\x00\x00\x02"), bytes.Repeat([]byte{0xff}, 1100)...))
	f.Fuzz(func(t *testing.T, data []byte) {
		if Staged(bytes.NewReader(data)) != 0 && !bytes.HasPrefix(data, []byte("DIRC")) {
			t.Error("taken for an index")
		}
		o := NewObjects([]string{"pack/a.idx"}, func(string) bool { return false }, func(string) ([]byte, error) { return data, nil })
		o.HasAll("index", data)
		o.HasAll("HEAD", bytes.Repeat([]byte("ab"), 20))
	})
}
