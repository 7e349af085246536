package sandbox

import (
	"io/fs"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/limits"
	"github.com/belay-sandbox/belay/policy"
)

// hits remembers the limits that were run into.
type hits struct {
	sync.Mutex
	told      map[string]time.Time // when the user last heard of each
	refusal   error                // the latest that made something fail
	refusedAt time.Time
}

func (s *Sandbox) openLimits(p *policy.Policy) (err error) {
	s.hits.told = map[string]time.Time{}
	l := p.Limits
	// Init may share both, and would crash before it could say why.
	if l.Pids > 0 && l.Pids < 16 || l.Memory > 0 && l.Memory < 16<<20 {
		return hint.Errorf("set limits.pids to at least 16, and limits.memory to at least 16MiB", "the limits leave no room for the sandbox's own first process")
	}
	s.limits, err = limits.Open(limits.Config{
		Memory: int64(l.Memory), CPU: l.CPU, Pids: int64(l.Pids), IORead: int64(l.IORead), IOWrite: int64(l.IOWrite),
		DefaultPids: policy.DefaultPids, Shared: s.config.Isolation == Minimal,
	})
	if err != nil {
		return err
	}
	s.later(s.limits.Close)
	if caveat := s.limits.Caveat(); caveat != "" {
		s.notice(caveat)
	}
	return nil
}

func (s *Sandbox) planLimits(spec *jail.Spec) {
	spec.Processes = s.limits.Rlimit()
	for _, tasks := range s.limits.Tasks() {
		spec.Tasks = append(spec.Tasks, int(tasks.Fd()))
	}
}

// watchLimits reports the limits that a long command runs into while it goes on.
func (s *Sandbox) watchLimits() {
	look := time.NewTicker(time.Second)
	defer look.Stop()
	for {
		select {
		case <-s.Done():
			return
		case <-look.C:
			_ = s.reportLimits(time.Time{})
		}
	}
}

// reportLimits logs the limits run into since the last call, and tells the user. A caller that has a failure to
// explain passes when the failed thing began, and gets any limit that refused something since then.
func (s *Sandbox) reportLimits(began time.Time) error {
	var proc fs.FS
	if !s.life.byClose() { // after which there is no process left to count
		proc = os.DirFS("/proc/self/fd/" + strconv.Itoa(s.jail.Proc()))
	}
	h, explaining := &s.hits, !began.IsZero()
	h.Lock()
	defer h.Unlock()
	for _, hit := range s.limits.Hits(proc) {
		e := Event{Kind: audit.Session, Op: audit.OpLimit, Target: "limits." + hit.Key, Reason: hit.String()}
		if hit.Refused {
			e.Decision, e.Hint = audit.Deny, "raise limits."+hit.Key
			h.refusal, h.refusedAt = hint.Errorf(e.Hint, "%s", hit), time.Now()
		}
		s.record(e)
		if (!explaining || !hit.Refused) && time.Since(h.told[hit.Key]) > time.Minute && !s.fullScreen() {
			h.told[hit.Key] = time.Now()
			s.notice(hit.String())
		}
	}
	if explaining && h.refusedAt.After(began) {
		return h.refusal
	}
	return nil
}

// recordEnd logs what the session consumed, and why it ended if that was not by Close.
func (s *Sandbox) recordEnd() {
	_ = s.reportLimits(time.Time{}) // there is no command left to blame
	used := s.limits.Usage(s.jail.Usage())
	e := Event{
		Kind: audit.Session, Op: audit.OpEnd, Milliseconds: milliseconds(time.Since(s.began)),
		CPUMilliseconds: milliseconds(used.CPU), PeakMemory: used.PeakMemory, BytesRead: used.Read, BytesWritten: used.Written,
		Status: s.agentStatus.Load(),
	}
	if !s.life.byClose() {
		e.Reason = s.Err().Error()
	}
	s.record(e)
}

func milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }
