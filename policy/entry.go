package policy

import (
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// entry checks the keys of one list entry against each other, and notes where it was written.
func (d *decoder) entry(n *yaml.Node, entry any, k key, seen map[string]*yaml.Node) {
	switch e := entry.(type) {
	case *FileRule:
		e.Origin = d.at(n)
		switch {
		case seen["permissions"] == nil && e.Ask == 0 && !e.Hidden:
			d.fail(n, "add permissions: [read], or [] for none", "the rule for %q lacks permissions", e.Pattern)
		case e.Hidden && e.Permissions|e.Ask != 0:
			d.fail(seen["hidden"], "write permissions: [], or remove hidden", "a hidden path can have no permissions")
		case e.Permissions&e.Ask != 0:
			d.fail(seen["ask"], "keep it in one of the two", "%v is both in permissions and in ask", e.Permissions&e.Ask)
		}
	case *HostRule:
		e.Origin = d.at(n)
		d.hostRule(n, e, k, seen)
	case *CommandRule:
		e.Origin = d.at(n)
	case *Mount:
		if e.Origin = d.at(n); e.Access == "" {
			e.Access = AccessRO
		}
	case *Credential:
		if secret, ok := d.layer.secrets[e.Env]; ok {
			e.secret = &secret
		}
		if e.Origin = d.at(n); e.File != "" && e.Command != nil {
			d.fail(seen["command"], "keep one of them", "a credential comes from a file or from a command, not both")
		}
	case *Test:
		e.Origin = d.at(n)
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
	if k.name == "blocked" && seen["private"] != nil {
		d.fail(seen["private"], "remove it", "private has no meaning in network.blocked")
	}
}

// parseDestination reads a name, a wildcard, an address or a range, with a port or as a pasted URL.
func parseDestination(s string) (r HostRule, err error) {
	s = strings.TrimSpace(s)
	if scheme, rest, ok := strings.Cut(s, "://"); ok {
		if s = rest; !oneOf(strings.ToLower(scheme), "http", "https", "ws", "wss") {
			return r, errors.New("write host:port, without a scheme")
		}
	}
	s = strings.TrimSuffix(s, "/")
	if host, _, ok := strings.Cut(s, "/"); ok {
		if _, err := netip.ParseAddr(host); err != nil {
			return r, errors.New(`name only the host; to limit it to some paths, write {domain: HOST, paths: ["/a/**"]}`)
		}
		r.CIDR, err = parseRange(s)
		return r, err
	}
	if i := strings.LastIndexByte(s, ':'); i > 0 && (strings.IndexByte(s, ':') == i || s[i-1] == ']') {
		port, err := parsePort(s[i+1:])
		if err != nil {
			return r, err
		}
		s, r.Ports = s[:i], []uint16{port}
	}
	if strings.HasPrefix(s, "[") && strings.HasSuffix(s, "]") {
		s = s[1 : len(s)-1]
	}
	name, wild := strings.CutPrefix(s, "*.")
	host, err := ParseHost(name)
	switch {
	case s == "*":
		return r, errors.New("for any public host, write network.mode: open; for none, none")
	case err != nil || strings.Contains(name, "*") || wild && host.IsAddr():
		return r, errors.New(`write one host for each entry: example.com, "*.example.com", example.com:8080 or 10.0.0.0/8`)
	case host.IsAddr():
		r.CIDR = netip.PrefixFrom(host.Addr, host.Addr.BitLen())
	case wild:
		r.Domain = "*." + host.Name
	default:
		r.Domain = host.Name
	}
	return r, nil
}

// checkHost normalises a "host" (whatever parseDestination reads) or a "hostname" (only a name).
func checkHost(kind, s string) (string, error) {
	r, err := parseDestination(s)
	switch {
	case err != nil:
		return "", err
	case kind == "hostname":
		return r.Domain, need(r.Ports == nil && r.Domain != "" && r.Domain[0] != '*', "write one name, such as db.test")
	}
	return r.String(), nil
}

// String returns the host and the first port of r, in the short form of network.allowed.
func (r HostRule) String() string {
	host := r.Domain
	if r.CIDR.IsSingleIP() {
		host = r.CIDR.Addr().String()
	} else if r.CIDR.IsValid() {
		return r.CIDR.String()
	}
	if len(r.Ports) > 0 {
		return net.JoinHostPort(host, strconv.Itoa(int(r.Ports[0])))
	}
	return host
}
