package policy

import (
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"
)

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

func parsePort(s string) (uint16, error) {
	port, err := strconv.ParseUint(s, 10, 16)
	return uint16(port), need(err == nil && port > 0, "write a port from 1 to 65535")
}

func parseRange(s string) (netip.Prefix, error) {
	if host, err := ParseHost(s); err == nil && host.IsAddr() {
		return netip.PrefixFrom(host.Addr, host.Addr.BitLen()), nil
	}
	p, err := netip.ParsePrefix(s)
	if p.Addr().Is4In6() && p.Bits() >= 96 {
		p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
	}
	return p.Masked(), need(err == nil, "write an address or a range, such as 10.20.0.0/16")
}

// domainCovers reports whether every name that narrow matches is matched by wide.
func domainCovers(wide, narrow string) bool {
	return wide == narrow || strings.HasPrefix(wide, "*.") && strings.HasSuffix(narrow, wide[1:])
}
