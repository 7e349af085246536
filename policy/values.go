package policy

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/internal/unit"
)

// An Origin is the place where something was written. File is a file's name,
// "preset NAME" or a flag, and the zero Origin stands for the defaults.
type Origin struct {
	File         string
	Line, Column int
}

// String returns "file:line", or as much of it as there is.
func (o Origin) String() string {
	switch {
	case o.File == "":
		return "default"
	case o.Line == 0:
		return o.File
	}
	return o.File + ":" + strconv.Itoa(o.Line)
}

// Argv is a program and its arguments.
type Argv []string

// Home says how long the sandbox's private $HOME lives and who shares it.
type Home string

// The homes, apart from "shared:NAME".
const (
	HomeSession   Home = "session"
	HomeWorkspace Home = "workspace"
)

// Shared returns the NAME of "shared:NAME", which is safe to use as a file name.
func (h Home) Shared() (name string, ok bool) {
	_, name, ok = strings.Cut(string(h), ":")
	return name, ok
}

// A Size is a number of bytes.
type Size int64

// String returns the size exactly, in the largest unit that divides it.
func (s Size) String() string {
	for i := 4; i > 0 && s != 0; i-- {
		prefix := "KMGT"[i-1 : i]
		if one := Size(1) << (10 * i); s%one == 0 {
			return fmt.Sprintf("%d%siB", s/one, prefix)
		}
	}
	return strconv.FormatInt(int64(s), 10)
}

// A Rate is Count events in each Per. The zero Rate is no limit.
type Rate struct {
	Count int
	Per   time.Duration
}

// String returns the rate as a policy file has it.
func (r Rate) String() string {
	if r.Count == 0 {
		return "0"
	}
	per := unit.FormatDuration(r.Per)
	if oneOf(per, "1ms", "1s", "1m", "1h", "1d") {
		per = per[1:]
	}
	return strconv.Itoa(r.Count) + "/" + per
}

func parseRate(s string) (Rate, error) {
	if s == "0" {
		return Rate{}, nil
	}
	count, per, _ := strings.Cut(strings.ReplaceAll(strings.ToLower(s), " ", ""), "/")
	if madeOf(strings.ToUpper(per), capitals) {
		per = "1" + per
	}
	n, err := strconv.Atoi(count)
	d, _ := unit.ParseDuration(per) // zero if it is none
	if err != nil || n <= 0 || d == 0 {
		return Rate{}, errors.New("write a rate such as 600/m or 10/s")
	}
	return Rate{n, d}, nil
}

func oneOf(s string, words ...string) bool { return slices.Contains(words, s) }
