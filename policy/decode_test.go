package policy_test

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

func parsed(t testing.TB, yaml string) *policy.Policy {
	t.Helper()
	p, err := policy.Parse([]byte(yaml))
	testenv.Must(t, err)
	return p
}

var originComment = regexp.MustCompile(`(?m) +# [^"\n]*$`)

// meaning is a policy's merged form without its origins.
func meaning(p *policy.Policy) string { return originComment.ReplaceAllString(string(p.YAML()), "") }

func TestMistakesNamePlaceCauseAndFix(t *testing.T) {
	for _, c := range []struct{ yaml, place, cause, fix string }{
		{"nettwork: {}", "1:1", `unknown key "nettwork"`, `did you mean "network"`},
		{"network: {allow: [a.test]}", "1:11", `"allow" in network`, `did you mean "allowed"`},
		{"network: {}\nallowed: [a.test]", "2:1", "unknown key", "network.allowed"},
		{"network: {mode: allowlst}", "1:17", "cannot be", `did you mean "allowlist"`},
		{"network:\n  blocked: [a.test]\n  blocked: [b.test]", "3:3", "already set on line 2", "join"},
		{"env: {set: {A: x, A: y}}", "1:19", "already set", "join"},
		{"network:\n  blocked:\n", "2:11", "has no value", "remove the line"},
		{"network:\n  blocked:\n    -\n    - a.test", "3:6", "has no value", "remove the line"},
		{"env: {}\n---\nnetwork: {mode: none}", "3:1", "second YAML document", "---"},
		{"filesystem:\n  rules:\n    - pattern: *.py\n      permissions: []", "3:16", "alias", `"*.py"`},
		{"filesystem:\n  rules:\n    - pattern: **/x\n      permissions: []", "3:16", "alias", `"**/x"`},
		{"env:\n  deny: [A, *_TOKEN]", "2:13", "alias", `"*_TOKEN"`},
		{"filesystem:\n  soft_delete:\n    exclude:\n      - !keep", "4:9", "tag", "first match"},
		{"filesystem:\n  soft_delete:\n    exclude:\n      - ! keep", "4:9", "tag", "first match"},
		{`filesystem: {rules: [{pattern: "!x", permissions: []}]}`, "1:32", "cannot be", "first"},
		{`filesystem: {rules: [{pattern: “*.py”, permissions: []}]}`, "1:32", "cannot be", "straight quotes"},
		{`filesystem: {rules: [{pattern: "*.a, *.b", permissions: []}]}`, "1:32", "cannot be", "one value"},
		{`filesystem: {rules: [{pattern: ~/.ssh, permissions: []}]}`, "1:32", "cannot be", "filesystem.mounts"},
		{"filesystem: {rules: [{pattern: x}]}", "1:22", "lacks permissions", "[]"},
		{"filesystem: {rules: [{permissions: []}]}", "1:22", `lacks "pattern"`, "add pattern"},
		{"filesystem: {rules: [{pattern: x, permissions: read, hidden: true}]}", "1:54", "hidden", "[]"},
		{"filesystem: {rules: [{pattern: x, permissions: read, ask: read}]}", "1:54", "both", "one of"},
		{"filesystem: {unprotected: [a/../.git]}", "1:28", "cannot be", ".git"},
		{"filesystem: {unprotected: [../x]}", "1:28", "cannot be", "below"},
		{"filesystem: {home: 'shared:../x'}", "1:20", "cannot be", "shared:NAME"},
		{"filesystem: {mounts: [~]}", "1:23", "no value", "quotes"},
		{"filesystem: {mounts: [$DATA/x]}", "1:23", "cannot be", "only ~/"},
		{"filesystem: {soft_delete: {trash_path: /workspace}}", "1:40", "cannot be", "folder of its own"},
		{"network:\n\tmode: none", "2:1", "tab", "spaces"},
		{"env: {}\nnetwork:\n  mode: none\n   rate: 1/s\nllm: {}\n", "4:4", "not valid YAML", "indentation"},
		{"```yaml\nenv: {}\n```", "1:1", "Markdown", "backticks"},
		{"network:\n  mode:\u00a0none\n  rate: 1/s", "2:8", "not valid YAML", "no-break space"},
		{"network:\n  mode:\u00a0none", "2:3", "must be a mapping", "no-break space"},
		{"commands: {rules: {command: git, subcommand: stash push, decision: allow}}", "1:46", "several words", "the rest in args"},
		{"env: {deny: A\u200b}", "1:13", `\u200b`, "invisible"},
		{"- network", "1:1", "must be a mapping", "no dash"},
		{"network: {mode: [none]}", "1:17", "single value", "one value"},
		{"network:\n  allowed:\n    a.test\n    b.test", "3:5", "not a host", "one host for each"},
		{`network: {allowed: ["https://a.test/only/this"]}`, "1:21", "not a host", "paths"},
		{`network: {allowed: ["*"]}`, "1:21", "not a host", "open"},
		{`network: {allowed: ["a.test:99999"]}`, "1:21", "not a host", "65535"},
		{"network: {allowed: [{cidr: 10.0.0.0/8, ports: []}]}", "1:47", "empty list", "at least one"},
		{"network: {allowed: [{domain: a.test, cidr: 10.0.0.0/8}]}", "1:21", "either domain or cidr", "one of"},
		{"network: {blocked: [{domain: a.test, private: true}]}", "1:38", "no meaning", "remove"},
		{"commands: {rules: [{command: git push, decision: deny}]}", "1:30", "cannot be", "args"},
		{"commands: {rules: [{command: git, args: [--force], decision: deny}]}", "1:42", "cannot be", "flags"},
		{"commands: {rules: [{command: git, args: push origin, decision: deny}]}", "1:41", "several words", "list"},
		{"commands: {rules: [{command: git, flags: force, decision: deny}]}", "1:42", "cannot be", "dashes"},
		{"credentials: [{env: A, hosts: a.test, command: cat x | head}]", "1:48", "cannot be", "no shell"},
		{"credentials: [{env: A, hosts: a.test, file: /x, command: y}]", "1:49", "not both", "one"},
		{"llm: {dlp: {patterns: [{name: a, regex: '('}]}}", "1:41", "cannot be", "RE2"},
		{"limits: {timeout: 30}", "1:19", "cannot be", "unit"},
		{"limits: {memory: -1}", "1:18", "cannot be", "size"},
		{"limits: {memory: 9999999999T}", "1:18", "cannot be", "size"},
		{"limits:\n  memory: 1,5G", "2:11", "cannot be", "size"},
		{"limits: {cpu: NaN}", "1:15", "cannot be", "cores"},
		{"approvals: {timeout: 0}", "1:22", "cannot be", "above zero"},
		{"syscalls: {deny: [ptarce]}", "1:19", "cannot be", "system call"},
		{"version: 2", "1:10", "cannot be", "upgrade"},
		{"extends: [stirct]", "1:11", "unknown preset", `did you mean "strict"`},
		{"extends: [./missing.yaml]", "1:11", "no such file", "name a YAML file"},
		{"extends: ['']", "1:11", "cannot be", "give a value"},
		{"tests: [{read: a, write: a, expect: deny}]", "1:9", "exactly one", "one of"},
		{"tests: [{connect: a b c, expect: deny}]", "1:9", "cannot be run", "host:port"},
		{"\"\\e[2J\": 1", "1:1", `\x1b[2J`, "keys here"},
	} {
		_, err := policy.Parse([]byte(c.yaml))
		var got policy.Problems
		if !errors.As(err, &got) || len(got) != 1 || !strings.HasPrefix(got[0].Error(), "policy:"+c.place+": ") ||
			!strings.Contains(got[0].Cause, c.cause) || !strings.Contains(got[0].Fix, c.fix) {
			t.Errorf("%s\ngot %v\nwant %s, %s, %s", c.yaml, err, c.place, c.cause, c.fix)
		}
	}
}

func TestOrdinaryTypingMeansTheCleanForm(t *testing.T) {
	t.Setenv("HOME", "/home/someone")
	for clean, others := range map[string][]string{
		"": {"\ufeff", "# nothing\n", "---\n", "---\n---\n", "{}", "version: 1"},
		"network:\n  mode: none\n": {
			"\ufeffnetwork:\r\n  mode: none\r\n", "---\nNetwork: {Mode: NONE}\n...\n", "network: {mode: none}\n---\n", `{"network": {"mode": "none"}}`,
		},
		"network: {allowed: [{domain: a.test}]}": {
			"network: {allowed: a.test}", "network: {allowed: {domain: A.Test.}}", "network: {allowed: ['https://a.test/']}",
		},
		"network: {allowed: [{domain: xn--bcher-kva.test, ports: [8443]}]}": {"network: {allowed: 'https://Bücher.test:8443'}"},
		"network: {allowed: [{cidr: 10.0.0.1/32}]}":                         {"network: {allowed: [10.0.0.1]}", "network: {allowed: [{domain: 0xa.1}]}", "network: {allowed: {cidr: '::ffff:10.0.0.1/128'}}"},
		"network: {allowed: [{cidr: '::1/128', ports: 80}]}":                {"network: {allowed: '[::1]:80'}"},
		"network: {rate: 600/m, dns: {servers: ['10.0.0.2:53']}}":           {"network: {rate: 600 / min, dns: {servers: 10.0.0.2}}"},
		"filesystem: {rules: [{pattern: a, permissions: [read, write]}]}": {
			"filesystem: {rules: {pattern: a, permissions: [Write, READ]}}", "filesystem: {rules: {pattern: a, permissions: 'read, write'}}",
		},
		"filesystem: {guards: {secrets: {enabled: false}}}":           {"filesystem: {guards: {secrets: false}}", "filesystem: {guards: {secrets: Off}}"},
		"filesystem: {mounts: [{path: /home/someone/d, access: ro}]}": {"filesystem: {mounts: ~/d/}", "filesystem: {mounts: $HOME/d}"},
		"filesystem: {soft_delete: {keep: 168h}}":                     {"filesystem: {soft-delete: {keep: 7d}}", "filesystem: {soft_delete: {keep: 1 week}}", "filesystem: {soft_delete: {keep: 6d24h}}"},
		"limits: {memory: 512MiB}":                                    {"limits: {memory: 512m}", "limits: {memory: 512 MB}", "limits: {memory: 0.5Gi}", "limits: {memory: 536870912}"},
		"limits: {pids: 1000}":                                        {"limits: {pids: '1000'}", "limits: {pids: 1_000}", "limits: {pids: 01000}"},
		"env: {set: {A: '010', B: 'no', C: '1.10'}}":                  {"env: {set: {A: 010, B: no, C: 1.10}}"},
		"env: {pass: [A], deny: [A]}":                                 {"env: {pass: &names [A], deny: *names}"},
		"credentials: [{env: A, hosts: [a.test], command: [pass, a b]}]": {
			`credentials: {env: A, hosts: A.test, command: 'pass "a b"'}`, `credentials: {env: A, hosts: a.test, command: pass a\ b}`,
		},
	} {
		for _, other := range others {
			if got, want := meaning(parsed(t, other)), meaning(parsed(t, clean)); got != want {
				t.Errorf("%q means\n%s\nand %q\n%s", other, got, clean, want)
			}
		}
	}
}

func TestSizeAndRuleLimits(t *testing.T) {
	hosts := func(n int) string { return "network: {allowed: [" + strings.Repeat("a.test,", n) + "]}" }
	if got := len(parsed(t, hosts(10_000)).Network.Allowed); got != 10_000 {
		t.Errorf("%d entries", got)
	}
	for yaml, want := range map[string]string{
		hosts(10_001):                                      "more than 10000 rules",
		"#" + strings.Repeat("x", 1<<20):                   "larger than 1 MiB",
		"env: {pass: [" + strings.Repeat("~,", 500) + "]}": "more mistakes",
		"approvals: {commands: [&a [" + strings.Repeat("x,", 2000) + "]" + strings.Repeat(",*a", 600) + "]}": "expands to more than",
	} {
		if _, err := policy.Parse([]byte(yaml)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %.200v, want %q", err, want)
		}
	}
}

// FuzzParse demands of any input a placed error that is safe to print, or a policy that prints as itself.
func FuzzParse(f *testing.F) {
	f.Add(reference(f))
	f.Add("extends: git-safe\nenv: {set: {A: !!binary /w==, B: \"\\t# x\"}}\nfilesystem: {rules: &r [*r]}")
	f.Add("approvals: {commands: [[a, ' b ', ''], c d], files: {path: ' x', permissions: read}}")
	f.Add("network:\n  allowed:\n  - *.a\n")
	f.Fuzz(func(t *testing.T, yaml string) {
		if strings.Contains(strings.ToLower(yaml), "extends") && strings.ContainsAny(yaml, `./\`) {
			t.Skip("it may name a file of this machine")
		}
		p, err := policy.Parse([]byte(yaml))
		var problems policy.Problems
		if errors.As(err, &problems) {
			for _, problem := range problems {
				if all := problem.Error() + problem.Fix; problem.Origin.File == "" || problem.Fix == "" || text.Safe(all) != all {
					t.Errorf("%#v", problem)
				}
			}
			return
		}
		testenv.Must(t, err)
		p.Warnings()
		if again := parsed(t, string(p.YAML())); meaning(again) != meaning(p) {
			t.Errorf("printed\n%s\nwhich reads as\n%s", p.YAML(), again.YAML())
		}
	})
}
