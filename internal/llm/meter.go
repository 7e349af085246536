package llm

import (
	"cmp"
	"strings"
)

const (
	bytesPerToken = 4 // for estimates
	maxModelName  = 100
)

// A meter charges one reply to the session as its counts arrive.
type meter struct {
	call *call
	usage
	requested      string // the model, for a reply that names none
	sent, received int64  // bytes of the request, and of the reply's text
}

func modelName(s string) string { return strings.Clone(s[:min(len(s), maxModelName)]) }

func (m *meter) observe(event value, deltas []delta) {
	for _, d := range deltas {
		m.received += int64(len(d.text()))
	}
	m.raise(usageOf(event))
}

func (m *meter) raise(u usage) {
	u.input, u.output = max(u.input, m.input), max(u.output, m.output)
	m.call.used.Add(u.input + u.output - m.input - m.output)
	m.usage = usage{cmp.Or(m.model, modelName(u.model)), u.input, u.output, m.final || u.final}
}

// settle logs the reply and makes ready for another. If the model ran and its counts never came, they are
// estimated, or breaking off every stream would be free.
func (m *meter) settle(ran bool) {
	e := m.call.event
	if ran && !m.final {
		estimate := func(bytes int64) int64 { return (bytes + bytesPerToken - 1) / bytesPerToken }
		m.raise(usage{input: cmp.Or(m.input, estimate(m.sent)), output: estimate(m.received)})
		e.Reason = "estimated, as the reply gave no final counts"
	}
	if m.input+m.output > 0 {
		e.Model, e.InputTokens, e.OutputTokens = cmp.Or(m.model, modelName(m.requested), "unknown"), m.input, m.output
		m.call.gate.Record(e)
	}
	m.usage, m.sent, m.received = usage{}, 0, 0
}
