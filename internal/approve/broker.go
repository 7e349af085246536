// Package approve holds the operations that the policy leaves to a person, and takes the answers.
//
// A Broker runs in the session that asks. It trusts neither the text of a question, which comes from the
// sandbox, nor an answer's word that a second factor was given: it checks the proof itself. It does trust
// belay's state folder, where the factors are kept.
package approve

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/saved"
	"github.com/belay-sandbox/belay/policy"
)

// A sandbox can ask faster than anyone can read. Beyond these bounds the answer is no, at once.
const (
	maxPending = 32
	maxWaiting = 1024 // operations held by one question
)

// A program that is refused often tries again at once, as touch and curl do. For this long, the same step gets
// the same no without a new question.
const retryTime = 2 * time.Second

// Config connects a Broker to its session.
type Config struct {
	Policy func() *policy.Policy // the live policy
	Record func(audit.Event)
	Save   func(saved.Approval) error // saves an "always" and makes it live
	NoAsk  bool

	// Announce is called for each new question, in a goroutine of its own. ctx ends when it is settled.
	Announce func(ctx context.Context, q Question)
}

// Broker keeps one session's questions.
type Broker struct {
	config Config

	mu         sync.Mutex
	pending    []*held         // oldest first
	remembered map[key]outcome // answers for the session
	refused    *held           // the latest question that got a no
	refusedAt  time.Time
	closed     bool
}

// held is a pending question. Whoever takes it out of Broker.pending settles it.
type held struct {
	Question
	key     key
	asked   time.Time
	verdict policy.Effect // judge's, when it was asked

	settled context.Context
	finish  context.CancelFunc
	outcome outcome
}

// outcome is how a question ended, as the log has it.
type outcome struct{ op, why string }

const approved, rejected, expired, withdrawn = "approved", "rejected", "expired", "withdrawn"

// key identifies an operation.
type key [sha256.Size]byte

func keyOf(e *audit.Event, dir string) key {
	return sha256.Sum256(fmt.Appendf(nil, "%q %q", []string{string(e.Kind), e.Op, e.Target, e.To, e.Method, e.Path, dir}, e.Args))
}

// NewBroker returns a broker with no questions. It starts nothing.
func NewBroker(config Config) *Broker {
	return &Broker{config: config, remembered: map[key]outcome{}}
}

// Ask holds the caller until the operation is allowed or refused, and gives the reason for a no.
func (b *Broker) Ask(ctx context.Context, e audit.Event) (allow bool, why string) {
	q, known := b.join(e)
	if q == nil {
		return known.op == approved, known.why
	}
	select {
	case <-q.settled.Done():
	case <-time.After(time.Until(q.Deadline)):
		b.settle(outcome{expired, "nobody answered within " + brief(q.Deadline.Sub(q.asked))}, b.take(q.is))
		<-q.settled.Done()
	case <-ctx.Done():
		gone := outcome{withdrawn, "the program stopped waiting"}
		b.mu.Lock()
		q.Waiting--
		b.mu.Unlock()
		b.settle(gone, b.take(func(other *held) bool { return other == q && q.Waiting == 0 }))
		return false, gone.why
	}
	return q.outcome.op == approved, q.outcome.why
}

func (q *held) is(other *held) bool { return q == other }

// join returns the question to wait on, or else the outcome.
func (b *Broker) join(e audit.Event) (*held, outcome) {
	// A command is remembered wherever it runs, as a saved one is. A single yes is for one folder.
	anywhere, here := keyOf(&e, ""), keyOf(&e, e.Dir)
	b.mu.Lock()
	defer b.mu.Unlock()
	q := b.find(func(q *held) bool { return q.key == here })
	switch earlier, answered := b.remembered[anywhere]; {
	case answered:
		return nil, earlier
	case q == nil && b.refused != nil && b.refused.key == here && b.refused.Event.Step == e.Step && time.Since(b.refusedAt) < retryTime:
		return nil, b.refused.outcome
	case b.config.NoAsk:
		return nil, outcome{why: "nobody is asked under --no-ask"}
	case b.closed:
		return nil, outcome{why: "the session is ending"}
	case q == nil && len(b.pending) >= maxPending, q != nil && q.Waiting >= maxWaiting:
		return nil, outcome{why: "too many requests are waiting for an answer"}
	case q == nil:
		q = b.open(here, e)
	}
	q.Waiting++
	return q, outcome{}
}

func (b *Broker) find(match func(*held) bool) *held {
	if i := slices.IndexFunc(b.pending, match); i >= 0 {
		return b.pending[i]
	}
	return nil
}

func (b *Broker) open(k key, e audit.Event) *held {
	p := b.config.Policy()
	q := &held{key: k, asked: time.Now(), verdict: judge(p, &e)}
	q.Question = Question{
		ID: strings.ToLower(rand.Text()[:5]), Event: e, Deadline: q.asked.Add(p.Approvals.Timeout),
		Factor: p.Approvals.SecondFactor, Challenge: rand.Text(),
	}
	q.settled, q.finish = context.WithCancel(context.Background())
	b.pending = append(b.pending, q)
	go b.config.Announce(q.settled, q.Question)
	return q
}

// brief writes two minutes as "2m".
func brief(d time.Duration) string {
	if d%time.Minute == 0 {
		return strings.TrimSuffix(d.String(), "0s")
	}
	return d.String()
}

// take removes the pending questions that match, for the caller to settle. match runs under the lock.
func (b *Broker) take(match func(*held) bool) (taken []*held) {
	b.mu.Lock()
	defer b.mu.Unlock()
	var kept []*held
	for _, q := range b.pending {
		if match(q) {
			taken = append(taken, q)
		} else {
			kept = append(kept, q)
		}
	}
	b.pending = kept
	return taken
}

func (b *Broker) settle(o outcome, taken []*held) {
	for _, q := range taken {
		e := audit.Event{
			Step: q.Event.Step, Kind: audit.Approval, Op: o.op, Target: q.Event.What(), Decision: audit.Deny,
			Rule: q.Event.Rule, Reason: o.why, Milliseconds: float64(time.Since(q.asked).Milliseconds()),
		}
		switch q.outcome = o; o.op {
		case approved:
			e.Decision = audit.Allow
		case rejected, expired:
			b.mu.Lock()
			b.refused, b.refusedAt = q, time.Now()
			b.mu.Unlock()
		}
		b.config.Record(e)
		q.finish()
	}
}

// Pending returns the open questions, oldest first.
func (b *Broker) Pending() (questions []Question) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, q := range b.pending {
		questions = append(questions, q.Question)
	}
	return questions
}

// Answer settles a question. After an error from the second factor it is still open.
func (b *Broker) Answer(a Answer) (err error) {
	if a.Scope != Once && a.Scope != Session && (a.Scope != Always || !a.Allow) {
		return fmt.Errorf("an answer is for once or for the session, and a yes can be for always; not %q", a.Scope)
	}
	b.mu.Lock()
	q := b.find(func(q *held) bool { return q.ID == a.ID })
	b.mu.Unlock()
	if q == nil {
		return ErrSettled(a.ID)
	}
	approval, unsavable := approvalOf(&q.Event)
	if a.Scope == Always && unsavable != nil {
		return unsavable
	}
	if err := a.verify(q.Factor, q.Challenge); err != nil {
		return err
	}
	taken := b.take(q.is)
	switch {
	case taken == nil:
		return ErrSettled(a.ID)
	case a.Scope == Session:
		anywhere := keyOf(&q.Event, "")
		b.mu.Lock()
		b.remembered[anywhere] = a.outcome()
		b.mu.Unlock()
		taken = append(taken, b.take(func(twin *held) bool { return keyOf(&twin.Event, "") == anywhere })...)
	case a.Scope == Always: // not remembered here, so that removing the saved approval really ends it
		if err = b.config.Save(approval); err != nil {
			a.Scope, err = Once, fmt.Errorf("allowed this once only: %w", err)
		}
	}
	b.settle(a.outcome(), taken)
	return err
}

// Reload settles the questions that a new policy has answered. It goes by a change of verdict, because the
// part that asked may have known more than judge does.
func (b *Broker) Reload() {
	p := b.config.Policy()
	b.settle(outcome{approved, "the policy now allows it"},
		b.take(func(q *held) bool { return q.verdict == policy.Ask && judge(p, &q.Event) == policy.Allow }))
	b.settle(outcome{rejected, "the policy now denies it"},
		b.take(func(q *held) bool { return q.verdict != policy.Deny && judge(p, &q.Event) == policy.Deny }))
}

// Close says no to every question, now and from now on.
func (b *Broker) Close() {
	b.mu.Lock()
	taken := b.pending
	b.closed, b.pending = true, nil
	b.mu.Unlock()
	b.settle(outcome{withdrawn, "the session is ending"}, taken)
}
