// Package gate is where a decision takes effect. The workspace, the proxy, the resolver and the command gate all
// read the live policy from it and pass their decisions through Admit, so that every question is asked, and every
// refusal logged and explained, in this one place.
package gate

import (
	"context"
	"sync/atomic"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/policy"
)

// Hooks connects a Gate to the rest of a session. Any may be nil; with no Ask, the answer is no.
type Hooks struct {
	Record  func(audit.Event)
	Ask     func(context.Context, policy.Decision, audit.Event) (yes bool, whyNot string)
	Explain func(audit.Event)
	Notice  func(line string)
}

// Gate is safe for concurrent use.
type Gate struct {
	hooks  Hooks
	policy atomic.Pointer[policy.Policy]
}

// New returns a Gate with p as its live policy.
func New(p *policy.Policy, hooks Hooks) *Gate {
	g := &Gate{hooks: hooks}
	g.policy.Store(p)
	return g
}

// Policy returns the live policy. Load it anew for each decision.
func (g *Gate) Policy() *policy.Policy { return g.policy.Load() }

// SetPolicy replaces the live policy.
func (g *Gate) SetPolicy(p *policy.Policy) { g.policy.Store(p) }

// Admit reports whether the operation that e describes may go ahead, and waits for a person if d says so. It logs
// and explains a no. A yes is for the caller to Record, once the operation has happened.
func (g *Gate) Admit(ctx context.Context, d policy.Decision, e audit.Event) bool {
	if d.Effect == policy.Allow {
		return true
	}
	e.Rule, e.Reason, e.Hint = d.Rule, d.Reason, d.Hint
	if d.Effect == policy.Ask {
		yes, whyNot := false, "there is nobody to ask"
		if g.hooks.Ask != nil {
			yes, whyNot = g.hooks.Ask(ctx, d, e)
		}
		if yes {
			return true
		}
		if e.Reason != "" {
			e.Reason += "; "
		}
		e.Reason += whyNot
	}
	e.Decision = audit.Deny
	g.Record(e)
	if g.hooks.Explain != nil {
		g.hooks.Explain(e)
	}
	return false
}

// Record logs something that happened.
func (g *Gate) Record(e audit.Event) {
	if e.Decision == "" {
		e.Decision = audit.Allow
	}
	if g.hooks.Record != nil {
		g.hooks.Record(e)
	}
}

// Notice tells the user one line.
func (g *Gate) Notice(line string) {
	if g.hooks.Notice != nil {
		g.hooks.Notice(line)
	}
}
