package policy_test

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/belay-sandbox/belay/internal/saved"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

const usersFile = "../home/.config/belay/policy.yaml"

// loadedWith loads a new workspace that holds files.
func loadedWith(t testing.TB, o policy.Options, files map[string]string) *policy.Policy {
	t.Helper()
	o.Workspace = testenv.Isolate(t)
	testenv.Write(t, o.Workspace, files)
	p, err := policy.Load(o)
	testenv.Must(t, err)
	return p
}

func same[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %#v\nwant %#v", got, want)
	}
}

func passes(t *testing.T, p *policy.Policy) {
	t.Helper()
	for _, test := range p.Tests {
		if d, err := p.Explain(test); err != nil || d.Effect != test.Expect {
			t.Errorf("%+v: got %+v, %v", test, d, err)
		}
	}
}

func TestLayersMergeInOrder(t *testing.T) {
	approvals := filepath.Join(t.TempDir(), "approvals.yaml")
	testenv.Must(t, saved.Add(approvals, saved.Approval{Host: "saved"}))
	p := loadedWith(t, policy.Options{
		Allow: []string{"flag"}, Publish: []uint16{3000}, Timeout: time.Minute, Presets: []string{"strict"},
		Overrides: []byte("network: {allowed: override}"), Saved: approvals,
	}, map[string]string{
		usersFile:     "network: {allowed: user}\nenv: {set: {A: user, B: user}}\nlimits: {pids: 1, cpu: 1}",
		"team/a.yaml": "extends: b.yaml\nnetwork: {allowed: a}\nfilesystem: {mounts: [data, {path: /m, access: rw}]}\nlimits: {pids: 2}",
		"team/b.yaml": "network: {allowed: b, publish: 3000}",
		"c.yaml":      "network: {allowed: c}\nlimits: {pids: 3}",
		"belay.yaml":  "extends: [./team/a.yaml, c.yaml]\nnetwork: {allowed: file, mode: open}\nenv: {set: {B: file}}\nfilesystem: {mounts: /m}\nlimits: {timeout: 1h}",
	})
	var hosts []string
	for _, r := range p.Network.Allowed {
		hosts = append(hosts, r.Domain)
	}
	same(t, hosts, []string{"saved", "override", "flag", "file", "c", "a", "b", "user"})
	same(t, p.Env.Set, map[string]string{"A": "user", "B": "file"})
	same(t, p.Limits, policy.Limits{Pids: 3, CPU: 1, Timeout: time.Minute})
	same(t, p.Network.Mode, policy.ModeAllowlist)
	same(t, p.Network.Publish, []uint16{3000})
	same(t, p.Filesystem.Mounts, []policy.Mount{
		{Path: "/m", Access: policy.AccessRO, Origin: policy.Origin{File: "belay.yaml", Line: 4, Column: 22}},
		{Path: p.Options().Workspace + "/team/data", Access: policy.AccessRO, Origin: policy.Origin{File: "team/a.yaml", Line: 3, Column: 23}},
	})
}

func TestPolicyFilesInUseCannotBeChanged(t *testing.T) {
	root := testenv.Isolate(t)
	testenv.Write(t, root, map[string]string{"belay.yaml": `
extends: link/team.yaml
filesystem: {rules: {pattern: "*", permissions: [read, write, create, delete]}}
tests:
  - {write: belay.yaml, expect: deny}
  - {write: real/team.yaml, expect: deny}
  - {delete: link, expect: deny}
  - {write: real/other.yaml, expect: allow}`, "real/team.yaml": ""})
	testenv.Must(t, os.Symlink("real", filepath.Join(root, "link")))
	p, err := policy.Load(policy.Options{Workspace: root})
	testenv.Must(t, err)
	passes(t, p)
	same(t, p.Files(), []string{filepath.Join(root, usersFile), root + "/belay.yaml", root + "/link", root + "/real/team.yaml"})
}

func TestFilesThatCannotBeLayers(t *testing.T) {
	chain := func(n int) func(string) error {
		return func(path string) error {
			files := map[string]string{"belay.yaml": "extends: ./1", fmt.Sprint(n): ""}
			for i := 1; i < n; i++ {
				files[fmt.Sprint(i)] = fmt.Sprintf("extends: [./%d, ./%[1]d, ./%[1]d, ./%[1]d]", i+1)
			}
			testenv.Write(t, filepath.Dir(path), files)
			return nil
		}
	}
	for want, create := range map[string]func(path string) error{
		"not a regular file": func(path string) error { return syscall.Mkfifo(path, 0o600) },
		"no such file":       func(path string) error { return os.Symlink("gone", path) },
		"too many levels":    func(path string) error { return os.Symlink("belay.yaml", path) },
		"circle":             func(path string) error { return os.WriteFile(path, []byte("extends: belay.yaml"), 0o600) },
		"more than 16 deep":  chain(17),
		"<nil>":              chain(16),
	} {
		root := testenv.Isolate(t)
		testenv.Must(t, create(filepath.Join(root, "belay.yaml")))
		if _, err := policy.Load(policy.Options{Workspace: root}); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAgentshShapeMeansWhatItSays(t *testing.T) {
	p := loadedWith(t, policy.Options{}, map[string]string{"belay.yaml": `
network:
  mode: "allowlist"
  allowed: [{domain: "*.code.example"}, {domain: "packages.example"}, {cidr: "10.0.0.0/8"}]
  blocked: [{domain: "*.bad.example"}, {cidr: "0.0.0.0/0"}]
filesystem:
  rules:
    - {pattern: "**/*.py", permissions: [read]}
    - {pattern: "**/*.log", permissions: [read, write, create]}
    - {pattern: "**/secrets/*", permissions: []}
    - {pattern: "**/*", permissions: [read]}
  soft_delete: {enabled: true, trash_path: "/workspace/.trash"}
tests:
  - {connect: api.code.example, expect: allow}
  - {connect: "packages.example:80", expect: allow}
  - {connect: "10.1.2.3:5432", expect: allow}
  - {connect: a.bad.example, expect: deny}
  - {connect: 8.8.8.8, expect: deny}
  - {read: a/b.py, expect: allow}
  - {write: b.py, expect: deny}
  - {create: logs/, expect: allow}
  - {create: logs/a.log, expect: allow}
  - {write: a.log, expect: allow}
  - {delete: a.log, expect: deny}
  - {read: a/secrets/token, expect: deny}
  - {read: secrets/deep/token, expect: deny}
  - {read: secrets/a.py, expect: allow}
  - {read: README, expect: allow}
  - {create: notes.txt, expect: deny}`})
	passes(t, p)
	same(t, p.Filesystem.SoftDelete.TrashPath, p.Options().Workspace+"/.trash")
	same(t, p.Warnings(), nil)
}

func TestExplainKnowsHostPaths(t *testing.T) {
	passes(t, loadedWith(t, policy.Options{}, map[string]string{"belay.yaml": `
filesystem: {mount_at: /src, mounts: [~/data, {path: ~/data/out, access: rw}]}
tests:
  - {read: /src/.env, expect: deny}
  - {write: /src/a, expect: allow}
  - {read: ~/data/a, expect: allow}
  - {write: ~/data/a, expect: deny}
  - {write: ~/data/out/a, expect: allow}
  - {read: ~/database, expect: deny}
  - {read: ../beside, expect: deny}
  - {read: /usr/bin/env, expect: allow}
  - {write: /etc/hosts, expect: deny}`}))
}

func TestWarnings(t *testing.T) {
	for want, files := range map[string]map[string]string{
		"this file is not read":                    {"belay.yml": ""},
		"holds no workspace":                       {"belay.yaml": "filesystem: {rules: {pattern: /workspace/a, permissions: []}}"},
		"belay.yaml:1 blocks":                      {"belay.yaml": "network: {allowed: a.x.test, blocked: '*.x.test'}"},
		"llm.dlp scans nothing, because llm.hosts": {"belay.yaml": "llm: {dlp: {mode: block}}"},
		"llm.max_tokens counts nothing":            {"belay.yaml": "{extends: strict, llm: {max_tokens: 5}}"},
		"mode is off":                              {"belay.yaml": "llm: {hosts: a.test, dlp: {detect: ssn}}"},
		"off by default":                           {"belay.yaml": "llm: {hosts: a.test, dlp: {patterns: {name: a, regex: a}}}"},
		"gate is off":                              {"belay.yaml": "commands: {gate: off, default: deny}"},
		"at belay.yaml:1 comes first": {
			"belay.yaml": "commands: {rules: {command: git, decision: ask}}",
			usersFile:    "extends: git-safe\ncommands: {rules: {command: git, args: gc, decision: deny}}",
		},
	} {
		if got := loadedWith(t, policy.Options{}, files).Warnings(); len(got) != 1 || !strings.Contains(got[0].Cause, want) {
			t.Errorf("got %v, want %q", got, want)
		}
	}
}

func TestEnvironPassesOnlyWhatIsNamed(t *testing.T) {
	host := []string{"PATH=/bin", "PATH=/second", "LC_ALL=C", "TZ=UTC", "AWS_SECRET=s", "SSH_AUTH_SOCK=/s", "N_A=1", "N_TOKEN=t", "N_KEY=k", "junk"}
	same(t, parsed(t, "").Environ(host), []string{"LC_ALL=C", "PATH=/bin", "TZ=UTC"})
	p := parsed(t, `{env: {pass: "N_*", deny: ["*_TOKEN", TZ], set: {LC_ALL: x, E: ""}}, credentials: {env: N_KEY, hosts: a.test}}`)
	same(t, p.Environ(host), []string{"E=", "LC_ALL=x", "N_A=1", "PATH=/bin"})
}

func TestLiveKeepsWhatNeedsARestart(t *testing.T) {
	old := parsed(t, "filesystem: {mounts: /a}\nlimits: {pids: 5}")
	_, restart, err := old.Live(parsed(t, "\n\nfilesystem: {mounts: /a, workspace: ro, guards: {secrets: no}}\nlimits: {pids: 5}"))
	testenv.Must(t, err)
	same(t, restart, nil)
	live, restart, err := old.Live(parsed(t, "filesystem: {mounts: /a, workspace: none}\nnetwork: {allowed: a.test}"))
	testenv.Must(t, err)
	same(t, restart, []string{"filesystem.workspace", "limits.pids"})
	same(t, meaning(live), meaning(parsed(t, "filesystem: {mounts: /a}\nlimits: {pids: 5}\nnetwork: {allowed: a.test}")))
}

func TestSavedApprovalsAnswerQuestionsAndLiftNothing(t *testing.T) {
	file := filepath.Join(t.TempDir(), "approvals.yaml")
	all := []saved.Approval{
		{Host: "a.test:443"}, {Host: "blocked.test"}, {Host: "[2001:db8::1]:22"},
		{Argv: []string{"npm", "publish"}}, {Argv: []string{"rm", "x"}}, {Argv: []string{"sh", "", "null", "\xff", "\"]\n# \u2028"}},
		{Path: "*.mod", Perm: policy.Write}, {Path: "go.sum", Perm: policy.Write}, {Path: ".env", Perm: policy.Read},
	}
	var wg sync.WaitGroup
	for _, a := range slices.Concat(all, all) {
		wg.Go(func() { same(t, saved.Add(file, a), nil) })
	}
	wg.Wait()
	got, err := saved.List(file)
	testenv.Must(t, err)
	byText := func(a, b saved.Approval) int { return strings.Compare(a.String(), b.String()) }
	same(t, slices.SortedFunc(slices.Values(got), byText), slices.SortedFunc(slices.Values(all), byText))

	passes(t, loadedWith(t, policy.Options{Saved: file}, map[string]string{"belay.yaml": `
filesystem: {rules: {pattern: "*", ask: [read, write]}}
network: {blocked: blocked.test}
commands: {default: ask, rules: {command: rm, decision: deny}}
tests:
  - {connect: a.test, expect: allow}
  - {connect: "a.test:80", expect: deny}
  - {connect: blocked.test, expect: deny}
  - {run: npm publish, expect: allow}
  - {run: npm publish --tag x, expect: ask}
  - {run: rm x, expect: deny}
  - {write: go.sum, expect: allow}
  - {write: go.mod, expect: ask}
  - {read: .env, expect: deny}`}))

	for _, want := range []bool{true, false} {
		found, err := saved.Remove(file, saved.Approval{Host: "https://A.test:443/"})
		testenv.Must(t, err)
		same(t, found, want)
	}
	for _, bad := range []saved.Approval{{}, {Host: "a b"}, {Argv: []string{strings.Repeat("x", 1<<20)}}} {
		if saved.Add(file, bad) == nil {
			t.Errorf("saved %.40v", bad)
		}
	}
	got, err = saved.List(file)
	testenv.Must(t, err)
	same(t, len(got), len(all)-1)
}

func BenchmarkLoad(b *testing.B) {
	example, err := os.ReadFile(filepath.Join(testenv.Repo(b), "examples/web-app.yaml"))
	testenv.Must(b, err)
	for name, files := range map[string]map[string]string{"no-file": {}, "web-app": {"belay.yaml": string(example)}} {
		b.Run(name, func(b *testing.B) {
			o := loadedWith(b, policy.Options{Command: []string{"claude"}}, files).Options()
			for b.Loop() {
				p, _ := policy.Load(o)
				p.Grants()
			}
		})
	}
}
