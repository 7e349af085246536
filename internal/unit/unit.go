// Package unit reads sizes and durations as people write them, in a policy or a flag. Its errors say what to write.
package unit

import (
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Day is the longest unit that FormatDuration uses.
const Day = 24 * time.Hour

// ParseSize counts every unit in 1024s, as Docker does: 512m, 512MB and 512MiB are one size.
func ParseSize(s string) (int64, error) {
	n, unit, rest := cutNumber(s)
	power := 0
	if unit != "" && unit != "b" {
		power = strings.Index("kmgt", unit[:1]) + 1
		if power == 0 || !slices.Contains([]string{"", "b", "i", "ib"}, unit[1:]) {
			n = -1
		}
	}
	if n *= float64(int64(1) << (10 * power)); n < 0 || n >= math.MaxInt64 || n > 0 && n < 1 || rest != "" {
		return 0, errors.New("write a size such as 512MiB or 4GiB")
	}
	return int64(n), nil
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
		return Day
	case "w", "week", "weeks":
		return 7 * Day
	}
	return 0
}

// ParseDuration reads a duration such as 1h30m or 7d.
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

// FormatDuration is the reverse of ParseDuration.
func FormatDuration(d time.Duration) string {
	for _, name := range []string{"d", "h", "m", "s"} {
		if unit := timeUnit(name); d%unit == 0 && d != 0 {
			return strconv.FormatInt(int64(d/unit), 10) + name
		}
	}
	return strconv.FormatFloat(float64(d)/1e6, 'f', -1, 64) + "ms"
}
