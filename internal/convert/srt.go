package convert

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net"
	"path"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/belay-sandbox/belay/internal/draft"
	"github.com/belay-sandbox/belay/policy"
)

// srtProtected are the names that srt never lets a sandbox write, apart from those in .git.
const srtProtected = "{.gitconfig,.gitmodules,.bashrc,.bash_profile,.zshrc,.zprofile,.profile,.ripgreprc,.mcp.json,.vscode,.idea,.claude/commands,.claude/agents}"

type srtSettings struct {
	Network struct {
		Allowed   []string          `yaml:"allowedDomains"`
		Denied    []string          `yaml:"deniedDomains"`
		Reasons   map[string]string `yaml:"deniedDomainReasons"`
		Addresses []string          `yaml:"deniedResolvedAddresses"`
		Strict    bool              `yaml:"strictAllowlist"` // as belay's allowlist always is
		Rest      rest              `yaml:",inline"`
	}
	Filesystem struct {
		DenyRead   []string `yaml:"denyRead"`
		AllowRead  []string `yaml:"allowRead"`
		DenyWrite  []string `yaml:"denyWrite"`
		AllowWrite []string `yaml:"allowWrite"`
		Disabled   bool
		Rest       rest `yaml:",inline"`
	}
	Credentials struct {
		Files   []srtCredential
		EnvVars []srtCredential `yaml:"envVars"`
		Rest    rest            `yaml:",inline"`
	}
	Rest rest `yaml:",inline"`
}

type srtCredential struct {
	Name, Path, Mode string
	Hosts            []string `yaml:"injectHosts"`
	Rest             rest     `yaml:",inline"`
}

// plainYAML rewrites JSON, not all of which the YAML library reads, and leaves anything else.
func plainYAML(data []byte) ([]byte, error) {
	var v any
	if data = bytes.TrimPrefix(data, []byte("\ufeff")); json.Unmarshal(data, &v) != nil {
		return data, nil
	}
	return yaml.Marshal(v)
}

func (c *converter) srt(data []byte) error {
	var s srtSettings
	if err := yaml.Unmarshal(data, &s); err != nil {
		return err
	}
	if err := c.files(c.srtFiles(&s)); err != nil {
		return err
	}
	c.wider(".git/config", "keys that make git run nothing can be changed, so that git push -u works")

	var rules []hostRule
	host := func(source string, effect policy.Effect, entry string) {
		r := hostRule{rule: rule{source: source, effect: effect, reason: s.Network.Reasons[entry]}, host: strings.ToLower(entry)}
		if name, digits, err := net.SplitHostPort(r.host); err == nil {
			if port, err := strconv.ParseUint(digits, 10, 16); err == nil {
				r.host, r.ports = name, []uint16{uint16(port)}
			}
		}
		if r.host = asRange(r.host); r.host == "*" && r.restricts() {
			r.host = everything
		} else if strings.Trim(r.host, "*") == "" || !r.restricts() && strings.HasPrefix(r.host, "*.") && strings.Count(r.host, ".") == 1 {
			c.dropped(source, "%q is left out: srt does not take it either", entry)
			return
		}
		rules = append(rules, r)
	}
	for _, entry := range s.Network.Addresses {
		host("network.deniedResolvedAddresses", policy.Deny, entry)
	}
	for _, entry := range s.Network.Denied {
		host("network.deniedDomains", policy.Deny, entry)
	}
	for _, entry := range s.Network.Allowed {
		host("network.allowedDomains", policy.Allow, entry)
	}
	c.hosts(rules)
	c.dropped("network.allowedDomains", "a name that resolves to a private address also needs private: true")
	if s.Network.Rest["allowAllUnixSockets"] != true {
		c.wider("network", "unix sockets between the sandbox's own processes always work")
	}

	c.dropped("the environment", "only PATH, TERM, LANG and the like pass; name other variables in env.pass")
	for _, v := range s.Credentials.EnvVars {
		var hosts []string
		if v.Hosts == nil {
			v.Hosts = s.Network.Allowed
		}
		for _, entry := range v.Hosts {
			if name, _, err := net.SplitHostPort(entry); err == nil {
				c.wider("credentials.envVars", "%s goes to every allowed port of %s", v.Name, name)
				entry = name
			}
			hosts = append(hosts, entry)
		}
		if v.Mode == "mask" && len(v.Rest) == 0 && c.add("credentials.envVars", false, "credentials", draft.Map("env", draft.Text(v.Name), "hosts", draft.List(hosts)), "") {
			continue
		} else if v.Mode != "deny" {
			c.dropped("credentials.envVars", "%s is kept out: belay can mask only a whole value, for named hosts", v.Name)
		}
		c.add("credentials.envVars", true, "env.deny", draft.Text(v.Name), "")
	}

	c.leftOver("network", s.Network.Rest, "allowLocalBinding", "allowUnixSockets", "allowAllUnixSockets", "allowMachLookup", "tlsTerminate")
	c.leftOver("filesystem", s.Filesystem.Rest, "allowGitConfig")
	c.leftOver("credentials", s.Credentials.Rest, "allowPlaintextInject", "awsPairs", "sigv4")
	c.leftOver("", s.Rest, "$schema", "mandatoryDenySearchDepth", "ignoreViolations", "enableWeakerNestedSandbox", "git", "ripgrep", "seccomp",
		"bwrapPath", "socatPath", "javaAgentJarPath", "enableWeakerNetworkIsolation", "allowAppleEvents", "allowPty", "windows")
	return nil
}

// srtFiles puts the four lists, whose order means nothing, into one in which the first match wins.
func (c *converter) srtFiles(s *srtSettings) []fileRule {
	const writing = allPerms &^ policy.Read
	f := s.Filesystem
	if f.Disabled {
		f.DenyRead, f.AllowRead, f.DenyWrite, f.AllowWrite = nil, nil, nil, []string{"."}
	}
	list := func(source string, effect policy.Effect, perms policy.Perm, paths ...string) (rules []fileRule) {
		for _, name := range paths {
			if name == "~" || strings.HasPrefix(name, "~/") {
				name = c.Home + name[1:]
			} else if !path.IsAbs(name) {
				name = c.Workspace + "/" + name
			}
			name = strings.TrimSuffix(path.Clean(name), "/**")
			if perms == allPerms && effect == policy.Allow && strings.ContainsAny(strings.TrimPrefix(name, c.Workspace), wildcards) {
				c.dropped(source, "%s is left out: srt skips such a pattern on Linux", name)
				continue
			}
			rules = append(rules, fileRule{rule: rule{source: source, effect: effect}, glob: strings.TrimSuffix(name, "/") + "/**", perms: perms})
		}
		return rules
	}
	reads := list("filesystem.denyRead", policy.Deny, allPerms, f.DenyRead...)
	for _, file := range s.Credentials.Files {
		if reads = append(reads, list("credentials.files", policy.Deny, allPerms, file.Path)...); file.Mode != "deny" {
			c.dropped("credentials.files", "%s cannot be read at all: belay masks only variables", file.Path)
		}
	}
	writable := list("filesystem.allowWrite", policy.Allow, allPerms, f.AllowWrite...)
	for i, r := range reads {
		// srt mounts a writable folder over a denied one above it.
		if slices.ContainsFunc(writable, func(w fileRule) bool {
			return w.glob != r.glob && under(fixed(w.glob), strings.TrimSuffix(r.glob, "/**"))
		}) {
			reads[i].perms = policy.Read
		}
	}
	reads = append(reads, list("filesystem.allowRead", policy.Allow, policy.Read, f.AllowRead...)...)
	// allowRead reopens a denied tree, and a deeper denial closes it again.
	slices.SortStableFunc(reads, func(a, b fileRule) int { return cmp.Compare(len(fixed(b.glob)), len(fixed(a.glob))) })
	rules := list("filesystem.denyWrite", policy.Deny, writing, f.DenyWrite...)
	if !f.Disabled {
		rules = append(rules, list("the names that srt protects", policy.Deny, writing, "**/"+srtProtected)...)
		rules[len(rules)-1].name = "srt always protects these"
	}
	return slices.Concat(rules, reads, writable)
}
