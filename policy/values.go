package policy

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
)

const day = 24 * time.Hour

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
	if name, ok = strings.CutPrefix(string(h), "shared:"); !ok {
		return "", false
	}
	return name, true
}

// A Size is a number of bytes.
type Size int64

// String returns the size exactly, in the largest unit that divides it.
func (s Size) String() string {
	for i := 4; i > 0 && s != 0; i-- {
		prefix := "KMGT"[i-1 : i]
		if unit := Size(1) << (10 * i); s%unit == 0 {
			return fmt.Sprintf("%d%siB", s/unit, prefix)
		}
	}
	return strconv.FormatInt(int64(s), 10)
}

// parseSize counts every unit in 1024s, as Docker does: 512m, 512MB and 512MiB are one size.
func parseSize(s string) (Size, error) {
	n, unit, _ := cutNumber(s)
	power := 0
	if unit != "" && unit != "b" {
		power = strings.Index("kmgt", unit[:1]) + 1
		if power == 0 || !oneOf(unit[1:], "", "b", "i", "ib") {
			n = -1
		}
	}
	if n *= float64(int64(1) << (10 * power)); n < 0 || n >= math.MaxInt64 || n > 0 && n < 1 || !wholly(s) {
		return 0, errors.New("write a size such as 512MiB or 4GiB")
	}
	return Size(n), nil
}

// wholly reports whether s is one number and one unit.
func wholly(s string) bool {
	_, _, rest := cutNumber(s)
	return rest == ""
}

// cutNumber takes a number and its unit, in lower case, off the front of s. The number is -1 if there is none.
func cutNumber(s string) (n float64, unit, rest string) {
	rest = strings.TrimLeft(s, "0123456789._")
	n, err := strconv.ParseFloat(strings.ReplaceAll(s[:len(s)-len(rest)], "_", ""), 64)
	if err != nil {
		n = -1
	}
	s = strings.ToLower(strings.TrimSpace(rest))
	rest = strings.TrimLeft(s, "abcdefghijklmnopqrstuvwxyz")
	return n, s[:len(s)-len(rest)], strings.TrimSpace(rest)
}

func timeUnit(name string) time.Duration {
	switch name {
	case "ms":
		return time.Millisecond
	case "s", "sec", "secs", "second", "seconds":
		return time.Second
	case "m", "min", "mins", "minute", "minutes":
		return time.Minute
	case "h", "hr", "hrs", "hour", "hours":
		return time.Hour
	case "d", "day", "days":
		return day
	case "w", "week", "weeks":
		return 7 * day
	}
	return 0
}

// ParseDuration reads a duration as a policy writes it, such as 1h30m or 7d.
func ParseDuration(s string) (time.Duration, error) {
	if s == "0" {
		return 0, nil
	}
	var total float64
	for {
		n, unit, rest := cutNumber(s)
		if total += n * float64(timeUnit(unit)); n < 0 || timeUnit(unit) == 0 || total >= math.MaxInt64 {
			return 0, errors.New("write a duration with its unit, such as 30s, 2m, 1h30m or 7d")
		}
		if s = rest; s == "" {
			return time.Duration(math.Round(total)), nil
		}
	}
}

func formatDuration(d time.Duration) string {
	for _, name := range []string{"d", "h", "m", "s"} {
		if unit := timeUnit(name); d%unit == 0 && d != 0 {
			return strconv.FormatInt(int64(d/unit), 10) + name
		}
	}
	return strconv.FormatFloat(float64(d)/1e6, 'f', -1, 64) + "ms"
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
	per := formatDuration(r.Per)
	if timeUnit(per[1:]) == r.Per {
		per = per[1:]
	}
	return strconv.Itoa(r.Count) + "/" + per
}

func parseRate(s string) (Rate, error) {
	if s == "0" {
		return Rate{}, nil
	}
	count, per, _ := strings.Cut(strings.ReplaceAll(strings.ToLower(s), " ", ""), "/")
	if timeUnit(per) != 0 {
		per = "1" + per
	}
	n, err := strconv.Atoi(count)
	d, _ := ParseDuration(per) // zero if it is none
	if err != nil || n <= 0 || d == 0 {
		return Rate{}, errors.New("write a rate such as 600/m or 10/s")
	}
	return Rate{n, d}, nil
}

func oneOf(s string, words ...string) bool {
	for _, w := range words {
		if s == w {
			return true
		}
	}
	return false
}
