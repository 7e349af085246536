package policy

// An Effect is a verdict. Whatever is neither Allow nor Ask, such as the zero value, refuses.
type Effect string

// The effects.
const (
	Deny  Effect = "deny"
	Ask   Effect = "ask"
	Allow Effect = "allow"
)

// laxer reports whether e permits more than other.
func (e Effect) laxer(other Effect) bool {
	return e == Allow && other != Allow || e == Ask && other != Allow && other != Ask
}

// A Decision is a verdict with its grounds. The log line and the refusal are both made from it.
type Decision struct {
	Effect Effect
	Rule   string // the place in a policy file, or the key, that decided
	Reason string
	Hint   string // what would change a refusal
}

// stricter returns the decision that permits less, and a on a tie.
func stricter(a, b Decision) Decision {
	if a.Effect.laxer(b.Effect) {
		return b
	}
	return a
}

// ruleAt names a rule by its place, or by its key if it is in no file.
func ruleAt(o Origin, key string) string {
	if o.File == "" {
		return key
	}
	return o.String()
}
