package furnish

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/policy"
)

const (
	// ledger lists the version of each file that Fill last wrote. A sandbox that forges it spoils only its own home.
	ledger   = ".belay-copied-v1"
	maxFiles = 10_000
)

// Config says what goes in a private home. All names start at a home.
type Config struct {
	Home     string            // the private home
	From     string            // the user's
	Writable hostexec.Writable // nothing is copied from or through these
	Copy     []string          // files and folders, where they exist
	Skip     []string          // files that are never copied
	Secrets  []string          // values to keep out of the copies, besides what looks like a secret
	Files    map[string]string // files to make
}

type filler struct {
	Config
	before, now map[string]string // versions, by name
	err         error             // the first
}

// Fill writes the files that are missing from the home or have changed at their source, and removes the copies
// whose source is gone. So what an agent changes inside stays, until the user changes the same file.
func Fill(c Config) error {
	if len(c.Copy)+len(c.Files) == 0 {
		return nil
	}
	f, h := &filler{Config: c, now: map[string]string{}}, home(c.Home)
	data, _, _ := h.read(ledger)
	_ = json.Unmarshal(data, &f.before) // without it, everything is written again
	for name, content := range c.Files {
		if version := fmt.Sprintf("%x", sha256.Sum256([]byte(content))); !f.current(name, version) {
			f.put(name, version, []byte(content), 0o600)
		}
	}
	for _, name := range c.Copy {
		if real, ok := c.Writable.Resolve(filepath.Join(c.From, name)); ok {
			f.copy(name, real, real != filepath.Join(c.From, name))
		}
	}
	for name, version := range f.before {
		switch {
		case f.now[name] != "":
		case slices.ContainsFunc(c.Copy, func(root string) bool { return hostexec.Within(name, root) }):
			h.remove(name)
		default:
			f.now[name] = version // another preset's
		}
	}
	if maps.Equal(f.before, f.now) {
		return f.err
	}
	data, _ = json.Marshal(f.now)
	return cmp.Or(f.err, h.write(ledger, data, 0o600, time.Time{}))
}

// copy copies the file or folder at real. linked says that a symlink led here, perhaps into a repository in which
// some other sandbox has worked, so that the links found here are not the user's own.
func (f *filler) copy(name, real string, linked bool) {
	info, err := os.Lstat(real)
	switch {
	case err != nil || f.Writable.Holds(real):
	case len(f.now) >= maxFiles:
		f.err = cmp.Or(f.err, fmt.Errorf("filesystem.home_copy has more than %d files: use a mount for large folders", maxFiles))
	case info.Mode().Type() == fs.ModeSymlink && !linked:
		if to, ok := f.Writable.Resolve(real); ok && !hostexec.Within(real, to) {
			f.copy(name, to, true)
		}
	case info.IsDir() && info.Name() != ".git":
		entries, _ := os.ReadDir(real) // what the user cannot read, the agent would not have read either
		for _, e := range entries {
			f.copy(name+"/"+e.Name(), real+"/"+e.Name(), linked)
		}
	case info.Mode().IsRegular() && info.Size() <= maxFile && f.now[name] == "":
		version := versionOf(real, info)
		if f.current(name, version) || slices.Contains(f.Skip, name) || policy.SecretName(name) || policy.SecretName(real) {
			return
		}
		data, _, err := home("/").read(real[1:])
		if f.err = cmp.Or(f.err, err); err == nil {
			f.put(name, version, withoutSecrets(name, data, f.Secrets), info.Mode()&0o700|0o600)
		}
	}
}

func versionOf(real string, info fs.FileInfo) string {
	return fmt.Sprintf("%s %d %d %o", real, info.Size(), info.ModTime().UnixNano(), info.Mode())
}

// current reports whether this version of a file was written before and is still there, and then keeps it.
func (f *filler) current(name, version string) bool {
	if f.before[name] != version || !home(f.Home).has(name) {
		return false
	}
	f.now[name] = version
	return true
}

func (f *filler) put(name, version string, data []byte, mode fs.FileMode) {
	err := home(f.Home).write(name, data, mode, time.Time{})
	if f.err = cmp.Or(f.err, err); err == nil {
		f.now[name] = version
	}
}
