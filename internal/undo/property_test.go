package undo

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/internal/testenv/snapshot"
)

// A monkey does random things to a world, with so few names that they keep colliding.
type monkey struct {
	*world
	rand   *rand.Rand
	large  bool // it makes files that are saved by ranges
	faulty bool // changes may be refused
	held   []handle
	before map[uint64]snapshot.Tree // by step

	anyFolderTime bool // an undo that finds only those to put back does nothing
}

// forSeeds runs a property on some seeds: five times as many under make test-all, or BELAY_TEST_SEEDS.
func forSeeds(t *testing.T, seeds int, property func(*monkey)) {
	if n, err := strconv.Atoi(os.Getenv("BELAY_TEST_SEEDS")); err == nil {
		seeds = n
	} else if os.Getenv("BELAY_TEST_LONG") != "" {
		seeds *= 5
	}
	for seed := range seeds {
		t.Run(strconv.Itoa(seed), func(t *testing.T) {
			m := &monkey{world: newWorld(t, nil), rand: rand.New(rand.NewPCG(uint64(seed), 0)), before: map[uint64]snapshot.Tree{}}
			defer m.letGo()
			switch seed % 5 {
			case 3:
				m.trashInside()
			case 4:
				m.trashElsewhere()
			}
			m.onHost(25)
			property(m)
		})
	}
}

// onHost makes changes that the journal does not see.
func (m *monkey) onHost(ops int) {
	m.letGo()
	recorder := m.recorder
	m.recorder = nil
	for range ops {
		m.operate()
	}
	m.letGo()
	m.recorder = recorder
}

func (m *monkey) letGo() {
	for _, h := range m.held {
		h.close()
	}
	m.held = nil
}

func (m *monkey) steps(n int) {
	for range n {
		if m.rand.IntN(5) == 0 {
			m.letGo()
			m.newSession()
		}
		m.before[m.next()] = m.snap()
		m.Logf("step %d", m.step)
		for range 1 + m.rand.IntN(6) {
			m.operate()
		}
	}
}

func (m *monkey) someStep() uint64 {
	steps := slices.Sorted(maps.Keys(m.before))
	return steps[m.rand.IntN(len(steps))]
}

// name returns a path whose parent exists.
func (m *monkey) name() string {
	p := ""
	for {
		p += string("abcd"[m.rand.IntN(4)])
		if info, err := os.Lstat(m.abs(p)); err != nil || !info.IsDir() || m.rand.IntN(3) == 0 {
			return p
		}
		p += "/"
	}
}

func (m *monkey) content() string {
	if m.rand.IntN(8) == 0 {
		return []string{"", "same\n", "\x00binary\xff", "no newline"}[m.rand.IntN(4)]
	}
	return strings.Repeat(fmt.Sprintf("line %d\n", m.rand.IntN(1e6)), 1+m.rand.IntN(3))
}

func (m *monkey) offset() int64 {
	if m.large && m.rand.IntN(3) > 0 {
		return []int64{0, 65 << 20, 66 << 20}[m.rand.IntN(3)] + m.rand.Int64N(200<<10)
	}
	return m.rand.Int64N(30)
}

func (m *monkey) operate() {
	a, b, data, off := m.name(), m.name(), m.content(), m.offset()
	ops := []struct {
		name   string
		weight int
		do     func() error
	}{
		{"write", 4, func() error { return m.write(a, data) }},
		{"pwrite", 3, func() error { return m.writeAt(a, data, off) }},
		{"truncate", 1, func() error { return m.edit(a, func(h handle) error { return h.Truncate(m.step, a, h.fd, off) }) }},
		{"mkdir", 4, func() error { return m.mkdir(a) }},
		{"symlink", 1, func() error { return m.symlink(b, a) }},
		{"mkfifo", 1, func() error {
			return m.create(a, func(at journal.At) error { return unix.Mkfifoat(at.Dir, at.Name, 0o600) })
		}},
		{"link", 3, func() error { return m.link(a, b) }},
		{"rename", 6, func() error { return m.rename(a, b, 0) }},
		{"swap", 1, func() error { return m.rename(a, b, unix.RENAME_EXCHANGE) }},
		{"rm", 3, func() error { return m.remove(a) }},
		{"replace", 2, func() error { return errors.Join(m.write(a+".new", data), m.rename(a+".new", a, 0)) }},
		{"chmod", 2, func() error {
			modes := []uint32{0o600, 0o755, 0o444}
			if info, err := os.Lstat(m.abs(a)); err == nil && info.IsDir() {
				modes = []uint32{0o700, 0o755, 0o555}
			}
			return m.chmod(a, modes[m.rand.IntN(3)])
		}},
		{"touch", 1, func() error {
			return m.setAttr(a, func(fd int) error { return journal.SetTime(fd, m.rand.Int64N(1e18)) })
		}},
		{"hold", 1, func() error {
			h, err := m.openFile(a)
			if err == nil {
				m.held = append(m.held, h)
			}
			return err
		}},
		{"write held", 2, func() error {
			if len(m.held) == 0 {
				return unix.EBADF
			}
			h := m.held[m.rand.IntN(len(m.held))]
			name, _ := os.Readlink(journal.FdPath(h.fd))
			var inside bool
			if a, inside = strings.CutPrefix(name, m.root+"/"); !inside || strings.HasSuffix(a, " (deleted)") {
				a = ""
			}
			_, err := h.Write(m.step, a, h.fd, []byte(data), off)
			return err
		}},
	}
	for pick := m.rand.IntN(35); ; ops = ops[1:] {
		if pick -= ops[0].weight; pick < 0 {
			err := ops[0].do()
			if _, refused := errors.AsType[*journal.SaveError](err); refused && !m.faulty {
				m.Fatal(err)
			}
			m.Logf("  %s %s %s %q@%d: %v", ops[0].name, a, b, data, off, err)
			return
		}
	}
}

// undoAsStep undoes, and makes the undo a point that can be gone back to.
func (m *monkey) undoAsStep(sel Selection, force bool, paths ...string) (Result, error) {
	before := m.snap()
	result, err := m.undo(sel, force, paths...)
	m.Logf("undo %+v %q force=%v: step %d, %v", sel, paths, force, result.Step, err)
	if result.Step != 0 {
		m.before[result.Step] = before
	}
	m.anyFolderTime = m.anyFolderTime || result.Step == 0 && err == nil
	if errors.Is(err, ErrNothing) {
		err = nil
	}
	return result, err
}

func (m *monkey) expect(want snapshot.Tree, when string) {
	m.Helper()
	want = maps.Clone(want)
	for name, now := range m.snap() {
		if e := want[name]; m.anyFolderTime && e.Mode.IsDir() {
			e.Mtime = now.Mtime
			want[name] = e
		}
	}
	m.world.expect(want, when)
}

func TestUndoSinceAnyStepGivesItsSnapshot(t *testing.T) {
	forSeeds(t, 40, func(m *monkey) {
		if m.large = m.rand.IntN(4) == 0; m.large {
			m.onHost(10)
		}
		for range 3 {
			m.steps(1 + m.rand.IntN(6))
			step := m.someStep()
			_, err := m.undoAsStep(Selection{Since: step}, false)
			m.must(err)
			m.expect(m.before[step], fmt.Sprint("after going back to step ", step))
		}
	})
}

func TestUndoOfAnyOneStepIsAllOrNothingAndCanBeUndone(t *testing.T) {
	forSeeds(t, 40, func(m *monkey) {
		for range 3 {
			m.steps(1 + m.rand.IntN(4))
			if m.rand.IntN(2) == 0 {
				m.onHost(3)
			}
			var paths []string
			if m.rand.IntN(3) == 0 {
				paths = []string{m.name()}
			}
			sel, before := Selection{Step: m.someStep()}, m.snap()
			if m.rand.IntN(3) == 0 {
				sel = Selection{Since: sel.Step}
			}
			result, err := m.undoAsStep(sel, false, paths...)
			if _, conflict := errors.AsType[*ConflictError](err); conflict {
				m.expect(before, "after a conflict")
				result, err = m.undoAsStep(sel, true, paths...)
			}
			m.must(err)
			if lost := before.Lost(m.snap(), m.trash()); lost != nil {
				m.Fatalf("the undo lost %q", lost)
			}
			if result.Step != 0 && m.rand.IntN(3) > 0 {
				_, err = m.undoAsStep(Selection{Step: result.Step}, false)
				m.must(err)
				m.expect(before, "after undoing the undo")
			}
		}
	})
}

func TestGitApplyTakesTheDiffOfAnyStep(t *testing.T) {
	testenv.Need(t, "git")
	forSeeds(t, 25, func(m *monkey) {
		m.steps(m.rand.IntN(3))
		mirror := m.root + "-mirror"
		m.must(os.Mkdir(mirror, 0o755))
		for name, e := range m.snap().ForGit() {
			if e.Mode.IsRegular() {
				data, err := os.ReadFile(m.abs(name))
				m.must(err)
				testenv.Write(m.T, mirror, map[string]string{name: string(data)})
				m.must(os.Chmod(mirror+"/"+name, 0o644|e.Mode))
			} else {
				m.must(errors.Join(os.MkdirAll(mirror+"/"+parent(name), 0o755), os.Symlink(e.Content, mirror+"/"+name)))
			}
		}
		m.steps(1)
		first := m.step
		m.steps(m.rand.IntN(3))
		sel, want := Selection{Since: first}, m.snap()
		if m.step > first && m.rand.IntN(2) == 0 {
			steps := slices.Sorted(maps.Keys(m.before))
			sel, want = Selection{Step: first}, m.before[steps[slices.Index(steps, first)+1]]
		}
		var out bytes.Buffer
		if patch, err := Diff(m.ws, sel, nil); !errors.Is(err, ErrNothing) {
			m.must(err)
			m.must(patch.Write(&out, ForGit))
			m.Logf("%+v %q\n%s", sel, patch.Warnings, &out)
		}
		apply := exec.Command("git", "apply", "--allow-empty")
		apply.Dir, apply.Stdin = mirror, &out
		if output, err := apply.CombinedOutput(); err != nil {
			m.Fatalf("git apply: %s", output)
		}
		if diff := want.ForGit().Diff(snapshot.Take(m.T, mirror).ForGit()); diff != "" {
			m.Fatal(diff)
		}
	})
}
