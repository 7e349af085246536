package sandbox

import (
	"io/fs"
	"os"
	"strconv"
	"time"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/limits"
	"github.com/belay-sandbox/belay/policy"
)

func (s *Sandbox) openLimits(p *policy.Policy) (err error) {
	l := p.Limits
	s.limits, err = limits.Open(limits.Config{
		Memory: int64(l.Memory), CPU: l.CPU, Pids: int64(l.Pids), IORead: int64(l.IORead), IOWrite: int64(l.IOWrite),
		DefaultPids: policy.DefaultPids,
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
	if s.config.Isolation != Minimal { // with no user namespace it would count all of the user's processes
		spec.Processes = s.limits.Rlimit()
	}
	for _, tasks := range s.limits.Tasks() {
		spec.Tasks = append(spec.Tasks, int(tasks.Fd()))
	}
}

// reportLimits logs the limits run into since the last call, and returns one that made something fail.
func (s *Sandbox) reportLimits() (refused error) {
	var proc fs.FS
	if s.config.Isolation != Minimal {
		proc = os.DirFS("/proc/self/fd/" + strconv.Itoa(s.jail.Proc()))
	}
	for _, hit := range s.limits.Hits(proc) {
		e := Event{Kind: audit.Session, Op: "limit", Target: "limits." + hit.Key, Reason: hit.String()}
		if hit.Refused {
			e.Decision, e.Hint = audit.Deny, "raise limits."+hit.Key
			refused = hint.Errorf(e.Hint, "%s", hit)
		}
		s.record(e)
	}
	return refused
}

// recordEnd logs what the session consumed, and why it ended if that was not by Close.
func (s *Sandbox) recordEnd() {
	_ = s.reportLimits() // there is no command left to blame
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
