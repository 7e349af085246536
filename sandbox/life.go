package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/jail"
)

// The reasons for which a sandbox ends. Err, Run and Wait return errors that wrap them.
var (
	ErrClosed  = errors.New("the sandbox has ended")
	ErrTimeout = errors.New("limits.timeout was reached")
)

const (
	defaultIdle = 24 * time.Hour
	grace       = 2 * time.Second // from SIGTERM to SIGKILL
)

// life tracks how long a sandbox goes on.
type life struct {
	ctx      context.Context // its cause says why the sandbox ended
	end      context.CancelCauseFunc
	started  bool
	watchers sync.WaitGroup // goroutines that return once ctx has ended

	mu       sync.Mutex
	commands sync.WaitGroup
	running  atomic.Int32
	used     atomic.Bool // since the last look
}

// enter counts a command in, unless the sandbox has ended.
func (l *life) enter() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := context.Cause(l.ctx); err != nil {
		return err
	}
	l.commands.Add(1)
	l.running.Add(1)
	return nil
}

func (l *life) leave() {
	l.touch()
	l.running.Add(-1)
	l.commands.Done()
}

// byClose reports whether nothing but Close ended the sandbox.
func (l *life) byClose() bool { return context.Cause(l.ctx) == ErrClosed } //nolint:errorlint // the other causes wrap it

func (l *life) touch() { l.used.Store(true) }

// wait returns once every command has left. The sandbox must have ended, so that no more enter.
func (l *life) wait() {
	l.mu.Lock()
	l.mu.Unlock() //nolint:staticcheck // lets an enter that is under way finish
	l.commands.Wait()
}

// Done is closed when the sandbox ends: by Close, by `belay stop`, or on limits.timeout or limits.idle, which is
// a day by default. Close must be called all the same.
func (s *Sandbox) Done() <-chan struct{} { return s.life.ctx.Done() }

// Err returns why the sandbox ended, or nil while it runs.
func (s *Sandbox) Err() error { return context.Cause(s.life.ctx) }

// watchLife ends the sandbox when its time is up, and stops its processes whatever ended it.
func (s *Sandbox) watchLife() {
	l, limits := &s.life, s.gate.Policy().Limits
	var timeout <-chan time.Time
	if limits.Timeout > 0 {
		timeout = time.After(limits.Timeout)
	}
	const looks = 10 // so the sandbox stays at most a tenth longer than limits.idle
	idle := cmp.Or(limits.Idle, defaultIdle)
	look := time.NewTicker(max(idle/looks, time.Millisecond))
	defer look.Stop()
	for quiet := 0; l.ctx.Err() == nil; {
		select {
		case <-l.ctx.Done():
		case <-s.jail.Done():
			l.end(fmt.Errorf("%w: its first process was killed", ErrClosed))
		case <-timeout:
			l.end(hint.Errorf("allow more with --timeout or limits.timeout", "%w after %s", ErrTimeout, limits.Timeout))
		case <-look.C:
			if quiet++; l.used.Swap(false) || l.running.Load() > 0 {
				quiet = 0
			}
			if quiet >= looks {
				l.end(fmt.Errorf("%w: it was unused for %s (limits.idle)", ErrClosed, idle))
			}
		}
	}
	if l.byClose() {
		return
	}
	s.closeApprovals()
	_ = s.jail.Signal(jail.Everyone, syscall.SIGTERM)
	_ = s.jail.Signal(jail.Everyone, syscall.SIGCONT)
	for deadline := time.Now().Add(grace); l.running.Load() > 0 && time.Now().Before(deadline); {
		time.Sleep(5 * time.Millisecond)
	}
	s.jail.Halt()
}
