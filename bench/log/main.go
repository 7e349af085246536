// Command log measures `belay log` over a session of 100,000 events, what recording one costs, and how soon a
// running session follows its policy file.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/bench/internal/measure"
	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
)

const entries = 100_000

func main() {
	belay := measure.Belay()
	dir, remove := measure.Scratch()
	defer remove()
	root := filepath.Join(dir, "work")
	measure.Check(os.Mkdir(root, 0o755))
	ws, err := state.Open(root)
	measure.Check(err)

	events := session()
	log, err := audit.Open(ws, state.NewSession(), "")
	measure.Check(err)
	recording := measure.Time(func() {
		for _, e := range events {
			log.Record(e)
		}
		measure.Check(log.Close())
	})

	run := func(program string, args ...string) func() time.Duration {
		return func() time.Duration {
			cmd := exec.Command(program, args...)
			cmd.Dir = root
			return measure.Time(func() { measure.Check(cmd.Run()) })
		}
	}
	files, err := filepath.Glob(filepath.Join(ws.Dir, "log/*.jsonl"))
	measure.Check(err)
	names := []string{"`wc` of the same files", "`belay log`", "`belay log --denied`", "`belay log --json`"}
	times := measure.SideBySide(9, run("wc", files...), run(belay, "log"), run(belay, "log", "--denied"), run(belay, "log", "--json"))
	measure.Table("Reading a log of 100,000 events (target: under 200 ms)", "command", "time", "times `wc`")
	for i, name := range names {
		measure.Row(name, measure.Ms(times[i]), measure.Ratio(times[i], times[0]))
	}
	fmt.Printf("\nRecording an event, with its share of encoding and writing, takes %.1f µs.\n", recording.Seconds()*1e6/entries)
	delays := reloads(belay, root)
	fmt.Printf("\nA saved policy is in force after %s (median of %d saves; slowest %s; target: 1 s).\n",
		measure.Ms(measure.Median(delays)), len(delays), measure.Ms(slices.Max(delays)))
}

// reloads times saves of belay.yaml until a running session says that it has followed.
func reloads(belay, root string) []time.Duration {
	cmd := exec.Command(belay, "run", "-q", "--", "sh", "-c", "echo up >&2; exec cat")
	cmd.Dir = root
	stdin, err := cmd.StdinPipe()
	measure.Check(err)
	stderr, err := cmd.StderrPipe()
	measure.Check(err)
	measure.Check(cmd.Start())
	said := bufio.NewReader(stderr)
	await := func(words string) {
		for line := ""; !strings.Contains(line, words); measure.Check(err) {
			line, err = said.ReadString('\n')
		}
	}
	await("up")
	delays := make([]time.Duration, 10)
	for i := range delays {
		time.Sleep(time.Duration(i) * 20 * time.Millisecond) // to meet every phase of the session's polling
		delays[i] = measure.Time(func() {
			measure.Check(os.WriteFile(filepath.Join(root, "belay.yaml"), fmt.Appendf(nil, "network: {blocked: [h%d.test]}", i), 0o600))
			await("reloaded")
		})
	}
	measure.Check(errors.Join(stdin.Close(), cmd.Wait()))
	return delays
}

// session makes steps of 100 events, none of which folds: 70 files, 20 programs, 7 connections and a denial.
func session() []audit.Event {
	events := make([]audit.Event, entries)
	for i := range events {
		args := []string{"cc", "-O2", "-c", fmt.Sprintf("src/part %d.c", i)}
		e := audit.Event{Kind: audit.Exec, Op: audit.OpRun, Target: text.Command(args), Args: args, Dir: "/work", Status: new(0), Milliseconds: 12.5}
		switch n := i % 100; {
		case n == 0:
			e.Op = audit.OpStep
		case n <= 70:
			e = audit.Event{Kind: audit.File, Op: audit.OpCreate, Target: fmt.Sprintf("node_modules/package%d/lib/file%d.js", i/100, i)}
		case n <= 77:
			e = audit.Event{Kind: audit.Net, Op: "connect", Target: "registry.example:443", Sent: 900, Received: 70000, Milliseconds: 80}
		case n == 78:
			e = audit.Event{Kind: audit.File, Op: audit.OpRead, Target: ".env", Decision: audit.Deny, Reason: "it may hold secrets"}
		case n == 99:
			e.Op = audit.OpEnd
		}
		e.Step = uint64(i/100 + 1)
		events[i] = e
	}
	return events
}
