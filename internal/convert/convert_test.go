package convert

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

var places = Places{Workspace: "/home/u/work", Home: "/home/u"}

type failer interface {
	Helper()
	Fatalf(string, ...any)
}

func converted(t failer, places Places, input string) (Result, *policy.Policy) {
	t.Helper()
	result, err := Convert([]byte(input), places)
	if err != nil {
		t.Fatalf("%v", err)
	}
	p, err := policy.Parse([]byte(result.YAML))
	if err != nil {
		t.Fatalf("%v", err)
	}
	return result, p
}

// decides takes lines such as "deny read .env".
func decides(t *testing.T, p *policy.Policy, lines ...string) {
	t.Helper()
	for _, line := range lines {
		words := strings.SplitN(line, " ", 3)
		var test policy.Test
		*map[string]*string{
			"read": &test.Read, "write": &test.Write, "create": &test.Create, "delete": &test.Delete, "connect": &test.Connect, "run": &test.Run,
		}[words[1]] = words[2]
		if d, err := p.Explain(test); err != nil || string(d.Effect) != words[0] {
			t.Errorf("%s: got %+v, %v", line, d, err)
		}
	}
}

func (r Result) has(wider bool, part string) bool {
	return slices.ContainsFunc(r.Notes, func(n Note) bool { return n.Wider == wider && strings.Contains(fmt.Sprint(n.Sources, n.Text), part) })
}

func notes(t *testing.T, r Result, wider bool, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !r.has(wider, part) || !strings.Contains(r.YAML, part) {
			t.Errorf("no note (wider: %v) with %q in\n%s", wider, part, r.YAML)
		}
	}
}

const agentshSample = `
version: 1
name: sample
file_rules:
  - {name: frozen, paths: ["${PROJECT_ROOT}/vendor/**"], operations: [write, create, delete], decision: deny, message: vendored}
  - {name: notes, paths: ["**/*.private", "${NOTES}/**"], operations: ["*"], decision: deny}
  - {name: careful, paths: ["${PROJECT_ROOT}/**"], operations: [delete, rmdir], decision: approve, timeout: 1m}
  - {name: project, paths: ["${PROJECT_ROOT}", "${PROJECT_ROOT}/**"], decision: allow}
  - {name: late, paths: ["**/late/**"], decision: deny}
  - {name: caches, paths: ["${HOME}/.cache/**"], decision: allow}
  - {name: hosts, paths: [/etc/hosts], decision: deny}
network_rules:
  - {name: paste, domains: [paste.code.test], decision: deny}
  - {name: code, domains: ["*.code.test", "**.deep.test"], ports: [443], decision: allow}
  - {name: lab, cidrs: [10.1.0.0/16, 127.0.0.1/32], decision: allow}
  - {name: others, ports: [443], decision: approve}
command_rules:
  - {name: force, commands: [git], args_patterns: ['push.*(--force|-f)'], decision: redirect, redirect_to: {command: echo}}
  - {name: odd, commands: [make], args_patterns: ['\d{3,}'], decision: approve}
  - {name: look, commands: [npm], args_patterns: ["test.*", "config$"], decision: allow}
  - {name: tools, commands: [git, make, "[", /usr/bin/cc], decision: allow, env_max_keys: 3}
env_policy: {allow: ["CI*"], deny: ["*_TOKEN"]}
env_inject: {MODE: "a: b"}
resource_limits: {max_memory_mb: 512, cpu_quota_percent: 50, disk_read_bps_max: 1048576, session_timeout: 1h30m, command_timeout: 5m}
signal_rules: [{name: s}]
audit: {log_denied: true}
`

func TestAgentshPolicyKeepsItsMeaning(t *testing.T) {
	result, p := converted(t, places, agentshSample)
	decides(t, p, "allow write main.go", "ask delete main.go", "allow read vendor/a.go", "deny write vendor/a.go",
		"deny read a.private", "deny read vendor/a.private", "allow read late/a",
		"allow connect a.code.test:443", "deny connect paste.code.test:443", "allow connect a.b.deep.test:443", "allow connect 10.1.2.3:5432", "ask connect new.test:443",
		"allow run git push", "deny run git push -f", "deny run git push origin --force-with-lease", "ask run make all",
		"allow run npm test", "deny run npm config set x", "allow run [ a ]", "deny run curl")
	if l := p.Limits; l.Memory != 512<<20 || l.CPU != 0.5 || l.IORead != 1<<20 || l.Timeout.Minutes() != 90 {
		t.Errorf("limits %+v", l)
	}
	if env := p.Environ([]string{"CI=1", "CI_TOKEN=2", "OTHER=3"}); !slices.Equal(env, []string{"CI=1", "MODE=a: b"}) {
		t.Errorf("environment %q", env)
	}
	notes(t, result, true, "${NOTES}", "file_rules hosts", "any depth", "on every port", "command_rules force", "for all arguments", "/usr/bin/cc", "env_max_keys", "command_timeout", "signal_rules")
	notes(t, result, false, "file_rules late", "file_rules caches", "host_ports", "redirect", "config$", "audit")
}

const srtSample = `{
	"network": {"allowedDomains": ["*.code.test", "db.test:5432", "192.0.2.1:22", "localhost:3000", "*"], "deniedDomains": ["gist.code.test", "*:22"],
		"deniedDomainReasons": {"gist.code.test": "uploads \ud83d\ude00"}, "httpProxyPort": 8080},
	"filesystem": {"denyRead": ["~", "./private"], "allowRead": [".", "private/shared"], "allowWrite": [".", "/out/*.log"], "denyWrite": ["docs", "**/*.lock"]},
	"credentials": {"files": [{"path": "token.txt", "mode": "mask"}], "envVars": [{"name": "A", "mode": "deny"},
		{"name": "B", "mode": "mask", "injectHosts": ["api.code.test"]}, {"name": "C", "mode": "mask", "extract": "x(.)"}]},
	"allowPty": true
}`

func TestSrtSettingsKeepTheirMeaning(t *testing.T) {
	result, p := converted(t, places, srtSample)
	decides(t, p, "allow write main.go", "deny read private/a", "deny write private/a", "allow read private/shared/a", "allow read docs/a", "deny write docs/a",
		"deny write a/b.lock", "deny read private/b.lock", "deny read token.txt", "deny create sub/.bashrc", "allow read .gitmodules",
		"allow connect a.b.code.test:443", "deny connect code.test:443", "deny connect gist.code.test:443", "allow connect db.test:5432",
		"deny connect db.test:443", "deny connect 192.0.2.1:22", "deny connect other.test:443", "allow run anything")
	if len(p.Credentials) != 1 || p.Credentials[0].Env != "B" || !slices.Equal(p.Env.Deny, []string{"A", "C"}) || p.Network.Blocked[0].Reason != "uploads 😀" {
		t.Errorf("got\n%s", result.YAML)
	}
	notes(t, result, true, "httpProxyPort", ".git/config")
	notes(t, result, false, "*.log", "token.txt", "C is kept out", "allowPty", "80 and 443", "[3000]")

	_, p = converted(t, places, `{"network": {"allowedDomains": ["a.test"], "deniedDomains": ["*"]}, "filesystem": {"allowWrite": ["src"]}}`)
	decides(t, p, "deny connect a.test:443", "allow read a", "deny write a", "allow write src/a", "deny create src/.vscode/tasks.json")
}

func TestMountsNeverShowWhatARuleKeptOut(t *testing.T) {
	dir := testenv.Scratch(t)
	testenv.Write(t, dir, map[string]string{"out/a": "", "data/a": "", "mixed/secret": "", "frozen/a": "", "home/.cache/a": ""})
	result, p := converted(t, Places{dir + "/work", dir + "/home"}, strings.ReplaceAll(`{"filesystem": {"denyRead": ["@/mixed/secret"], "denyWrite": ["@/frozen/a"],
		"allowRead": ["@/data"], "allowWrite": ["@/out", "@/mixed", "@/frozen", "@/missing", "~", "~/.cache"]}}`, "@", dir))
	var got []string
	for _, m := range p.Filesystem.Mounts {
		got = append(got, filepath.Base(m.Path)+" "+string(m.Access))
	}
	if !slices.Equal(got, []string{"data ro", "out rw", "frozen ro"}) {
		t.Errorf("mounts %q", got)
	}
	notes(t, result, false, "mixed", "frozen", "missing", "home of its own")
}

type oracleRule struct {
	Paths      []string `json:"paths,omitempty"`
	Operations []string `json:"operations,omitempty"`
	Domains    []string `json:"domains,omitempty"`
	Ports      []int    `json:"ports,omitempty"`
	Commands   []string `json:"commands,omitempty"`
	Patterns   []string `json:"args_patterns,omitempty"`
	Decision   string   `json:"decision"`
}

// globMatches is agentsh's matching, for globs of * and **.
func globMatches(globs []string, separator, s string) bool {
	return slices.ContainsFunc(globs, func(glob string) bool {
		re := strings.NewReplacer(`/\*\*/`, `/(.*/)?`, `\*\*`, `.*`, `\*`, "[^"+separator+"]*").Replace(regexp.QuoteMeta(glob))
		return regexp.MustCompile("^" + re + "$").MatchString(s)
	})
}

func some[T comparable](t *rapid.T, least int, choices ...T) []T {
	return rapid.SliceOfNDistinct(rapid.SampledFrom(choices), least, 2, rapid.ID).Draw(t, "choices")
}

// neverWider draws a list of rules, and fails if belay permits more than the first match did with no note on a rule.
func neverWider(t *testing.T, list string, draw func(*rapid.T) oracleRule, probe func(p *policy.Policy, check func(what string, got policy.Decision, unmatched policy.Effect, matches func(oracleRule) bool))) {
	testenv.Seed(t)
	rapid.Check(t, func(t *rapid.T) {
		rules := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) oracleRule {
			r := draw(t)
			r.Decision = rapid.SampledFrom([]string{"allow", "approve", "deny"}).Draw(t, "decision")
			return r
		}), 0, 6).Draw(t, "rules")
		input, _ := json.Marshal(map[string]any{"version": 1, "name": "n", list: rules})
		result, p := converted(t, places, string(input))
		if slices.ContainsFunc(result.Notes, func(n Note) bool {
			return n.Wider && strings.Contains(fmt.Sprint(n.Sources), list+"[") && !strings.Contains(n.Text, "system folders")
		}) {
			return
		}
		probe(p, func(what string, got policy.Decision, want policy.Effect, matches func(oracleRule) bool) {
			if i := slices.IndexFunc(rules, matches); i >= 0 {
				want = policy.Effect(strings.Replace(rules[i].Decision, "approve", "ask", 1))
			}
			if stricter(want, got.Effect) {
				t.Fatalf("%s: %s became %s\n%s\n%s", what, want, got.Effect, input, result.YAML)
			}
		})
	})
}

func TestFileRulesAreNeverWiderUnannounced(t *testing.T) {
	w := places.Workspace
	neverWider(t, "file_rules", func(t *rapid.T) oracleRule {
		return oracleRule{
			Paths:      some(t, 1, "**", w, w+"/**", "/home/**", w+"/a/**", w+"/a/b/**", w+"/a", w+"/*/b/**", "**/b/**", "**/*.x", w+"/a/*", "/other/**"),
			Operations: some(t, 0, "read", "write", "create", "delete"),
		}
	}, func(p *policy.Policy, check func(string, policy.Decision, policy.Effect, func(oracleRule) bool)) {
		for _, name := range []string{"f", "f.x", "a/f", "a/f.x", "a/b/f", "a/b/f.x", "b/f", "c/b/f", "d.x/f", "a/d.x/f"} {
			for perm, unmatched := policy.Read, policy.Allow; perm <= policy.Delete; perm, unmatched = perm<<1, policy.Deny {
				check(perm.String()+" "+name, p.File(policy.Entry{Path: name}, perm), unmatched, func(r oracleRule) bool {
					return globMatches(r.Paths, "/", w+"/"+name) && (len(r.Operations) == 0 || slices.Contains(r.Operations, perm.String()))
				})
			}
		}
	})
}

func TestHostRulesAreNeverWiderUnannounced(t *testing.T) {
	neverWider(t, "network_rules", func(t *rapid.T) oracleRule {
		return oracleRule{Domains: some(t, 0, "a.test", "x.a.test", "*.a.test", "**.a.test", "b.test", "*", "**", "db"), Ports: some(t, 0, 22, 80, 443)}
	}, func(p *policy.Policy, check func(string, policy.Decision, policy.Effect, func(oracleRule) bool)) {
		for _, name := range []string{"a.test", "x.a.test", "y.x.a.test", "b.test", "c.test", "db"} {
			for _, port := range []int{22, 80, 443, 8080} {
				check(fmt.Sprint(name, ":", port), p.Connect(policy.Host{Name: name}, uint16(port)), policy.Deny, func(r oracleRule) bool {
					return (len(r.Domains) == 0 || globMatches(r.Domains, ".", name)) && (len(r.Ports) == 0 || slices.Contains(r.Ports, port))
				})
			}
		}
	})
}

func TestCommandRulesAreNeverWiderUnannounced(t *testing.T) {
	neverWider(t, "command_rules", func(t *rapid.T) oracleRule {
		return oracleRule{Commands: some(t, 0, "git", "rm", "g*"), Patterns: some(t, 0, "push", "log.*", "^log", "tag$", "-f", "push -f", `\w+x`, "(push|tag)", "^", "")}
	}, func(p *policy.Policy, check func(string, policy.Decision, policy.Effect, func(oracleRule) bool)) {
		for _, line := range []string{"git", "git push", "git push -f", "git tag -d log", "rm -rf x", "go box", "ls"} {
			program, args, _ := strings.Cut(line, " ")
			check(line, p.Command(policy.Exec{Argv: strings.Fields(line)}), policy.Deny, func(r oracleRule) bool {
				return (len(r.Commands) == 0 || globMatches(r.Commands, "/", program)) && regexp.MustCompile(strings.Join(r.Patterns, "|")).MatchString(args)
			})
		}
	})
}

// The examples of agentsh's own repository are not part of this one.
func TestPoliciesInAFolderConvert(t *testing.T) {
	dir := os.Getenv("BELAY_TEST_AGENTSH_POLICIES")
	if dir == "" {
		t.Skip("BELAY_TEST_AGENTSH_POLICIES names no folder of policies")
	}
	files, _ := filepath.Glob(filepath.Join(dir, "*.yaml"))
	if len(files) == 0 {
		t.Fatalf("%s has no policies", dir)
	}
	for _, file := range files {
		data, err := os.ReadFile(file)
		testenv.Must(t, err)
		result, p := converted(t, places, string(data))
		decides(t, p, "allow read main.go")
		t.Logf("%s\n%s%v", file, result.YAML, p.Warnings())
	}
}

func TestOtherInputIsRefused(t *testing.T) {
	for input, want := range map[string]string{
		"":                                   "neither",
		"network: {allowed: [a.test]}":       "neither",
		"[1":                                 "yaml",
		"version: 1\nname: n\nfile_rules: 3": "line 3",
		strings.Repeat(" ", MaxSize+1):       "1 MiB",
	} {
		if _, err := Convert([]byte(input), places); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: %v", input, err)
		}
	}
}

func FuzzConvert(f *testing.F) {
	f.Add(agentshSample)
	f.Add(srtSample)
	f.Add("version: 1\nname: n\n\"x\\nextends: [go]\": 1\ncommand_rules: [{name: \"\\nextends: [go]\\e[2J\", decision: allow}]")
	f.Fuzz(func(t *testing.T, input string) {
		result, err := Convert([]byte(input), places)
		if err != nil && strings.Contains(err.Error(), "would not load") || strings.Contains(result.YAML, "\nextends") || strings.ContainsAny(result.YAML, "\x1b\r") {
			t.Fatalf("%v\n%s", err, result.YAML)
		}
	})
}
