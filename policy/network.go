package policy

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
)

// fit says how specifically r names h: the higher the more, and 0 if it does not.
func (r *HostRule) fit(h Host) int {
	switch {
	case h.IsAddr():
		if r.CIDR.Contains(h.Addr) {
			return 1 + r.CIDR.Bits()
		}
	case h.Name == "":
	case r.Domain == h.Name:
		return 1 + len(h.Name) // more than any wildcard that matches
	case domainCovers(r.Domain, h.Name):
		return len(r.Domain)
	}
	return 0
}

func (r *HostRule) hasPort(port uint16) bool {
	return len(r.Ports) == 0 || slices.Contains(r.Ports, port)
}

func (r *HostRule) allowsPort(port uint16) bool {
	return r.hasPort(port) && (len(r.Ports) > 0 || r.Domain == "" || port == 80 || port == 443)
}

func (r *HostRule) judgesRequests() bool { return len(r.Methods)+len(r.Paths) > 0 }

// blocks reports whether r, as an entry of network.blocked, is about h. A /0 range only restates the default.
func (r *HostRule) blocks(h Host) bool {
	return r.CIDR.Bits() != 0 && (r.fit(h) > 0 || h.IsAddr() && r.fit(Host{Addr: carried(h.Addr)}) > 0)
}

func (r *HostRule) blockage() Decision {
	return Decision{
		Deny, ruleAt(r.Origin, "network.blocked"), cmp.Or(r.Reason, "it is in network.blocked"),
		"network.blocked wins over all that is allowed: remove the entry there",
	}
}

// allowing returns the most specific allowed entries for a host and port. There are several on a tie.
func (p *Policy) allowing(h Host, port uint16) (best []*HostRule) {
	top := 1
	for i := range p.Network.Allowed {
		r := &p.Network.Allowed[i]
		if fit := r.fit(h); fit >= top && r.allowsPort(port) {
			if fit > top {
				top, best = fit, best[:0]
			}
			best = append(best, r)
		}
	}
	return best
}

// barred says whether the mode or a blocked entry rules out every connection to a host and port.
func (p *Policy) barred(h Host, port uint16) (Decision, bool) {
	if p.Network.Mode == ModeNone {
		return Decision{Deny, "network.mode", "the network is off", "set network.mode to allowlist"}, true
	}
	for i := range p.Network.Blocked {
		if r := &p.Network.Blocked[i]; r.blocks(h) && r.hasPort(port) && !r.judgesRequests() {
			return r.blockage(), true
		}
	}
	return Decision{}, false
}

func (p *Policy) unlisted(what string) Decision {
	d := Decision{Deny, "network.allowed", "it is not in network.allowed", "belay allow " + what}
	switch p.Network.Mode {
	case ModeOpen:
		return Decision{Effect: Allow, Rule: "network.mode"}
	case ModeAsk:
		d.Effect, d.Rule = Ask, "network.mode"
	}
	return d
}

// Connect decides a connection. If h is a name, each address that it resolves to must then pass Address.
func (p *Policy) Connect(h Host, port uint16) Decision {
	if d, barred := p.barred(h, port); barred {
		return d
	}
	if h.Name == "" {
		if d := p.Address(h, port, h.Addr); d.Effect != Allow {
			return d
		}
	}
	if best := p.allowing(h, port); len(best) > 0 {
		return Decision{Effect: Allow, Rule: ruleAt(best[0].Origin, "network.allowed")}
	}
	if !h.IsAddr() && (port == 80 || port == 443) {
		return p.unlisted(h.Name)
	}
	d := p.unlisted(net.JoinHostPort(h.String(), strconv.Itoa(int(port))))
	if d.Effect != Allow && p.listed(h) != nil {
		d.Reason = fmt.Sprintf("network.allowed has this host, but not port %d", port)
	}
	return d
}

func (p *Policy) listed(h Host) *HostRule {
	if i := slices.IndexFunc(p.Network.Allowed, func(r HostRule) bool { return r.fit(h) > 0 }); i >= 0 {
		return &p.Network.Allowed[i]
	}
	return nil
}

// Lookup decides whether a name may be looked up: whether Connect could allow it on some port.
func (p *Policy) Lookup(h Host) Decision {
	if d, barred := p.barred(h, 0); barred { // only an entry for all ports has port 0
		return d
	}
	if r := p.listed(h); r != nil {
		return Decision{Effect: Allow, Rule: ruleAt(r.Origin, "network.allowed")}
	}
	return p.unlisted(h.String())
}

// Address decides whether a connection to h that Connect let through may go to addr.
func (p *Policy) Address(h Host, port uint16, addr netip.Addr) Decision {
	at := Host{Addr: addr.Unmap().WithZone("")}
	if d, barred := p.barred(at, port); barred {
		d.Reason = fmt.Sprintf("%s: %s", at, d.Reason)
		return d
	}
	ranges := p.allowing(at, port)
	d := Decision{Effect: Deny, Rule: "network.allowed"}
	switch class := classOf(at.Addr); {
	case class == noAddress:
		d.Reason = fmt.Sprintf("%s is not the address of one host", at)
	case class == metadataAddress && (len(ranges) == 0 || !ranges[0].CIDR.IsSingleIP()):
		d.Reason = fmt.Sprintf("%s is a link-local or cloud metadata address", at)
		d.Hint = fmt.Sprintf("add {cidr: %q} to network.allowed", netip.PrefixFrom(at.Addr, at.Addr.BitLen()))
	case class == privateAddress && len(ranges) == 0 && !slices.ContainsFunc(p.allowing(h, port), func(r *HostRule) bool { return r.Private }):
		d.Reason = fmt.Sprintf("%s is not a public address", at)
		if at.Addr.IsLoopback() && (h.IsAddr() || h.Name == "localhost") {
			d.Hint = fmt.Sprintf("add %d to network.host_ports", port)
		} else if h.IsAddr() {
			d.Hint = "belay allow " + netip.AddrPortFrom(at.Addr, port).String()
		} else {
			d.Hint = fmt.Sprintf("add {domain: %s, ports: [%d], private: true} to network.allowed", h, port)
		}
	default:
		d.Effect = Allow
	}
	return d
}

// Inspects reports whether the requests to a host must be read: for a rule, a credential or a model's traffic.
func (p *Policy) Inspects(h Host, port uint16) bool {
	return p.IsLLM(h) || slices.ContainsFunc(p.Credentials, func(c Credential) bool { return c.Covers(h, port) }) ||
		slices.ContainsFunc(p.allowing(h, port), (*HostRule).judgesRequests) ||
		slices.ContainsFunc(p.Network.Blocked, func(r HostRule) bool { return r.judgesRequests() && r.blocks(h) && r.hasPort(port) })
}

// IsLLM reports whether h is one of llm.hosts.
func (p *Policy) IsLLM(h Host) bool {
	return slices.ContainsFunc(p.llmHosts, func(r HostRule) bool { return r.fit(h) > 0 })
}

// Covers reports whether a host may get the real value. An entry with no port stands for all of them.
func (c Credential) Covers(h Host, port uint16) bool {
	return slices.ContainsFunc(c.Hosts, func(text string) bool {
		r, err := parseDestination(text)
		return err == nil && r.fit(h) > 0 && r.hasPort(port)
	})
}
