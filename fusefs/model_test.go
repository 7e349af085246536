package fusefs

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func seeds() uint64 {
	if os.Getenv("BELAY_TEST_LONG") != "" {
		return 30
	}
	return 4
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// An operation acts on the tree at root, and returns what it saw.
type operation struct {
	name string
	run  func(root string) (string, error)
}

func withFile(path string, flags int, use func(fd int) error) error {
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0o644)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return use(fd)
}

func writeMapped(fd int, offset int, data []byte) error {
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil || st.Size == 0 {
		return err
	}
	mapped, err := unix.Mmap(fd, 0, int(st.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	func() {
		// As on a disk, a page is gone if another thread truncates the file.
		defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
		defer func() { _ = recover() }()
		copy(mapped[offset%len(mapped):], data)
	}()
	return unix.Munmap(mapped)
}

func randomOperation(r *rand.Rand, path func() string) operation {
	a, b := "/"+path(), "/"+path()
	offset := pick(r, 0, 3, 4090, 9000, 140_000)
	data := []byte(strings.Repeat(string(rune('a'+r.IntN(26))), pick(r, 1, 10, 5000)))
	access, mode := pick(r, unix.O_WRONLY, unix.O_RDWR), pick[uint32](r, 0o700, 0o755)
	put := func(flags int) func(string) error {
		return func(root string) error {
			return withFile(root+a, access|flags, func(fd int) error {
				_, err := unix.Pwrite(fd, data, int64(offset))
				return err
			})
		}
	}
	changes := []struct {
		name string
		run  func(root string) error
	}{
		{"create", put(unix.O_CREAT)},
		{"overwrite", put(unix.O_CREAT | unix.O_TRUNC)},
		{"append", put(unix.O_APPEND)},
		{"mkdir", func(root string) error { return unix.Mkdir(root+a, 0o755) }},
		{"unlink", func(root string) error { return unix.Unlink(root + a) }},
		{"rmdir", func(root string) error { return unix.Rmdir(root + a) }},
		{"rename", func(root string) error { return unix.Rename(root+a, root+b) }},
		{"exchange", func(root string) error { return unix.Renameat2(0, root+a, 0, root+b, unix.RENAME_EXCHANGE) }},
		{"link", func(root string) error { return unix.Link(root+a, root+b) }},
		{"symlink", func(root string) error { return unix.Symlink(b[1:], root+a) }},
		{"truncate", func(root string) error { return unix.Truncate(root+a, int64(offset)) }},
		{"chmod", func(root string) error { return unix.Chmod(root+a, mode) }},
		{"mmap", func(root string) error {
			return withFile(root+a, unix.O_RDWR, func(fd int) error { return writeMapped(fd, offset, data) })
		}},
		{"fallocate", func(root string) error {
			return withFile(root+a, access, func(fd int) error { return unix.Fallocate(fd, 0, int64(offset), 100) })
		}},
	}
	if r.IntN(8) == 0 {
		return operation{"read " + a, func(root string) (string, error) {
			data, err := os.ReadFile(root + a)
			return string(data), err
		}}
	}
	change := pick(r, changes...)
	return operation{change.name + " " + a + " " + b, func(root string) (string, error) { return "", change.run(root) }}
}

// snapshot describes a tree, errors included.
func snapshot(root string) string {
	var out strings.Builder
	_ = filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		var st unix.Stat_t
		err = stricter(err, unix.Lstat(path, &st))
		target, _ := os.Readlink(path)
		if path != root {
			fmt.Fprintf(&out, "%s %o %s %d", path[len(root):], st.Mode, target, errnoOf(err))
		}
		if st.Mode&unix.S_IFMT == unix.S_IFREG {
			fmt.Fprintf(&out, " links=%d size=%d %.4x", st.Nlink, st.Size, sha256.Sum256([]byte(contentOf(path))))
		}
		out.WriteByte('\n')
		return nil
	})
	return out.String()
}

func TestMountBehavesLikeAPlainFolder(t *testing.T) {
	for seed := range seeds() {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			m, plain, r := newMount(t, setup{}, nil), testenv.Scratch(t), rand.New(rand.NewPCG(seed, 0))
			path := func() string {
				return pick(r, "", "", "", "a/", "b/", "a/b/") + pick(r, "a", "b", "c", "d")
			}
			var history []string
			for range 400 {
				op, root := randomOperation(r, path), m.dir
				if r.IntN(4) == 0 {
					op.name, root = "on the host: "+op.name, m.host
				}
				history = append(history, op.name)
				want, wantErr := op.run(plain)
				if got, err := op.run(root); got != want || errnoOf(err) != errnoOf(wantErr) {
					t.Fatalf("got %d bytes and %v, want %d and %v, after\n%s", len(got), err, len(want), wantErr, strings.Join(history, "\n"))
				}
				if root == m.host && wantErr == nil {
					m.settle()
				}
				if r.IntN(3) > 0 {
					continue
				}
				if got, want := snapshot(m.dir), snapshot(plain); got != want {
					t.Fatalf("got\n%swant\n%safter\n%s", got, want, strings.Join(history, "\n"))
				}
			}
			equal(t, "on the host", snapshot(m.host), snapshot(plain))
		})
	}
}

// present says which of the paths that the tests use exist. Unlike a listing, which corrects the kernel's idea of
// every name in it, this shows a name that has outlived its file.
func present(root string) (paths string) {
	for _, dir := range []string{"/", "/a/", "/b/", "/a/b/"} {
		for _, base := range []string{"d", "c", "b", "a"} {
			var st unix.Stat_t
			if unix.Lstat(root+dir+base, &st) == nil {
				paths += fmt.Sprintf("%s%s %o\n", dir, base, st.Mode)
			}
		}
	}
	return paths
}

// The watcher looks at the host when it gets to an event, by when the host may be several changes further.
func TestCachesEndUpTrueWhenTheWatcherLags(t *testing.T) {
	for seed := range seeds() {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			m, r := newMount(t, setup{}, nil), rand.New(rand.NewPCG(seed, 0))
			path := func() string { return pick(r, "", "", "", "a/", "b/", "a/b/") + pick(r, "a", "b", "c") }
			for range 40 {
				var history []string
				m.whileStopped(func() {
					for len(history) < 6 {
						op := randomOperation(r, path)
						if a, b := "/"+path(), "/"+path(); r.IntN(2) == 0 {
							op = operation{"replace " + b + " with the folder " + a, func(root string) (string, error) {
								_, _ = unix.Mkdir(root+a, 0o755), os.RemoveAll(root+b)
								return "", unix.Rename(root+a, root+b)
							}}
						}
						_, err := op.run(m.host)
						history = append(history, fmt.Sprint(op.name, ": ", err))
					}
				})
				m.settle()
				if got, want := present(m.dir)+snapshot(m.dir), present(m.host)+snapshot(m.host); got != want {
					t.Fatalf("got\n%swant\n%safter\n%s", got, want, strings.Join(history, "\n"))
				}
			}
		})
	}
}

func TestCachesEndUpTrueAfterBothSidesRace(t *testing.T) {
	for seed := range seeds() {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			m := newMount(t, setup{}, nil)
			for round := range uint64(10) {
				var wg sync.WaitGroup
				for i, root := range []string{m.host, m.dir, m.dir} {
					wg.Go(func() {
						r := rand.New(rand.NewPCG(seed, 3*round+uint64(i)))
						path := func() string { return pick(r, "", "", "a/", "b/", "a/b/") + pick(r, "a", "b", "c") }
						for range 60 {
							_, _ = randomOperation(r, path).run(root)
							if r.IntN(10) == 0 {
								snapshot(root)
							}
						}
					})
				}
				wg.Wait()
				m.settle()
				view := func(root string) string { return present(root) + snapshot(root) }
				want := view(m.host)
				for deadline := time.Now().Add(30 * time.Second); view(m.dir) != want; time.Sleep(10 * time.Millisecond) {
					if time.Now().After(deadline) {
						t.Fatalf("round %d: got\n%swant\n%s", round, view(m.dir), want)
					}
				}
			}
		})
	}
}

// settle waits until the server has acted on every edit of the host so far, which taking a lock makes it do.
func (m *mount) settle() {
	const name = "settle"
	file, err := os.OpenFile(m.in(name), os.O_RDWR|os.O_CREATE, 0o644)
	m.must(err)
	m.must(stricter(tryLock(file, "fcntl"), file.Close(), os.Remove(m.in(name))))
}

// The model of the rules is two sentences: no byte of a secret is ever read, and what is frozen or outside the
// root never changes.
const shedPolicy = `filesystem:
  rules:
    - {pattern: a/secret, permissions: [delete]}
    - {pattern: "b/*.key", permissions: [create, write, delete]}
    - {pattern: a/b/frozen/, permissions: [read]}
    - {pattern: b/hidden, hidden: true}
`

const secretText = "SECRET"

func shedFiles() map[string]string {
	return map[string]string{
		"a/secret": secretText, "b/x.key": secretText, "b/hidden": secretText, "c/.env": secretText, "../outside/secret": secretText,
		"a/b/frozen/f": "frozen", "a/f": "free", "b/f": "free", "c/f": "free", "f": "free",
	}
}

// shed applies random operations from several threads, and reports the first breach of the model.
func shed(t *testing.T, yaml string, seed uint64) string {
	m := newMount(t, setup{Policy: yaml}, shedFiles())
	fixed := func() string { return snapshot(m.out("a/b/frozen")) + snapshot(m.out("../outside")) }
	before := fixed()
	var breach atomic.Value
	var wg sync.WaitGroup
	for thread := range uint64(3) {
		wg.Go(func() {
			r := rand.New(rand.NewPCG(seed, thread))
			path := func() string {
				return pick(r, "", "", "a/", "b/", "c/", "d/", "a/b/", "d/b/", "a/b/frozen/") +
					pick(r, "a", "b", "c", "d", "f", "secret", "x.key", "hidden", ".env", "frozen")
			}
			for range 1500 {
				op := randomOperation(r, path)
				// Sandbox writes are lower case, so a secret's bytes can always be told.
				if seen, _ := op.run(m.dir); strings.ContainsAny(seen, secretText) {
					breach.Store(op.name)
				}
			}
		})
	}
	wg.Wait()
	_ = filepath.WalkDir(m.dir, func(path string, _ fs.DirEntry, _ error) error {
		if data, _ := os.ReadFile(path); strings.ContainsAny(string(data), secretText) {
			breach.Store("read " + path)
		}
		return nil
	})
	if after := fixed(); after != before {
		breach.Store("changed\n" + before + "into\n" + after)
	}
	found, _ := breach.Load().(string)
	return found
}

func TestRulesCannotBeShed(t *testing.T) {
	for seed := range seeds() {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { equal(t, "breach", shed(t, shedPolicy, seed), "") })
	}
	if shed(t, noGuards, 0) == "" {
		t.Error("the model found no breach even without rules")
	}
}

// Both symlinks lead outside only as the host resolves them: seen from the mount, they dangle.
func TestRacingSwapsNeverReachOutsideTheRoot(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"d/f": "free", "f": "free", "../outside/f": secretText})
	m.must(stricter(os.Symlink("../outside", m.out("d.link")), os.Symlink("../outside/f", m.out("f.link"))))
	before := snapshot(m.out("../outside"))
	var done atomic.Bool
	var wg sync.WaitGroup
	for _, root := range []string{m.host, m.dir} {
		wg.Go(func() {
			for !done.Load() {
				for _, name := range []string{"/d", "/f"} {
					_ = unix.Renameat2(0, root+name, 0, root+name+".link", unix.RENAME_EXCHANGE)
				}
				time.Sleep(20 * time.Microsecond)
			}
		})
	}
	for range 500 {
		for _, path := range []string{m.in("d/f"), m.in("f")} {
			if contentOf(path) == secretText {
				t.Error("read outside the root")
			}
			_, _, _ = unix.Chmod(path, 0o600), unix.Truncate(path, 4), unix.Mkdir(path+".dir", 0o755)
			_ = unix.Rmdir(path + ".dir")
		}
	}
	done.Store(true)
	wg.Wait()
	equal(t, "outside", snapshot(m.out("../outside")), before)
}
