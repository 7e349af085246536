package netproxy

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/policy"
)

// A question is put to the policy when a connection gets that far, and again after each reload for as long as the
// connection relies on the answer. This file has them all, in the order in which they come up.
type question func(*policy.Policy) policy.Decision

func mayConnect(t target) question {
	return func(pol *policy.Policy) policy.Decision { return pol.Connect(t.host, t.port) }
}

// mayDial is about the addresses that t resolved to. All must pass.
func mayDial(t target, addrs ...netip.Addr) question {
	return func(pol *policy.Policy) policy.Decision {
		for _, addr := range addrs {
			if d := pol.Address(t.host, t.port, addr); d.Effect == policy.Deny {
				return d
			}
		}
		return policy.Decision{Effect: policy.Allow}
	}
}

// mayName is about the name in a TLS hello or a Host header. One server often answers for many names, so a tunnel
// that was allowed for one could otherwise reach them all.
func (r *route) mayName(named target) question {
	return func(pol *policy.Policy) policy.Decision {
		d := pol.Connect(named.host, named.port)
		if p := r.client.proxy; d.Effect == policy.Deny {
			d.Reason += fmt.Sprintf(" (named inside a tunnel to %s)", r.target)
		} else if p.inspects(pol, named) || p.inspects(pol, r.target) {
			return denial("network.allowed", fmt.Sprintf("it is named inside a tunnel to %s, and one of the two is inspected", r.target),
				"connect to this host directly")
		}
		return d
	}
}

// mayPassUnread is whether bytes may go to t as they are. A credential is no obstacle: it is just not used.
func mayPassUnread(t target) question {
	return func(pol *policy.Policy) policy.Decision {
		if pol.Inspects(t.host, t.port) && (pol.IsLLM(t.host) || pol.Request(t.host, t.port, "", "").Effect == policy.Deny) {
			return denial("network.allowed", "requests to this host must be inspected, and this connection cannot be",
				"connect again with HTTP or HTTPS; if inspection is new in the policy, restart the session")
		}
		return policy.Decision{Effect: policy.Allow}
	}
}

func (r *route) mayRequest(method, path string) question {
	return func(pol *policy.Policy) policy.Decision {
		if method == http.MethodTrace && r.showsUpstream() {
			return bound("TRACE could echo the upstream proxy's password")
		}
		if d := pol.Request(r.target.host, r.target.port, method, path); d.Effect == policy.Deny {
			return d
		}
		return policy.Decision{Effect: policy.Allow} // any asking was done for the connection
	}
}

// inspects reports whether the requests to t must be read, which for TLS takes the session's CA.
func (p *Proxy) inspects(pol *policy.Policy, t target) bool {
	return pol.Inspects(t.host, t.port) && (mayPassUnread(t)(pol).Effect == policy.Deny || len(p.credentialsFor(t)) > 0)
}

func restrictsRequests(pol *policy.Policy) bool {
	rules := slices.Concat(pol.Network.Allowed, pol.Network.Blocked)
	return slices.ContainsFunc(rules, func(r policy.HostRule) bool { return len(r.Methods)+len(r.Paths) > 0 })
}

func denial(rule, reason, hint string) policy.Decision {
	return policy.Decision{Effect: policy.Deny, Rule: rule, Reason: reason, Hint: hint}
}

// bound is a refusal that no policy can lift.
func bound(reason string) policy.Decision { return denial("bounds", reason, "") }

func tooFast() policy.Decision {
	return denial("network.rate", "too many new connections", "slow down, or raise network.rate")
}

func tooManyRequests() policy.Decision { return bound("too many requests are in progress") }

func isApprovalPage() policy.Decision {
	return denial("approvals", "this port is belay's approval page, which no sandbox may reach", "")
}

// A permit is a question whose answer must stay yes.
type permit struct {
	question question
	answer   policy.Decision // the first
	event    audit.Event
}

// admit is where every answer takes effect. It returns a *refusal, or a permit that recheck watches until it is
// released. If the policy says so, it waits for a person.
func (c *client) admit(q question, e audit.Event) (*permit, error) {
	c.mu.Lock() // so that a reload comes either before the decision or after the permit is kept
	d := q(c.proxy.gate.Policy())
	pm := &permit{q, d, e}
	if d.Effect != policy.Deny {
		c.permits = append(c.permits, pm)
	}
	c.mu.Unlock()
	if c.proxy.gate.Admit(c.ctx, d, e) {
		return pm, nil
	}
	c.release(pm)
	return nil, &refusal{d, e.Target}
}

// refuse logs and explains d, which is a denial.
func (c *client) refuse(d policy.Decision, e audit.Event) error {
	c.proxy.gate.Admit(c.ctx, d, e)
	return &refusal{d, e.Target}
}

func (c *client) release(permits ...*permit) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.permits = slices.DeleteFunc(c.permits, func(pm *permit) bool { return slices.Contains(permits, pm) })
}

func (c *client) recheck() {
	c.mu.Lock()
	permits := slices.Clone(c.permits)
	c.mu.Unlock()
	for _, pm := range permits {
		// What a person allowed stays open while the policy still says to ask.
		if d := pm.question(c.proxy.gate.Policy()); d.Effect != policy.Allow && d.Effect != pm.answer.Effect {
			d.Effect = policy.Deny
			_ = c.refuse(d, pm.event)
			c.abort()
			return
		}
	}
}
