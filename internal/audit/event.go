// Package audit is the record of what happened in a session, as JSON Lines. Targets and arguments in it come
// from the sandbox and are not trusted.
package audit

import "time"

// Kind says which part of belay saw an event.
type Kind string

// The kinds of event.
const (
	Session  Kind = "session"
	Exec     Kind = "exec"
	File     Kind = "file"
	Net      Kind = "net"
	DNS      Kind = "dns"
	Syscall  Kind = "syscall"
	Approval Kind = "approval"
	LLM      Kind = "llm"
)

// Decision says whether an operation went ahead.
type Decision string

// The decisions.
const (
	Allow Decision = "allow"
	Deny  Decision = "deny"
)

// The operations that readers of the log treat specially. The docs list them all.
const (
	OpStart   = "start"   // session
	OpEnd     = "end"     // session; exec: a step's own command has ended
	OpReload  = "reload"  // session: the policy changed, or could not
	OpLimit   = "limit"   // session: a limit was reached
	opDropped = "dropped" // session: the log was full

	OpStep  = "step"  // exec: a step begins with this command
	OpAgent = "agent" // exec: a step begins that is the agent's own work
	OpRun   = "run"   // exec: any other program has ended, or a command was refused

	OpRead   = "read" // file: the only operation that is no change
	OpWrite  = "write"
	OpCreate = "create"
	OpDelete = "delete"
	OpRename = "rename"
	opLink   = "link"

	OpRequest = "request" // net: one HTTP request within a connection
	OpProbe   = "probe"   // syscall: one that programs try at start and do without
)

// Event is one line of the log.
type Event struct {
	V        int       `json:"v"`
	Time     time.Time `json:"time"`
	Session  string    `json:"session"`
	Step     uint64    `json:"step"` // 0 if unknown
	Kind     Kind      `json:"kind"`
	Op       string    `json:"op"`
	Target   string    `json:"target"` // a workspace-relative path, host:port or a command line
	Decision Decision  `json:"decision"`
	Rule     string    `json:"rule,omitempty"`
	Reason   string    `json:"reason,omitempty"`
	Hint     string    `json:"hint,omitempty"`  // how the user could allow it
	Count    int       `json:"count,omitempty"` // how many events this line stands for, if more than one

	Milliseconds float64 `json:"duration_ms,omitempty"` // session, exec, net

	// File events.
	To string `json:"to,omitempty"` // the new name of a rename or link

	// Exec and session events.
	Args   []string `json:"args,omitempty"`
	Dir    string   `json:"dir,omitempty"`
	Status *int     `json:"status,omitempty"` // an exit status (128 + the signal), or an HTTP status

	// Net and session events.
	Address  string `json:"address,omitempty"` // what the name was resolved to
	Sent     int64  `json:"bytes_sent,omitempty"`
	Received int64  `json:"bytes_received,omitempty"`
	Method   string `json:"method,omitempty"`
	Path     string `json:"path,omitempty"` // without the query

	// LLM events.
	Model        string `json:"model,omitempty"`
	InputTokens  int64  `json:"input_tokens,omitempty"`
	OutputTokens int64  `json:"output_tokens,omitempty"`

	// The event that ends a session.
	CPUMilliseconds float64 `json:"cpu_ms,omitempty"`
	PeakMemory      int64   `json:"peak_memory,omitempty"`
	BytesRead       int64   `json:"bytes_read,omitempty"`
	BytesWritten    int64   `json:"bytes_written,omitempty"`
}

// Times returns how many events this one stands for.
func (e *Event) Times() int { return max(e.Count, 1) }

// Refusal reports whether the sandbox was kept from doing something. A question that got a no is not one
// itself: the refusal is the next event.
func (e *Event) Refusal() bool {
	return e.Decision == Deny && e.Kind != Approval && (e.Kind != Syscall || e.Op != OpProbe)
}

// Titles reports whether the event names the command of a step.
func (e *Event) Titles() bool { return e.Kind == Exec && (e.Op == OpStep || e.Op == OpAgent) }
