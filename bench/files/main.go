// Command files measures the workspace against the plain disk, bindfs and go-fuse's own loopback, on the Go
// distribution's src as a git repository.
package main

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/bench/internal/measure"
)

// A stage is one script of a workload. One with a name is a row of the table.
type stage struct {
	name, target, script string
	repeats              int // the median of this many runs; 0 means one
}

// A workload's stages run in order on a fresh mount.
type workload struct {
	name                string
	rounds, rivalRounds int
	stages              []stage
}

const (
	gitStatus = "git --no-optional-locks status --porcelain"
	find      = "find . -size +100000k"
	ripgrep   = "rg no-file-holds-this-text . || [ $? = 1 ]"
	readBig   = "dd if=big of=/dev/null bs=1M status=none"
	goBuild   = `t=$(mktemp -d -p ~); GOROOT=$PWD GOCACHE=$t GOTMPDIR=$t GOFLAGS= go build fmt; rm -r "$t"`

	// turn is what an agent does for one small task. Its edit changes the compiled code, so no cache can answer.
	turn = `rg -n 'func \(r \*Ring\)' src; rg -l container/ring src/container src/go; ls src/container/*
		cat src/container/ring/*.go src/container/list/list.go; git log -3 --oneline
		sed -i "/^var Edit/d; \$a var Edit = $(date +%s%N)" src/container/ring/ring.go
		go build container/...; go test -vet=off container/ring
		git status --short; git diff; git commit -qam edit`
)

func workloads(scratch string) []workload {
	archive := filepath.Join(scratch, "input", "src.tar")
	reading := func(name, label, script, target string) workload {
		return workload{name, 5, 3, []stage{
			{name: label + ", first", target: "8", script: script},
			{name: label + ", repeated", target: target, script: script, repeats: 3},
		}}
	}
	return []workload{
		reading("status", "`git status`", gitStatus, "1.2"),
		reading("find", "`find`", find, "1.2"),
		reading("rg", "`rg`", ripgrep, "4"),
		{"warm", 3, 0, []stage{{script: "sleep 1"}, {name: "`git status`, first, 1 s after the start", script: gitStatus}}},
		{"build", 3, 1, []stage{{name: "`go build`", target: "1.15", script: goBuild}}},
		{"untar", 3, 1, []stage{
			{script: "mkdir new"},
			{name: "untar", target: "6", script: "tar -C new -xf " + archive},
			{name: "`rm -rf`", target: "3.5", script: "rm -rf new"},
		}},
		{"big", 3, 1, []stage{
			{name: "512 MiB write", target: "3.5", script: "dd if=/dev/zero of=big bs=1M count=512 status=none"},
			{script: readBig},
			{name: "512 MiB re-read", target: "1.6", script: readBig, repeats: 3},
		}},
		{"unprotected", 3, 0, []stage{
			{name: "untar, `unprotected`", script: "mkdir target/new; tar -C target/new -xf " + archive},
			{script: "rm -rf target/new"},
		}},
		{"session", 1, 0, []stage{
			{script: "export GOROOT=$PWD GOCACHE=" + filepath.Join(scratch, "cache") + " GOFLAGS=-trimpath; " + turn},
			{name: "an agent's session, 20 turns", target: "1.25", script: "for i in $(seq 20); do " + turn + "; done"},
		}},
	}
}

func main() {
	if follow() {
		return
	}
	only := flag.String("only", "", "the workloads to run, of status,find,rg,warm,build,untar,big,unprotected,session,latency,scale")
	rivals := flag.Bool("rivals", true, "also measure bindfs and stock go-fuse")
	flag.Parse()
	wanted := func(name string) bool { return *only == "" || slices.Contains(strings.Split(*only, ","), name) }

	scratch, remove := measure.Scratch()
	defer remove()
	b := &bench{belay: measure.Belay(), scratch: scratch}
	tree := b.makeTree()
	contenders := []func(string) *shell{b.native, b.sandboxed}
	columns := []string{"workload", "native", "target", "belay"}
	if *rivals {
		contenders, columns = append(contenders, b.bindfs, b.stock), append(columns, "bindfs", "stock go-fuse")
	}
	for i, w := range slices.DeleteFunc(workloads(scratch), func(w workload) bool { return !wanted(w.name) }) {
		if i == 0 {
			measure.Table("The workspace, in times native", columns...)
		}
		w.compare(tree, contenders)
	}
	if wanted("latency") {
		b.latency(tree)
	}
	if wanted("scale") {
		b.scale(tree)
	}
}

// makeTree builds a GOROOT whose src is a copy, so that go build reads the standard library from the workspace.
func (b *bench) makeTree() string {
	measure.Run(b.scratch, "sh", "-ec", `go=$(go env GOROOT); mkdir -p input cache tree/target; cd tree
		cp -rL "$go/src" src; chmod -R u+w src; cp "$go/VERSION" .; ln -s "$go/pkg" "$go/lib" .
		tar -cf ../input/src.tar src
		git init -q; git -c core.looseCompression=0 add -A; git commit -qm src; sleep 1; git status; sync`)
	return filepath.Join(b.scratch, "tree")
}

func (w workload) compare(tree string, contenders []func(string) *shell) {
	samples := make([][][]time.Duration, len(w.stages))
	for i := range samples {
		samples[i] = make([][]time.Duration, len(contenders))
	}
	for round := range w.rounds {
		for c, start := range contenders {
			if c > 1 && round >= w.rivalRounds {
				break
			}
			sh := start(tree)
			for i, s := range w.stages {
				for range max(s.repeats, 1) {
					samples[i][c] = append(samples[i][c], sh.time(s.script))
				}
			}
			sh.close()
			measure.Check(os.RemoveAll(filepath.Join(tree, "big")))
		}
	}
	for i, s := range w.stages {
		if s.name == "" {
			continue
		}
		native := measure.Median(samples[i][0])
		row := []string{s.name, measure.Ms(native), s.target}
		for _, times := range samples[i][1:] {
			ratio := ""
			if len(times) > 0 {
				ratio = measure.Ratio(measure.Median(times), native)
			}
			row = append(row, ratio)
		}
		measure.Row(row...)
	}
}

// latency times from a write on the host until a reader that has the file open and cached sees it.
func (b *bench) latency(tree string) {
	const edits = 500
	self, err := os.Executable()
	measure.Check(err)
	measure.Run(b.scratch, "cp", self, "input/follow")
	path := filepath.Join(tree, "followed")
	measure.Check(os.WriteFile(path, []byte("00000"), 0o644))
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	measure.Check(err)
	defer file.Close()

	sh := b.sandboxed(tree)
	defer sh.close()
	sh.time("sleep 1")
	sh.send(fmt.Sprintf("%s=%d %s/input/follow", followVariable, edits, b.scratch))
	sh.receive()
	var samples []time.Duration
	for i := range edits {
		time.Sleep(time.Duration(i%5) * time.Millisecond)
		samples = append(samples, measure.Time(func() {
			_, err := file.WriteAt(fmt.Appendf(nil, "%05d", i+1), 0)
			measure.Check(err)
			sh.receive()
		}))
	}
	slices.Sort(samples)
	measure.Table("A host edit showing inside", "median", "p99", "target for p99")
	measure.Row(measure.Ms(samples[edits/2]), measure.Ms(samples[edits*99/100]), "10 ms")
}

// scale reads the tree, and then one with ten times its names, with 1,024 descriptors.
func (b *bench) scale(tree string) {
	large := filepath.Join(b.scratch, "large")
	measure.Run(b.scratch, "sh", "-ec", `mkdir -p large/target; cp -r --attributes-only tree/src large/0
		for i in 1 2 3 4 5 6 7 8 9; do cp -r large/0 large/$i; done`)
	measure.Table("Growth, with 1,024 descriptors", "tree", "`find`, first", "`find`, repeated", "peak memory after `rg` too")
	for _, t := range [][2]string{{"Go's src (target: 60 MiB)", tree}, {"ten times the files", large}} {
		sh := startShell(t[1], nil, append([]string{"sh", "-c", `ulimit -n 1024; exec "$@"`, "sh"}, b.belayRun(t[1])...)...)
		const sources = "find . -name .git -prune -o -size +100000k -print"
		first := sh.time(sources)
		repeated := measure.SideBySide(3, func() time.Duration { return sh.time(sources) })[0]
		sh.time(ripgrep)
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", sh.cmd.Process.Pid))
		measure.Check(err)
		sh.close()
		var peak int
		_, rest, _ := strings.Cut(string(status), "VmHWM:")
		_, err = fmt.Sscan(rest, &peak)
		measure.Check(err)
		measure.Row(t[0], measure.Ms(first), measure.Ms(repeated), fmt.Sprintf("%d MiB", peak>>10))
	}
}
