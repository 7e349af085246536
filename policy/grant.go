package policy

import (
	"cmp"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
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
	switch trust := l.tag.Get("trust"); {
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
	if l.tag.Get("trust") == "higher" {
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
	if base.Filesystem.Workspace == AccessRW {
		return false
	}
	return exceeds(FileRule{Permissions: Read})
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

func within(path, dir string) bool {
	return strings.HasPrefix(path+"/", strings.TrimSuffix(dir, "/")+"/")
}

func overlapping(a, b string) bool { return within(a, b) || within(b, a) }

// commandRuleWidens takes a rule that allows to overlap any other: through a symlink, one program has two names.
func commandRuleWidens(base *Settings, earlier []CommandRule, r CommandRule) bool {
	order := []Effect{Deny, Ask, Allow}
	exceeds := func(e Effect) bool { return slices.Index(order, r.Decision) > slices.Index(order, e) }
	for _, b := range base.Commands.Rules {
		same := func(e CommandRule) bool {
			return slices.Equal(e.Command, b.Command) && slices.Equal(e.Args, b.Args) && slices.Equal(e.Flags, b.Flags)
		}
		if exceeds(b.Decision) && (r.Decision == Allow || shareName(r.Command, b.Command)) && !slices.ContainsFunc(earlier, same) {
			return true
		}
		if same(r) {
			return false
		}
	}
	return exceeds(base.Commands.Default)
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

// domainCovers reports whether every name that narrow matches is matched by wide.
func domainCovers(wide, narrow string) bool {
	return wide == narrow || strings.HasPrefix(wide, "*.") && strings.HasSuffix(narrow, wide[1:])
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

// danger says how a grant could cost more than it seems to. path is the host path in it, if any.
func (p *Policy) danger(key string, value any, path string) string {
	switch x := value.(type) {
	case Mount:
		if danger := p.pathDanger(path); x.Access != AccessTmpfs && danger != "" {
			return danger
		} else if x.Access == AccessRW {
			return "files of the host can be changed, with no undo"
		}
	case Credential:
		if x.Command != nil {
			return "runs this command on the host, outside the sandbox"
		}
		return "sends a secret of yours to these hosts"
	case HostRule:
		if x.Private || x.CIDR.IsValid() {
			return "can reach your own machine or network"
		} else if acceptsUploads(x) {
			return "anyone can receive data there"
		}
	case Home:
		return "shares a home, and the logins in it, with other workspaces"
	}
	name, _ := value.(string)
	secret := func(word string) bool { return strings.Contains(strings.ToUpper(name), word) }
	switch {
	case key == "filesystem.sockets":
		return cmp.Or(p.pathDanger(path), "whatever listens there acts outside the sandbox")
	case key == "filesystem.home_copy":
		return "files from your home can be read"
	case key == "filesystem.home_logins":
		return "can read and replace a login that other workspaces use"
	case key == "filesystem.devices":
		return "direct access to hardware or a driver"
	case strings.HasPrefix(key, "filesystem.guards.secrets"):
		return "secrets in the workspace can be read"
	case strings.HasPrefix(key, "filesystem.guards.host_executed"), key == "filesystem.unprotected":
		return "code can be planted that the host runs later"
	case key == "filesystem.soft_delete.enabled":
		return "nothing can be undone"
	case oneOf(key, "audit.path", "filesystem.soft_delete.trash_path") && !within(path, p.workspace):
		return "belay writes there, outside the workspace"
	case value == ModeOpen:
		return "data can be sent anywhere"
	case key == "network.host_ports":
		return "reaches a service on your own machine"
	case oneOf(key, "network.upstream_proxy", "network.ca_file", "network.dns.servers", "network.dns.hosts"):
		return "can redirect allowed traffic, and the credentials in it"
	case key == "env.pass" && slices.ContainsFunc([]string{"*", "?", "[", "{", "KEY", "TOKEN", "SECRET", "PASS", "CRED", "AUTH"}, secret):
		return "may hand secrets of yours to the sandbox"
	case strings.HasPrefix(key, "syscalls.") && key != "syscalls.action":
		return "opens more of the kernel to attack"
	}
	return ""
}

func (p *Policy) pathDanger(path string) string {
	for _, name := range []string{"docker", "podman", "containerd", "crio", "buildkit", "lxd", "incus", "libvirt"} {
		if strings.Contains(path, name) && (strings.Contains(path, "sock") || strings.Contains(path, "/run/")) {
			return "a container socket gives full control of the host"
		}
	}
	if overlapping(path, "/run") || overlapping(path, "/var/run") {
		return "sockets there can give full control of the host"
	}
	if os.Geteuid() == 0 && overlapping(path, "/etc") {
		return "exposes what only root may read there, such as passwords and host keys"
	}
	home, _ := filepath.EvalSymlinks(os.Getenv("HOME"))
	for _, name := range strings.Fields(".ssh .gnupg .aws .azure .kube .docker .netrc .npmrc .pypirc .git-credentials .config .local/share/keyrings .mozilla .claude .codex .gemini") {
		if overlapping(path, filepath.Join(home, name)) {
			return "exposes your keys and logins"
		}
	}
	return ""
}
