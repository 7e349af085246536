package fusefs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func hostEditFiles() map[string]string {
	return map[string]string{"d/edited": "old", "d/saved": "old", "d/deleted": "old", "d/open": "old", "moved/f": "old"}
}

// checkHostEdits fills the kernel's caches, edits on the host inside around, and waits for each edit to show.
func checkHostEdits(m *mount, around func(edit func())) {
	m.sh("ln -s old d/link; ls -lR; cat d/link d/new d/edited d/saved d/deleted moved/f || true")
	open := m.open(m.in("d/open"), os.O_RDONLY)
	readOpen := func() string {
		buf := make([]byte, 16)
		size, _ := open.ReadAt(buf, 0)
		return string(buf[:size])
	}
	equal(m.t, "open file", readOpen(), "old")
	around(func() {
		m.sh("cd " + m.host + `; printf new > d/edited; printf new > d/tmp; mv d/tmp d/saved; rm d/deleted d/link
			printf new > d/new; printf er >> d/open; ln -s new d/link; mv moved d/moved; chmod 700 d`)
	})
	for path, want := range map[string]string{
		"d/edited": "new", "d/saved": "new", "d/new": "new", "d/link": "new", "d/moved/f": "old",
		"d/deleted": unix.ENOENT.Error(), "moved/f": unix.ENOENT.Error(),
	} {
		m.eventually(path, want)
	}
	testenv.Eventually(m.t, "the listing, the mode and the open file follow", func() bool {
		info, err := os.Stat(m.in("d"))
		return err == nil && info.Mode().Perm() == 0o700 && namesIn(m.in("d")) == namesIn(m.out("d")) && readOpen() == "older"
	})
}

func TestHostEditsShowInside(t *testing.T) {
	checkHostEdits(newMount(t, setup{}, hostEditFiles()), func(edit func()) { edit() })
}

func TestHostEditsShowPastTheWatchersLimits(t *testing.T) {
	checkHostEdits(newMount(t, setup{NoWatch: true}, hostEditFiles()), func(edit func()) { edit() })
}

func TestHostEditsShowAfterTheQueueOverflows(t *testing.T) {
	queue, err := strconv.Atoi(strings.TrimSpace(contentOf("/proc/sys/fs/fanotify/max_queued_events")))
	if err != nil || queue > 100_000 {
		t.Skip("needs fanotify with a queue of the usual size")
	}
	m := newMount(t, setup{}, hostEditFiles())
	checkHostEdits(m, func(edit func()) {
		m.whileStopped(func() {
			for i := range queue/2 + 500 {
				name := m.out(fmt.Sprint("noise", i))
				m.must(stricter(os.Link(m.out("moved/f"), name), os.Rename(name, name+"x"), os.Remove(name+"x")))
			}
			dir := m.dir
			m.dir = m.host // where the script starts
			edit()
			m.dir = dir
		})
	})
}

// The event for the new name comes first, and the folder is already there.
func TestFolderThatTheHostMovesOverAnotherLosesItsOldName(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"dist/f": "old", "next/f": "new"})
	equal(t, "cached", m.sh("cat dist/f next/f"), "oldnew")
	m.whileStopped(func() {
		m.must(stricter(os.RemoveAll(m.out("dist")), os.Rename(m.out("next"), m.out("dist"))))
	})
	m.settle()
	equal(t, "old name", contentOf(m.in("next/f")), unix.ENOENT.Error())
	equal(t, "new name", contentOf(m.in("dist/f")), "new")
}

func TestOpenFileFollowsAnEditBetweenTwoMovesOfItsFolder(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"a/f": "old"})
	file, buf := m.open(m.in("a/f"), os.O_RDONLY), make([]byte, 3)
	read := func() string {
		_, err := file.ReadAt(buf, 0)
		m.must(err)
		return string(buf)
	}
	equal(t, "cached", read(), "old")
	m.whileStopped(func() {
		m.must(stricter(os.Rename(m.out("a"), m.out("b")), write(m.out("b/f"), "new"), os.Rename(m.out("b"), m.out("c"))))
	})
	m.settle()
	equal(t, "afterwards", read(), "new")
}

func TestLinkCountFollowsAnUnseenLinkOnceTheFileIsOpened(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"f": "x"})
	m.must(os.Link(m.out("f"), m.out("../elsewhere")))
	equal(t, "before", m.sh("stat -c %h f"), "2\n")
	m.must(os.Remove(m.out("../elsewhere")))
	equal(t, "after", m.sh("stat -c %h - <f"), "1\n")
}

// The kernel appends where it last knew the file to end, and does not ask again first.
func TestAppendAfterTheHostsIsReadBackInItsPlace(t *testing.T) {
	first, theirs, ours := strings.Repeat("a", 4096), strings.Repeat("b", 4096), strings.Repeat("c", 4096)
	for _, access := range []int{os.O_WRONLY, os.O_RDWR} {
		m := newMount(t, setup{}, map[string]string{"f": first})
		reader := m.open(m.in("f"), os.O_RDONLY)
		inside := m.open(m.in("f"), access|os.O_APPEND)
		_, err := m.open(m.out("f"), os.O_WRONLY|os.O_APPEND).WriteString(theirs)
		m.must(err)
		m.settle()
		_, err = inside.WriteString(ours)
		m.must(err)
		if access == os.O_RDWR {
			reader = m.open(m.in("f"), os.O_RDONLY) // one that is open already follows a moment later
		}
		content, err := io.ReadAll(reader)
		m.must(err)
		equal(t, fmt.Sprint("in order, with access ", access), string(content) == first+theirs+ours, true)
	}
}

// A reader can learn the new size before the watcher hears of it, and has the old last page in its cache.
func TestFollowerOfTheHostsLogReadsNoPadding(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"log": "first\n"})
	// Writes through this name have no event, as if it were late.
	m.must(os.Link(m.out("log"), m.out("../log")))
	reader, writer := m.open(m.in("log"), os.O_RDONLY), m.open(m.out("../log"), os.O_WRONLY|os.O_APPEND)
	for _, line := range []string{"first\n", "second\n"} {
		var st unix.Statx_t
		m.must(unix.Statx(int(reader.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_STATX_FORCE_SYNC, unix.STATX_SIZE, &st))
		read, err := io.ReadAll(reader)
		m.must(err)
		equal(t, "read", string(read), line)
		_, err = writer.WriteString("second\n")
		m.must(err)
	}
}

func TestOpenFileFollowsTheHostWhenItHasLostItsName(t *testing.T) {
	for what, edit := range map[string]func(m *mount){
		"written, then removed": func(m *mount) {
			m.whileStopped(func() { m.must(stricter(write(m.out("f"), "new"), os.Remove(m.out("f")))) })
		},
		"moved away, then written": func(m *mount) {
			m.must(os.Rename(m.out("f"), m.out("../f")))
			m.settle()
			m.must(write(m.out("../f"), "new"))
		},
	} {
		m := newMount(t, setup{}, map[string]string{"f": "old"})
		file, buf := m.open(m.in("f"), os.O_RDONLY), make([]byte, 3)
		read := func() string {
			size, _ := file.ReadAt(buf, 0)
			return string(buf[:size])
		}
		equal(t, "cached", read(), "old")
		m.must(os.Chtimes(m.out("f"), time.Time{}, time.Unix(1000, 0))) // or the clock might not tell the write
		m.settle()
		equal(t, "cached again", read(), "old")
		edit(m)
		testenv.Eventually(t, "it shows when "+what, func() bool { return read() == "new" })
	}
}

// While it waits, the kernel keeps the folder locked and cannot be told that the name now leads elsewhere.
func TestChangeThatWaitedDoesNotMixUpWhatTheHostSwappedMeanwhile(t *testing.T) {
	for _, script := range []string{"rmdir a", "mv a c", "mkdir d; mv -T d a"} {
		m := newMount(t, setup{Policy: rule("a", "permissions: [read], ask: [delete, write]")}, map[string]string{"heard": ""})
		m.must(stricter(os.Mkdir(m.out("a"), 0o755), os.Mkdir(m.out("b"), 0o755)))
		m.settle()
		m.sh("test -d b")
		m.open(m.in("a"), os.O_RDONLY) // so the kernel keeps its inode
		heard := m.open(m.in("heard"), os.O_RDONLY)
		held := m.background(script)
		testenv.Eventually(t, "it asks", func() bool { return strings.Contains(strings.Join(m.log(), " "), "ask ") })
		m.must(stricter(unix.Renameat2(0, m.out("a"), 0, m.out("b"), unix.RENAME_EXCHANGE), write(m.out("b/g"), "x")))
		m.must(write(m.out("heard"), "x"))
		testenv.Eventually(t, "the watcher has got this far", func() bool {
			content := make([]byte, 1)
			size, _ := heard.ReadAt(content, 0)
			return size == 1
		})
		m.answer(true)
		m.must(held.Wait())
		testenv.Eventually(t, "both sides agree after "+script, func() bool { // what was put off comes a moment later
			return namesIn(m.in("c")) == namesIn(m.out("c")) && namesIn(m.in("b")) == namesIn(m.out("b"))
		})
	}
}

func TestTimeOfAFolderThatWasOnlyStatedFollowsTheHost(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"d/f": ""})
	m.must(os.Chtimes(m.out("d"), time.Time{}, time.Unix(1000, 0)))
	modified := func() int64 {
		info, err := os.Stat(m.in("d"))
		m.must(err)
		return info.ModTime().Unix()
	}
	equal(t, "before", modified(), 1000)
	m.must(write(m.out("d/g"), ""))
	testenv.Eventually(t, "the time changes", func() bool { return modified() != 1000 })
}

func TestHostWriteThroughAMappingShowsOnceClosed(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"f": "old"})
	file := m.open(m.out("f"), os.O_RDWR)
	data, err := unix.Mmap(int(file.Fd()), 0, 3, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	m.must(err)
	data[0] = 'o'
	equal(t, "cached", contentOf(m.in("f")), "old")
	copy(data, "new")
	m.must(stricter(unix.Munmap(data), file.Close()))
	m.eventually("f", "new")
}

func TestOpenFolderFollowsARenameOnTheHostButNotOutOfTheRoot(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"a/f": "x"})
	dir := int(m.open(m.in("a"), os.O_RDONLY).Fd())
	m.must(os.Rename(m.out("a"), m.out("b")))
	m.eventually("b/f", "x")
	m.must(unix.Mkdirat(dir, "made", 0o755))
	equal(t, "on the host", namesIn(m.out("b")), "f made")

	outside := m.out("../outside")
	m.must(os.Rename(m.out("b"), outside))
	m.settle()
	if unix.Mkdirat(dir, "escaped", 0o755) == nil {
		t.Error("made a folder outside the root")
	}
}

func TestTwoMountsShareAFolder(t *testing.T) {
	one := newMount(t, setup{}, map[string]string{"f": "old"})
	two := mountFolder(t, setup{Root: one.host})
	equal(t, "cached", two.sh("ls; cat f"), "f\nold")
	one.sh("printf new > f; mkdir d; printf x > d/g")
	two.eventually("f", "new")
	two.eventually("d/g", "x")
	two.sh("rm -r d")
	one.eventually("d/g", unix.ENOENT.Error())
}

func sampleEvent() []byte {
	record := make([]byte, 56)
	binary.NativeEndian.PutUint32(record, 56)
	binary.NativeEndian.PutUint16(record[6:], 24)
	binary.NativeEndian.PutUint32(record[36:], 8)
	record[4], record[24], record[52] = unix.FANOTIFY_METADATA_VERSION, unix.FAN_EVENT_INFO_TYPE_DFID_NAME, 'a'
	return record
}

func TestEventOfAnUnknownFormRechecksEverything(t *testing.T) {
	equal(t, "name in the known form", parseEvents(sampleEvent())[0].base, "a")
	for what, offset := range map[string]int{"version": 4, "header length": 6, "kind of record": 24} {
		record := sampleEvent()
		record[offset]++
		equal(t, "folder with another "+what, parseEvents(record)[0].folder, "")
	}
}

func FuzzParseEvents(f *testing.F) {
	f.Add(sampleEvent())
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, e := range parseEvents(data) {
			if strings.Contains(e.base, "\x00") {
				t.Errorf("name %q", e.base)
			}
		}
	})
}

// An undo would otherwise put the content back into whatever has the old name now.
func TestChangeIsRecordedUnderTheNameThatLeadsToTheFile(t *testing.T) {
	changes := map[string]func(held *os.File, path string) error{
		"write":                  func(_ *os.File, path string) error { return write(path, "new") },
		"append":                 func(_ *os.File, path string) error { return exec.Command("sh", "-c", `echo >>"$0"`, path).Run() },
		"chmod":                  func(_ *os.File, path string) error { return os.Chmod(path, 0o600) },
		"write by an old handle": func(held *os.File, _ string) error { _, err := held.WriteString("new"); return err },
	}
	for what, change := range changes {
		for _, open := range []bool{true, false} {
			m := newMount(t, setup{NoWatch: true}, map[string]string{"f": "x"})
			held, err := os.OpenFile(m.in("f"), os.O_RDWR, 0)
			m.must(err)
			if !open {
				m.must(held.Close())
			}
			m.must(stricter(os.Rename(m.out("f"), m.out("moved")), write(m.out("f"), "another file")))
			m.sh("test -e moved")
			if err := change(held, m.in("moved")); !errors.Is(err, os.ErrClosed) {
				m.must(err)
				equal(t, fmt.Sprintf("%s, open: %t", what, open), strings.Join(m.log(), ", "), "allow write moved")
			}
			_ = held.Close()
		}
	}
}
