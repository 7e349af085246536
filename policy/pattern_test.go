package policy

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func pickOne[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func randomPattern(r *rand.Rand) string {
	parts := make([]string, 1+r.IntN(3))
	for i := range parts {
		if r.IntN(5) == 0 {
			parts[i] = "**"
			continue
		}
		parts[i] = pickOne(r, "a", "b", "ab", "*", "a*", "*b", "?", "?b", "*.c", "a.?", "*a*", "?**", "[ab]", "[!a]", "[a-c]*",
			"[]a]", "[[:upper:]]", "[^[:alpha:]]", `\a`, `\*`, `[\]-a]`, "[a-]", "A", "é", "??", `a\ `)
	}
	return pickOne(r, "", "", "/") + strings.Join(parts, "/") + pickOne(r, "", "", "", "/", " ")
}

// sampleTree returns paths three deep, and whether each is a folder.
func sampleTree() map[string]bool {
	tree := map[string]bool{}
	var fill func(dir string, depth int)
	fill = func(dir string, depth int) {
		for _, name := range []string{"ab", "a.c", "A", "*", "]", "é", "a "} {
			tree[dir+name] = false
		}
		for _, name := range []string{"a", "b"} {
			if tree[dir+name] = depth < 3; depth < 3 {
				fill(dir+name+"/", depth+1)
			}
		}
	}
	fill("", 0)
	return tree
}

func TestPatternsAgreeWithGitCheckIgnore(t *testing.T) {
	testenv.Need(t, "git")
	root, tree := testenv.Isolate(t), sampleTree()
	testenv.Must(t, exec.Command("git", "init", "-q", root).Run())
	var paths strings.Builder
	for path, dir := range tree {
		if fmt.Fprintf(&paths, "./%s\x00", path); dir {
			testenv.Must(t, os.MkdirAll(filepath.Join(root, path), 0o755))
		}
	}
	r, matched := rand.New(rand.NewPCG(3, 4)), 0
	for range 400 {
		text := randomPattern(r)
		p, err := compilePattern(text)
		testenv.Must(t, err)
		testenv.Write(t, root, map[string]string{".gitignore": text + "\n"})
		git := exec.Command("git", "-C", root, "check-ignore", "--no-index", "--stdin", "-z")
		git.Stdin = strings.NewReader(paths.String())
		out, err := git.Output()
		if err != nil && git.ProcessState.ExitCode() != 1 {
			t.Fatal(err)
		}
		ignored := strings.Split(string(out), "\x00")
		matched += len(ignored) - 1
		for path, dir := range tree {
			if s := subjectOf(path, dir); p.matches(&s) != slices.Contains(ignored, "./"+path) {
				t.Fatalf("%q on %q (folder: %v): got %v, unlike git", text, path, dir, p.matches(&s))
			}
		}
	}
	if matched == 0 {
		t.Error("git matched nothing")
	}
}

func TestPatternsBeyondGit(t *testing.T) {
	for _, c := range []struct {
		text, path string
		want       bool
	}{
		{"*.{pem,key}", "a/b.key", true},
		{"*.{pem,key}", "a/b.crt", false},
		{"{a,b{c,d}}", "bd", true},
		{"{src/a,b}", "x/b", true},
		{"{src/a,b}", "x/src/a", false},
		{"{{name}}", "{{name}}/f", true},
		{`\{a,b}`, "{a,b}", true},
		{"[{]a,b}", "{a,b}", true},
		{"./a", "a", true},
		{"./a", "b/a", false},
		{"#a#", "#a#", true},
		{"**", ".", false},
	} {
		p, err := compilePattern(c.text)
		if s := subjectOf(c.path, false); err != nil || p.matches(&s) != c.want {
			t.Errorf("%q on %q: want %v (%v)", c.text, c.path, c.want, err)
		}
	}
}

func TestMalformedPatternsAreRefused(t *testing.T) {
	for text, want := range map[string]string{
		"!a": "first matching rule", "": "empty name", "/": "empty name", "a//b": "empty name", "../a": `".."`,
		"[a": `\[`, "[[:nope:]]": `\[`, `a\`: "backslash", strings.Repeat("{a,b}", 40): "braces",
		strings.Repeat("a/", 70): "deep", strings.Repeat("a", 5000): "longer",
	} {
		if _, err := compilePattern(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20q: got %v, want %s", text, err, want)
		}
	}
}

// With backtracking these would not end in a lifetime.
func TestPatternsDoNotBacktrack(t *testing.T) {
	for text, path := range map[string]string{
		strings.Repeat("*a", 100) + "[b]":   strings.Repeat("a", 255),
		strings.Repeat("**/a/", 30) + "[b]": strings.Repeat("a/", 2000) + "a",
	} {
		p, err := compilePattern(text)
		if s := subjectOf(path, false); err != nil || p.matches(&s) {
			t.Errorf("%.20q matched (%v)", text, err)
		}
	}
}

func TestShadowedRulesAreFound(t *testing.T) {
	for _, c := range []struct {
		first, second string
		want          int
	}{
		{"src/", "src/*.go", 1}, {"*.go", "/a/*_test.go", 1}, {"**", "x", 1}, {"[ab]", "[ab]", 1}, {"*.{a,b}", "*.{b,a}", 1},
		{"src/*.go", "src/", 0}, {"/a", "a", 0}, {"a/", "a", 0}, {"*.a", "*.{a,b}", 0}, {"a?", "a*", 0},
	} {
		p := policyOf(t, fmt.Sprintf("filesystem: {rules: [{pattern: %q, permissions: read}, {pattern: %q, permissions: []}]}", c.first, c.second))
		if got := p.shadowed(); len(got) != c.want {
			t.Errorf("%q, then %q: %v", c.first, c.second, got)
		}
	}
}

func TestShadowedRuleNeverMatches(t *testing.T) {
	r, tree, shadows := rand.New(rand.NewPCG(5, 6)), sampleTree(), 0
	for range 5000 {
		texts := []string{randomPattern(r), randomPattern(r)}
		p := patternOf(texts...)
		if p[:1].covering(&p[1]) < 0 {
			continue
		}
		shadows++
		for path, dir := range tree {
			if s := subjectOf(path, dir); p.first(&s) == 1 {
				t.Fatalf("%q: the second decides %q", texts, path)
			}
		}
	}
	if shadows == 0 {
		t.Error("nothing was shadowed")
	}
}

func FuzzPattern(f *testing.F) {
	f.Add("**/a*/[b-d]?.{x,y}/", "q/ab/cc.x/z", false)
	f.Add(`/\[[[:alpha:]-]`, "[-", true)
	f.Fuzz(func(t *testing.T, text, path string, dir bool) {
		if g, err := compileGlobs(text); err == nil {
			g.match(path)
		}
		if path == "." || strings.HasSuffix(path, "/") {
			return
		}
		s, child := subjectOf(path, dir), subjectOf(path+"/x", false)
		if own := (paths{path}); !own.hold(path) || !own.hold(child.path) || !own.reach(path) {
			t.Error("a path does not match itself")
		}
		p, err := compilePattern(text)
		if err != nil {
			return
		}
		if p.matches(&s) != slices.ContainsFunc(p, func(c choice) bool { return c.matches(&s) }) {
			t.Error("the signature changed the answer")
		}
		if p.matches(&s) && !p.matches(&child) {
			t.Error("a match does not cover what is beneath it")
		}
	})
}
