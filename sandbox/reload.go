package sandbox

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/trust"
	"github.com/belay-sandbox/belay/policy"
)

const lookEvery = 200 * time.Millisecond

// livePolicy is what a sandbox knows of its policy's files.
type livePolicy struct {
	mu      sync.Mutex
	good    stamps // as the policy in force found them
	tried   stamps // as the latest attempt to load them did
	failure error  // of that attempt
}

// stamps holds, for each file that exists, a value that changes when the file does.
type stamps map[string]stamp

type stamp struct {
	inode uint64
	size  int64
	ctime unix.Timespec
}

func stampsOf(p *policy.Policy) stamps {
	all := stamps{}
	for _, file := range p.Files() {
		var st unix.Stat_t
		if unix.Stat(file, &st) == nil {
			all[file] = stamp{st.Ino, st.Size, st.Ctim}
		}
	}
	return all
}

// follow starts from a policy that was read after since. A file that is newer than that may have changed after
// it was read, and counts as not tried.
func (l *livePolicy) follow(p *policy.Policy, since time.Time) {
	since = since.Add(-10 * time.Millisecond) // file times lag by a tick of the kernel's clock
	l.good = stampsOf(p)
	l.tried = maps.Clone(l.good)
	maps.DeleteFunc(l.tried, func(_ string, s stamp) bool { return s.ctime.Nano() >= since.UnixNano() })
}

// watchPolicy reloads the policy once its files have changed and then held still, so that a save is not read
// half-written. It polls, because closing an inotify group would add milliseconds to every exit.
func (s *Sandbox) watchPolicy() {
	tick := time.NewTicker(lookEvery)
	defer tick.Stop()
	var seen stamps
	for looks := 1; ; looks++ {
		select {
		case <-s.Done():
			return
		case <-tick.C:
		}
		now := stampsOf(s.gate.Policy())
		s.live.mu.Lock()
		// What is missing may lie in no file of the policy in force: trust, or a file newly named in extends.
		retry := s.live.failure != nil && looks%3 == 0
		if maps.Equal(now, seen) && (retry || !maps.Equal(now, s.live.tried)) {
			s.reloadLocked()
		}
		s.live.mu.Unlock()
		seen = now
	}
}

// reload puts the policy's files in force as they are now.
func (s *Sandbox) reload() error {
	s.live.mu.Lock()
	defer s.live.mu.Unlock()
	if s.reloadLocked(); s.live.failure != nil {
		return hint.Errorf("the session follows once that is put right", "session %s keeps its last good policy: %s", s.id, oneLine(s.live.failure))
	}
	return nil
}

func (s *Sandbox) reloadLocked() {
	l, old := &s.live, s.gate.Policy()
	now := stampsOf(old)
	edited, earlier := !maps.Equal(now, l.tried), l.failure
	next, restart, err := s.loadAgain(old)
	if l.tried, l.failure = now, err; err != nil {
		if edited || earlier == nil || earlier.Error() != err.Error() {
			s.tellReload("the last good policy stays: "+oneLine(err), true)
		}
		return
	}
	s.gate.SetPolicy(next)
	s.files.reload()
	s.proxy.Reload()
	s.commands.Reload()
	s.broker.Reload()

	// Whoever saves an approval is told by the command that they ran.
	byHand := func(all stamps) stamps {
		all = maps.Clone(all)
		delete(all, s.workspace.Saved())
		return all
	}
	news := earlier != nil || !maps.Equal(byHand(now), byHand(l.good))
	l.good = stampsOf(next)
	switch {
	case news && len(restart) > 0:
		s.tellReload("the policy was reloaded, but a change of "+strings.Join(restart, ", ")+" needs a restart", true)
	case news:
		s.tellReload("the policy was reloaded", false)
	}
}

// loadAgain returns the policy to go on with, and the changed keys that it leaves as they were.
func (s *Sandbox) loadAgain(old *policy.Policy) (next *policy.Policy, restart []string, err error) {
	if next, err = policy.Load(s.config.Policy); err != nil {
		return nil, nil, err
	}
	now := stampsOf(old) // after the load, so that it cannot have read a change that is not seen here
	unguarded := !s.config.Isolation.hasFuse()
	for _, file := range slices.Concat(next.Files(), old.Files()) {
		switch before, after := s.live.good[file], now[file]; {
		case before == after || file == s.workspace.Saved():
		case unguarded && s.writable.Holds(file): // the sandbox could have dropped its own rules
			return nil, nil, fmt.Errorf("with --isolation %s, a change of %s needs a restart", s.config.Isolation, file)
		case after == stamp{} && slices.Contains(next.Files(), file): // the defaults would have none of its rules
			return nil, nil, hint.Errorf("put it back, or leave an empty one for the defaults", "%s is gone", file)
		}
	}
	if err := trust.Check(s.workspace, next); err != nil {
		return nil, nil, err
	}
	live, restart, err := old.Live(next)
	if f, g := old.Filesystem, next.Filesystem; unguarded && (f.Workspace != g.Workspace || f.ReadOnly != g.ReadOnly) {
		restart = append(restart, "the workspace's access")
	}
	return live, restart, err
}

// tellReload logs how a reload went and tells the user, over a full-screen program only if it is urgent.
func (s *Sandbox) tellReload(line string, urgent bool) {
	s.record(Event{Kind: audit.Session, Op: audit.OpReload, Target: "policy", Reason: line})
	if urgent || !s.fullScreen() {
		s.notice(line)
	}
}

// oneLine gives the first mistake of an error with its hint, and counts the others.
func oneLine(err error) string {
	more := ""
	if all, ok := errors.AsType[policy.Problems](err); ok {
		if err = all[0]; len(all) > 1 {
			more = fmt.Sprintf("; `belay policy check` shows %d more", len(all)-1)
		}
	}
	if fix := hint.Of(err); fix != "" {
		more = "; " + fix + more
	}
	return err.Error() + more
}
