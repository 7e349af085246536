// Command exec measures what the command gate adds to an exec and to a parallel build, against the same sandbox
// with commands.gate: off.
package main

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/belay-sandbox/belay/bench/internal/measure"
)

const (
	execs   = 400
	sources = 60

	gateOff = "commands: {gate: off}\n"
	gateOn  = "commands:\n  rules:\n    - {command: git, args: [push], flags: [--force], decision: deny}\n"
)

func main() {
	if len(os.Args) > 1 {
		spawn()
		return
	}
	belay := measure.Belay()
	dir, remove := measure.Scratch()
	defer remove()
	work := filepath.Join(dir, "work")
	write(dir, "off.yaml", gateOff)
	write(dir, "on.yaml", gateOn)
	writeProject(work)
	self, err := os.Executable()
	measure.Check(err)
	measure.Run(work, "cp", self, "spawn")

	inside := func(policy, script string) string {
		return measure.Run(work, belay, "run", "-q", "--policy", filepath.Join(dir, policy), "--", "sh", "-c", script)
	}
	compare := func(rounds int, script string) (off, on time.Duration) {
		timed := func(policy string) func() time.Duration {
			return func() time.Duration {
				ns, err := strconv.Atoi(strings.TrimSpace(inside(policy, script)))
				measure.Check(err)
				return time.Duration(ns)
			}
		}
		medians := measure.SideBySide(rounds, timed("off.yaml"), timed("on.yaml"))
		return medians[0], medians[1]
	}

	measure.Table("The command gate", "work", "gate: off", "gate: exec", "added", "target")
	for _, row := range [][3]string{
		{"one exec within a step", "./spawn execs; true", "50 µs"},
		{"one exec that opens a step", "exec ./spawn execs", ""},
	} {
		off, on := compare(11, row[1])
		measure.Row(row[0], micros(off), micros(on), micros(on-off), row[2])
	}
	jobs := strconv.Itoa(runtime.NumCPU())
	off, on := compare(31, "a=$(date +%s%N); make -s -B -j"+jobs+"; echo $(($(date +%s%N) - a))")
	measure.Row(fmt.Sprintf("make -j%s, %d small C files", jobs, sources), measure.Ms(off), measure.Ms(on),
		fmt.Sprintf("%.1f%%", 100*float64(on-off)/float64(off)), "5%")
}

// spawn runs in the sandbox, and prints the median nanoseconds from a fork to its reaping.
func spawn() {
	samples := make([]time.Duration, execs)
	for i := range samples {
		samples[i] = measure.Time(func() {
			pid, err := syscall.ForkExec("/bin/true", []string{"true", "an", "argument"}, nil)
			measure.Check(err)
			_, err = syscall.Wait4(pid, nil, 0, nil)
			measure.Check(err)
		})
	}
	fmt.Println(measure.Median(samples).Nanoseconds())
}

func writeProject(dir string) {
	measure.Check(os.Mkdir(dir, 0o755))
	for i := range sources {
		write(dir, fmt.Sprintf("f%d.c", i), fmt.Sprintf("#include <stdio.h>\nint f%d(int n) { return printf(\"%%d\", n * %d); }\n", i, i))
	}
	write(dir, "main.c", "int main(void) { return 0; }\n")
	write(dir, "Makefile", "CFLAGS = -O2\nprogram: $(patsubst %.c,%.o,$(wildcard *.c))\n\t$(CC) -o $@ $^\n")
}

func write(dir, name, content string) {
	measure.Check(os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
}

func micros(d time.Duration) string { return fmt.Sprintf("%d µs", d.Microseconds()) }
