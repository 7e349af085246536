package shim

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/policy"
)

// A program is what an exec runs, looking through an interpreter to its script.
type program struct {
	name   string // as called
	real   string // after symlinks, if that is known
	args   []string
	named  bool // in commands.agents
	shell  bool
	inline bool // a shell with -c
}

// continuedBy reports whether an agent's child is still the agent, rather than a command that it runs.
func (p program) continuedBy(child program) bool {
	switch {
	case child.real != "" && child.real == p.real && child.name != p.name:
		return false // Claude Code runs itself as rg, and Codex as its own sandbox helper
	case child.named:
		return true // a wrapper starts the native binary
	}
	return !p.shell && child.name == p.name && slices.Equal(child.args, p.args) // it restarts itself
}

// identify says what an exec runs.
func (c *Commands) identify(x *execution, thread int) program {
	p, subject := c.gate.Policy(), x.Exec
	if at := scriptOf(x.Argv); at > 0 {
		subject = policy.Exec{Argv: x.Argv[at:], Path: x.Argv[at]}
		if len(p.Commands.Agents) > 0 {
			subject.Resolved, _ = c.resolve(x, thread, subject.Path)
		}
	}
	prog := program{
		name: filepath.Base(subject.Argv[0]), real: subject.Resolved, args: subject.Argv[1:],
		named: p.IsAgent(subject) || p.IsAgent(x.Exec), shell: isShell(x.Argv[0]),
	}
	prog.inline = prog.shell && parseShellArgs(x.Argv).inline
	return prog
}

// scriptOf returns the index of the script that an interpreter is given, or 0.
func scriptOf(argv []string) int {
	switch strings.TrimRight(filepath.Base(argv[0]), "0123456789.") {
	case "node", "nodejs", "bun", "deno", "python", "ruby":
	default:
		return 0
	}
	for i := 1; i < len(argv); i++ {
		switch arg := argv[i]; arg {
		case "-c", "-e", "-p", "--eval", "--print":
			return 0
		case "-r", "--require", "--import", "--loader", "-W", "-X":
			i++
		case "run":
		default:
			if !strings.HasPrefix(arg, "-") {
				return i
			}
		}
	}
	return 0
}

func isShell(argv0 string) bool {
	switch strings.TrimPrefix(filepath.Base(argv0), "-") { // a login shell has the dash
	case "sh", "bash", "rbash", "dash", "ash", "zsh", "ksh", "fish":
		return true
	}
	return false
}

// shellArgs is where a shell's arguments tell it to take commands from. With neither field it reads stdin.
type shellArgs struct {
	inline bool   // -c
	source string // the commands with -c, else the script's path
	idle   bool   // it will run nothing
}

func parseShellArgs(argv []string) (s shellArgs) {
	stdin, rest := false, argv[1:]
	for len(rest) > 0 && (strings.HasPrefix(rest[0], "-") || strings.HasPrefix(rest[0], "+")) {
		option, values := rest[0], 0
		if option == "-" || option == "--" {
			rest = rest[1:]
			break
		}
		switch {
		case option == "--rcfile", option == "--init-file":
			values = 1
		case option == "--version", option == "--help":
			s.idle = true
		case !strings.HasPrefix(option, "--"):
			s.inline = s.inline || strings.Contains(option, "c")
			stdin = stdin || strings.Contains(option, "s")
			values = strings.Count(option, "o") + strings.Count(option, "O")
		}
		rest = rest[min(1+values, len(rest)):]
	}
	if len(rest) > 0 && (s.inline || !stdin) {
		s.source = rest[0]
	}
	return s
}
