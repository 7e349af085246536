package approve

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

// The calls of the control socket. A bool stands for nothing.
const (
	statusCall control.Call[bool, Status] = "questions"
	answerCall control.Call[Answer, bool] = "answer"
	reloadCall control.Call[bool, bool]   = "reload"
)

// Status is what a session tells about its approvals.
type Status struct {
	Factor    policy.SecondFactor
	Questions []Question
}

// Handlers lets other processes of the user see and answer the questions, and have the policy loaded again.
func (b *Broker) Handlers(reload func() error) control.Handlers {
	handlers := control.Handlers{}
	statusCall.Handle(handlers, func(bool) (Status, error) { return Status{b.config.Policy().Approvals.SecondFactor, b.Pending()}, nil })
	answerCall.Handle(handlers, func(a Answer) (bool, error) { return true, b.Answer(a) })
	reloadCall.Handle(handlers, func(bool) (bool, error) { return true, reload() })
	return handlers
}

// StatusOf asks a running session for its status.
func StatusOf(s control.Session) (Status, error) { return statusCall.Make(s, true) }

// Send gives an answer to the session that asked.
func Send(s control.Session, a Answer) error {
	_, err := answerCall.Make(s, a)
	return err
}

// Reload has a running session load its policy again, and returns once that is in force.
func Reload(s control.Session) error {
	_, err := reloadCall.Make(s, true)
	return err
}

// Request is a question with the session that asks it.
type Request struct {
	Question
	From control.Session
}

// Requests returns the open questions of all running sessions, the most urgent first. The error tells of
// sessions that did not answer; the list holds the others' all the same.
func Requests() ([]Request, error) {
	sessions, err := control.Sessions()
	if err != nil {
		return nil, err
	}
	found, errs := make([][]Request, len(sessions)), make([]error, len(sessions))
	var wg sync.WaitGroup
	for i, s := range sessions {
		wg.Go(func() {
			status, err := StatusOf(s)
			if err != nil && control.Running(s.ID) {
				errs[i] = err
			}
			for _, q := range status.Questions {
				found[i] = append(found[i], Request{q, s})
			}
		})
	}
	wg.Wait()
	all := slices.Concat(found...)
	slices.SortFunc(all, func(a, b Request) int { return a.Deadline.Compare(b.Deadline) })
	return all, errors.Join(errs...)
}

// Context returns what else a person should know before answering, in phrases that are safe to print.
func (r Request) Context() []string {
	facts := []string{fmt.Sprintf("session %s, step %d", r.From.Label(), r.Event.Step), "in " + cmp.Or(r.Event.Dir, r.From.Workspace)}
	if r.Event.Reason != "" {
		facts = append([]string{r.Event.Reason}, facts...)
	}
	if r.Waiting > 1 {
		facts = append(facts, fmt.Sprintf("%d are waiting", r.Waiting))
	}
	for i := range facts {
		facts[i] = text.Safe(facts[i])
	}
	return facts
}
