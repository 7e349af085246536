package policy_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

// grantsOver lists the keys of a file's grants over the user's own policy, with "!" after a dangerous one.
func grantsOver(t *testing.T, user, file string) string {
	t.Helper()
	var keys []string
	for _, g := range loadedWith(t, policy.Options{}, map[string]string{usersFile: user, "belay.yaml": file, "more.yaml": "env: {pass: A}"}).Grants() {
		if keys = append(keys, g.Key); g.Danger != "" {
			keys[len(keys)-1] += "!"
		}
	}
	return strings.Join(keys, " ")
}

func TestTighteningNeedsNoTrust(t *testing.T) {
	for _, c := range [][2]string{
		{"", ""},
		{"", "extends: [strict, read-only, git-safe]"},
		{"", "filesystem: {workspace: ro, mount_at: /workspace, rules: {pattern: src/, permissions: [read, write]}}"},
		{"", "{network: {mode: none, blocked: a.test, rate: 1/s}, env: {deny: TZ}, limits: {memory: 1g, pids: 100}, syscalls: {deny: mount, action: kill}}"},
		{"", "commands: {default: deny, rules: {command: go, decision: allow}}"},
		{"", "llm: {dlp: {mode: block, detect: email}, max_tokens: 5}"},
		{"filesystem: {rules: {pattern: /a/b, permissions: []}}", "filesystem: {rules: {pattern: /a/c/*.go, permissions: read}}"},
		{"extends: git-safe", "commands: {rules: {command: npm, decision: ask}}"},
		{"extends: git-safe", "extends: git-safe"},
		{"network: {dns: {left_to_proxy: true}}", "network: {dns: {left_to_proxy: false}}"},
		{"network: {allowed: '*.a.test'}", "network: {allowed: {domain: b.a.test, methods: GET}}"},
		{"network: {mode: open}", "network: {mode: allowlist, allowed: a.test}"},
		{"filesystem: {mounts: {path: /m, access: rw}, home: 'shared:a'}", "filesystem: {mounts: /m, home: workspace}"},
		{"env: {pass: A, set: {B: c}}", "env: {pass: A, set: {B: c}}"},
	} {
		if got := grantsOver(t, c[0], c[1]); got != "" {
			t.Errorf("%s over %q: %s", c[1], c[0], got)
		}
	}
}

func TestWhateverLoosensIsAGrant(t *testing.T) {
	for _, c := range [][3]string{
		{"", "network: {allowed: [a.test, {domain: b.test, private: true}, 10.0.0.0/8, github.com]}", "network.allowed network.allowed! network.allowed! network.allowed!"},
		{"", "network: {mode: open, host_ports: 1, publish: 2, login_ports: 3}", "network.mode! network.host_ports! network.publish network.login_ports"},
		{"", "network: {dns: {hosts: {a.test: 10.0.0.1}}, upstream_proxy: p.test, ca_file: c}", "network.dns.hosts! network.upstream_proxy! network.ca_file!"},
		{"", "filesystem: {mounts: [/data, '~', ~/.ssh/k, /run, {path: /out, access: rw}]}", "filesystem.mounts" + strings.Repeat(" filesystem.mounts!", 4)},
		{"", "filesystem: {guards: {secrets: {except: .env}, host_executed: false}}", "filesystem.guards.secrets.except! filesystem.guards.host_executed.enabled!"},
		{"", "filesystem: {soft_delete: {enabled: no, trash_path: /t, keep: 1s, max_size: 1, exclude: '*'}}", "filesystem.soft_delete.enabled! filesystem.soft_delete.trash_path! filesystem.soft_delete.keep filesystem.soft_delete.max_size filesystem.soft_delete.exclude"},
		{"", "filesystem: {mount_at: /usr/bin, unprotected: a, home: 'shared:a', devices: /dev/kvm}", "filesystem.mount_at filesystem.unprotected! filesystem.home! filesystem.devices!"},
		{"", "{env: {pass: [CI, '*'], set: {A: b}}, credentials: {env: A, hosts: a.test, command: x}}", "env.pass env.pass! env.set credentials!"},
		{"", "{commands: {gate: shell}, approvals: {commands: x}, limits: {pids: 9000}, syscalls: {allow: ptrace, nested_sandboxes: true}, audit: {path: /l}}", "commands.gate approvals.commands limits.pids syscalls.allow! syscalls.nested_sandboxes! audit.path!"},
		{"", "network: {dns: {left_to_proxy: true}}", "network.dns.left_to_proxy!"},
		{"", "extends: more.yaml", "env.pass"},
		{"limits: {memory: 1g, cpu: 1}", "limits: {memory: 0, cpu: 2}", "limits.memory limits.cpu"},
		{"network: {rate: 1/s}", "network: {rate: 3600/h}", "network.rate"},
		{"llm: {dlp: {mode: block}}", "llm: {dlp: {mode: redact, detect: ssn}}", "llm.dlp.mode llm.dlp.detect"},
		{"{extends: read-only, approvals: {second_factor: totp}}", "{filesystem: {read_only: false}, approvals: {second_factor: none}}", "filesystem.read_only approvals.second_factor"},
		{"filesystem: {workspace: ro}", "filesystem: {rules: {pattern: a, ask: write}}", "filesystem.rules"},
		{"filesystem: {rules: {pattern: '*.secret', permissions: []}}", "filesystem: {rules: {pattern: docs/, permissions: read}}", "filesystem.rules"},
		{"filesystem: {rules: {pattern: a, hidden: true}}", "filesystem: {rules: {pattern: a, permissions: []}}", "filesystem.rules"},
		{"extends: git-safe", "commands: {rules: {command: git, decision: ask}}", "commands.rules"},
		{"network: {allowed: ['*.a.test', {domain: '*.b.a.test', methods: GET}]}", "network: {allowed: c.b.a.test}", "network.allowed"},
		{"network: {allowed: a.test}", "network: {allowed: 'a.test:22'}", "network.allowed"},
		{"network: {allowed: {domain: a.test, methods: GET}}", "network: {allowed: {domain: a.test, methods: POST}}", "network.allowed"},
	} {
		if got := grantsOver(t, c[0], c[1]); got != c[2] {
			t.Errorf("%s over %q:\ngot  %s\nwant %s", c[1], c[0], got, c[2])
		}
	}
}

func TestExtendsCannotLiftALayerOverTheUsersRules(t *testing.T) {
	p := loadedWith(t, policy.Options{}, map[string]string{
		"../home/team.yaml": "filesystem: {rules: {pattern: docs/, permissions: read}}",
		usersFile:           "extends: ~/team.yaml\nfilesystem: {rules: {pattern: docs/pay, permissions: []}}",
		"belay.yaml":        "extends: ~/team.yaml",
	})
	if got := p.Grants(); len(got) != 1 || got[0].Value != "{pattern: docs/, permissions: [read]}" {
		t.Errorf("%+v", got)
	}
}

func TestAGrantNamesWhereASymlinkLeads(t *testing.T) {
	o := loadedWith(t, policy.Options{}, map[string]string{"belay.yaml": "filesystem: {mounts: data}"}).Options()
	testenv.Must(t, os.Symlink("../home/.ssh", filepath.Join(o.Workspace, "data")))
	p, err := policy.Load(o)
	testenv.Must(t, err)
	if got := p.Grants(); len(got) != 1 || !strings.HasSuffix(got[0].Value, "/home/.ssh") || got[0].Danger == "" {
		t.Errorf("%+v", got)
	}
	o.File = filepath.Join(o.Workspace, "belay.yaml")
	p, err = policy.Load(o)
	testenv.Must(t, err)
	same(t, p.Grants(), nil)
}

// TestNoGrantMeansNoLaxerDecision compares the analysis with the decisions themselves, on random pairs.
func TestNoGrantMeansNoLaxerDecision(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	one := func(choices string) string {
		all := strings.Split(choices, "|")
		return all[r.IntN(len(all))]
	}
	rules := func(rule func() string) string {
		all := make([]string, r.IntN(4))
		for i := range all {
			all[i] = rule()
		}
		return strings.Join(all, ", ")
	}
	sections := []func() string{
		func() string {
			return fmt.Sprintf("filesystem: {%s rules: [%s]}", one("|workspace: ro,|workspace: rw,"), rules(func() string {
				return fmt.Sprintf("{pattern: %q, %s}", one("a|/a|a/|/b|a/b|./b/a|*.x|a/*.x|**/b|{a,b}/a|/a*|*"),
					one("permissions: []|hidden: true|permissions: read|ask: write|permissions: [read, write, create]"))
			}))
		},
		func() string {
			return fmt.Sprintf("network: {%s allowed: [%s]}", one("||mode: open,|mode: ask,"), rules(func() string {
				return fmt.Sprintf("{domain: %q%s}", one("a.t|*.a.t|b.a.t|*.b.a.t|c.b.a.t"), one("||, methods: GET|, methods: POST|, ports: 22|, ports: 443"))
			}))
		},
		func() string {
			return fmt.Sprintf("commands: {%s rules: [%s]}", one("|default: ask,|default: deny,"), rules(func() string {
				return fmt.Sprintf("{command: %s%s, decision: %s}", one("a|b|'*'|[a, b]"), one("|, args: x|, flags: -f|, subcommand: x"), one("allow|ask|deny"))
			}))
		},
	}
	var questions []policy.Test
	for _, path := range strings.Fields("a a/ b b/ a/a a/b a/b/c b/a b/b c.x a/c.x b/c.x c/a c/b ab") {
		questions = append(questions, policy.Test{Read: path}, policy.Test{Write: path}, policy.Test{Create: strings.TrimSuffix(path, "/")})
	}
	for _, host := range strings.Fields("a.t z.a.t b.a.t c.b.a.t z.b.a.t") {
		questions = append(questions, policy.Test{Connect: "GET " + host}, policy.Test{Connect: "POST " + host},
			policy.Test{Connect: "POST " + host + ":22"}, policy.Test{Connect: "POST " + host + ":80"})
	}
	for _, line := range []string{"a", "b", "c", "a x", "b x", "a -f", "b x -f", "a -f x", "a y x"} {
		questions = append(questions, policy.Test{Run: line})
	}
	rank := map[policy.Effect]int{policy.Ask: 1, policy.Allow: 2}
	root, compared, pairs := testenv.Isolate(t), 0, 600
	if os.Getenv("BELAY_TEST_LONG") != "" {
		pairs = 15_000
	}
	for i := range pairs {
		user, file := sections[i%3](), sections[i%3]()
		testenv.Write(t, root, map[string]string{usersFile: user, "belay.yaml": file})
		with, err := policy.Load(policy.Options{Workspace: root})
		testenv.Must(t, err)
		if with.Grants() != nil {
			continue
		}
		without := parsed(t, user)
		compared++
		for _, q := range questions {
			got, _ := with.Explain(q)
			if want, _ := without.Explain(q); rank[got.Effect] > rank[want.Effect] {
				t.Fatalf("%s\nover %s\nhas no grant, yet %+v goes from %s to %s", file, user, q, want.Effect, got.Effect)
			}
		}
	}
	if compared < pairs/6 {
		t.Errorf("only %d pairs had no grant", compared)
	}
}
