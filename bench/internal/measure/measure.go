// Package measure is what the benchmarks share: a scratch home, interleaved timing and Markdown tables.
package measure

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Check ends the benchmark on an error. It panics, so that deferred clean-up runs.
func Check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// Belay returns the binary to measure, which `make bench` names in $BELAY.
func Belay() string {
	path, err := exec.LookPath(os.Getenv("BELAY"))
	if err != nil {
		log.Fatal("set BELAY to the belay binary, or use make bench")
	}
	path, err = filepath.Abs(path)
	Check(err)
	return path
}

// Scratch makes a folder, points HOME into it, and returns it with the function that removes it.
func Scratch() (dir string, remove func()) {
	dir, err := os.MkdirTemp("", "belay-bench-")
	Check(err)
	home := filepath.Join(dir, "home")
	Check(os.Mkdir(home, 0o700))
	Check(os.WriteFile(filepath.Join(home, ".gitconfig"),
		[]byte("[user]\nname = Bench\nemail = bench@example.com\n[gc]\nauto = 0\n[init]\ndefaultBranch = main\n"), 0o644))
	Check(os.Setenv("HOME", home))
	for _, name := range []string{"XDG_STATE_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"} {
		Check(os.Unsetenv(name))
	}
	return dir, func() {
		if os.RemoveAll(dir) != nil {
			Run("/", "chmod", "-R", "u+rwx", dir)
			Check(os.RemoveAll(dir))
		}
	}
}

// Run runs a program in dir, which must succeed, and returns its output.
func Run(dir, program string, args ...string) string {
	cmd := exec.Command(program, args...)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		log.Panicf("%s %q: %v\n%s", program, args, err, out)
	}
	return string(out)
}

// Time returns how long f took.
func Time(f func()) time.Duration {
	start := time.Now()
	f()
	return time.Since(start)
}

// Median returns the middle sample.
func Median(samples []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(samples))[len(samples)/2]
}

// SideBySide runs the contenders in turn, so that a busy spell hits all alike, and returns each one's median.
func SideBySide(rounds int, contenders ...func() time.Duration) []time.Duration {
	samples := make([][]time.Duration, len(contenders))
	for range rounds {
		for i, run := range contenders {
			samples[i] = append(samples[i], run())
		}
	}
	medians := make([]time.Duration, len(contenders))
	for i := range samples {
		medians[i] = Median(samples[i])
	}
	return medians
}

// Ratio formats a / b.
func Ratio(a, b time.Duration) string { return fmt.Sprintf("%.2f", float64(a)/float64(b)) }

// Ms formats a duration in milliseconds.
func Ms(d time.Duration) string { return fmt.Sprintf("%.1f ms", d.Seconds()*1000) }

// Table starts a Markdown table under a heading.
func Table(title string, columns ...string) {
	fmt.Printf("\n### %s\n\n", title)
	Row(columns...)
	Row(slices.Repeat([]string{"---"}, len(columns))...)
}

// Row prints one row of a table.
func Row(cells ...string) { fmt.Println("| " + strings.Join(cells, " | ") + " |") }
