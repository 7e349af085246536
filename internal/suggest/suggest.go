// Package suggest turns what a session was refused into an addition to its policy. The sandbox chose the names in
// those events, so they are not trusted: none becomes a wildcard, and a line that gives much is flagged.
package suggest

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/draft"
	"github.com/belay-sandbox/belay/policy"
)

// maxLines bounds hosts, files and other lines, each. A sandbox can be refused any number of different things.
const maxLines = 200

// A Suggester takes a session's events. What the policy allows by now needs no suggestion.
type Suggester struct {
	policy  *policy.Policy
	hosts   map[policy.Host][]uint16
	files   map[string]*fileNeed // by pattern
	lines   []line
	left    []string // refusals with no suggestion
	wasOpen bool
	more    bool
}

type fileNeed struct {
	allow, ask policy.Perm
	risk       string
}

type line struct {
	key  string
	item draft.YAML
	risk string
}

// New returns a Suggester of additions to p.
func New(p *policy.Policy) *Suggester {
	return &Suggester{policy: p, hosts: map[policy.Host][]uint16{}, files: map[string]*fileNeed{}}
}

// Add takes one event.
func (s *Suggester) Add(e *audit.Event) {
	handled := false
	switch refused := e.Refusal(); {
	case e.Kind == audit.Net && e.Op == "connect", refused && e.Kind == audit.DNS:
		handled = s.host(e)
	case !refused:
	case e.Kind == audit.Net && e.Op == audit.OpRequest:
		handled = s.request(e)
	case e.Kind == audit.File && e.Op == audit.OpRename:
		handled = s.file(e, e.Target, policy.Delete)
		handled = s.file(e, e.To, policy.Create) || handled
	case e.Kind == audit.File:
		perm, err := policy.ParsePerm(e.Op)
		handled = err == nil && s.file(e, e.Target, perm)
	case e.Kind == audit.Exec && len(e.Args) > 0:
		handled = s.command(e.Args)
	case e.Kind == audit.Syscall && e.Hint == "add "+e.Target+" to syscalls.allow":
		if handled = true; !slices.Contains(s.policy.Syscalls.Allow, e.Target) {
			s.lines = bounded(s, s.lines, line{"syscalls.allow", draft.Text(e.Target), "it opens more of the kernel"})
		}
	}
	if e.Refusal() && !handled {
		s.left = bounded(s, s.left, strings.TrimSuffix(e.What()+": "+e.Reason+"; "+e.Hint, "; "))
	}
}

func bounded[T comparable](s *Suggester, list []T, item T) []T {
	if slices.Contains(list, item) || s.full(len(list)) {
		return list
	}
	return append(list, item)
}

func (s *Suggester) full(n int) bool {
	s.more = s.more || n >= maxLines
	return n >= maxLines
}

// target reads host:port, or a name that was looked up, whose port is then 0.
func target(e *audit.Event) (policy.Host, uint16, error) {
	name, digits, err := net.SplitHostPort(e.Target)
	if err != nil {
		name = e.Target
	}
	port, _ := strconv.ParseUint(digits, 10, 16)
	host, err := policy.ParseHost(name)
	return host, uint16(port), err
}

// byMode reports whether no entry had a say in a decision.
func byMode(d policy.Decision) bool { return d.Rule == "network.mode" || d.Rule == "network.allowed" }

func (s *Suggester) host(e *audit.Event) bool {
	host, port, err := target(e)
	if err != nil {
		return false
	}
	d := s.policy.Connect(host, port)
	if port == 0 {
		d = s.policy.Lookup(host)
	}
	switch {
	case !byMode(d):
		return d.Effect == policy.Allow && strings.HasPrefix(e.Hint, "belay allow ") // else it was refused for more than its name
	case host.Addr.IsLoopback() || host.Name == "localhost":
		if port != 0 && !slices.Contains(s.policy.Network.HostPorts, port) {
			s.lines = bounded(s, s.lines, line{"network.host_ports", draft.YAML(strconv.Itoa(int(port))), "it is a service on your own machine"})
		}
		return port != 0
	case e.Refusal() && d.Effect == policy.Allow, d.Effect == policy.Deny && !strings.HasPrefix(d.Hint, "belay allow "):
		return false // such as a metadata address, or a network that is off
	}
	s.wasOpen = s.wasOpen || d.Effect == policy.Allow
	if ports, known := s.hosts[host]; known || !s.full(len(s.hosts)) {
		if s.hosts[host] = ports; port != 0 {
			s.hosts[host] = bounded(s, ports, port)
		}
	}
	return true
}

func (s *Suggester) request(e *audit.Event) bool {
	host, port, err := target(e)
	if err != nil || host.IsAddr() {
		return false
	}
	d := s.policy.Request(host, port, e.Method, e.Path)
	if !strings.Contains(d.Hint, "methods or paths") || strings.Contains(e.Path, "%") { // an escape could hide a wildcard
		return d.Effect == policy.Allow
	}
	risk := ""
	if e.Method != "GET" && e.Method != "HEAD" {
		risk = "it can send data"
	}
	entry := draft.Host(host.Name, []uint16{port}, "methods", draft.List([]string{e.Method}), "paths", draft.List([]string{draft.Literal(policy.CleanPath(e.Path))}))
	if !slices.ContainsFunc(s.policy.Network.Allowed, func(r policy.HostRule) bool { return r.Domain == host.Name }) {
		return false // a more specific entry would take the place of the wildcard's
	}
	s.lines = bounded(s, s.lines, line{"network.allowed", entry, risk})
	return true
}

func (s *Suggester) file(e *audit.Event, name string, perm policy.Perm) bool {
	entry, pattern := policy.Entry{Path: name}, "/"+draft.Literal(name)
	if name == "." || path.Clean("/"+name) != "/"+name || name == "" || isPadded(name) {
		return false
	}
	d := s.policy.File(entry, perm)
	if guard, ok := strings.CutPrefix(d.Rule, "guards."); ok && d.Effect != policy.Allow {
		risk := "the host would run this, outside the sandbox"
		if guard == "secrets" {
			risk = "it may hold a secret"
		}
		s.lines = bounded(s, s.lines, line{"filesystem." + d.Rule + ".except", draft.Text(pattern), risk})
		return true
	}
	isDefault := d.Rule == "filesystem.workspace" && s.policy.Filesystem.Workspace == policy.AccessRO
	if d.Effect == policy.Allow {
		return e.Op != audit.OpRename && !strings.HasPrefix(e.Rule, "guards.") // those judge more than the name
	} else if !isDefault && !strings.Contains(d.Rule, ":") { // no rule can lift it
		return false
	}
	need := s.files[pattern]
	if need == nil {
		need = &fileNeed{}
		for other := policy.Read; other <= policy.Delete; other <<= 1 {
			switch s.policy.File(entry, other).Effect {
			case policy.Allow:
				need.allow |= other
			case policy.Ask:
				need.ask |= other
			}
		}
		if !s.full(len(s.files)) {
			s.files[pattern] = need
		}
	}
	if need.allow, need.ask = need.allow|perm, need.ask&^perm; !isDefault {
		need.risk = overrides(d)
	}
	return true
}

// isPadded reports whether a policy would read s as another name.
func isPadded(s string) bool { return strings.TrimSpace(s) != s }

func overrides(d policy.Decision) string {
	return fmt.Sprintf("it overrides %s (%s)", d.Rule, d.Reason)
}

func (s *Suggester) command(argv []string) bool {
	d := s.policy.Command(policy.Exec{Argv: argv})
	name := draft.Literal(path.Base(argv[0]))
	var args []string
	risk := ""
	switch {
	case d.Effect == policy.Allow:
		return true
	case isPadded(name) || d.Rule != "commands.default" && slices.ContainsFunc(argv, isPadded):
		return false
	case d.Rule != "commands.default":
		for _, arg := range argv[1:] {
			if arg != "" && arg[0] != '-' {
				args = append(args, draft.Literal(arg))
			}
		}
		risk = overrides(d) + ", with any flags"
	case slices.Contains(strings.Fields("sh bash dash zsh env xargs sudo python node perl ruby"), strings.TrimRight(name, "0123456789.")):
		risk = "it runs any code that it is given"
	}
	s.lines = bounded(s, s.lines, line{"commands.rules", draft.Map("command", draft.Text(name), "args", draft.List(args), "decision", "allow"), risk})
	return true
}

// YAML returns the addition, which is a policy in itself, or "" if there is nothing to say.
func (s *Suggester) YAML() string {
	var out draft.Draft
	if s.wasOpen {
		_ = out.Set("network.mode", "allowlist", "in place of open")
	}
	var lines []line
	for _, host := range slices.SortedFunc(maps.Keys(s.hosts), func(a, b policy.Host) int { return cmp.Compare(a.String(), b.String()) }) {
		lines = append(lines, hostLine(host, slices.Sorted(slices.Values(s.hosts[host]))))
	}
	// A pattern covers what is beneath it, so the deeper ones go first.
	for _, pattern := range slices.Backward(slices.Sorted(maps.Keys(s.files))) {
		need := s.files[pattern]
		lines = append(lines, line{"filesystem.rules", draft.FileRule(pattern, need.allow, need.ask), need.risk})
	}
	left := slices.Clone(s.left)
	for _, l := range append(lines, s.lines...) {
		alone, err := new(draft.Draft).Add(l.key, l.item, "")
		if err != nil {
			left = append(left, fmt.Sprintf("%s cannot have %s", l.key, l.item))
			continue
		}
		if len(alone.Uploads()) > 0 {
			l.risk = "anyone can upload there, so data can leave through it"
		}
		if l.risk != "" {
			l.risk = "RISKY: " + l.risk
		}
		_, _ = out.Add(l.key, l.item, l.risk)
	}
	text := out.String()
	if len(left) > 0 {
		text += draft.Comment("No suggestion for:")
	}
	for _, what := range left {
		text += draft.Comment("- " + what)
	}
	if s.more {
		text += draft.Comment(fmt.Sprintf("There is more than the %d lines of a kind that are shown; see belay log --denied.", maxLines))
	}
	return text
}

func hostLine(host policy.Host, ports []uint16) line {
	name, risk := host.Name, ""
	switch {
	case host.IsAddr():
		name, risk = netip.PrefixFrom(host.Addr, host.Addr.BitLen()).String(), "it is a bare address, which may be on your own network"
	case slices.ContainsFunc(ports, func(port uint16) bool { return port != 80 && port != 443 }):
		risk = "it is not a web port"
	case strings.Contains(name, "xn--") || len(name) > 60:
		risk = "the name may imitate another, or carry data"
	case slices.Equal(ports, []uint16{80, 443}):
		ports = nil
	}
	return line{"network.allowed", draft.Host(name, ports), risk}
}
