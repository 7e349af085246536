package sandbox

import (
	"context"
	"fmt"

	"github.com/belay-sandbox/belay/internal/approve"
	"github.com/belay-sandbox/belay/internal/saved"
	"github.com/belay-sandbox/belay/policy"
)

// approvals holds the questions that wait for a person.
type approvals struct {
	broker   *approve.Broker
	notifier approve.Notifier
}

func (s *Sandbox) openApprovals() {
	s.notifier.Host = s.writable
	if s.config.Terminal != nil {
		s.notifier.Terminal = s.config.Terminal
	}
	s.broker = approve.NewBroker(approve.Config{
		Policy: s.gate.Policy, Record: s.record, Save: s.saveApproval, NoAsk: s.config.NoAsk, Announce: s.announceQuestion,
	})
}

func (s *Sandbox) ask(ctx context.Context, _ policy.Decision, e Event) (yes bool, whyNot string) {
	return s.broker.Ask(ctx, e)
}

func (s *Sandbox) announceQuestion(ctx context.Context, q approve.Question) {
	if s.config.Approve != nil {
		_ = s.broker.Answer(approve.Answer{ID: q.ID, Allow: s.config.Approve(ctx, q.Event), Scope: approve.Once}) // it may be settled
		return
	}
	cleaned := s.log.Clean(q.Event) // stderr and the desktop keep histories too
	what := cleaned.What()
	if !s.fullScreen() {
		s.notice(fmt.Sprintf("waiting for your answer: %.300s (`belay approve %s` or `belay reject %[2]s`, in another terminal)", what, q.ID))
	}
	s.notifier.Alert(what, "belay approve "+q.ID)
}

func (s *Sandbox) fullScreen() bool {
	streams := s.screen.Load()
	return streams != nil && streams.FullScreen()
}

func (s *Sandbox) saveApproval(a saved.Approval) error {
	if err := saved.Add(s.workspace.Saved(), a); err != nil {
		return err
	}
	if err := s.reload(); err != nil {
		return fmt.Errorf("it is saved, but %w", err)
	}
	return nil
}

func (s *Sandbox) closeApprovals() {
	if s.broker != nil {
		s.broker.Close()
	}
}
