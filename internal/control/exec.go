package control

// The ops behind `belay exec` and `belay stop`.
const (
	// OpExec is an ExecRequest with the three streams, then any signal numbers, and in the other direction an
	// ExecResult. Hanging up kills the command.
	OpExec = "exec"
	// OpStop has no messages. The session hangs up once it has ended.
	OpStop = "stop"
)

// ExecRequest is a command to run in a session.
type ExecRequest struct {
	Args []string
	Cwd  string // the caller's, on the host
	Env  []string
	PID  int // the caller's, which tells whether it has its terminal in the foreground
}

// ExecResult is how it ended.
type ExecResult struct {
	Status  int
	Failure Failure
}
