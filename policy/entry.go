package policy

import (
	"cmp"
	"errors"

	"go.yaml.in/yaml/v3"
)

// entry checks the keys of one list entry against each other, and compiles it.
func (d *decoder) entry(n *yaml.Node, entry any, k key, seen map[string]*yaml.Node) {
	switch e := entry.(type) {
	case *FileRule:
		switch {
		case seen["permissions"] == nil && e.Ask == 0 && !e.Hidden:
			d.fail(n, "add permissions: [read], or [] for none", "the rule for %q lacks permissions", e.Pattern)
		case e.Hidden && e.Permissions|e.Ask != 0:
			d.fail(seen["hidden"], "write permissions: [], or remove hidden", "a hidden path can have no permissions")
		case e.Permissions&e.Ask != 0:
			d.fail(seen["ask"], "keep it in one of the two", "%v is both in permissions and in ask", e.Permissions&e.Ask)
		}
	case *HostRule:
		d.hostRule(n, e, k, seen)
	case *CommandRule:
		e.command, e.subcommand, e.flags = globsOf(e.Command...), globsOf(e.Subcommand...), globsOf(e.Flags...)
		for _, arg := range e.Args {
			e.args = append(e.args, globsOf(arg))
		}
	case *Mount:
		e.Access = cmp.Or(e.Access, AccessRO)
	case *Credential:
		if secret, ok := d.layer.secrets[e.Env]; ok {
			e.secret = &secret
		}
		if e.File != "" && e.Command != nil {
			d.fail(seen["command"], "keep one of them", "a credential comes from a file or from a command, not both")
		}
	case *Test:
		if len(seen) != 2 {
			d.fail(n, "give expect and one of read, write, create, delete, connect and run", "a test needs exactly one operation")
		} else if _, err := e.question(); err != nil {
			d.fail(n, err.Error(), "the test cannot be run")
		}
	}
}

func (d *decoder) hostRule(n *yaml.Node, r *HostRule, k key, seen map[string]*yaml.Node) {
	if (seen["domain"] == nil) == (seen["cidr"] == nil) {
		d.fail(n, `give one of them, and start each entry with "- "`, "an entry of %s needs either domain or cidr", k.path)
		return
	}
	if at := seen["domain"]; at != nil {
		short, err := parseDestination(r.Domain)
		if err == nil && short.Ports != nil && r.Ports != nil {
			err = errors.New("give the port once, in ports")
		}
		if err != nil {
			d.fail(at, err.Error(), "%.200q is not a host", r.Domain)
		}
		r.Domain, r.CIDR, r.Ports = short.Domain, short.CIDR, append(r.Ports, short.Ports...)
	}
	for _, text := range r.Paths {
		r.paths = append(r.paths, checked(compileURLPath(text))...)
	}
	if k.name == "blocked" && seen["private"] != nil {
		d.fail(seen["private"], "remove it", "private has no meaning in network.blocked")
	}
}
