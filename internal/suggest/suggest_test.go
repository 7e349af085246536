package suggest

import (
	"fmt"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

const base = `
filesystem:
  workspace: ro
  rules: [{pattern: locked/, permissions: [read], ask: [delete], reason: it is locked}]
network:
  allowed: [known.test, {domain: api.test, methods: [GET]}]
  blocked: [bad.test]
commands:
  default: deny
  rules: [{command: git, args: [push], decision: deny, reason: shared}]
`

// suggested returns the suggestion, and the policy with it on top.
func suggested(t *testing.T, base string, events ...audit.Event) (string, *policy.Policy) {
	t.Helper()
	dir := testenv.Isolate(t)
	testenv.Write(t, dir, map[string]string{"belay.yaml": base})
	p, err := policy.Load(policy.Options{Workspace: dir})
	testenv.Must(t, err)
	s := New(p)
	for _, e := range events {
		s.Add(&e)
	}
	if p, err = policy.Load(policy.Options{Workspace: dir, Overrides: []byte(s.YAML())}); err != nil {
		t.Fatalf("%v\n%s", err, s.YAML())
	}
	return s.YAML(), p
}

func denied(kind audit.Kind, op, target string) audit.Event {
	e := audit.Event{Kind: kind, Op: op, Target: target, Decision: audit.Deny, Reason: "no", Hint: "belay allow it"}
	switch {
	case kind == audit.Exec:
		e.Args = strings.Split(target, " ")
	case kind == audit.Syscall:
		e.Hint = "add " + target + " to syscalls.allow"
	case op == audit.OpRequest:
		e.Method, e.Path = "POST", "/v1/*"
	}
	return e
}

func TestDenialsBecomeTheSmallestAddition(t *testing.T) {
	events := []audit.Event{
		denied(audit.DNS, "lookup", "b.test"), denied(audit.Net, "connect", "b.test:443"), denied(audit.Net, "connect", "b.test:443"),
		denied(audit.DNS, "lookup", "a.test"), denied(audit.Net, "connect", "known.test:443"), denied(audit.Net, "connect", "known.test:22"),
		denied(audit.Net, "connect", "gist.github.com:443"), denied(audit.Net, "connect", "10.0.0.5:5432"), denied(audit.Net, "connect", "127.0.0.1:6379"),
		denied(audit.Net, audit.OpRequest, "api.test:443"),
		denied(audit.File, "create", "out/a.txt"), denied(audit.File, "write", "out/a.txt"), denied(audit.File, "write", "locked/b"), denied(audit.File, "read", ".env"),
		denied(audit.Exec, "run", "/bin/ls -l"), denied(audit.Exec, "run", "python3.12 a.py"), denied(audit.Exec, "run", "git push -f origin"),
		denied(audit.Syscall, "call", "ptrace"), denied(audit.Syscall, audit.OpProbe, "io_uring_setup"),
		{Kind: audit.File, Op: "write", Target: "fine", Decision: audit.Allow},
	}
	got, after := suggested(t, base, events...)
	const want = `network:
  allowed:
    - {cidr: "10.0.0.5/32", ports: [5432]}  # RISKY: it is a bare address, which may be on your own network
    - a.test
    - {domain: b.test, ports: [443]}
    - {domain: gist.github.com, ports: [443]}  # RISKY: anyone can upload there, so data can leave through it
    - {domain: known.test, ports: [22]}  # RISKY: it is not a web port
    - {domain: api.test, ports: [443], methods: [POST], paths: ["/v1/\\*"]}  # RISKY: it can send data
  host_ports:
    - 6379  # RISKY: it is a service on your own machine
filesystem:
  rules:
    - {pattern: "/out/a.txt", permissions: [read, write, create]}
    - {pattern: "/locked/b", permissions: [read, write], ask: [delete]}  # RISKY: it overrides belay.yaml:4 (it is locked)
  guards:
    secrets:
      except:
        - "/.env"  # RISKY: it may hold a secret
commands:
  rules:
    - {command: ls, decision: allow}
    - {command: python3.12, decision: allow}  # RISKY: it runs any code that it is given
    - {command: git, args: [push, origin], decision: allow}  # RISKY: it overrides belay.yaml:10 (shared), with any flags
syscalls:
  allow:
    - ptrace  # RISKY: it opens more of the kernel
`
	if got != want {
		t.Errorf("got\n%s", got)
	}
	again := New(after)
	for _, e := range events {
		again.Add(&e)
	}
	if again.YAML() != "" {
		t.Errorf("with the addition, there is still\n%s", again.YAML())
	}
}

func TestSomeRefusalsGetNoSuggestion(t *testing.T) {
	private := denied(audit.Net, "connect", "known.test:443")
	private.Hint = "add private: true"
	for _, e := range []audit.Event{
		denied(audit.Net, "connect", "bad.test:443"), denied(audit.Net, "connect", "169.254.169.254:80"), denied(audit.Net, "connect", "*.test:443"), private,
		denied(audit.File, "write", "belay.yaml"), denied(audit.File, "write", "../up"), denied(audit.File, "write", "."), denied(audit.LLM, "request", "a.test:443"),
	} {
		if got, _ := suggested(t, base, e); !strings.HasPrefix(got, "# No suggestion for:\n# - ") || strings.Count(got, "\n") != 2 {
			t.Errorf("%s: got\n%s", e.Target, got)
		}
	}
}

func TestOpenSessionBecomesAnAllowlist(t *testing.T) {
	used := func(target string) audit.Event {
		return audit.Event{Kind: audit.Net, Op: "connect", Target: target, Decision: audit.Allow}
	}
	got, _ := suggested(t, "network: {mode: open, allowed: [known.test]}", used("known.test:443"), used("a.test:443"), used("a.test:80"))
	if got != "network:\n  mode: allowlist  # in place of open\n  allowed:\n    - a.test\n" {
		t.Errorf("got\n%s", got)
	}
}

func TestFloodIsCutShort(t *testing.T) {
	var events []audit.Event
	for i := range 3 * maxLines {
		events = append(events, denied(audit.DNS, "lookup", fmt.Sprint("h", i, ".test")), denied(audit.File, "write", fmt.Sprint("f", i)))
	}
	if got, _ := suggested(t, base, events...); strings.Count(got, "    - ") != 2*maxLines || !strings.Contains(got, "There is more") {
		t.Errorf("got\n%s", got)
	}
}

func FuzzSandboxTextStaysText(f *testing.F) {
	for _, name := range []string{"*", "**", "{decoy,b}", "[a-z]ecoy", "!x", "#x", "a\nnetwork: {mode: open}", `"}]`, "\x1b[2J", " a ", "a\u2028b", "\xff", `\`, "decoy\t", "decoy\u00a0", "null", "d?coy"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if strings.Contains(strings.ToLower(name), "decoy") && strings.Trim(strings.ToLower(name), "decoy./-_ ") == "" || strings.HasSuffix(name, "/decoy") || strings.HasPrefix(name, "decoy ") {
			return
		}
		got, p := suggested(t, base, denied(audit.File, "write", name), denied(audit.Exec, "run", name), denied(audit.Exec, "run", "git push "+name),
			denied(audit.DNS, "lookup", name), denied(audit.Syscall, "call", name))
		if p.Network.Mode != policy.ModeAllowlist || len(p.Filesystem.Rules) > 2 || strings.ContainsAny(got, "\x1b\r\u2028") ||
			p.File(policy.Entry{Path: "decoy"}, policy.Write).Effect == policy.Allow || p.Command(policy.Exec{Argv: []string{"decoy"}}).Effect == policy.Allow ||
			p.Connect(policy.Host{Name: "a.decoy"}, 443).Effect == policy.Allow && !strings.Contains(strings.ToLower(name), "a.decoy") {
			t.Fatalf("got\n%s", got)
		}
	})
}
