package approve

import (
	"net"
	"strconv"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/saved"
	"github.com/belay-sandbox/belay/policy"
)

// approvalOf returns the narrowest saved approval that covers an operation.
func approvalOf(e *audit.Event) (saved.Approval, error) {
	switch e.Kind {
	case audit.Net:
		return saved.Approval{Host: e.Target}, nil
	case audit.Exec:
		return saved.Approval{Argv: e.Args}, nil
	case audit.File:
		// A rename that is asked about as such takes a whole folder, or frees a file of its rule.
		if perm, err := policy.ParsePerm(e.Op); err == nil {
			return saved.Approval{Path: e.Target, Perm: perm}, nil
		}
	}
	return saved.Approval{}, hint.Errorf("allow it once or for the session", "%s cannot be allowed for always", e.What())
}

// judge returns the policy's verdict on an operation, as far as its event tells. It leaves to a person what
// it cannot make out.
func judge(p *policy.Policy, e *audit.Event) policy.Effect {
	switch a, err := approvalOf(e); {
	case err != nil:
	case a.Path != "":
		return p.File(policy.Entry{Path: a.Path}, a.Perm).Effect
	case len(a.Argv) > 0:
		return p.Command(policy.Exec{Argv: a.Argv}).Effect
	default:
		name, digits, _ := net.SplitHostPort(a.Host)
		host, hostErr := policy.ParseHost(name)
		if port, err := strconv.ParseUint(digits, 10, 16); err == nil && hostErr == nil {
			return p.Connect(host, uint16(port)).Effect
		}
	}
	return policy.Ask
}
