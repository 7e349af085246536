// Command start measures how long a sandbox takes to start, beside bubblewrap and srt, and what an idle one holds.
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
	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/text"
)

func main() {
	srt, err := filepath.Abs("test/npm/srt/node_modules/.bin/srt")
	measure.Check(err)
	goroot := strings.TrimSpace(measure.Run(".", "go", "env", "GOROOT"))
	dir, remove := measure.Scratch()
	defer remove()
	empty, large, module := dir+"/empty", dir+"/large", dir+"/module"
	measure.Run(dir, "sh", "-ec", `mkdir empty large module; cp -RL --no-preserve=mode "$0/src" large; echo module m >module/go.mod; sync`, goroot)

	startUp(empty, large, module, srt)
	detached(empty)
}

func timed(dir string, argv ...string) func() time.Duration {
	return func() time.Duration {
		// The kernel takes namespaces apart after the exit, which would be charged to whoever is next.
		time.Sleep(40 * time.Millisecond)
		return measure.Time(func() { measure.Run(dir, argv[0], argv[1:]...) })
	}
}

func startUp(empty, large, module, srt string) {
	belay := []string{measure.Belay(), "run", "-q", "--", "true"}
	names := []string{"`bwrap --unshare-all`", "belay, empty folder", "belay, 12,000 files", "belay with the `go` preset, which inspects TLS"}
	times := measure.SideBySide(101,
		timed(empty, "bwrap", "--unshare-all", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "true"),
		timed(empty, belay...), timed(large, belay...), timed(module, belay...))
	measure.Table("Starting `true`", "sandbox", "time", "times bubblewrap")
	for i, name := range names {
		measure.Row(name, measure.Ms(times[i]), measure.Ratio(times[i], times[0]))
	}
	if _, err := exec.LookPath(srt); err != nil {
		fmt.Println("\nsrt is left out: install it with `npm install --prefix test/npm/srt`.")
		return
	}
	pair := measure.SideBySide(11, timed(empty, srt, "true"), timed(empty, belay...))
	measure.Row("srt ("+measure.Ratio(pair[0], pair[1])+" times belay)", measure.Ms(pair[0]), measure.Ratio(pair[0], times[0]))
}

func detached(dir string) {
	const count = 10
	for i := range count {
		name := "box" + strconv.Itoa(i)
		measure.Run(dir, measure.Belay(), "run", "--detach", "--name", name)
		defer measure.Run(dir, measure.Belay(), "stop", name)
		measure.Run(dir, measure.Belay(), "exec", name, "true")
	}
	sessions, err := control.Sessions()
	measure.Check(err)
	var all int64
	for _, s := range sessions {
		all += memory(s.PID, "Pss:")
	}
	measure.Table("Long-lived sandboxes", "what", "figure")
	measure.Row("one idle sandbox, resident, shared pages counted once", text.Bytes(memory(sessions[0].PID, "Anonymous:")+fileBacked(sessions[0].PID)))
	measure.Row("ten idle sandboxes, proportional set size", text.Bytes(all))
	measure.Row("`belay exec NAME true`", measure.Ms(measure.SideBySide(101, timed(dir, measure.Belay(), "exec", "box0", "true"))[0]))
}

// fileBacked is what the supervisor has mapped of the binary, of which init maps a part.
func fileBacked(pid int) int64 { return field(pid, "Rss:") - field(pid, "Anonymous:") }

// memory adds a field up over a supervisor and its init.
func memory(pid int, name string) int64 {
	total := field(pid, name)
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	for _, list := range lists {
		data, _ := os.ReadFile(list) // the thread may have ended
		for child := range strings.FieldsSeq(string(data)) {
			n, err := strconv.Atoi(child)
			measure.Check(err)
			total += field(n, name)
		}
	}
	return total
}

func field(pid int, name string) int64 {
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
	measure.Check(err)
	_, rest, _ := strings.Cut(string(data), "\n"+name)
	var kiB int64
	_, err = fmt.Sscan(rest, &kiB)
	measure.Check(err)
	return kiB << 10
}
