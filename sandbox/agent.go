package sandbox

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/internal/furnish"
	"github.com/belay-sandbox/belay/internal/rootfs"
	"github.com/belay-sandbox/belay/policy"
)

const loginSyncInterval = 500 * time.Millisecond

// furnishHome puts the user's settings and the shared logins in the private home. Nothing here is a protection, so
// a failure is only told: otherwise a sandbox could keep the next one from starting.
func (s *Sandbox) furnishHome(p *policy.Policy) {
	f := p.Filesystem
	config := furnish.Config{Home: s.home, From: rootfs.HostHome(), Writable: s.writable, Copy: f.HomeCopy, Files: map[string]string{}, Skip: f.HomeLogins}
	var standIns []string
	for _, c := range p.Credentials {
		config.Secrets = append(config.Secrets, os.Getenv(c.Env), c.Secret())
		if i := slices.IndexFunc(s.env, func(v string) bool { return strings.HasPrefix(v, c.Env+"=") }); i >= 0 {
			standIns = append(standIns, "${"+c.Env+"}", s.env[i][len(c.Env)+1:])
		}
	}
	for name, content := range f.HomeFiles {
		config.Files[name] = strings.NewReplacer(standIns...).Replace(content)
	}
	if err := furnish.Fill(config); err != nil {
		s.notice("the private home is incomplete: " + err.Error())
	}
	// A home that is thrown away is for code that should neither read the login nor replace it.
	if len(f.HomeLogins) > 0 && f.Home != policy.HomeSession {
		s.shareLogins(furnish.NewLogins(s.home, filepath.Join(s.stateDir, "logins"), f.HomeLogins))
	}
}

func (s *Sandbox) shareLogins(logins *furnish.Logins) {
	told := false
	sync := func(settle time.Duration) {
		if err := logins.Sync(settle); err != nil && !told {
			told = true
			s.notice("the login is not shared with other workspaces: " + err.Error())
		}
	}
	sync(0)
	s.later(func() error { sync(0); return nil })
	s.life.watchers.Go(func() {
		for {
			select {
			case <-s.life.ctx.Done():
				return
			case <-time.After(loginSyncInterval):
				sync(loginSyncInterval / 5)
			}
		}
	})
}
