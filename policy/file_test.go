package policy

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func policyOf(t testing.TB, yaml string) *Policy {
	t.Helper()
	p, err := Parse([]byte(yaml))
	testenv.Must(t, err)
	return p
}

// workspacePolicy loads a policy for a new workspace that holds files.
func workspacePolicy(t *testing.T, yaml string, files map[string]string) *Policy {
	t.Helper()
	root := testenv.Isolate(t)
	testenv.Write(t, root, files)
	p, err := Load(Options{Workspace: root, Overrides: []byte(yaml)})
	testenv.Must(t, err)
	return p
}

const guardsOff = "filesystem: {guards: {secrets: false, host_executed: false}}"

// entryOf reads "path", "folder/", "link -> target" or "own path".
func entryOf(text string) (e Entry) {
	text, e.Own = strings.CutPrefix(text, "own ")
	text, e.Link, _ = strings.Cut(text, " -> ")
	e.Path, e.Dir = strings.CutSuffix(text, "/")
	return e
}

// wantPerms checks read, write, create and delete: a letter is allowed, "?" asks and "-" is refused.
func wantPerms(t *testing.T, p *Policy, want map[string]string) {
	t.Helper()
	for text, perms := range want {
		got := []byte("rwcd")
		for i := range got {
			switch d := p.File(entryOf(text), 1<<i); {
			case d.Effect == Ask:
				got[i] = '?'
			case d.Effect != Allow:
				if got[i] = '-'; d.Effect != Deny || d.Rule == "" || d.Reason == "" || d.Hint == "" {
					t.Errorf("%s: incomplete refusal %+v", text, d)
				}
			}
		}
		if string(got) != perms {
			t.Errorf("%s: got %s, want %s", text, got, perms)
		}
	}
}

const sampleRules = `filesystem:
  rules:
    - {pattern: migrations/scratch, permissions: [read, write, create, delete]}
    - {pattern: migrations/, permissions: [read, create], reason: applied migrations never change}
    - {pattern: go.mod, permissions: [read], ask: [write, delete]}
    - {pattern: notes/private/, permissions: [], hidden: true}
    - {pattern: "*.drop", permissions: [create, write, delete]}
    - {pattern: "*.peek", permissions: [create, write, delete], ask: [read]}
`

func TestFirstMatchingRuleDecides(t *testing.T) {
	p := policyOf(t, sampleRules)
	wantPerms(t, p, map[string]string{
		"./": "rwcd", "main.go": "rwcd", "migrations/1.sql": "r-c-", "a/migrations/": "r-c-", "migrations": "rwcd",
		"migrations/scratch/x": "rwcd", "go.mod": "r?-?", "notes/private/": "----", "notes/private/x.drop": "----",
	})
	if d := p.File(entryOf("migrations/1.sql"), Write); d.Reason != "applied migrations never change" || !strings.HasSuffix(d.Rule, ":4") {
		t.Errorf("got %+v", d)
	}
	for text, want := range map[string]bool{"notes/": false, "notes/private/": true, "notes/private/a/b": true, "notes/private": false} {
		if p.Hidden(entryOf(text)) != want {
			t.Errorf("%s: hidden should be %v", text, want)
		}
	}
}

func TestWorkspaceAccessAndMissingParents(t *testing.T) {
	const rules = "rules: [{pattern: out/gen/*.go, permissions: [read, write, create]}]"
	wantPerms(t, policyOf(t, "filesystem: {workspace: ro, "+rules+"}"), map[string]string{
		"x": "r---", "out/": "r-c-", "out/gen/": "r-c-", "out": "r---", "out/other/": "r---", "out/gen/a.go": "rwc-",
	})
	wantPerms(t, policyOf(t, "filesystem: {read_only: true, "+rules+"}"), map[string]string{"x": "r---", "out/": "r---", "out/gen/a.go": "r---"})
	wantPerms(t, policyOf(t, "filesystem: {workspace: none, "+rules+"}"), map[string]string{"x": "----", "out/gen/a.go": "----"})
	wantPerms(t, policyOf(t, "filesystem: {workspace: ro, unprotected: [target]}"), map[string]string{"target/.env": "rwcd", "a/target/x": "r---"})
}

func TestSavedApprovalAnswersOnlyItsQuestion(t *testing.T) {
	p := policyOf(t, sampleRules+"approvals: {files: [{path: go.mod, permissions: [write, create]}, {path: .env, permissions: read}]}")
	wantPerms(t, p, map[string]string{"go.mod": "rw-?", "a/go.mod": "r?-?", ".env": "--cd"})
}

func TestPolicyFilesAndTrashAreBeyondEveryRule(t *testing.T) {
	p := workspacePolicy(t, guardsOff, map[string]string{
		"conf/team.yaml": "",
		"belay.yaml": `{extends: [./conf/team.yaml], audit: {path: log.jsonl}, filesystem: {soft_delete: {trash_path: var/trash},
			rules: [{pattern: "**", permissions: [read, write, create, delete]}]}}`,
	})
	wantPerms(t, p, map[string]string{
		"belay.yaml": "r---", "own a/Belay.yaml": "r---", "conf/team.yaml": "r---", "log.jsonl": "r---", "conf -> x": "r---",
		"conf/other.yaml": "rwcd", "conf/": "rwcd", "var/trash/": "----", "var/trash/x": "----", "var -> x": "----",
	})
	if !p.Hidden(entryOf("var/trash/")) || p.SameBeneath("conf", "x") || p.SameBeneath("x", "var") ||
		p.Carry(entryOf("conf/team.yaml"), entryOf("x/team.yaml")).Effect != Deny ||
		p.Move(entryOf("belay.yaml"), entryOf("x")).Effect != Deny {
		t.Error("they can be seen, moved or linked")
	}
}

func TestExcludeDecidesWhatIsKept(t *testing.T) {
	p := policyOf(t, `filesystem: {soft_delete: {exclude: ["*.tmp", build/]}}`)
	if p.Keeps("a/b.tmp", false) || p.Keeps("build/x", false) || !p.Keeps("build", false) {
		t.Error("the wrong paths are kept")
	}
}

func TestNewNameGivesNoPermission(t *testing.T) {
	p := policyOf(t, sampleRules)
	for _, c := range []struct {
		from, to    string
		move, carry Effect
	}{
		{"a", "b", Allow, Allow},
		{"a", "b.drop", Allow, Allow},
		{"a.drop", "b.drop", Allow, Allow},
		{"a.drop", "b", Deny, Deny},
		{"a.drop", "b.peek", Deny, Deny},
		{"a.peek", "b", Ask, Ask},
		{"migrations/1", "x/1", Deny, Deny},
		{"x/1", "migrations/1", Allow, Allow},
		{"x/private/1", "notes/private/1", Allow, Deny},
		{"a/.env", "b/.env", Deny, Allow},
		{"a/.env", "vendor/.env", Deny, Deny},
		{"own a/.env", "own vendor/.env", Allow, Allow},
		{"a/belay.yaml", "b/belay.yaml", Allow, Allow},
		{"a/.git/hooks/x", "b/.git/hooks/x", Allow, Allow},
		{"a/.git/hooks/x", "a/old/hooks/x", Deny, Deny},
		{"a/git/hooks/x", "a/.git/hooks/x", Allow, Deny},
		{"a/git/hooks -> x", "a/.git/hooks -> x", Allow, Deny},
		{"a/.git/hooks/x", ".git/hooks/x", Allow, Deny},
		{"a/tasks.json", ".vscode/tasks.json", Allow, Deny},
		{".vscode/tasks.json", "a/tasks.json", Deny, Deny},
	} {
		from, to := entryOf(c.from), entryOf(c.to)
		if move, carry := p.Move(from, to), p.Carry(from, to); move.Effect != c.move || carry.Effect != c.carry {
			t.Errorf("%s to %s: move %+v, carry %+v", c.from, c.to, move, carry)
		}
	}
}

func TestSameBeneathOnlySkipsWhatWouldPass(t *testing.T) {
	r, skipped := rand.New(rand.NewPCG(7, 8)), 0
	path := func() string {
		parts := make([]string, 1+r.IntN(3))
		for i := range parts {
			parts[i] = pickOne(r, "a", "a", "a", "b", "b", "b", "ab", ".git", "hooks", "config", "HEAD", ".env", "vendor", "belay.yaml", ".aws", "credentials", ".claude")
		}
		return strings.Join(parts, "/")
	}
	for range 300 {
		p := policyOf(t, fmt.Sprintf("filesystem: {rules: [{pattern: %q, permissions: [%s]}], guards: {%s: {except: [%q]}}}",
			randomPattern(r), pickOne(r, "read", "create, delete", "read, create, delete"), pickOne(r, "secrets", "host_executed"), randomPattern(r)))
		for range 50 {
			from, to := path(), path()
			if !p.SameBeneath(from, to) {
				continue
			}
			skipped++
			for range 30 {
				below, dir := "/"+path(), r.IntN(4) == 0
				d := p.Carry(Entry{Path: from + below, Dir: dir}, Entry{Path: to + below, Dir: dir})
				if d.Effect != Allow || p.JudgesContent(from+below) != p.JudgesContent(to+below) {
					t.Fatalf("%+v: %s to %s, with %s: %+v", p.Filesystem, from, to, below, d)
				}
			}
		}
	}
	if skipped < 100 || !policyOf(t, "").SameBeneath("node_modules/.x-tmp", "node_modules/x") {
		t.Errorf("it is too cautious to be of use: %d", skipped)
	}
}

// hundredRules has rules of the usual shapes. None matches busyPath, so all are tried.
func hundredRules(t testing.TB) *Policy {
	yaml := "filesystem:\n  rules:\n"
	for i := range 100 {
		shape := []string{"*.ext%d", "folder%d/", "/src/internal/part%d/**/*.go", "**/gen%d/*.{a,b}", "name%d.*"}[i%5]
		yaml += fmt.Sprintf("    - {pattern: %q, permissions: [read]}\n", fmt.Sprintf(shape, i))
	}
	return policyOf(t, yaml)
}

const busyPath = "src/internal/runtime/atomic/types_64bit.go"

func TestFileDecisionDoesNotAllocate(t *testing.T) {
	p := hundredRules(t)
	if n := testing.AllocsPerRun(10, func() {
		for _, path := range [...]string{busyPath, "a.ext0", ".env", ".git/hooks/x", ".git/modules/a/hooks/pre-push", "README.MD"} {
			for perm := Read; perm <= Delete; perm <<= 1 {
				p.File(Entry{Path: path}, perm)
			}
			p.Hidden(Entry{Path: path})
			p.JudgesContent(path)
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func BenchmarkFile(b *testing.B) {
	for name, p := range map[string]*Policy{"defaults": policyOf(b, ""), "100 rules": hundredRules(b)} {
		for _, perm := range []Perm{Read, Write} {
			b.Run(name+"/"+perm.String(), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					p.File(Entry{Path: busyPath}, perm)
				}
			})
		}
	}
}

func BenchmarkSameBeneath(b *testing.B) {
	p := policyOf(b, "")
	for b.Loop() {
		p.SameBeneath("node_modules/.x-tmp", "node_modules/x")
	}
}
