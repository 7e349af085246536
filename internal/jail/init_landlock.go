package jail

import (
	"errors"
	"fmt"

	ll "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
)

const (
	accessRead = ll.AccessFSExecute | ll.AccessFSReadFile | ll.AccessFSReadDir
	accessFile = ll.AccessFSExecute | ll.AccessFSReadFile | ll.AccessFSWriteFile | ll.AccessFSTruncate | ll.AccessFSIoctlDev
	accessAll  = ll.AccessFSResolveUnix - 1
	// Only a socket made outside the sandbox needs this, so no folder has it.
	accessHostSocket = ll.AccessFSResolveUnix
)

// Landlock returns the version of Landlock that the kernel has, or 0.
func Landlock() int {
	abi, err := ll.LandlockGetABIVersion()
	if err != nil {
		return 0
	}
	return abi
}

// handled returns what this version of Landlock is to restrict.
func handled(abi int, spec *Spec, shared bool) (attr ll.RulesetAttr) {
	since := func(version int, bits uint64) uint64 {
		if abi < version {
			return 0
		}
		return bits
	}
	attr.Scoped = since(6, ll.ScopeAbstractUnixSocket|ll.ScopeSignal)
	// File rules forbid mounting, and in version 1 every rename between folders. Behind namespaces they are only a
	// second wall, and not worth either.
	if shared || abi >= 2 && !spec.Nested {
		attr.HandledAccessFS = ll.AccessFSRefer - 1 | since(2, ll.AccessFSRefer) | since(3, ll.AccessFSTruncate) |
			since(5, ll.AccessFSIoctlDev) | since(9, ll.AccessFSResolveUnix)
	}
	if shared {
		attr.HandledAccessNet = since(4, ll.AccessNetConnectTCP) | since(10, ll.AccessNetConnectSendUDP)
	}
	return attr
}

// landlockRules returns a rule set that allows what the mounts are meant to, or -1 if there is none to be had.
func landlockRules(spec *Spec, shared bool) (int, error) {
	abi := Landlock()
	if abi == 0 && shared {
		return -1, hint.Errorf(askDoctor, "--isolation minimal needs Landlock, which this kernel lacks")
	}
	attr := handled(abi, spec, shared)
	if attr == (ll.RulesetAttr{}) {
		return -1, nil
	}
	rules, err := ll.LandlockCreateRuleset(&attr, 0)
	if err != nil {
		return -1, fmt.Errorf("cannot make Landlock rules: %w", err)
	}
	for path, access := range landlockPaths(spec, shared) {
		err = errors.Join(err, allowPath(rules, path, access&attr.HandledAccessFS))
	}
	if attr.HandledAccessNet != 0 {
		for _, port := range spec.Ports {
			err = errors.Join(err, ll.LandlockAddNetPortRule(rules, &ll.NetPortAttr{AllowedAccess: ll.AccessNetConnectTCP, Port: uint64(port)}, 0))
		}
	}
	if err != nil {
		unix.Close(rules)
		return -1, fmt.Errorf("cannot make Landlock rules: %w", err)
	}
	return rules, nil
}

func landlockPaths(spec *Spec, shared bool) map[string]uint64 {
	paths := map[string]uint64{"/": accessRead, "/dev": accessAll, "/proc": accessFile}
	if shared {
		// Not /dev/pts, where the user's other terminals are.
		paths = map[string]uint64{"/proc": accessRead, "/sys/devices/system/cpu": accessRead}
		for _, name := range devices {
			paths["/dev/"+name] = accessFile
		}
	}
	for _, m := range spec.Mounts {
		path := m.Target
		if shared {
			path = m.Source
		}
		switch m.Kind {
		case ReadOnly, System:
			if shared {
				paths[path] |= accessRead
			}
		case Device:
			paths[path] |= accessAll | accessHostSocket
		case Writable, Home, Tmpfs, Overlay, Fuse:
			paths[path] |= accessAll
		}
	}
	return paths
}

func allowPath(rules int, path string, access uint64) error {
	if access == 0 {
		return nil
	}
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) {
		return nil // an optional mount
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	defer unix.Close(fd)
	if !isDir(fd) {
		access &= accessFile | accessHostSocket
	}
	return ll.LandlockAddPathBeneathRule(rules, &ll.PathBeneathAttr{AllowedAccess: access, ParentFd: fd}, 0)
}

func landlockRestrict(rules int) error {
	if rules < 0 {
		return nil
	}
	if err := ll.LandlockRestrictSelf(rules, 0); err != nil {
		return fmt.Errorf("cannot apply Landlock rules: %w", err)
	}
	return nil
}
