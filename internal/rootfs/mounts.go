package rootfs

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/policy"
)

// Writable returns the host folders that a sandbox can change: the given ones, and those of its rw mounts.
func Writable(f policy.Filesystem, folders ...string) hostexec.Writable {
	for _, m := range f.Mounts {
		if real, err := filepath.EvalSymlinks(m.Path); err == nil && m.Access == policy.AccessRW {
			folders = append(folders, real)
		}
	}
	return folders
}

// Grant adds the policy's mounts, sockets and devices. None may lead into or through one of the closed folders,
// and none that is writable may hold one of the kept paths.
func (p *Plan) Grant(f policy.Filesystem, closed hostexec.Writable, kept []string) error {
	kinds := map[policy.Access]jail.Kind{
		policy.AccessRO: jail.ReadOnly, policy.AccessRW: jail.Writable, policy.AccessOverlay: jail.Overlay,
	}
	// Reversed, so that of two for one path the upper layer's is on top.
	for _, m := range slices.Backward(f.Mounts) {
		if m.Access == policy.AccessTmpfs {
			if err := p.tmpfs(m.Path, closed); err != nil {
				return err
			}
			continue
		}
		real, err := p.grant("filesystem.mounts", m.Path, kinds[m.Access], closed)
		if err != nil {
			return err
		}
		if real == "/dev" {
			return hint.Errorf("name each device in filesystem.devices", "filesystem.mounts: the sandbox needs /dev for itself")
		}
		for _, path := range kept {
			if m.Access == policy.AccessRW && hostexec.Within(path, real) {
				return hint.Errorf("name a narrower folder, or use access: overlay",
					"filesystem.mounts: %s cannot be writable, as the sandbox could then change %s", m.Path, path)
			}
		}
	}
	for _, path := range f.Sockets {
		if info, err := os.Stat(path); err == nil && info.Mode().Type() != fs.ModeSocket {
			return hint.Errorf("name the socket itself; other files go in filesystem.mounts", "filesystem.sockets: %s is not a socket", path)
		}
		if _, err := p.grant("filesystem.sockets", path, jail.Device, closed); err != nil {
			return err
		}
	}
	for _, path := range f.Devices {
		real, err := p.grant("filesystem.devices", path, jail.Device, closed)
		if err != nil {
			return err
		}
		if real == "/dev" || !hostexec.Within(real, "/dev") {
			return hint.Errorf("name a device or a folder of them, such as /dev/dri", "filesystem.devices: %s is not beneath /dev", path)
		}
	}
	return nil
}

// tmpfs empties a folder under each of its names, since it may be meant to hide a part of another mount.
func (p *Plan) tmpfs(path string, closed hostexec.Writable) error {
	real, ok := p.config.Writable.Resolve(path)
	if !ok {
		real = path
	}
	if closed.Holds(real) {
		return errClosed("filesystem.mounts", path)
	}
	if real == "/" || real == "/dev" || slices.ContainsFunc([]string{"/proc", "/dev/pts", "/.belay"}, func(dir string) bool { return hostexec.Within(real, dir) }) {
		return hint.Errorf("choose another folder", "filesystem.mounts: the sandbox needs %s for itself", path)
	}
	p.add(jail.Mount{Kind: jail.Tmpfs, Target: real, Size: p.config.TmpSize})
	p.alias(path, real)
	return nil
}

func (p *Plan) grant(key, path string, kind jail.Kind, closed hostexec.Writable) (string, error) {
	if _, err := os.Stat(path); err != nil {
		return "", hint.Errorf("make it, or take it out of the policy", "%s: %w", key, err)
	}
	real, ok := closed.Resolve(path)
	if !ok || real == "/" || hostexec.Within(real, "/proc") {
		return "", errClosed(key, path)
	}
	// Inside a writable mount, an earlier sandbox may have swapped a folder for a link to anywhere.
	if _, ok := p.config.Writable.Resolve(path); !ok && real != path && !p.isWritableRoot(path, real) {
		return "", hint.Errorf("name the place that it leads to", "%s: %s leads through a symlink that a sandbox could have made", key, path)
	}
	p.add(jail.Mount{Kind: kind, Source: real, Target: real, Size: p.config.TmpSize})
	p.alias(path, real)
	return real, nil
}

// isWritableRoot reports whether the only writable folder on the way to real is real itself.
func (p *Plan) isWritableRoot(path, real string) bool {
	others := slices.DeleteFunc(slices.Clone(p.config.Writable), func(dir string) bool { return dir == real })
	_, ok := others.Resolve(path)
	return ok
}

func errClosed(key, path string) error {
	return hint.Errorf("the workspace is there already; for native speed in a part of it, see filesystem.unprotected",
		"%s: %s would expose the workspace, belay's state, trash or log, /proc or the whole host", key, path)
}
