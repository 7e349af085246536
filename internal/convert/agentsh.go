package convert

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/belay-sandbox/belay/internal/draft"
	"github.com/belay-sandbox/belay/policy"
)

type agentshRule struct {
	Name, Description, Decision, Message, Timeout string

	Paths, Operations, Domains, CIDRs, Commands []string
	Ports                                       []uint16
	ArgsPatterns                                []string `yaml:"args_patterns"`
	RedirectTo                                  any      `yaml:"redirect_to"`
	Rest                                        rest     `yaml:",inline"`
}

type agentshPolicy struct {
	Version, Name, Description, Metadata any

	Files    []agentshRule `yaml:"file_rules"`
	Network  []agentshRule `yaml:"network_rules"`
	Commands []agentshRule `yaml:"command_rules"`
	Sockets  []agentshRule `yaml:"unix_socket_rules"`
	Env      struct {
		Allow, Deny []string
		Rest        rest `yaml:",inline"`
	} `yaml:"env_policy"`
	Inject map[string]string `yaml:"env_inject"`
	Limits rest              `yaml:"resource_limits"`
	Rest   rest              `yaml:",inline"`
}

func (c *converter) agentsh(data []byte) error {
	var p agentshPolicy
	if err := yaml.Unmarshal(data, &p); err != nil {
		return err
	}
	if err := c.files(c.agentshFiles(p.Files)); err != nil {
		return err
	}
	c.agentshSockets(p.Sockets)
	c.hosts(c.agentshHosts(p.Network))

	c.set("", true, "commands.default", "deny")
	c.dropped("command_rules", "belay judges every program, also those that a compiler or a script starts, and refuses any with no rule")
	for i, r := range p.Commands {
		c.command(c.agentshRule("command_rules", i, r), r.Commands, r.ArgsPatterns)
	}

	for _, name := range p.Env.Allow {
		c.add("env_policy.allow", false, "env.pass", draft.Text(name), "")
	}
	for _, name := range p.Env.Deny {
		c.add("env_policy.deny", true, "env.deny", draft.Text(name), "")
	}
	if len(p.Env.Allow) == 0 {
		c.dropped("env_policy", "only PATH, TERM, LANG and the like pass; name other variables in env.pass")
	} else {
		c.wider("env_policy.allow", "PATH, TERM, LANG and the like pass too")
	}
	c.leftOver("env_policy", p.Env.Rest)
	var pairs []draft.YAML
	for _, name := range slices.Sorted(maps.Keys(p.Inject)) {
		pairs = append(pairs, draft.Text(name), draft.Text(p.Inject[name]))
	}
	if pairs != nil {
		c.set("env_inject", false, "env.set", draft.Map(pairs...))
	}

	for _, l := range [][3]string{
		{"max_memory_mb", "memory", "MiB"}, {"cpu_quota_percent", "cpu"}, {"pids_max", "pids"}, {"disk_read_bps_max", "io_read"},
		{"disk_write_bps_max", "io_write"}, {"session_timeout", "timeout"}, {"idle_timeout", "idle"},
	} {
		value := p.Limits[l[0]]
		if percent, ok := value.(int); ok && l[1] == "cpu" {
			value = float64(percent) / 100
		}
		written := fmt.Sprint(value) + l[2]
		if delete(p.Limits, l[0]); value != nil && strings.Trim(written, "0123456789.MiBhms") == "" {
			c.set("resource_limits."+l[0], true, "limits."+l[1], draft.YAML(written))
		} else if value != nil {
			c.set("resource_limits."+l[0], true, "limits."+l[1], draft.Text(written))
		}
	}
	if p.Limits["memory_swap_max_mb"] == 0 {
		delete(p.Limits, "memory_swap_max_mb") // limits.memory leaves no swap
	}
	c.leftOver("resource_limits", p.Limits)
	c.leftOver("", p.Rest, "audit", "registry_rules", "http_services", "providers", "process_identities", "transparent_commands")
	return nil
}

func (c *converter) agentshRule(list string, i int, from agentshRule) rule {
	r := rule{source: fmt.Sprintf("%s[%d]", list, i), name: from.Name, effect: policy.Deny}
	if from.Name != "" {
		r.source = list + " " + from.Name
	}
	if !strings.Contains(from.Message, "{{") { // a template
		r.reason = strings.TrimSpace(from.Message)
	}
	switch decision := strings.ToLower(from.Decision); {
	case decision == "allow" || decision == "audit" || decision == "soft_delete" && list == "file_rules":
		r.effect = policy.Allow
	case decision == "approve":
		r.effect = policy.Ask
	case decision != "deny":
		c.dropped(r.source, "belay refuses where the decision was %q", from.Decision)
	}
	if from.Timeout != "" {
		c.dropped(r.source, "one timeout, approvals.timeout, serves all rules")
	}
	c.leftOver(r.source, from.Rest, "preserve_tree")
	return r
}

func (c *converter) agentshFiles(list []agentshRule) (rules []fileRule) {
	variables := strings.NewReplacer("${PROJECT_ROOT}", c.Workspace, "${GIT_ROOT}", c.Workspace, "${HOME}", c.Home)
	// belay has no permissions of their own for these.
	goesWith := map[string]policy.Perm{
		"open": policy.Read | policy.Write, "chmod": policy.Write, "mkdir": policy.Create, "rmdir": policy.Delete, "rename": policy.Delete,
	}
	for i, from := range list {
		r := fileRule{rule: c.agentshRule("file_rules", i, from)}
		all := len(from.Operations) == 0 || slices.Contains(from.Operations, "*")
		if all {
			r.perms = allPerms
		}
		for _, op := range from.Operations {
			perm, _ := policy.ParsePerm(op)
			if r.perms |= perm; r.restricts() && op == "open" {
				r.perms |= goesWith[op]
			}
		}
		for op, perms := range goesWith {
			if named := slices.Contains(from.Operations, op); !all && named == r.restricts() && named == (r.perms&perms == 0) {
				c.wider("file_rules", "open, chmod, mkdir, rmdir and rename are no longer judged apart from read, write, create and delete")
			}
		}
		if r.restricts() && (all || slices.Contains(from.Operations, "list") || slices.Contains(from.Operations, "stat")) {
			c.wider("file_rules", "names in the workspace can be listed even where reading is refused, unless you add hidden: true")
		}
		for _, glob := range from.Paths {
			if strings.Contains(glob, "${GIT_ROOT}") {
				c.note(r.restricts(), r.source, "GIT_ROOT is taken to be the workspace")
			}
			switch r.glob = variables.Replace(glob); {
			case strings.Contains(r.glob, "${"):
				c.note(r.restricts(), r.source, "%s is left out: belay expands no other variables", glob)
			case !strings.HasPrefix(r.glob, "/") && !strings.HasPrefix(r.glob, "**"):
				c.note(r.restricts() && strings.HasPrefix(glob, "{"), r.source, "%s is left out: it is not an absolute path", glob)
			case r.perms != 0 && !slices.Contains(from.Paths, glob+"/**"):
				rules = append(rules, r)
			}
		}
	}
	return rules
}

func (c *converter) agentshSockets(list []agentshRule) {
	c.wider("unix_socket_rules", "sockets between the sandbox's own processes always work")
	var refused []string
	for i, from := range list {
		r := c.agentshRule("unix_socket_rules", i, from)
		if len(from.Operations) > 0 && !slices.Contains(from.Operations, "connect") && !slices.Contains(from.Operations, "*") {
			continue
		}
		if r.restricts() && len(from.Paths) == 0 {
			refused = append(refused, everything)
		}
		for _, name := range from.Paths {
			if r.restricts() {
				refused = append(refused, name)
			} else if !strings.HasPrefix(name, "/") || !exists(name) || slices.ContainsFunc(refused, func(glob string) bool { return overlap(glob, name) }) {
				c.dropped(r.source, "%s is left out: it does not exist, or an earlier rule may cover it", name)
			} else {
				c.add(r.source, false, "filesystem.sockets", draft.Text(name), r.name)
			}
		}
	}
}

func (c *converter) agentshHosts(list []agentshRule) (rules []hostRule) {
	var dotlessRefused bool
	for i, from := range list {
		r := hostRule{rule: c.agentshRule("network_rules", i, from)}
		if len(from.Ports) > 0 {
			r.ports = from.Ports
		}
		hosts := slices.Concat(from.Domains, from.CIDRs)
		if len(hosts) == 0 {
			hosts = []string{everything}
		} else if len(from.Domains) > 0 && len(from.CIDRs) > 0 {
			c.dropped(r.source, "belay cannot require a name and a range together, and takes the stricter reading")
			if hosts = from.Domains; !r.restricts() {
				continue
			}
		}
		for _, host := range hosts {
			prefix, _ := netip.ParsePrefix(host)
			switch r.host = asRange(strings.ToLower(host)); {
			case prefix.Bits() == 0 && r.restricts():
				if r.effect == policy.Ask {
					c.wider(r.source, "belay asks about unlisted hosts of both IP versions")
				}
				r.host = everything
			case host == "*" || host == "": // the first matches only names without a dot
				if dotlessRefused = dotlessRefused || r.restricts(); r.effect != policy.Deny {
					c.dropped(r.source, `"*" matched only names without a dot; for every host, set network.mode`)
				}
				continue
			case dotlessRefused && r.effect != policy.Deny && !strings.ContainsAny(host, ".:"):
				c.wider(r.source, `an earlier rule for "*" no longer keeps names without a dot from it`)
			case strings.HasPrefix(host, "**."):
				r.host = r.host[1:]
			case strings.HasPrefix(host, "*."):
				c.note(!r.restricts(), r.source, "*. now covers subdomains at any depth, not just one")
			}
			rules = append(rules, r)
		}
	}
	return rules
}
