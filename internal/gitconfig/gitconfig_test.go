package gitconfig

import (
	"math/rand/v2"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

var samples = []string{
	"",
	"[core]\n\tbare = false\n",
	"\ufeff[Core]\r\n\tFileMode\r\n",
	"[core] fsmonitor = x [a] b = c",
	"[Remote.Origin]\nurl=x\n[remote \"Or\\\"ig\\in\"]url = \" a \" b ; c\n",
	"[a]\nb = c\\\n[d]\ne = \"#\\t\\n\\b\\\\\" # f \\\ng =\n",
	"[a]\n# comment \\\nb = c\rd = e\n",
	"a = b\n",
	"[a]\nb = \"c\n",
	"[a]\nb = \\x\n",
	"[a]\nb ; c\n",
	"[a \"b\" ]\nc\n",
	"[]\na\n",
	"[ \"b\"]\nc\n",
	"[a]\n1b = c\n",
	"[a]\nb = c\\",
}

// agreesWithGit compares keys exactly. Versions of git differ on which blank they keep inside a value.
func agreesWithGit(t *testing.T, config string) (valid bool) {
	t.Helper()
	cmd := exec.Command("git", "config", "--file", "-", "--list", "-z")
	cmd.Stdin = strings.NewReader(config)
	out, gitErr := cmd.Output()
	got, err := Parse([]byte(config))
	if (err == nil) != (gitErr == nil) {
		t.Fatalf("%q: %v, but git: %v", config, err, gitErr)
	}
	var want []Entry
	for entry := range strings.SplitSeq(string(out), "\x00") {
		if key, value, hasValue := strings.Cut(entry, "\n"); hasValue {
			want = append(want, Entry{key, value})
		} else if key != "" {
			want = append(want, Entry{key, "true"})
		}
	}
	blanks := strings.NewReplacer("\t", " ", "\r", " ")
	if err == nil && !slices.EqualFunc(got, want, func(a, b Entry) bool {
		return a.Key == b.Key && blanks.Replace(a.Value) == blanks.Replace(b.Value)
	}) {
		t.Fatalf("%q: %q, but git: %q", config, got, want)
	}
	return err == nil
}

func TestParseAgreesWithGit(t *testing.T) {
	testenv.Need(t, "git")
	t.Chdir(testenv.Isolate(t))
	for _, config := range samples {
		agreesWithGit(t, config)
	}
	pieces := []string{
		"[a]", "[A.b]", `[a "B.c"]`, "[", "]", "\nkey = ", "\nKey=", "\nk-2", "\n", "\r\n", "\r", " ", "\t",
		"value", `"`, `""`, `" x "`, `\`, "\\\n", `\"`, `\\`, `\n`, "#", ";", "=", "é", "\v",
	}
	r, valid := rand.New(rand.NewPCG(1, 2)), 0
	const rounds = 500
	for range rounds {
		config := "[s]\nk = "
		for range r.IntN(9) {
			config += pieces[r.IntN(len(pieces))]
		}
		if agreesWithGit(t, config) {
			valid++
		}
	}
	if valid < rounds/4 || valid == rounds {
		t.Errorf("%d of %d were valid, so the comparison shows little", valid, rounds)
	}
}

func TestErrorNamesTheLine(t *testing.T) {
	entries, err := Parse([]byte("[a]\nb = c\nd = \"e\n"))
	if err == nil || !strings.Contains(err.Error(), "line 3") || !slices.Equal(entries, []Entry{{"a.b", "c"}}) {
		t.Errorf("got %q, %v", entries, err)
	}
	if _, err := Parse([]byte("[core \"fsmonitor\x00\"]\nname = x\n")); err == nil {
		t.Error("a NUL byte was accepted")
	}
}

func FuzzParse(f *testing.F) {
	for _, config := range samples {
		f.Add(config)
	}
	f.Fuzz(func(t *testing.T, config string) {
		before, err := Parse([]byte(config))
		if err != nil {
			return
		}
		// Nothing valid can swallow what follows it.
		after, err := Parse([]byte(config + " \n\n[x]y=z"))
		if !strings.HasSuffix(config, `\`) && !strings.HasSuffix(config, "\r") &&
			(err != nil || !slices.Equal(after, append(before, Entry{"x.y", "z"}))) {
			t.Errorf("%q became %q, %v", before, after, err)
		}
	})
}
