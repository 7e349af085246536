package main

import (
	"bufio"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/belay-sandbox/belay/bench/internal/measure"
)

type bench struct{ belay, scratch string }

// A shell waits for scripts in one view of the tree, so that starting it is no part of a measurement.
type shell struct {
	cmd     *exec.Cmd
	in      io.WriteCloser
	out     *bufio.Scanner
	unmount func()
}

func startShell(dir string, unmount func(), argv ...string) *shell {
	sh := &shell{cmd: exec.Command(argv[0], argv[1:]...), unmount: unmount}
	var err error
	sh.in, err = sh.cmd.StdinPipe()
	measure.Check(err)
	out, err := sh.cmd.StdoutPipe()
	measure.Check(err)
	sh.out, sh.cmd.Stderr = bufio.NewScanner(out), os.Stderr
	measure.Check(sh.cmd.Start())
	sh.time("set -e; cd '" + dir + "'")
	return sh
}

func (sh *shell) send(line string) {
	_, err := fmt.Fprintln(sh.in, line)
	measure.Check(err)
}

func (sh *shell) receive() {
	if !sh.out.Scan() {
		sh.close()
		log.Panic("a workload failed")
	}
}

func (sh *shell) time(script string) time.Duration {
	return measure.Time(func() {
		sh.send("{ " + script + "; } >/dev/null </dev/null; echo")
		sh.receive()
	})
}

func (sh *shell) close() {
	sh.in.Close()
	err := sh.cmd.Wait()
	if sh.unmount != nil {
		sh.unmount()
	}
	measure.Check(err)
}

func (b *bench) native(tree string) *shell { return startShell(tree, nil, "sh") }

func (b *bench) sandboxed(tree string) *shell { return startShell(tree, nil, b.belayRun(tree)...) }

// belayRun leaves the guards and the trash on, as they are by default.
func (b *bench) belayRun(tree string) []string {
	policy := filepath.Join(b.scratch, "policy.yaml")
	measure.Check(os.WriteFile(policy, []byte(`filesystem:
  unprotected: [target]
  mounts: [{path: ./input}, {path: ./cache, access: rw}]
  guards: {secrets: {except: [platform_root_key.pem]}} # a test key of Go's, which rg would fail on
`), 0o644))
	return []string{b.belay, "-C", tree, "run", "-q", "--policy", policy, "--", "sh"}
}

func (b *bench) mountPoint() string {
	dir, err := os.MkdirTemp(b.scratch, "mount")
	measure.Check(err)
	return dir
}

func (b *bench) bindfs(tree string) *shell {
	dir := b.mountPoint()
	measure.Run("/", "bindfs", "--no-allow-other", tree, dir)
	return startShell(dir, func() { measure.Run("/", "fusermount", "-uz", dir) }, "sh")
}

// stock has the settings of go-fuse's own loopback example.
func (b *bench) stock(tree string) *shell {
	root, err := fs.NewLoopbackRoot(tree)
	measure.Check(err)
	dir, second := b.mountPoint(), time.Second
	server, err := fs.Mount(dir, root, &fs.Options{
		AttrTimeout: &second, EntryTimeout: &second, MountOptions: fuse.MountOptions{DirectMount: true},
	})
	measure.Check(err)
	return startShell(dir, func() { measure.Check(server.Unmount()) }, "sh")
}

// followVariable makes this program the reader of the latency test, which prints a line for each edit it sees.
const followVariable = "BELAY_BENCH_FOLLOW"

func follow() bool {
	edits, err := strconv.Atoi(os.Getenv(followVariable))
	if err != nil {
		return false
	}
	file, err := os.Open("followed")
	measure.Check(err)
	buf := make([]byte, 5)
	for next := 0; next <= edits; time.Sleep(50 * time.Microsecond) {
		_, err := file.ReadAt(buf, 0)
		measure.Check(err)
		if string(buf) == fmt.Sprintf("%05d", next) {
			fmt.Println()
			next++
		}
	}
	return true
}
