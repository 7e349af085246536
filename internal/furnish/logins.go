package furnish

import (
	"bytes"
	"errors"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Logins keeps some files of a private home the same as in every other home that names them, through a store of
// the newest versions. It copies, because agents save by rename, which a mounted file refuses and a link does not
// survive, and because a shared folder would share the agent's hooks and history too.
type Logins struct {
	home, store home
	names       []string
	present     map[string]bool // at the last Sync
	missed      map[string]bool // gone at the last Sync, perhaps only to be written again
}

// NewLogins returns the logins at names in the private home at dir.
func NewLogins(dir, store string, names []string) *Logins {
	return &Logins{home: home(dir), store: home(store), names: names, present: map[string]bool{}, missed: map[string]bool{}}
}

// Sync copies each file in the direction of the older one, and passes on a logout, which is an empty file in the
// store. It leaves alone a file written less than settle ago, which may be only half there.
func (l *Logins) Sync(settle time.Duration) error {
	if err := os.MkdirAll(string(l.store), 0o700); err != nil {
		return err
	}
	lock, err := os.Open(string(l.store))
	if err != nil {
		return err
	}
	defer lock.Close()
	// A session that was stopped with Ctrl-Z may hold the lock for days, and then the rest go on without it.
	for range 100 {
		if unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
			break
		}
		time.Sleep(2 * time.Millisecond)
	}
	for _, name := range l.names {
		err = errors.Join(err, l.sync(name, settle))
	}
	return err
}

func (l *Logins) sync(name string, settle time.Duration) error {
	key := url.PathEscape(name)
	theirs, stored, err := l.store.read(key)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	file, written, err := l.home.read(name) // anything but a regular file counts as none
	ours, merged, ok := formatOf(name)(file, theirs)
	if !ok {
		return nil
	}
	// A logout leaves the folder. `rm -rf ~` does not, and should cost no other workspace its login.
	deleted := l.present[name] && (errors.Is(err, fs.ErrNotExist) && l.home.has(filepath.Dir(name)) || len(file) > 0 && len(ours) == 0)
	if l.missed[name] = deleted && settle > 0 && !l.missed[name]; l.missed[name] || settle > 0 && time.Since(written).Abs() < settle {
		return nil
	}
	l.present[name] = len(ours) > 0
	switch {
	case bytes.Equal(ours, theirs):
		return nil
	case deleted:
		return l.store.write(key, nil, 0o600, time.Time{})
	case len(ours) > 0 && !written.Before(stored):
		return l.store.write(key, ours, 0o600, written)
	case len(merged) == 0:
		l.home.remove(name)
		l.present[name] = false
		return nil
	}
	err = l.home.write(name, merged, 0o600, stored)
	l.present[name] = err == nil && len(theirs) > 0
	return err
}
