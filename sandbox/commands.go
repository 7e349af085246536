package sandbox

import (
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/shim"
)

// planCommands makes the command gate, and adds its system call filter.
func (s *Sandbox) planCommands(spec *jail.Spec) (err error) {
	s.commands, err = shim.New(shim.Config{Gate: s.gate, NextStep: s.workspace.NextStep, NoMounts: s.config.Isolation == Minimal})
	if err != nil {
		return err
	}
	spec.Nested = s.commands.Nests()
	spec.Filter, spec.Listen, err = s.commands.Filter()
	return err
}

func (s *Sandbox) explain(e Event) { s.commands.Explain(e) }
