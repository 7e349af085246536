// Command undo measures what recording costs, and how long undoing and listing take.
package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/bench/internal/measure"
)

type bench struct{ belay, dir string }

func main() {
	b := bench{belay: measure.Belay()}
	var remove func()
	b.dir, remove = measure.Scratch()
	defer remove()
	measure.Table("Undo", "what", "time", "compared with", "its time", "ratio", "target")
	b.rewrite()
	b.appendToLarge()
	b.undoRemoval()
	b.list()
}

func row(what, other, target string, times []time.Duration) {
	measure.Row(what, measure.Ms(times[0]), other, measure.Ms(times[1]), measure.Ratio(times[0], times[1]), target)
}

// workspace makes one with so many files in tree/, fifty to a folder.
func (b bench) workspace(name string, files, size int) string {
	root := filepath.Join(b.dir, name)
	measure.Check(os.Mkdir(root, 0o755))
	for i := range files {
		dir := filepath.Join(root, "tree", strconv.Itoa(i/50))
		if i%50 == 0 {
			measure.Check(os.MkdirAll(dir, 0o755))
		}
		measure.Check(os.WriteFile(fmt.Sprintf("%s/file%d.go", dir, i), []byte(strings.Repeat("x", size)), 0o644))
	}
	return root
}

// timed runs a program and throws its output away.
func timed(dir, program string, args ...string) time.Duration {
	cmd := exec.Command(program, args...)
	cmd.Dir = dir
	return measure.Time(func() { measure.Check(cmd.Run()) })
}

// onAndOff times a script with soft delete and without.
func (b bench) onAndOff(root, script string) []time.Duration {
	off := filepath.Join(b.dir, "off.yaml")
	measure.Check(os.WriteFile(off, []byte("filesystem: {soft_delete: {enabled: false}}\n"), 0o644))
	return measure.SideBySide(9,
		func() time.Duration { return timed(root, b.belay, "run", "-q", "--", "bash", "-c", script) },
		func() time.Duration {
			return timed(root, b.belay, "run", "-q", "--policy", off, "--", "bash", "-c", script)
		})
}

func (b bench) rewrite() {
	times := b.onAndOff(b.workspace("rewrite", 1000, 2000), `for f in tree/*/*; do printf '%2000s' $RANDOM > $f; done`)
	row("rewriting 1,000 files of 2 kB", "soft delete off", "1.5", times)
}

func (b bench) appendToLarge() {
	root := b.workspace("append", 0, 0)
	measure.Run(root, "sh", "-c", "head -c 1G /dev/zero > big.log; sync big.log")
	row("a run that appends a line to a 1 GiB log", "soft delete off", "", b.onAndOff(root, "echo line >> big.log"))
}

func (b bench) undoRemoval() {
	root := b.workspace("removal", 12_000, 8000)
	copies := 0
	times := measure.SideBySide(5,
		func() time.Duration {
			measure.Run(root, b.belay, "trash", "purge")
			measure.Run(root, b.belay, "run", "-q", "--", "rm", "-rf", "tree")
			return timed(root, b.belay, "undo")
		},
		func() time.Duration {
			copies++
			return timed(root, "cp", "-a", "tree", fmt.Sprint("../copy", copies))
		})
	row("undoing `rm -rf` of 12,000 files of 8 kB", "`cp -a`", "1.0", times)
}

func (b bench) list() {
	root := b.workspace("list", 100_000, 0)
	measure.Run(root, b.belay, "run", "-q", "--", "find", "tree", "-type", "f", "-delete")
	if lines := strings.Count(measure.Run(root, b.belay, "trash", "list"), "\n"); lines != 100_001 {
		measure.Check(fmt.Errorf("the listing has %d lines", lines))
	}
	// The same work without belay: list the copies and read the journal.
	const plain = `ls -f ~/.local/state/belay/workspaces/*/trash/*; wc ~/.local/state/belay/workspaces/*/journal/*.log`
	times := measure.SideBySide(9,
		func() time.Duration { return timed(root, b.belay, "trash", "list") },
		func() time.Duration { return timed(root, "sh", "-c", plain) })
	row("`belay trash list` of 100,000 entries", "`ls` and `wc` of the same", "200 ms", times)
}
