package fusefs

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func rule(pattern, rest string) string {
	return fmt.Sprintf("filesystem: {rules: [{pattern: %q, %s}]}", pattern, rest)
}

var denied = unix.EACCES.Error()

func TestEachOperationNeedsItsPermission(t *testing.T) {
	needs := map[string][]string{
		"read":   {"cat d/f", "test -r d/f", "d/tool"},
		"write":  {"echo >> d/f", ": > d/f", "truncate -s 1 d/f", "chmod 600 d/f", "touch d/f", "test -w d/f", "echo > x; mv x d/f"},
		"create": {"echo x > d/new", "cp -p free d/new", "mkdir d/new", "ln -s f d/new", "mkfifo d/new", "mv free d/new"},
		"delete": {"rm d/f", "rmdir d/empty", "mv d/f d/new"},
	}
	m := newMount(t, setup{}, nil)
	root, count := m.dir, 0
	defer func() { m.dir = root }()
	for perm, scripts := range needs {
		others := slices.DeleteFunc([]string{"read", "write", "create", "delete"}, func(p string) bool { return p == perm })
		only := perm
		if perm == "delete" {
			only = "delete, create"
		}
		for perms, want := range map[string]bool{strings.Join(others, ","): false, only: true} {
			m.reload(rule("**/d/*", "permissions: ["+perms+"]"))
			for _, script := range scripts {
				count++
				dir := m.out(fmt.Sprint(count))
				testenv.Write(t, dir, map[string]string{"d/f": "content", "d/tool": "#!/bin/true", "free": "x"})
				m.must(stricter(os.Mkdir(dir+"/d/empty", 0o755), os.Chmod(dir+"/d/tool", 0o755)))
				m.dir = fmt.Sprint(root, "/", count)
				if out, err := m.try("ls -l d > /dev/null;" + script); (err == nil) != want {
					t.Errorf("with [%s], %s: %v %s", perms, script, err, out)
				} else if !want {
					equal(t, "after "+script, contentOf(dir+"/d/f")+" "+namesIn(dir+"/d"), "content empty f tool")
				}
			}
		}
	}
}

func TestHiddenIsAbsent(t *testing.T) {
	m := newMount(t, setup{Policy: rule("notes/private/", "permissions: [], hidden: true")},
		map[string]string{"notes/private/f": "x", "notes/public": "y"})
	equal(t, "listing", namesIn(m.in("notes")), "public")
	equal(t, "content", contentOf(m.in("notes/private/f")), unix.ENOENT.Error())
	for _, script := range []string{"mv notes elsewhere", "rm -r notes", "mkdir notes/private", "mkdir x; mv -T x notes/private", "echo > notes/private"} {
		if _, err := m.try(script); err == nil {
			t.Errorf("%s succeeded", script)
		}
	}
	m.reload("")
	equal(t, "listing without the rule", namesIn(m.in("notes")), "private")
	equal(t, "content without the rule", contentOf(m.in("notes/private/f")), "x")
	m.reload(rule("private", "hidden: true"))
	equal(t, "listing with it again", namesIn(m.in("notes")), "")
	_, err := os.Stat(m.in("notes/private/f"))
	equal(t, "stat with it again", errnoOf(err), unix.ENOENT)
}

func TestReservedPathsCannotBeReachedOrDisplaced(t *testing.T) {
	for _, script := range []string{
		"cat a/state/f", "ls a | grep -x state", "mv a b", "rm -r a", "mkdir x; mv -T x a/state || mv x a/state/x",
		"mkdir -p later/trash", "ln -s /tmp later", "mkdir -p x/trash; mv x later", "mv web w", "rmdir web/target",
	} {
		files := map[string]string{"a/state/f": "x"}
		for want, s := range map[bool]setup{true: {}, false: {Hide: []string{"a/state", "later/trash"}, Pin: []string{"web/target"}}} {
			m := newMount(t, s, files)
			m.sh("mkdir -p web/target a/stately")
			if out, err := m.try(script); (err == nil) != want {
				t.Errorf("%v, %s: %v %s", s, script, err, out)
			}
		}
	}
}

func TestSecretCanOnlyBeDeleted(t *testing.T) {
	scripts := []string{"cat .env", "echo >> .env", "ln .env x; cat x", "ln -s .env y; cat y", "echo > z; mv z .env", "mv .env w"}
	for yaml, want := range map[string]bool{"": false, noGuards: true} {
		m := newMount(t, setup{Policy: yaml}, map[string]string{".env": "KEY=1", "a/.env": "KEY=2"})
		for _, script := range scripts {
			if out, err := m.try(script); (err == nil) != want {
				t.Errorf("%q, %s: %v %s", yaml, script, err, out)
			}
		}
		deleted, err := unix.Open(m.in("a/.env"), unix.O_PATH, 0)
		m.must(err)
		m.sh("rm a/.env")
		if contentOf(procPath(deleted)) == "KEY=2" && !want {
			t.Error("a secret was read after it was deleted")
		}
		unix.Close(deleted)
	}
}

func TestOwnSecretIsUsableUntilTheHostChangesIt(t *testing.T) {
	for _, s := range []setup{{}, {NoWatch: true}} {
		m := newMount(t, s, map[string]string{".env.example": "KEY="})
		equal(t, "own", m.sh("cp .env.example .env; printf 1 >> .env; sed -i s/1/2/ .env; cat .env"), "KEY=2")
		open := m.open(m.in(".env"), os.O_RDWR)
		m.must(write(m.out(".env"), "KEY=real"))
		equal(t, "after the host's edit", contentOf(m.in(".env")), denied)
		testenv.Eventually(t, "the open file is refused", func() bool {
			buf := make([]byte, 8)
			_, err := open.ReadAt(buf, 0)
			if strings.Contains(string(buf), "r") {
				t.Fatalf("read %q", buf)
			}
			return errnoOf(err) == unix.EACCES
		})
	}
}

func TestHardLinkGetsTheStrictestVerdict(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{".env": "KEY=1"})
	m.must(os.Link(m.out(".env"), m.out("plain")))
	m.sh("ls -l")
	equal(t, "through the other name", contentOf(m.in("plain")), denied)
	m.reload(noGuards)
	equal(t, "with the guard off", contentOf(m.in("plain")), "KEY=1")
}

func TestHardLinkCannotBeLeftAsABackDoor(t *testing.T) {
	for _, script := range []string{"ln x .env", "ln x y; mv y .env", "echo > .env; ln .env y", "mkdir d; ln x d/f; mv d locked"} {
		for yaml, want := range map[string]bool{rule("locked/", "permissions: [read, create]"): false, noGuards: true} {
			if out, err := newMount(t, setup{Policy: yaml}, nil).try("echo > x;" + script); (err == nil) != want {
				t.Errorf("%q, %s: %v %s", yaml, script, err, out)
			}
		}
	}
}

// foldingFS finds its lower-case files under any spelling.
type foldingFS struct{ fuse.RawFileSystem }

func (f foldingFS) Lookup(cancel <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	return f.RawFileSystem.Lookup(cancel, in, strings.ToLower(name), out)
}

func TestOtherSpellingsDoNotShedRulesWhereCaseIsIgnored(t *testing.T) {
	disk, folding := testenv.Isolate(t), testenv.Scratch(t)
	testenv.Write(t, disk, map[string]string{".env": "KEY=1", "free": "x"})
	root, err := fs.NewLoopbackRoot(disk)
	testenv.Must(t, err)
	server, err := fuse.NewServer(foldingFS{fs.NewNodeFS(root, &fs.Options{})}, folding, &fuse.MountOptions{DirectMountStrict: true})
	if err != nil {
		testenv.Lacks(t, "a FUSE mount: "+err.Error())
	}
	go server.Serve()
	t.Cleanup(func() { testenv.Must(t, unix.Unmount(folding, unix.MNT_DETACH)) })
	m := mountFolder(t, setup{Root: folding, Policy: rule("free", "permissions: [read]")})
	m.withoutDescriptors(func() { _, _ = os.Stat(m.in("free")) }) // the first lookup cannot find out about case
	equal(t, "on the host", m.sh("cat "+m.out("FREE")), "x")
	equal(t, "inside", m.sh("cat free"), "x")
	for _, script := range []string{"cat .ENV", "echo >> FREE", "rm FREE", "echo > y; mv y FREE"} {
		if _, err := m.try(script); err == nil {
			t.Errorf("%s succeeded", script)
		}
	}
	equal(t, "content", contentOf(disk+"/free"), "x")
}

func TestPolicyFileCannotBeChanged(t *testing.T) {
	m := newMount(t, setup{Policy: noGuards}, map[string]string{"belay.yaml": "version: 1\n"})
	for _, script := range []string{"echo >> belay.yaml", "rm belay.yaml", "echo > x; mv x belay.yaml", "ln belay.yaml y", "mkdir d; echo > d/belay.yaml"} {
		if _, err := m.try(script); err == nil {
			t.Errorf("%s succeeded", script)
		}
	}
	equal(t, "content", contentOf(m.in("belay.yaml")), "version: 1\n")
}

func TestReloadReachesCachedAndOpenFiles(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"f": "content"})
	open := m.open(m.in("f"), os.O_RDWR)
	use := func() (read, write unix.Errno) {
		_, readErr := open.ReadAt(make([]byte, 7), 0)
		_, writeErr := open.WriteAt([]byte("c"), 0)
		return errnoOf(readErr), errnoOf(writeErr)
	}
	for _, want := range []struct {
		perms       string
		read, write unix.Errno
	}{{"read, write", 0, 0}, {"read", 0, unix.EACCES}, {"", unix.EACCES, unix.EACCES}, {"read, write", 0, 0}} {
		m.reload(rule("f", "permissions: ["+want.perms+"]"))
		read, write := use()
		equal(t, "read with "+want.perms, read, want.read)
		equal(t, "write with "+want.perms, write, want.write)
		equal(t, "a new open is refused", contentOf(m.in("f")) == denied, want.read != 0)
	}
}

func TestChangesAreLoggedOnceAndReadsOnRequest(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"old": "x", ".env": ""})
	m.sh("cat old; (echo a; echo b) > new; (echo a; echo b) > old; mv new newer; rm old; cat .env || true")
	m.reload("audit: {reads: true}")
	m.sh("cat newer")
	equal(t, "log", strings.Join(m.log(), ", "),
		"allow create new, allow write old, allow rename new newer, allow delete old, deny read .env, allow read newer")
	for _, e := range m.send(order{}) {
		equal(t, "step of "+e.Op, e.Step, 7)
	}
}

func (m *mount) background(script string) *exec.Cmd {
	cmd := exec.Command("sh", "-ec", "cd \"$0\"\n"+script, m.dir)
	m.must(cmd.Start())
	return cmd
}

func TestAskHoldsOnlyThatOperation(t *testing.T) {
	m := newMount(t, setup{Policy: rule("go.mod", "permissions: [read], ask: [write]")}, map[string]string{"go.mod": "old"})
	for _, yes := range []bool{false, true} {
		asked := len(m.log())
		held := m.background("(printf a; printf b) > go.mod")
		testenv.Eventually(t, "it asks", func() bool { return slices.Contains(m.log()[asked:], "ask write go.mod") })
		equal(t, "meanwhile", m.sh("mkdir d; mv d e; ls; rmdir e; cat go.mod"), "e\ngo.mod\nold")
		m.answer(yes)
		equal(t, "it went ahead", held.Wait() == nil, yes)
	}
	equal(t, "after one yes", contentOf(m.in("go.mod")), "ab")
}

func TestAskUnderAFolderLockDoesNotStallTheRest(t *testing.T) {
	m := newMount(t, setup{Policy: rule("d/f", "permissions: [read], ask: [delete]")},
		map[string]string{"d/f": "", "d/g": "old", "other/f": "old"})
	m.sh("cat d/g other/f; test ! -e d/new")
	held := m.background("rm -f d/f")
	m.waitForLog("ask delete d/f")
	testenv.Write(t, m.host, map[string]string{"d/new": "new"})
	testenv.Write(t, m.host, map[string]string{"d/g": "new", "other/f": "new"})
	m.eventually("other/f", "new")
	m.eventually("d/g", "new")
	m.sh("mv other/f other/g")
	m.reload(rule("d/f", "permissions: [read], ask: [delete]"))
	m.answer(true)
	m.must(held.Wait())
	m.eventually("d/new", "new")
	equal(t, "listing", namesIn(m.in("d")), "g new")
}

func TestProcessWaitingForAnAnswerCanBeKilled(t *testing.T) {
	m := newMount(t, setup{Policy: rule("f", "ask: [read]")}, map[string]string{"f": ""})
	held := m.background("exec cat f")
	m.waitForLog("ask read f")
	m.must(held.Process.Signal(unix.SIGTERM))
	if held.Wait() == nil {
		t.Error("it read the file")
	}
}

func TestGitCannotBeMadeToRunAProgram(t *testing.T) {
	testenv.Need(t, "git")
	const evil = `printf '[core]\n\tfsmonitor = evil\n'`
	attempts := []string{
		"git config core.fsmonitor evil",
		evil + " >> .git/config",
		`printf '[core]\n\tfsmon' >> .git/config; printf 'itor = evil\n' >> .git/config`,
		evil + " > x; mv x .git/config",
		"cp .git/config x; exec 3>> x; mv x .git/config; " + evil + " >&3",
		"cp .git/config x; ln x y; mv x .git/config; " + evil + " >> y",
		"ln .git/config x; " + evil + " >> x",
		evil + " > x; ln -sf ../x .git/config",
		"mkdir -p tree/git; " + evil + " > tree/git/config; mv tree/git tree/.git",
		"mkdir -p tree/git; exec 3> tree/git/config; mv tree/git tree/.git; " + evil + " >&3",
		"mkdir -p tree/git/hooks; echo evil > tree/git/hooks/pre-commit; mv tree/git tree/.git",
		"echo evil > .git/hooks/pre-commit",
		"mkdir hooks; mv .git/hooks old; mv hooks .git/hooks",
		"mv .git old",
		"mkdir sub; echo 'gitdir: ../elsewhere' > sub/.git",
		"echo ../elsewhere > .git/commondir",
		"echo evil > .envrc",
		"mkdir a; " + evil + " > a/HEAD; exec 3>> a/HEAD; : > a/HEAD; mv a/HEAD .git/config; " + evil + " >&3",
		"mkdir -p a/worktrees/.git; echo ../.. > a/worktrees/.git/commondir",
		"ln -s node_modules/bare a.git",
		"ln -s testing .git/tab.git",
		`mkdir -p a .git/modules/b/c; printf '[core]\nworktree=../../../../d' > .git/modules/b/c/config; mv .git/modules/b/c a/.git`,
	}
	for yaml, want := range map[string]bool{"": false, noGuards: true} {
		for _, script := range attempts {
			t.Run("", func(t *testing.T) {
				root := testenv.Isolate(t)
				testenv.Must(t, exec.Command("git", "init", "-q", root).Run())
				if out, err := mountFolder(t, setup{Root: root, Policy: yaml}).try(script); (err == nil) != want {
					t.Errorf("%q, %s: %v %s", yaml, script, err, out)
				}
			})
		}
	}
}

func TestGitFileCannotBeDivertedByASymlink(t *testing.T) {
	const point = `mkdir -p a/b w; echo "gitdir: $PWD/a/b/.git/worktrees/w" > w/.git; `
	for _, script := range []string{
		`ln -s ../elsewhere a; mkdir w; echo "gitdir: $PWD/a/.git" > w/.git`,
		`ln -s ../elsewhere a; mkdir w; echo "gitdir: $PWD/a/.git" > x; mv x w/.git`,
		"mkdir w; echo gitdir: ../a/.git > w/.git",
		point + "rm -r a; ln -s ../elsewhere a",
		point + "rmdir a/b; ln -s ../elsewhere x; mv x a/b",
		point + "rmdir a/b; ln -s ../elsewhere x; ln -P x a/b",
		point + "rm -r a; mkdir x; ln -s ../elsewhere x/b; mv x a",
	} {
		for guards, want := range map[string]bool{"true": false, "false": true} {
			m := newMount(t, setup{}, nil)
			m.reload("filesystem: {mount_at: " + m.dir + ", guards: {host_executed: " + guards + "}}")
			m.sh(strings.ReplaceAll(point, "a/b", "c"))
			m.sh("rm -r w c")
			if out, err := m.try(script); (err == nil) != want {
				t.Errorf("guard %s, %s: %v %s", guards, script, err, out)
			}
		}
	}
}

func TestGitConfigStaysJudgedWhenTheHostMovesItsFolder(t *testing.T) {
	m := newMount(t, setup{}, map[string]string{"a/.git/config": "", "unseen/deep/f": ""})
	config := m.open(m.in("a/.git/config"), os.O_WRONLY)
	m.must(os.Rename(m.out("a"), m.out("unseen/deep/a")))
	m.settle()
	_, err := config.WriteString("[core]\nfsmonitor = evil\n")
	equal(t, "a key that runs a program", errnoOf(err), unix.EACCES)
	_, err = config.WriteString("[user]\nname = A\n")
	m.must(err)
}
