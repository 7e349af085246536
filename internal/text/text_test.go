package text

import (
	"os/exec"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

var hostile = []string{
	"", "plain", "a b", "it's", "$(id)", "`id`", "a;b", "\x1b]0;title\a", "line\nbreak", "\u202egnp.exe",
	"\xff\xfe", "\u009b2J", `back\n`, "'\n'", "é", "~", "*",
}

func TestSafeLeavesNoControlCharacter(t *testing.T) {
	for _, s := range hostile {
		got := Safe(s)
		if !utf8.ValidString(got) || strings.ContainsFunc(got, func(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Cf) }) {
			t.Errorf("Safe(%q) = %q", s, got)
		}
	}
	if got := Safe("naïve 文件.txt"); got != "naïve 文件.txt" {
		t.Errorf("an ordinary name became %q", got)
	}
}

func TestBashReadsACommandBackExactly(t *testing.T) {
	cmd := exec.Command("bash", "-c", `printf '%s\0' `+Command(hostile))
	cmd.Env = []string{"LC_ALL=C.UTF-8"}
	out, err := cmd.Output()
	if want := strings.Join(hostile, "\x00") + "\x00"; err != nil || string(out) != want {
		t.Errorf("got %q, %v; want %q", out, err, want)
	}
}

func TestBytes(t *testing.T) {
	for n, want := range map[int64]string{0: "0 B", 1024: "1 KiB", 3 << 19: "1.5 MiB", 10 << 30: "10 GiB"} {
		if got := Bytes(n); got != want {
			t.Errorf("Bytes(%d) = %q, want %q", n, got, want)
		}
	}
}
