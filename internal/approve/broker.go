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
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/hint"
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

// Scope says how long an answer holds.
type Scope string

// The scopes. A no cannot be for always: that is a rule, and belongs in the policy.
const (
	Once    Scope = "once"
	Session Scope = "session"
	Always  Scope = "always"
)

// Question is an operation that waits for a person.
type Question struct {
	ID        string
	Event     audit.Event // whole: what is shown is exactly what would be allowed
	Deadline  time.Time
	Waiting   int // how many identical operations share it
	Factor    policy.SecondFactor
	Challenge string // with ":" and the scope, what a passkey must sign
}

// What says what would be allowed, such as "connect example.com:443". It is safe to print.
func (q Question) What() string { return q.Event.What() }

// Answer is a person's reply to a question.
type Answer struct {
	ID      string    `json:"id"`
	Allow   bool      `json:"allow"`
	Scope   Scope     `json:"scope"`
	Code    string    `json:"code"`
	Passkey *Ceremony `json:"passkey"`
}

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
	pending    map[key]*held
	remembered map[key]bool // answers for the session
	refused    *held        // the latest question that got a no
	refusedAt  time.Time
	closed     bool
}

// held is a pending question. Whoever takes it out of Broker.pending settles it.
type held struct {
	Question
	key     key
	asked   time.Time
	verdict policy.Effect // judge's, when it was asked
	expiry  *time.Timer

	settled context.Context
	finish  context.CancelFunc
	outcome outcome
}

// outcome is how a question ended. op and why go to the log.
type outcome struct {
	allow   bool
	op, why string
}

// key identifies an operation.
type key [sha256.Size]byte

func keyOf(e *audit.Event, dir string) key {
	return sha256.Sum256(fmt.Appendf(nil, "%q %q", []string{string(e.Kind), e.Op, e.Target, e.To, e.Method, e.Path, dir}, e.Args))
}

// NewBroker returns a broker with no questions. It starts nothing.
func NewBroker(config Config) *Broker {
	return &Broker{config: config, pending: map[key]*held{}, remembered: map[key]bool{}}
}

// Ask holds the caller until the operation is allowed or refused, and gives the reason for a no.
func (b *Broker) Ask(ctx context.Context, e audit.Event) (allow bool, why string) {
	q, known := b.join(e)
	if q == nil {
		return known.allow, known.why
	}
	select {
	case <-q.settled.Done():
		return q.outcome.allow, q.outcome.why
	case <-ctx.Done():
	}
	gone := outcome{op: "withdrawn", why: "the program stopped waiting"}
	b.mu.Lock()
	q.Waiting--
	last := q.Waiting == 0 && b.takeLocked(q)
	b.mu.Unlock()
	if last {
		b.settle(q, gone)
	}
	return false, gone.why
}

// join returns the question to wait on, or else the outcome.
func (b *Broker) join(e audit.Event) (*held, outcome) {
	// A command is remembered wherever it runs, as a saved one is. A single yes is for one folder.
	anywhere, here := keyOf(&e, ""), keyOf(&e, e.Dir)
	b.mu.Lock()
	defer b.mu.Unlock()
	q := b.pending[here]
	switch allow, answered := b.remembered[anywhere]; {
	case answered && allow:
		return nil, outcome{allow: true}
	case answered:
		return nil, outcome{why: "the user said no for this session"}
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

func (b *Broker) open(k key, e audit.Event) *held {
	p := b.config.Policy()
	q := &held{key: k, asked: time.Now(), verdict: judge(p, &e)}
	q.Question = Question{
		ID: strings.ToLower(rand.Text()[:5]), Event: e, Deadline: q.asked.Add(p.Approvals.Timeout),
		Factor: p.Approvals.SecondFactor, Challenge: rand.Text(),
	}
	q.settled, q.finish = context.WithCancel(context.Background())
	q.expiry = time.AfterFunc(p.Approvals.Timeout, func() {
		b.conclude(q, outcome{op: "expired", why: "nobody answered within " + brief(p.Approvals.Timeout)})
	})
	b.pending[k] = q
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

func (b *Broker) takeLocked(q *held) bool {
	if b.pending[q.key] != q {
		return false
	}
	delete(b.pending, q.key)
	q.expiry.Stop()
	return true
}

// conclude settles a question, unless something else got there first.
func (b *Broker) conclude(q *held, o outcome) {
	b.mu.Lock()
	taken := b.takeLocked(q)
	b.mu.Unlock()
	if taken {
		b.settle(q, o)
	}
}

func (b *Broker) settle(q *held, o outcome) {
	e := audit.Event{
		Step: q.Event.Step, Kind: audit.Approval, Op: o.op, Target: q.Event.What(), Decision: audit.Deny,
		Rule: q.Event.Rule, Reason: o.why, Milliseconds: float64(time.Since(q.asked).Milliseconds()),
	}
	if o.allow {
		e.Decision = audit.Allow
	}
	b.config.Record(e)
	if q.outcome = o; !o.allow && o.op != "withdrawn" {
		b.mu.Lock()
		b.refused, b.refusedAt = q, time.Now()
		b.mu.Unlock()
	}
	q.finish()
}

func (b *Broker) all() []*held {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.SortedFunc(maps.Values(b.pending), func(x, y *held) int { return x.asked.Compare(y.asked) })
}

// Pending returns the open questions, oldest first.
func (b *Broker) Pending() []Question {
	var questions []Question
	all := b.all()
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, q := range all {
		questions = append(questions, q.Question)
	}
	return questions
}

// Answer settles a question. After an error from the second factor it is still open.
func (b *Broker) Answer(a Answer) error {
	if a.Scope != Once && a.Scope != Session && (a.Scope != Always || !a.Allow) {
		return fmt.Errorf("an answer is for once or for the session, and a yes can be for always; not %q", a.Scope)
	}
	all := b.all()
	i := slices.IndexFunc(all, func(q *held) bool { return q.ID == a.ID })
	if i < 0 {
		return ErrSettled(a.ID)
	}
	q := all[i]
	approval, unsavable := approvalOf(&q.Event)
	if a.Scope == Always && unsavable != nil {
		return unsavable
	}
	if a.Allow {
		if err := b.verify(q, a); err != nil {
			return err
		}
	}
	b.mu.Lock()
	taken := b.takeLocked(q)
	if taken && a.Scope == Session {
		b.remembered[keyOf(&q.Event, "")] = a.Allow
	}
	b.mu.Unlock()
	if !taken {
		return ErrSettled(a.ID)
	}

	// An "always" is not remembered here, so that removing the saved approval really ends it.
	var err error
	if a.Scope == Always {
		if err = b.config.Save(approval); err != nil {
			a.Scope, err = Once, fmt.Errorf("allowed this once only: %w", err)
		}
	}
	b.settle(q, a.outcome())
	if a.Scope == Session {
		for _, twin := range b.all() { // the same command, in other folders
			if keyOf(&twin.Event, "") == keyOf(&q.Event, "") {
				b.conclude(twin, a.outcome())
			}
		}
	}
	return err
}

func (a Answer) outcome() outcome {
	o := outcome{allow: a.Allow, op: "rejected", why: "the user said no"}
	if a.Allow {
		o.op, o.why = "approved", "the user said yes"
	}
	switch a.Scope {
	case Session:
		o.why += " for this session"
	case Always:
		o.why += " for always"
	}
	return o
}

// String confirms an answer to the one who gave it.
func (a Answer) String() string {
	verb := "Rejected"
	if a.Allow {
		verb = "Allowed"
	}
	return verb + map[Scope]string{Once: " once", Session: " for this session", Always: " always"}[a.Scope]
}

// ErrSettled is the error for an answer to a question that is not open.
func ErrSettled(id string) error {
	return hint.Errorf("`belay approve --list` shows those that are", "request %q is not waiting for an answer", id)
}

func (b *Broker) verify(q *held, a Answer) error {
	switch q.Factor {
	case policy.FactorTOTP:
		return CheckCode(a.Code)
	case policy.FactorWebAuthn:
		return checkPasskey(a.Passkey, q.Challenge+":"+string(a.Scope))
	}
	return nil
}

// Reload settles the questions that a new policy has answered. It goes by a change of verdict, because the
// part that asked may have known more than judge does.
func (b *Broker) Reload() {
	p := b.config.Policy()
	for _, q := range b.all() {
		switch verdict := judge(p, &q.Event); {
		case verdict == policy.Allow && q.verdict == policy.Ask:
			b.conclude(q, outcome{true, "approved", "the policy now allows it"})
		case verdict == policy.Deny && q.verdict != policy.Deny:
			b.conclude(q, outcome{false, "rejected", "the policy now denies it"})
		}
	}
}

// Close says no to every question, now and from now on.
func (b *Broker) Close() {
	b.mu.Lock()
	b.closed = true
	b.mu.Unlock()
	for _, q := range b.all() {
		b.conclude(q, outcome{op: "withdrawn", why: "the session is ending"})
	}
}
