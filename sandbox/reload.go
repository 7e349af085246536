package sandbox

import (
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/trust"
	"github.com/belay-sandbox/belay/policy"
)

// A stamp changes when a file does.
type stamp struct {
	inode uint64
	size  int64
	ctime unix.Timespec
}

func stampsOf(files []string) []stamp {
	stamps := make([]stamp, len(files))
	for i, file := range files {
		var st unix.Stat_t
		if unix.Stat(file, &st) == nil {
			stamps[i] = stamp{st.Ino, st.Size, st.Ctim}
		}
	}
	return stamps
}

// watchPolicy reloads the policy once its files have changed and then held still, so that a save is never read
// half-written. It polls, because closing an inotify group would add milliseconds to every exit.
func (s *Sandbox) watchPolicy() {
	tick := time.NewTicker(200 * time.Millisecond)
	defer tick.Stop()
	loaded := stampsOf(s.gate.Policy().Files())
	for seen := loaded; ; {
		select {
		case <-s.Done():
			return
		case <-tick.C:
		}
		now := stampsOf(s.gate.Policy().Files())
		if slices.Equal(now, seen) && !slices.Equal(now, loaded) {
			loaded = now
			if err := s.reload(); err != nil {
				s.notice("keeping the last good policy: " + err.Error())
			}
		}
		seen = now
	}
}

// reload puts the policy's files in force as they are now.
func (s *Sandbox) reload() error {
	s.reloading.Lock()
	defer s.reloading.Unlock()
	next, err := policy.Load(s.config.Policy)
	if err == nil {
		err = trust.Check(s.workspace, next)
	}
	if err != nil {
		return err
	}
	if keys := s.gate.Policy().NeedsRestart(next); len(keys) > 0 {
		s.notice("a change of " + strings.Join(keys, ", ") + " takes effect in the next session")
	}
	if next, err = s.gate.Policy().Live(next); err != nil {
		return err
	}
	s.gate.SetPolicy(next)
	s.files.reload()
	s.proxy.Reload()
	s.commands.Reload()
	return nil
}
