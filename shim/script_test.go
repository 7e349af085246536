package shim

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/internal/text"
)

func TestScriptsYieldTheirCommands(t *testing.T) {
	t.Setenv("TOOL", "git")
	for source, want := range map[string]string{
		`git push -f`: "git push -f",
		`cd x && "gi"t 'pu'sh \-f; echo git push`:         "git push -f",
		`a | b; if c; then d; else (e); fi`:               "a; b; c; d; e",
		`echo "$(git push)" <(ls) ` + "`id`":              "git push; ls; id",
		`git commit -m 'git push --force'`:                "git commit -m 'git push --force'",
		"cat <<EOF\ngit push\n$(date)\nEOF":               "cat; date",
		`eval 'git push' -f`:                              "git push -f",
		`trap 'git push' EXIT`:                            "git push",
		`env -u A B=1 timeout -s KILL 5 git push`:         "env -u A B=1 timeout -s KILL 5 git push; timeout -s KILL 5 git push; git push",
		`command -v git; command git push`:                "git push",
		`g=git; $g push; $TOOL pull; $UNKNOWN x`:          "git push; git pull; '$UNKNOWN' x",
		`git {push,-f} $'\x2d-all'`:                       "git push -f --all",
		`my_function() { git push; }; my_function`:        "git push",
		`false && sh() { :; }; sh x`:                      "sh x",
		"exec tclsh x\nthis is ( not shell":               "tclsh x",
		"tar x\nexit 0\n\x1f\x8b\x08":                     "tar x",
		"exit() { :; }\nexit\ngit push":                   "git push",
		"exec 2>/dev/null\nexit &\ngit push; git push":    "git push",
		`ls {1..1000000000000}`:                           "ls '{1..1000000000000}'",
		`FOO=$(git push) true; export BAR=$(git pull -r)`: "git push; git pull -r",
	} {
		s := readScript(source)
		var got []string
		for _, argv := range s.commands {
			got = append(got, text.Command(argv))
		}
		if strings.Join(got, "; ") != want || s.problem != nil {
			t.Errorf("%s\n got %q, %v\nwant %q", source, got, s.problem, want)
		}
	}
}

func TestUnfinishedScriptsWaitForMore(t *testing.T) {
	for source, want := range map[string]bool{
		"if a; then\n": true, "a 'b\n": true, "cat <<EOF\nx\n": true, "git push \\\n": true, "a &&\n": true,
		"a\n": false, "a )\n": false,
	} {
		if got := readScript(source).incomplete; got != want {
			t.Errorf("%q: incomplete is %v", source, got)
		}
	}
}

func TestAScriptThatMayHaveBeenCutIsNotTakenAsWhole(t *testing.T) {
	long := "#" + strings.Repeat("x", maxScript)
	if readScript(long).problem == nil || readScript("exit\n"+long).problem != nil {
		t.Error("only what follows the script's end may be that long")
	}
}

func TestWordsAreReadAsBashReadsThem(t *testing.T) {
	bash := testenv.Need(t, "bash")
	t.Setenv("V", "x  y")
	pieces := rapid.SampledFrom([]string{"a", "-f", " ", `\ `, `\"`, `'a b'`, `"c 'd'"`, `"\$"`, `''`, `$'\t'`, "${V}", `"$V"`, "{p,q}"})
	words := rapid.Map(rapid.SliceOfN(pieces, 0, 4), func(p []string) string { return "w" + strings.Join(p, "") })
	for seed := range 60 {
		line := words.Example(seed)
		out, err := exec.Command(bash, "-c", `printf '%s\0' `+line).Output()
		testenv.Must(t, err)
		want := strings.Split(strings.TrimSuffix(string(out), "\x00"), "\x00")
		if got := readScript("p " + line).commands[0][1:]; !slices.Equal(got, want) {
			t.Errorf("%s: got %q, bash %q", line, got, want)
		}
	}
}

func TestShellArguments(t *testing.T) {
	for line, want := range map[string]shellArgs{
		"bash":                          {},
		"bash -c -l x y":                {inline: true, source: "x"},
		"bash -lc x":                    {inline: true, source: "x"},
		"bash -euo pipefail -c -- -x":   {inline: true, source: "-x"},
		"bash --norc --rcfile rc s -c":  {source: "s"},
		"bash +O extglob -s a":          {},
		"bash --version":                {idle: true},
		"bash -o":                       {},
		"bash --noprofile --posix -e s": {source: "s"},
	} {
		if got := parseShellArgs(strings.Fields(line)); got != want {
			t.Errorf("%s: %+v", line, got)
		}
	}
}

func FuzzScript(f *testing.F) {
	for _, seed := range []string{"a | b $(c) {d,e}", "eval 'x=1; $x'", "env -u", "f() { ${a[1]:-b}; }", "cat <<E\n$a\nE", "~a/b $'\\u12'"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, source string) {
		if slices.ContainsFunc(readScript(source).commands, func(argv []string) bool { return len(argv) == 0 }) {
			t.Error("a command without a name")
		}
		argv := append([]string{"node"}, strings.Fields(source)...)
		if at, s := scriptOf(argv), parseShellArgs(argv); at >= len(argv) || !strings.Contains(source, s.source) {
			t.Errorf("script at %d, %+v", at, s)
		}
	})
}
