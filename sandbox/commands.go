package sandbox

import (
	"os"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/shim"
)

// planCommands makes the command gate, and adds its system call filter and its mounts.
func (s *Sandbox) planCommands(spec *jail.Spec) (err error) {
	s.log.Conceal(secretValues(s.gate.Policy().Environ(os.Environ()))...)
	s.commands, err = shim.New(s.gate, s.workspace.NextStep, s.config.Isolation == Minimal, spec)
	return err
}

// secretValues returns the values of the variables that are named like secrets. A shell expands them into
// arguments, and arguments are logged.
func secretValues(env []string) (values []string) {
	for _, v := range env {
		name, value, _ := strings.Cut(v, "=")
		last := name[strings.LastIndexByte(name, '_')+1:]
		if slices.Contains([]string{"TOKEN", "SECRET", "PASSWORD", "PASSWD", "KEY", "APIKEY"}, strings.ToUpper(last)) {
			values = append(values, value)
		}
	}
	return values
}

func (s *Sandbox) explain(e Event) { s.commands.Explain(e) }
