package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/creack/pty"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/internal/testenv/snapshot"
)

func sameTree(t *testing.T, dir string, want snapshot.Tree, when string) {
	t.Helper()
	if diff := want.Diff(snapshot.Take(t, dir)); diff != "" {
		t.Fatalf("%s:\n%s", when, diff)
	}
}

// shortOrLong returns long under make test-all.
func shortOrLong(short, long int) int {
	if os.Getenv("BELAY_TEST_LONG") != "" {
		return long
	}
	return short
}

// randomCommands returns shell commands on so few names that they keep colliding. Many of them fail.
func randomCommands(r *rand.Rand, n int) string {
	commands := []string{
		"echo $N > $A", "echo $N >> $A", "echo $N 1<> $A", ": > $A", "mkdir -p $A", "mkdir -p $A", "rm -rf $A", "mv -fT $A $B", "mv -f $A $B",
		"ln -fP $A $B", "ln -sT nowhere$N $A", "cp -aT $A $B", "sed -i s/1/$N/ $A", "truncate -s $N $A", "chmod 750 $A", "touch -hd @$N $A",
		"fallocate -l $N $A", "fallocate -p -l 2 $A",
	}
	name := func() string { return []string{"a", "b", "c", "d", "a/a", "a/b", "b/a", "b/b", "a/a/a"}[r.IntN(9)] }
	var script strings.Builder
	for range n {
		words := strings.NewReplacer("$A", name(), "$B", name(), "$N", strconv.Itoa(1+r.IntN(9999)))
		fmt.Fprintln(&script, words.Replace(commands[r.IntN(len(commands))]))
	}
	return script.String() + "true\n"
}

func startingFiles() map[string]string {
	return map[string]string{"a/a/a": "1 aaa\n", "a/b": "1 ab\n", "b/a": "1 ba\n", "b/b": "1 bb\n", "c": strings.Repeat("1 c\n", 20_000), "d": "1 d\n"}
}

func nextStep(t *testing.T) string {
	files, _ := filepath.Glob(os.Getenv("HOME") + "/.local/state/belay/workspaces/*/step")
	if len(files) == 0 {
		return "1"
	}
	data, err := os.ReadFile(files[0])
	testenv.Must(t, err)
	n, _ := strconv.Atoi(strings.TrimSpace(string(data)))
	return strconv.Itoa(n + 1)
}

// undoSince goes back to before a step. It returns false if there was nothing to undo.
func undoSince(t *testing.T, dir, step string) bool {
	t.Helper()
	o := runIn(t, dir, "belay", "undo", "--since", step)
	if o.status != 0 && !strings.Contains(o.stderr, "no recorded changes") {
		t.Fatalf("%+v", o)
	}
	return strings.Contains(o.stderr, "undid")
}

// withoutFolderTimes is for the undo that finds only those to put back, and so does nothing.
func withoutFolderTimes(tree snapshot.Tree) snapshot.Tree {
	tree = maps.Clone(tree)
	for name, e := range tree {
		if e.Mode.IsDir() {
			tree[name] = snapshot.Entry{Mode: e.Mode}
		}
	}
	return tree
}

func TestUndoThroughTheMountGivesTheSnapshot(t *testing.T) {
	for seed := range shortOrLong(3, 25) {
		t.Run(strconv.Itoa(seed), func(t *testing.T) {
			dir, r := testenv.Isolate(t), rand.New(rand.NewPCG(uint64(seed), 0))
			testenv.Write(t, dir, startingFiles())
			var steps []string
			var trees []snapshot.Tree
			for round := range 8 {
				steps, trees = append(steps, nextStep(t)), append(trees, snapshot.Take(t, dir))
				if round%4 < 3 {
					script := randomCommands(r, 12)
					t.Logf("from step %s:\n%s", steps[round], script)
					mustRun(t, dir, "belay", "run", "-q", "--", "bash", "-c", script)
					continue
				}
				back := r.IntN(round)
				if !undoSince(t, dir, steps[back]) {
					t.Fatal("this seed changes nothing")
				}
				sameTree(t, dir, trees[back], "after going back to step "+steps[back])
			}
		})
	}
}

// killSoon starts belay, and kills it at a random time after its first output. It reports whether it was still running.
func killSoon(t *testing.T, dir string, within time.Duration, args ...string) bool {
	cmd := exec.Command("belay", args...)
	cmd.Dir = dir
	out, err := cmd.StdoutPipe()
	testenv.Must(t, err)
	testenv.Must(t, cmd.Start())
	_, _ = out.Read(make([]byte, 1))
	for end := time.Now().Add(rand.N(within)); time.Now().Before(end); {
		time.Sleep(20 * time.Microsecond)
	}
	_ = cmd.Process.Kill()
	return statusOf(cmd.Wait()) < 0
}

func TestKillAtAnyMomentLosesNothing(t *testing.T) {
	// Builtins keep belay busy, where programs would mostly be starting.
	const busy = "for f in a/b b/a b/b c d new; do echo $RANDOM > $f; done 2>/dev/null\n"
	var dir string
	var runs, undos int
	for round := range shortOrLong(10, 500) {
		if round%20 == 0 {
			dir = testenv.Isolate(t)
			testenv.Write(t, dir, startingFiles())
		}
		r := rand.New(rand.NewPCG(uint64(round), 1))
		before, step := snapshot.Take(t, dir), nextStep(t)
		script := randomCommands(r, 2) + "echo started\n" + strings.Repeat(busy+"mv -T b b2; cp -a a b; rm -r a; mv b2 a\n"+randomCommands(r, 3), 20)
		nothingLost := func(when string, tree snapshot.Tree) {
			if lost := tree.Lost(snapshot.Take(t, dir), snapshot.Take(t, os.Getenv("HOME")+"/.local/state")); lost != nil {
				t.Fatalf("round %d: a kill during the %s lost %q", round, when, lost)
			}
		}
		if killSoon(t, dir, 25*time.Millisecond, "run", "-q", "--", "bash", "-c", script) {
			runs++
		}
		nothingLost("run", before)
		changed := snapshot.Take(t, dir)
		if killSoon(t, dir, 3*time.Millisecond, "undo", "--since", step) {
			undos++
		}
		nothingLost("undo", before)
		nothingLost("undo, of the newer versions,", changed)
		undoSince(t, dir, step)
		if diff := withoutFolderTimes(before).Diff(withoutFolderTimes(snapshot.Take(t, dir))); diff != "" {
			t.Fatalf("round %d, after recovery:\n%s", round, diff)
		}
	}
	t.Logf("killed %d runs and %d undos before their end", runs, undos)
}

func TestNextCommandFinishesAKilledUndo(t *testing.T) {
	for _, next := range [][]string{{"run", "--", "test", "-e", "f"}, {"log"}, {"undo"}} {
		dir := testenv.Isolate(t)
		testenv.Write(t, dir, map[string]string{"f": "f", "earlier": "e"})
		mustRun(t, dir, "belay", "run", "-q", "--", "rm", "earlier")
		before := snapshot.Take(t, dir)
		mustRun(t, dir, "belay", "run", "-q", "--", "rm", "f")
		// What an undo of the last step leaves if it is killed before its first change.
		step, _ := strconv.Atoi(nextStep(t))
		journals, _ := filepath.Glob(os.Getenv("HOME") + "/.local/state/belay/workspaces/*/journal")
		testenv.Write(t, journals[0], map[string]string{"unfinished": fmt.Sprintf(`{"step":%d,"title":"it","steps":["%d"]}`, step, step-1)})
		mustRun(t, dir, "belay", "undo", "--dry-run")
		if len(snapshot.Take(t, dir)) != 0 {
			t.Fatal("a dry run changed something")
		}
		if o := runIn(t, dir, "belay", next...); o.status != 0 || !strings.Contains(o.stderr, "the interrupted undo of it") {
			t.Fatalf("%s: %+v", next[0], o)
		}
		sameTree(t, dir, before, "after "+next[0])
	}
}

func TestUndoOfMmap(t *testing.T) {
	testenv.Need(t, "python3")
	dir := testenv.Isolate(t)
	testenv.Write(t, dir, map[string]string{"f": strings.Repeat("old ", 5000)})
	before := snapshot.Take(t, dir)
	mustRun(t, dir, "belay", "run", "-q", "--", "python3", "-c",
		"import mmap; f = open('f', 'r+b'); m = mmap.mmap(f.fileno(), 0); f.close(); m[9000:9003] = b'new'")
	if before.Diff(snapshot.Take(t, dir)) == "" {
		t.Fatal("nothing was written")
	}
	mustRun(t, dir, "belay", "undo")
	sameTree(t, dir, before, "after the undo")
}

func TestUndoLeavesASoundRepository(t *testing.T) {
	testenv.Need(t, "git")
	const commit = "echo agent > a; echo shared > new; git add -A; git commit -qm agent"
	for _, c := range []struct {
		name, agent, user string
		conflict          bool
		check             string // with none, everything but git's objects has to be as before
	}{
		{name: "reset and clean", agent: "git reset -q --hard && git clean -qfdx"},
		{name: "commit", agent: commit},
		{name: "stash, checkout and amend", agent: "git stash -qu; git checkout -qb other HEAD~; git commit -q --amend -m x; git branch -D main"},
		{name: "history destroyed", agent: "git reset -q --hard HEAD~; git reflog expire --expire=now --all; git gc -q --prune=now"},
		{name: "objects deleted", agent: "rm -rf .git/objects/* .git/refs/heads"},
		{name: "index refreshed", agent: commit, user: "touch -d 2001-01-01 other; git status", check: `test "$(git log -1 --format=%s)" = second; grep unsaved a`},
		{name: "only the agent refreshed it", agent: "touch -d 2001-01-01 other; git status; rm ignored", user: "git add a", check: "test -e ignored; git diff --cached | grep unsaved"},
		{name: "staged since", agent: commit, user: "echo mine > other; git add other", conflict: true, check: "grep mine other"},
		{name: "object shared with a later commit", agent: "echo shared > new; git hash-object -w new", user: "echo shared > mine; git add mine; git commit -qm mine", check: "git show HEAD:mine | grep shared"},
		{name: "branch from the agent's commit", agent: commit, user: "git branch mine", check: "git show mine:a | grep agent"},
		{name: "commit on top", agent: commit, user: "echo mine > other; git commit -qam mine", conflict: true, check: "belay undo last; git show HEAD:other | grep mine"},
		{name: "packed since", agent: commit, user: "git gc -q", conflict: true, check: "grep unsaved a"},
		{name: "pruned since", agent: "git reset -q --hard HEAD~", user: "git reflog expire --expire=now --all; git gc -q --prune=now", check: "grep unsaved a"},
		{name: "agent packed", agent: "git gc -q", user: "git commit -qam mine", conflict: true, check: "git log | grep second"},
		{name: "new repository", agent: "git clone -q . sub"},
		{name: "new repository in use", agent: "git clone -q . sub", user: "cd sub; git commit -q --allow-empty -m mine", check: "cd sub; git fsck; git log | grep mine"},
	} {
		t.Run(c.name, func(t *testing.T) {
			dir := testenv.Isolate(t)
			testenv.Write(t, dir, map[string]string{"a": "1\n", "other": "o\n", ".gitignore": "ignored\n", "ignored": "precious\n"})
			mustRun(t, dir, "sh", "-ec", "git init -q; git add -A; git commit -qm first; echo 2 > a; git commit -qam second; echo unsaved > a; mkdir u; echo u > u/ntracked")
			before := snapshot.Take(t, dir).Without(".git/objects")
			mustRun(t, dir, "belay", "run", "-q", "--", "bash", "-ec", c.agent)
			mustRun(t, dir, "sh", "-ec", c.user)
			if o := runIn(t, dir, "belay", "undo"); o.status != 0 && !c.conflict || o.status != statusNo && c.conflict {
				t.Fatalf("%+v", o)
			}
			if c.conflict {
				t.Logf("%+v", runIn(t, dir, "belay", "undo", "--force"))
			}
			if diff := before.Diff(snapshot.Take(t, dir).Without(".git/objects")); c.check == "" && diff != "" {
				t.Error(diff)
			}
			mustRun(t, dir, "sh", "-exc", "git fsck --full; git status; git log\n"+c.check)
		})
	}
}

func TestDiffOfARealSessionApplies(t *testing.T) {
	testenv.Need(t, "git")
	dir := testenv.Isolate(t)
	testenv.Write(t, dir, map[string]string{"a b": "1\n2\n", "dir/é\"\n": "odd\n", "dir/bin": "\x00\x01", "crlf": "a\r\nb\r\n", "end": "no newline", "link": "file\n"})
	mustRun(t, dir, "git", "init", "-q")
	mustRun(t, dir, "belay", "run", "-q", "--", "bash", "-ec",
		`sed -i s/2/3/ 'a b'; mv dir new; head -c 5000 /dev/urandom >> new/bin; printf 'c\r\n' >> crlf; echo >> end; chmod +x end; ln -sf end link; : > empty; git add -A`)
	after, patch := snapshot.Take(t, dir).Without(".git").ForGit(), filepath.Join(dir, "../patch")
	testenv.Must(t, os.WriteFile(patch, []byte(mustRun(t, dir, "belay", "diff")), 0o600))
	mustRun(t, dir, "belay", "undo")
	mustRun(t, dir, "git", "apply", patch)
	if diff := after.Diff(snapshot.Take(t, dir).Without(".git").ForGit()); diff != "" {
		t.Error(diff)
	}
}

func TestDiffAndUndoOnATerminal(t *testing.T) {
	dir := testenv.Isolate(t)
	testenv.Write(t, dir, map[string]string{"f": "old\n"})
	mustRun(t, dir, "belay", "run", "-q", "--", "sh", "-c", `printf 'new\033[2J\n' > f; printf '#!/bin/sh\necho planted\n' > sed; chmod +x sed`)
	t.Setenv("TERM", "xterm")
	t.Setenv("NO_COLOR", "")
	t.Setenv("PAGER", "sed s/^/paged:/")
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	onTerminal := func(typed string, args ...string) (string, int) {
		cmd := exec.Command("belay", args...)
		cmd.Dir = dir
		tty, err := pty.Start(cmd)
		testenv.Must(t, err)
		defer tty.Close()
		_, _ = tty.WriteString(typed)
		out, _ := io.ReadAll(tty)
		return string(out), statusOf(cmd.Wait())
	}
	if out, _ := onTerminal("", "diff"); !strings.Contains(out, "paged:\x1b[32m+new\\x1b[2J") {
		t.Errorf("diff: %q", out)
	}
	if out, status := onTerminal("\n", "undo"); status != statusNo || !strings.Contains(out, "revert   f") || !strings.Contains(out, "[y/N]") || len(snapshot.Take(t, dir)) != 2 {
		t.Errorf("no: status %d, %q", status, out)
	}
	if out, status := onTerminal("y\n", "undo"); status != 0 || len(snapshot.Take(t, dir)) != 1 {
		t.Errorf("yes: status %d, %q", status, out)
	}
	if out, _ := onTerminal("", "trash", "show", "f"); !strings.Contains(out, `paged:new\x1b[2J`) {
		t.Errorf("show: %q", out)
	}
}

func TestLargeFolderComesBackByteForByte(t *testing.T) {
	goTool := testenv.Need(t, "go")
	dir := testenv.Isolate(t)
	source := filepath.Join(strings.TrimSpace(mustRun(t, "/", goTool, "env", "GOROOT")), "src", []string{"go/ast", "cmd"}[shortOrLong(0, 1)])
	mustRun(t, dir, "sh", "-ec", `cp -RL "$0" src; chmod -R u+w src`, source)
	before := snapshot.Take(t, dir)
	for _, back := range [][]string{{"trash", "restore", "src"}, {"undo"}} {
		mustRun(t, dir, "belay", "run", "-q", "--", "rm", "-rf", "src")
		var entries []trashLine
		for lines := bufio.NewScanner(strings.NewReader(mustRun(t, dir, "belay", "trash", "list", "--json"))); lines.Scan(); {
			entries = append(entries, trashLine{})
			testenv.Must(t, json.Unmarshal(lines.Bytes(), &entries[len(entries)-1]))
		}
		if files := slices.Collect(maps.Keys(before.ForGit())); len(entries) != 1 || entries[0].Files != len(files) {
			t.Fatalf("%d files, listed as %+v", len(files), entries)
		}
		mustRun(t, dir, "belay", back...)
		sameTree(t, dir, before, "after "+back[0])
	}
}

func TestCopyTakesNoSpaceWithReflinks(t *testing.T) {
	if os.Getuid() != 0 {
		t.Skip("mounting a disk image needs root")
	}
	testenv.Need(t, "mkfs.xfs")
	dir := testenv.Isolate(t)
	mustRun(t, dir, "sh", "-ec", "mkdir disk; truncate -s 400M image; mkfs.xfs -q -m reflink=1 image")
	if o := runIn(t, dir, "unshare", "--mount", "mount", "-o", "loop", "image", "disk"); o.status != 0 {
		t.Skip("needs a loop device and XFS: " + o.stderr)
	}
	mustRun(t, dir, "unshare", "--mount", "sh", "-exc", `
		mount -o loop image disk
		export XDG_STATE_HOME=$PWD/disk/state
		mkdir disk/work
		cd disk/work
		yes | head -c 30M > medium
		yes | head -c 70M > large
		used() { sync -f .; df --output=used . | tail -1; }
		before=$(used) sums=$(cksum medium large)
		belay run -q -- sh -c 'echo x 1<> medium; echo x 1<> large'
		test $(($(used) - before)) -lt 10000
		cmp -n 1000 -i 2 large "$XDG_STATE_HOME"/belay/workspaces/*/trash/*/*[0-9]-large
		belay undo
		test "$(cksum medium large)" = "$sums"`)
}

func TestUndoInALinkedWorktree(t *testing.T) {
	testenv.Need(t, "git")
	main := testenv.Isolate(t)
	dir := main + "-linked"
	mustRun(t, main, "sh", "-ec", `git init -q; echo 1 > a; git add a; git commit -qm first; git worktree add -q "$0"; echo unsaved > "$0/a"`, dir)
	before, gitBefore := snapshot.Take(t, dir), snapshot.Take(t, main).Without(".git/objects")
	mustRun(t, dir, "belay", "run", "-q", "--", "sh", "-ec", "echo agent > a; git commit -qam agent")
	mustRun(t, dir, "belay", "undo")
	sameTree(t, dir, before, "after the undo")
	if diff := gitBefore.Diff(snapshot.Take(t, main).Without(".git/objects")); diff != "" {
		t.Error(diff)
	}
	mustRun(t, dir, "git", "fsck")
}

// That is how an undo leaves a file if it is killed between the content and the time.
func TestUndoPutsBackTheTimeAfterAWriteThatWasCutShort(t *testing.T) {
	dir := testenv.Isolate(t)
	testenv.Write(t, dir, map[string]string{"f": "same\n"})
	mustRun(t, dir, "touch", "-d", "2001-01-01", "f")
	before := snapshot.Take(t, dir)
	cmd, _ := startUntilReady(t, dir, "belay", "run", "-q", "--", "sh", "-c", "exec 3>&1 1<>f; printf 'same\\n'; exec 4>&1; sh -c 'echo ready >&3'; sleep 600")
	testenv.Must(t, cmd.Process.Kill())
	_ = cmd.Wait()
	if before.Diff(snapshot.Take(t, dir)) == "" {
		t.Fatal("the time did not change")
	}
	mustRun(t, dir, "belay", "undo")
	sameTree(t, dir, before, "after the undo")
}
