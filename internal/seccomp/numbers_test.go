package seccomp

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/elastic/go-seccomp-bpf/arch"

	"github.com/belay-sandbox/belay/internal/testenv"
)

var update = flag.Bool("update", false, "write numbers.txt")

var ours = map[*arch.Info]abi{arch.X86_64: amd64, arch.I386: i386, arch.AARCH64: arm64, arch.ARM: arm}

func TestNumbersAreTheLibrarys(t *testing.T) {
	columns := []*arch.Info{arch.X86_64, arch.I386, arch.AARCH64, arch.ARM}
	names := map[string]int{}
	for _, info := range columns {
		maps.Copy(names, info.SyscallNames)
	}
	table := "# name, amd64, 386, arm64, arm; written by `go test -run Numbers -update`\n"
	for _, name := range slices.Sorted(maps.Keys(names)) {
		var cells []string
		for _, info := range columns {
			want, exists := info.SyscallNames[name]
			if got, ok := ours[info].number(name); !*update && (ok != exists || int(got) != want || !Known(name)) {
				t.Errorf("%s on %s is %d, %v; want %d, %v", name, info.Name, got, ok, want, exists)
			}
			cells = append(cells, map[bool]string{true: fmt.Sprint(want), false: "-"}[exists])
		}
		table += name + "\t" + strings.Join(cells, " ") + "\n"
	}
	if *update {
		testenv.Must(t, os.WriteFile("numbers.txt", []byte(table), 0o644))
	} else if table != numbers {
		t.Error("numbers.txt is out of date: run this test with -update")
	}
	for _, name := range []string{"", "rea", "read\t0", "read 0", "#"} {
		if _, ok := amd64.number(name); ok || Known(name) {
			t.Errorf("%q is known", name)
		}
	}
}
