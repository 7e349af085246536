// Package rootfs works out what of the host a sandbox sees besides its workspace: the system folders, the user's
// toolchains, the policy's mounts, and a few made-up files. It only plans; package jail mounts.
//
// It trusts the host's environment and dotfiles, and no path that leads through a place that a sandbox can write.
package rootfs

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/jail"
)

// systemFolders are shown read-only where they exist.
var systemFolders = [...]string{
	"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt",
	"/nix/store", "/nix/var/nix/profiles", "/run/current-system", "/gnu/store", // NixOS and Guix
	"/var/lib/ca-certificates", "/var/cache/fontconfig",
}

// Reserved reports whether a sandbox needs a path for something other than its workspace.
func Reserved(path string) bool {
	within := func(dir string) bool { return hostexec.Within(path, dir) }
	holds := func(dir string) bool { return hostexec.Within(dir, path) }
	return slices.ContainsFunc(systemFolders[:], holds) || slices.Contains([]string{"/tmp", "/run", "/dev/shm"}, path) ||
		slices.ContainsFunc([]string{"/proc", "/sys", "/dev", "/.belay"}, within) && !within("/dev/shm")
}

// Config is what a plan depends on.
type Config struct {
	Workspace string
	Home      string // the host folder to use as $HOME
	TmpSize   int64
	Program   string            // the first command, which is made visible if it is not on PATH
	Writable  hostexec.Writable // what sandboxes can write

	// Scratch, if set, is a host folder to use for /tmp and for made-up files, as there will be no mount namespace.
	Scratch string
}

// Plan is a list of mounts, and the variables that go with it.
type Plan struct {
	Mounts []jail.Mount
	Env    []string

	config   Config
	hostHome string // free of symlinks
}

// New plans everything but the policy's own mounts.
func New(c Config) (*Plan, error) {
	p := &Plan{config: c, hostHome: HostHome()}
	for _, dir := range systemFolders {
		if to, err := os.Readlink(dir); err == nil {
			p.add(jail.Mount{Kind: jail.Symlink, Source: to, Target: dir})
		}
		if real, ok := c.Writable.Resolve(dir); ok && !p.shows(real) {
			p.add(jail.Mount{Kind: jail.System, Source: real, Target: real})
		}
	}
	p.add(jail.Mount{Kind: jail.Home, Source: c.Home, Target: p.hostHome})
	if c.Scratch != "" {
		tmp := filepath.Join(c.Scratch, "tmp")
		if err := os.Mkdir(tmp, 0o700); err != nil {
			return nil, err
		}
		p.add(jail.Mount{Kind: jail.Writable, Source: tmp, Target: tmp})
		p.Env = append(p.Env, "HOME="+c.Home, "TMPDIR="+tmp)
	} else {
		p.privateFolders()
		p.accounts()
	}
	p.toolchains()
	return p, p.git()
}

// HostHome returns the user's real home, which is also where the private one appears inside.
func HostHome() string {
	home := os.Getenv("HOME")
	if real, err := hostexec.Real(home); err == nil {
		home = real
	}
	if !filepath.IsAbs(home) || filepath.Clean(home) == "/" {
		return "/home/belay"
	}
	return filepath.Clean(home)
}

func (p *Plan) privateFolders() {
	varTmp := jail.Mount{Kind: jail.Symlink, Source: "/tmp", Target: "/var/tmp"}
	if hostexec.Within(p.config.Workspace, varTmp.Target) || hostexec.Within(p.hostHome, varTmp.Target) {
		varTmp = jail.Mount{Kind: jail.Tmpfs, Target: varTmp.Target, Size: p.config.TmpSize} // a link would move them
	}
	p.Mounts = slices.Insert(p.Mounts, 0, // beneath the home, should that be /tmp
		jail.Mount{Kind: jail.Tmpfs, Target: "/tmp", Size: p.config.TmpSize},
		jail.Mount{Kind: jail.Tmpfs, Target: "/dev/shm", Size: p.config.TmpSize}, varTmp)
	p.add(jail.Mount{Kind: jail.Symlink, Source: "/run", Target: "/var/run"})
	p.alias(os.Getenv("HOME"), p.hostHome)
	p.Env = append(p.Env, "HOME="+p.hostHome)
	if os.Geteuid() == 0 { // root's tar restores owners, which takes a capability
		p.Env = append(p.Env, "TAR_OPTIONS=--no-same-owner")
	}
}

func (p *Plan) add(m jail.Mount) { p.Mounts = append(p.Mounts, m) }

// alias keeps a path working that reaches real through symlinks on the host.
func (p *Plan) alias(written, real string) {
	if written = filepath.Clean(written); !filepath.IsAbs(written) || written == real || written == "/" {
		return
	}
	for _, m := range p.Mounts {
		if m.Kind == jail.Symlink && hostexec.Within(written, m.Target) {
			return
		}
	}
	p.add(jail.Mount{Kind: jail.Symlink, Source: real, Target: written, Optional: true})
}

// shows reports whether the host's file at real already appears at the same place.
func (p *Plan) shows(real string) bool {
	for _, m := range slices.Backward(p.Mounts) {
		if hostexec.Within(real, m.Target) && m.Kind != jail.Symlink {
			return m.Source == m.Target
		}
	}
	return false
}

// File makes a read-only file, and returns where commands find it.
func (p *Plan) File(name string, data []byte) (string, error) {
	path := filepath.Join(cmp.Or(p.config.Scratch, "/.belay"), name)
	if p.config.Scratch == "" {
		p.add(jail.Mount{Kind: jail.File, Target: path, Data: data})
		return path, nil
	}
	p.add(jail.Mount{Kind: jail.ReadOnly, Source: path, Target: path})
	return path, os.WriteFile(path, data, 0o600)
}

// Hide returns the mounts that keep each of the host's paths from showing through a folder above it.
func Hide(mounts []jail.Mount, paths ...string) (covers []jail.Mount) {
	for _, m := range mounts {
		switch m.Kind {
		case jail.ReadOnly, jail.System, jail.Writable, jail.Overlay:
			for _, path := range paths {
				if rest, ok := strings.CutPrefix(path, m.Source+"/"); ok {
					covers = append(covers, jail.Mount{Kind: jail.Cover, Source: path, Target: m.Target + "/" + rest})
				}
			}
		}
	}
	return covers
}
