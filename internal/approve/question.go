package approve

import (
	"net"
	"strconv"
	"time"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/saved"
	"github.com/belay-sandbox/belay/policy"
)

// Scope says how long an answer holds.
type Scope string

// The scopes. A no cannot be for always: that is a rule, and belongs in the policy.
const (
	Once    Scope = "once"
	Session Scope = "session"
	Always  Scope = "always"
)

// Question is an operation that waits for a person.
type Question struct {
	ID        string
	Event     audit.Event // whole: what is shown is exactly what would be allowed
	Deadline  time.Time
	Waiting   int // how many identical operations share it
	Factor    policy.SecondFactor
	Challenge string // with ":" and the scope, what a passkey must sign
}

// What says what would be allowed, such as "connect example.com:443". It is safe to print.
func (q Question) What() string { return q.Event.What() }

// Answer is a person's reply to a question.
type Answer struct {
	ID      string    `json:"id"`
	Allow   bool      `json:"allow"`
	Scope   Scope     `json:"scope"`
	Code    string    `json:"code"`
	Passkey *Ceremony `json:"passkey"`
}

// String confirms an answer to the one who gave it.
func (a Answer) String() string {
	verb := "Rejected"
	if a.Allow {
		verb = "Allowed"
	}
	return verb + map[Scope]string{Once: " once", Session: " for this session", Always: " always"}[a.Scope]
}

func (a Answer) outcome() outcome {
	lasting := map[Scope]string{Session: " for this session", Always: " for always"}[a.Scope]
	if a.Allow {
		return outcome{approved, "the user said yes" + lasting}
	}
	return outcome{rejected, "the user said no" + lasting}
}

// verify checks the proof that a yes needs.
func (a Answer) verify(factor policy.SecondFactor, challenge string) error {
	switch {
	case a.Allow && factor == policy.FactorTOTP:
		return CheckCode(a.Code)
	case a.Allow && factor == policy.FactorWebAuthn:
		return checkPasskey(a.Passkey, challenge+":"+string(a.Scope))
	}
	return nil
}

// ErrSettled is the error for an answer to a question that is not open.
func ErrSettled(id string) error {
	return hint.Errorf("`belay approve --list` shows those that are", "request %q is not waiting for an answer", id)
}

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
