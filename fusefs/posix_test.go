package fusefs

import (
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/hanwen/go-fuse/v2/posixtest"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func TestPosixSuite(t *testing.T) {
	// docs/workspace.md lists these too.
	unsupported := map[string]string{
		"XAttr":               "no extended attributes",
		"XAttrLarge":          "no extended attributes",
		"FcntlFlockLocksFile": "expects a process to conflict with its own lock, and fails on a disk too",
		"Tmpfile":             "no O_TMPFILE",
	}
	m := newMount(t, setup{}, nil)
	for name, test := range posixtest.All {
		if unsupported[name] == "" {
			m.must(os.Mkdir(m.in(name), 0o755))
			t.Run(name, func(t *testing.T) { test(t, m.in(name)) })
		}
	}
}

func TestUnsupportedFeaturesFailAsOnAPlainFilesystem(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"f": ""})
	_, err := unix.Open(m.dir, unix.O_TMPFILE|unix.O_RDWR, 0o600)
	equal(t, "O_TMPFILE", errnoOf(err), unix.EOPNOTSUPP)
	equal(t, "setxattr", errnoOf(unix.Setxattr(m.in("f"), "user.a", []byte("b"), 0)), unix.EOPNOTSUPP)
	equal(t, "mknod", errnoOf(unix.Mknod(m.in("whiteout"), unix.S_IFCHR, 0)), unix.EPERM)
}

func TestNoNameIsSpecialToTheServer(t *testing.T) {
	const name = ".go-fuse-epoll-hack" // go-fuse's own server answers for it
	m := newMount(t, setup{}, nil)
	equal(t, "before", contentOf(m.in(name)), unix.ENOENT.Error())
	m.must(write(m.in(name), "x"))
	equal(t, "on the host", contentOf(m.out(name)), "x")
}

func TestStatReportsWhatGitsIndexRecords(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"old": "x"})
	m.must(write(m.in("new"), "yy"))
	for _, name := range []string{"old", "new", "."} {
		var inside, outside unix.Stat_t
		m.must(unix.Stat(m.in(name), &inside))
		m.must(unix.Stat(m.out(name), &outside))
		inside.Dev, inside.Atim, inside.Blksize = outside.Dev, outside.Atim, outside.Blksize
		equal(t, name, inside, outside)
	}
}

func TestFilesystemsMountedInTheWorkspaceAreNoLoop(t *testing.T) {
	root := testenv.Isolate(t)
	for _, dir := range []string{root + "/a", root + "/a/b"} { // both have the same inode number
		testenv.Must(t, stricter(os.Mkdir(dir, 0o755), unix.Mount("tmpfs", dir, "tmpfs", 0, "")))
		t.Cleanup(func() { testenv.Must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	}
	m := mountFolder(t, setup{Root: root})
	equal(t, "found", m.sh("echo > f; echo > a/g; mv f a/b; rm a/g; find a"), "a\na/b\na/b/f\n")
}

func TestHeldUpRequestsDoNotHoldUpOthers(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"f": ""})
	holder := m.open(m.out("f"), os.O_RDWR)
	m.must(tryLock(holder, "flock"))
	waiters := m.background("for i in $(seq 40); do (echo >> started; flock f sh -c 'echo >> done') & done; wait")
	m.eventually("started", strings.Repeat("\n", 40))
	equal(t, "meanwhile", m.sh("mkdir d; ls"), "d\nf\nstarted\n")
	holder.Close()
	m.must(waiters.Wait())
	equal(t, "served", len(contentOf(m.out("done"))), 40)
}

func TestSharedMappingReachesTheHost(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"f": "0123456789"})
	file := m.open(m.in("f"), os.O_RDWR)
	data, err := unix.Mmap(int(file.Fd()), 0, 10, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	m.must(err)
	m.must(file.Close())
	copy(data[2:], "ab")
	m.must(unix.Munmap(data))
	equal(t, "on the host", contentOf(m.out("f")), "01ab456789")
}

func TestFileDeletedWhileOpenStaysUsable(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"read": "kept", "written": "old", "host": "theirs"})
	read, written, host := m.open(m.in("read"), os.O_RDONLY), m.open(m.in("written"), os.O_RDWR), m.open(m.in("host"), os.O_RDWR)
	m.must(os.Remove(m.in("read")))
	m.must(os.Remove(m.in("written")))
	m.must(os.Remove(m.out("host")))
	m.eventually("host", unix.ENOENT.Error())
	_, err := written.WriteAt([]byte("newer"), 0)
	m.must(err)
	m.must(written.Chmod(0o600))
	for file, want := range map[*os.File]string{read: "kept", written: "newer", host: "theirs"} {
		data, err := io.ReadAll(file)
		m.must(err)
		equal(t, file.Name(), string(data), want)
		equal(t, "reopened", contentOf(procPath(int(file.Fd()))), want)
		var st unix.Stat_t
		m.must(unix.Fstat(int(file.Fd()), &st))
		equal(t, "links", st.Nlink, 0)
	}
	if write(procPath(int(read.Fd())), "into the trash") == nil {
		t.Error("a file in the trash was opened for writing")
	}
}

func TestReadOnlyFileCanBeWrittenByItsMaker(t *testing.T) {
	m := newMount(t, setup{}, nil)
	file, err := os.OpenFile(m.in("object"), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o444)
	m.must(err)
	defer file.Close()
	_, err = file.WriteString("content")
	m.must(err)
	m.must(file.Truncate(4))
	m.must(unix.FcntlFlock(file.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}))
	equal(t, "on the host", contentOf(m.out("object")), "cont")
}

func TestWriteClearsSetIDBitsThatTheHostSetAfterTheOpen(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"tool": ""})
	file := m.open(m.in("tool"), os.O_WRONLY)
	for what, change := range map[string]func() error{
		"write":    func() error { _, err := file.WriteString("x"); return err },
		"truncate": func() error { return file.Truncate(9) },
	} {
		m.must(unix.Chmod(m.out("tool"), 0o6755))
		m.must(change())
		info, err := os.Stat(m.out("tool"))
		m.must(err)
		equal(t, "mode after "+what, info.Mode(), 0o755)
	}
}

func TestModesFollowTheSandboxsUmaskAndNeverSetID(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"host": ""})
	m.must(unix.Chmod(m.out("host"), 0o4755))
	m.sh("umask 002; touch file; mkdir dir; mkfifo fifo; cp file tool; chmod 6755 tool; chmod g+s dir; echo >> host")
	for name, want := range map[string]uint32{"file": 0o664, "dir": 0o2775, "fifo": 0o664, "tool": 0o755, "host": 0o755} {
		var st unix.Stat_t
		m.must(unix.Stat(m.out(name), &st))
		equal(t, name, st.Mode&0o7777, want)
	}
}

func TestSocketsAndFIFOsWork(t *testing.T) {
	m := newMount(t, setup{}, nil)
	listener, err := net.Listen("unix", m.in("socket"))
	m.must(err)
	defer listener.Close()
	conn, err := net.Dial("unix", m.in("socket"))
	m.must(err)
	conn.Close()
	equal(t, "through a FIFO", m.sh("mkfifo fifo; echo hello > fifo & cat fifo"), "hello\n")
	equal(t, "after it is deleted", m.sh("exec 3<> fifo 4< fifo; rm fifo; echo kept >&3; exec 3>&-; cat <&4"), "kept\n")
}

func TestHardLinksShareContent(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"a": "one"})
	m.must(os.Link(m.out("a"), m.out("b")))
	equal(t, "output", m.sh("cat a b; ln a c; printf two > b; cat a c; rm a b; printf three >> c; cat c"), "oneonetwotwotwothree")
}

func TestArchivesKeepModesTimesAndLinks(t *testing.T) {
	m := newMount(t, setup{}, nil)
	source := testenv.Scratch(t)
	const list = `find . -mindepth 1 -printf '%p %m %y %l %n %U %Ts\n' | sort`
	want := m.sh("cd " + source + `; mkdir -p d/ro; echo x > d/ro/f; ln d/ro/f hard; ln -s /usr/bin/env outside
		[ $(id -u) != 0 ] || chown -h 1234:1234 hard outside
		chmod 444 hard; chmod 555 d/ro; touch -h -d 2001-02-03 d d/ro hard outside;` + list)
	equal(t, "tar", m.sh("mkdir t; tar -C "+source+" -c . | tar -C t -xp; cd t;"+list), want)
	equal(t, "cp -a", m.sh("cp -a "+source+" c; cd c; ./outside true;"+list), want)
}

func TestReaderSeesWritesThatBypassTheCache(t *testing.T) {
	m := newMount(t, setup{}, nil)
	writer := m.open(m.in("log"), os.O_WRONLY|os.O_CREATE)
	for _, text := range []string{"first", "SECOND", "third.."} {
		_, err := writer.WriteAt([]byte(text), 0)
		m.must(err)
		equal(t, "content", contentOf(m.in("log")), text)
	}
}

func TestAppendsFromBothSidesAllSurvive(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"log": ""})
	inside, outside := m.open(m.in("log"), os.O_WRONLY|os.O_APPEND), m.open(m.out("log"), os.O_WRONLY|os.O_APPEND)
	for range 200 {
		_, err := outside.WriteString("host\n")
		m.must(err)
		_, err = inside.WriteString("sandbox\n")
		m.must(err)
	}
	equal(t, "on the host", contentOf(m.out("log")), strings.Repeat("host\nsandbox\n", 200))
	m.eventually("log", contentOf(m.out("log")))
}

func TestFileBeingReplacedCanAlwaysBeRead(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"f": "0 0"})
	for side, path := range map[string]func(string) string{"inside": m.in, "outside": m.out} {
		var done atomic.Bool
		var wg sync.WaitGroup
		wg.Go(func() {
			defer done.Store(true)
			for i := range 500 {
				if err := stricter(write(path("tmp"), fmt.Sprint(i, i)), os.Rename(path("tmp"), path("f"))); err != nil {
					t.Error(err)
				}
			}
		})
		for !done.Load() {
			if text := contentOf(m.in("f")); text[:len(text)/2] != text[min(len(text), len(text)/2+1):] || text == "" {
				t.Errorf("replaced from %s, read %q", side, text)
				break
			}
		}
		wg.Wait()
		m.eventually("f", "499 499")
	}
}

func TestDeletingWhileListingMissesNothing(t *testing.T) {
	files := map[string]string{}
	for i := range 1500 {
		files[fmt.Sprintf("d/a-rather-long-name-%d", i)] = ""
	}
	m := newMount(t, setup{}, files)
	dir := m.open(m.in("d"), os.O_RDONLY)
	for names, err := dir.Readdirnames(50); err == nil; names, err = dir.Readdirnames(50) {
		for _, name := range names {
			m.must(os.Remove(m.in("d/" + name)))
		}
	}
	equal(t, "left", namesIn(m.out("d")), "")
}

func TestDescriptorsStayBounded(t *testing.T) {
	files := map[string]string{strings.Repeat("d/", 300) + "deep": "x"}
	for i := range 400 {
		files[fmt.Sprintf("wide/%d/f", i)] = "x"
	}
	const limit = 128
	m := newMount(t, setup{Descriptors: limit}, files)
	m.sh("touch first") // opens the journal
	before := m.descriptors()
	equal(t, "bytes", strings.TrimSpace(m.sh("find . -type f -exec cat {} + | wc -c")), "401")
	m.sh("cp -r wide copy; chmod -R go-r copy; mv copy moved; ln -s x link; flock first true; rm -r moved link; cat missing || true")

	var open []*os.File
	var err error
	for err == nil {
		var file *os.File
		file, err = os.Open(m.in("first"))
		open = append(open, file)
	}
	equal(t, "with every handle taken", errnoOf(err), unix.ENFILE)
	m.sh("mkdir still-works")
	for _, file := range open {
		file.Close()
	}
	testenv.Eventually(t, "only the cache's descriptors are left", func() bool { return m.descriptors() <= before+limit/8 })
}

func TestFioVerifiesWhatItWrote(t *testing.T) {
	testenv.Long(t)
	testenv.Need(t, "fio")
	m := newMount(t, setup{}, nil)
	m.sh(`fio --size=16m --verify=crc32c --verify_fatal=1 --rw=randwrite --bsrange=1k-256k \
		--name=buffered --name=mapped --ioengine=mmap --bsrange=4k-64k --name=mixed --rw=randrw \
		--name=direct --direct=1 --bsrange=4k-1m --name=parallel --numjobs=3 --fsync=64`)
}

func TestStressNGFindsNoFault(t *testing.T) {
	testenv.Long(t)
	testenv.Need(t, "stress-ng")
	m := newMount(t, setup{}, nil)
	for _, stressor := range strings.Fields(`access chdir chmod chown copy-file dentry dir dirdeep dirmany fallocate fcntl filename
		flock fpunch fsize hdd link lockf lockofd mknod open rename seek symlink sync-file touch utime`) {
		if stressor == "chown" && os.Getuid() != 0 {
			continue // expects EPERM, where a user namespace gives EINVAL for a user that it does not map
		}
		sizes := "--copy-file-bytes 128m --fallocate-bytes 8m --hdd-bytes 8m --seek-size 8m --sync-file-bytes 8m --chdir-dirs 64 --dir-dirs 64 --open-max 256"
		if out, err := m.try("stress-ng --verify --temp-path . --timeout 1 " + sizes + " --" + stressor + " 2"); err != nil {
			t.Errorf("%s: %v\n%s", stressor, err, out)
		}
	}
}
