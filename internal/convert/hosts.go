package convert

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/draft"
	"github.com/belay-sandbox/belay/policy"
)

// A hostRule decides connections. The first match wins, and with none the connection is refused.
type hostRule struct {
	rule
	host  string   // a name, *.name for any depth, a range, or everything
	ports []uint16 // none means all
}

func (r hostRule) isLoopback() bool {
	prefix, err := netip.ParsePrefix(r.host)
	return r.host == "localhost" || err == nil && prefix.Addr().IsLoopback()
}

func (r hostRule) overlaps(other hostRule) bool {
	a, errA := netip.ParsePrefix(r.host)
	b, errB := netip.ParsePrefix(other.host)
	covers := func(wide, name string) bool { return wide[0] == '*' && strings.HasSuffix(name, wide[1:]) }
	return (r.host == other.host || covers(r.host, other.host) || covers(other.host, r.host) || errA == nil && errB == nil && a.Overlaps(b)) &&
		(r.ports == nil || other.ports == nil || slices.ContainsFunc(r.ports, func(port uint16) bool { return slices.Contains(other.ports, port) }))
}

// hosts converts the rules. In belay a blocked entry wins wherever it stands.
func (c *converter) hosts(rules []hostRule) {
	var closed []uint16 // ports that a rule for every host has restricted
	mode := policy.ModeAllowlist
	c.set("", true, "network.mode", draft.YAML(mode)) // so that it comes first
	for i, r := range rules {
		switch {
		case r.host != everything && r.restricts():
			c.block(r, rules[:i], rules[i+1:])
		case r.host != everything:
			c.allow(r, closed)
		case r.effect == policy.Deny:
		case r.effect == policy.Allow && r.ports == nil && closed == nil && mode == policy.ModeAllowlist:
			mode = policy.ModeOpen
		default:
			if mode = policy.ModeAsk; r.ports != nil || closed != nil {
				c.wider(r.source, "belay asks about an unlisted host on every port, not just on some")
			}
			if r.effect == policy.Allow {
				c.dropped(r.source, "belay cannot allow every host on only some ports, so it asks")
			}
		}
		if r.host == everything && r.ports == nil {
			break
		}
		if r.host == everything && r.restricts() {
			closed = append(closed, r.ports...)
		}
	}
	c.set("", true, "network.mode", draft.YAML(mode))
}

func (c *converter) allow(r hostRule, closed []uint16) {
	ports, isRange := slices.Clone(r.ports), strings.Contains(r.host, "/")
	if ports == nil && r.isLoopback() {
		c.dropped(r.source, "the sandbox has its own localhost; name the host's ports that it needs in network.host_ports")
		return
	}
	if ports == nil && (!isRange || closed != nil) {
		c.dropped(r.source, "a host with no ports gets 80 and 443, not all of them")
		ports = []uint16{80, 443}
	}
	if ports != nil {
		if ports = slices.DeleteFunc(ports, func(port uint16) bool { return slices.Contains(closed, port) }); len(ports) == 0 {
			return
		}
		slices.Sort(ports)
	}
	if !isRange && slices.Equal(ports, []uint16{80, 443}) && !r.isLoopback() {
		ports = nil
	}
	if !r.isLoopback() {
		c.add(r.source, false, "network.allowed", draft.Host(r.host, ports), r.name)
		return
	}
	c.dropped(r.source, "the sandbox has its own localhost; to reach the host's, add %s to network.host_ports", draft.List(ports))
}

func (c *converter) block(r hostRule, earlier, later []hostRule) {
	grants := func(other hostRule) bool { return other.effect != policy.Deny }
	if slices.ContainsFunc(earlier, func(e hostRule) bool { return e.effect == policy.Allow && !e.isLoopback() && e.overlaps(r) }) {
		if !slices.ContainsFunc(later, grants) && r.effect == policy.Deny {
			return // what is not listed is refused anyway
		}
		c.dropped(r.source, "blocking %s now also beats what was allowed before it", r.host)
	}
	if r.effect == policy.Ask {
		c.dropped(r.source, "belay cannot ask about single hosts, so they are blocked")
	}
	c.add(r.source, true, "network.blocked", draft.Host(r.host, r.ports, "reason", r.reasonYAML()), r.name)
}

// asRange spells an address as a range, and leaves anything else as it is.
func asRange(host string) string {
	if addr, err := netip.ParseAddr(strings.Trim(host, "[]")); err == nil {
		return netip.PrefixFrom(addr, addr.BitLen()).String()
	}
	return host
}
