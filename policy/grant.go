package policy

import (
	"cmp"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/hostexec"
)

// A Grant is one thing that a workspace's belay.yaml permits beyond the same policy without it.
// Key and Value identify it, and are safe to print.
type Grant struct {
	Key    string // such as "network.allowed"
	Value  string // as YAML, without a reason, and with the target of a path that is a symlink
	Danger string // why it deserves a second look, or ""
	Origin Origin
}

// Grants returns what needs the user's trust before anything runs under p: nothing if Options.File was given,
// or if belay.yaml only tightens. Where it cannot tell whether a value loosens, it lists it.
func (p *Policy) Grants() []Grant {
	if p.without == nil {
		return nil
	}
	var grants []Grant
	base := p.without()
	for _, l := range leaves() {
		if l.tag.Get("trust") != "free" && !reflect.DeepEqual(l.of(&p.Settings).Interface(), l.of(&base).Interface()) {
			for _, line := range p.widening(&base, l) {
				grants = append(grants, p.grant(l, line))
			}
		}
	}
	return unique(grants, func(g Grant) string { return g.Key + " " + g.Value })
}

// widening returns the values of one key that permit more than base.
func (p *Policy) widening(base *Settings, l leaf) (lines []line) {
	add := func(value any, at Origin) {
		lines = append(lines, line{flow(reflect.ValueOf(value)), reflect.ValueOf(value), at})
	}
	known := map[string]bool{}
	switch l.path {
	case "filesystem.rules":
		for _, r := range p.Filesystem.Rules {
			if !known[r.Pattern] && fileRuleWidens(base, known, r) {
				add(r, r.Origin)
			}
			known[r.Pattern] = true
		}
	case "commands.rules":
		for i, r := range p.Commands.Rules {
			if r.Decision != Deny && commandRuleWidens(base, p.Commands.Rules[:i], r) {
				add(r, r.Origin)
			}
		}
	case "llm.dlp.detect": // naming some detectors turns the others off
		if dlp := p.LLM.DLP; base.LLM.DLP.Mode != DLPOff && !subset(base.LLM.DLP.Detect, dlp.Detect) {
			add(dlp.Detect, p.origins[setting{l.path, dlp.Detect[0]}])
		}
	default:
		for _, old := range l.lines(base, nil) {
			known[old.text] = true
		}
		lines = slices.DeleteFunc(l.lines(&p.Settings, p.origins), func(line line) bool { return known[line.text] || !p.widens(base, l, line.value) })
	}
	return lines
}

// widens judges a value that base does not have.
func (p *Policy) widens(base *Settings, l leaf, v reflect.Value) bool {
	switch x := v.Interface().(type) {
	case HostRule:
		return hostRuleWidens(base, x)
	case Mount:
		order := []Access{AccessTmpfs, AccessRO, AccessOverlay, AccessRW}
		return !slices.ContainsFunc(base.Filesystem.Mounts, func(m Mount) bool {
			return m.Path == x.Path && slices.Index(order, x.Access) <= slices.Index(order, m.Access)
		})
	case Home:
		return x != HomeSession && (x != HomeWorkspace || base.Filesystem.Home == HomeSession)
	}
	trust := l.tag.Get("trust")
	switch {
	case l.path == "filesystem.mount_at":
		// Over the home or a system folder, the repository would stand in for the agent's own files.
		top, _, _ := strings.Cut(v.String()[min(1, v.Len()):], "/")
		return v.String() != p.workspace && (overlapping(v.String(), os.Getenv("HOME")) ||
			oneOf(top, "bin", "dev", "etc", "home", "lib", "lib64", "opt", "proc", "root", "run", "sbin", "sys", "usr", "var"))
	case trust == "order":
		return slices.Index(l.enum(), v.String()) > slices.Index(l.enum(), l.of(base).String())
	case trust == "":
		return true
	case v.Kind() == reflect.Bool:
		return v.Bool() == (trust == "lower")
	}
	now, was := amount(v), amount(l.of(base))
	if l.path == "limits.pids" {
		now, was = cmp.Or(now, DefaultPids), cmp.Or(was, DefaultPids)
	}
	if trust == "higher" {
		return now < was || was == 0
	}
	if rate, ok := v.Interface().(Rate); ok && was != 0 && rate.Count > base.Network.Rate.Count {
		return true // a longer period allows a larger burst
	}
	return was != 0 && (now == 0 || now > was)
}

func amount(v reflect.Value) float64 {
	if rate, ok := v.Interface().(Rate); ok {
		return float64(rate.Count) / max(rate.Per.Seconds(), 1e-9)
	}
	return v.Convert(reflect.TypeFor[float64]()).Float()
}

// fileRuleWidens reports whether r, after rules for the earlier patterns, may give a path more than base does. A rule that
// base has too can do so, if extends has lifted it over one of the user's own.
func fileRuleWidens(base *Settings, earlier map[string]bool, r FileRule) bool {
	exceeds := func(b FileRule) bool {
		return r.Permissions&^b.Permissions != 0 || r.Ask&^(b.Permissions|b.Ask) != 0 || b.Hidden && !r.Hidden
	}
	for _, b := range base.Filesystem.Rules {
		if exceeds(b) && !earlier[b.Pattern] && overlapping(fixedPart(r.Pattern), fixedPart(b.Pattern)) {
			return true
		}
		if b.Pattern == r.Pattern {
			return false
		}
	}
	return base.Filesystem.Workspace != AccessRW && exceeds(FileRule{Permissions: Read})
}

// fixedPart returns the folder, as "/a/b", in which everything that a pattern matches lies.
func fixedPart(pattern string) string {
	if i := strings.IndexAny(pattern, `*?[{\`); i >= 0 {
		pattern = pattern[:strings.LastIndexByte(pattern[:i], '/')+1]
	} else if !strings.Contains(strings.TrimRight(pattern, "/"), "/") {
		return "/"
	}
	return strings.ToLower(filepath.Clean("/" + pattern))
}

func overlapping(a, b string) bool { return hostexec.Within(a, b) || hostexec.Within(b, a) }

// commandRuleWidens takes a rule that allows to overlap any other: through a symlink, one program has two names.
func commandRuleWidens(base *Settings, earlier []CommandRule, r CommandRule) bool {
	for _, b := range base.Commands.Rules {
		same := func(e CommandRule) bool {
			return slices.Equal(e.Command, b.Command) && slices.Equal(e.Args, b.Args) && slices.Equal(e.Flags, b.Flags) &&
				slices.Equal(e.Subcommand, b.Subcommand) && (e.Subcommand == nil || (e.Decision == Allow) == (b.Decision == Allow))
		}
		if r.Decision.laxer(b.Decision) && (r.Decision == Allow || shareName(r.Command, b.Command)) && !slices.ContainsFunc(earlier, same) {
			return true
		}
		if same(r) {
			return false
		}
	}
	return r.Decision.laxer(base.Commands.Default)
}

func shareName(a, b []string) bool {
	return slices.ContainsFunc(slices.Concat(a, b), func(name string) bool { return strings.ContainsAny(name, `*?[{\`) }) ||
		slices.ContainsFunc(a, func(name string) bool { return slices.Contains(b, name) })
}

// hostRuleWidens is false only if base allows all of r outright, and r can displace no narrower entry.
func hostRuleWidens(base *Settings, r HostRule) bool {
	ports := func(r HostRule) []uint16 {
		if r.Ports == nil && r.Domain != "" {
			return []uint16{80, 443}
		}
		return r.Ports
	}
	covered := base.Network.Mode == ModeOpen && r.Domain != "" && !r.Private
	for _, b := range base.Network.Allowed {
		// An address range also lets an allowed name resolve into it, so only an equal entry covers one.
		if r.Domain == "" || !domainCovers(b.Domain, r.Domain) {
			continue
		}
		if b.Methods != nil || b.Paths != nil || r.Private && !b.Private || !subset(ports(r), ports(b)) {
			return true
		}
		covered = true
	}
	return !covered
}

func subset[T comparable](part, whole []T) bool {
	return !slices.ContainsFunc(part, func(v T) bool { return !slices.Contains(whole, v) })
}

func (p *Policy) grant(l leaf, line line) Grant {
	g, path := Grant{Key: l.path, Value: line.text, Origin: line.origin}, ""
	if v := line.value; isMapping(v.Type()) && v.FieldByName("Reason").IsValid() {
		bare := reflect.New(v.Type()).Elem()
		bare.Set(v)
		bare.FieldByName("Reason").SetZero()
		g.Value = flow(bare)
	}
	switch x := line.value.Interface().(type) {
	case Mount:
		path = x.Path
	case Credential:
		path = x.File
	case string:
		if oneOf(l.tag.Get("check"), "hostpath", "trashpath") {
			path = x
		}
	}
	if path != "" {
		// The repository can hold a link to anywhere, and the sandbox can make one later.
		if links := linksTo(path); len(links) > 1 {
			path = links[len(links)-1]
			g.Value += " -> " + quote(path)
		}
	}
	g.Danger = p.danger(l.path, line.value.Interface(), path)
	return g
}
