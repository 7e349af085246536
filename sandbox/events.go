package sandbox

import (
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

func (s *Sandbox) openLog(p *policy.Policy) (err error) {
	if s.log, err = audit.Open(s.workspace, s.id, p.Audit.Path); err == nil {
		s.later(s.log.Close)
	}
	return err
}

func (s *Sandbox) record(e Event) {
	s.life.touch()
	if s.config.OnEvent != nil {
		e = s.log.Clean(e)
		s.config.OnEvent(e)
	}
	s.log.Record(e)
}

func (s *Sandbox) notice(line string) {
	if s.config.Notice != nil {
		s.config.Notice(text.Safe(line))
	}
}

// announce tells the user what of the policy they did not write, or may have got wrong.
func (s *Sandbox) announce(p *policy.Policy) {
	if picked := p.Picked(); len(picked) > 0 {
		for _, asked := range s.config.Policy.Presets {
			if !slices.Contains(picked, asked) {
				picked = append(slices.Clip(picked), asked)
			}
		}
		s.notice("using presets: " + strings.Join(picked, ", "))
	}
	if outer := s.outerPolicy(); outer != "" {
		s.notice("warning: " + outer + "/belay.yaml does not apply, as this is a repository of its own; to work under it, pass -C " + outer)
	}
	for _, w := range p.Warnings() {
		s.notice("warning: " + w.Error() + "; " + w.Fix)
	}
}

// Summary returns a few lines on what the commands changed, reached and were refused. It is complete after Close.
func (s *Sandbox) Summary() string { return s.log.Summary(s.files.journal != nil) }

// Denials returns how many operations have been refused.
func (s *Sandbox) Denials() int { return s.log.Denials() }
