package jail

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
)

var devices = [...]string{"null", "zero", "full", "random", "urandom", "tty"}

const (
	noSuid = unix.MOUNT_ATTR_NOSUID
	plain  = noSuid | unix.MOUNT_ATTR_NODEV
	sealed = plain | unix.MOUNT_ATTR_RDONLY
)

// A tree is the sandbox's root while it is built. Until the pivot at the end, paths name the host's files, and the
// new root is reached only through its descriptor, so no symlink in it can lead out.
type tree struct {
	root    int
	placed  []Mount // what is mounted so far, in order
	covers  []int   // the empty folders, which stay writable until the mount points in them exist
	scratch int     // how many names under scratchDir are taken
}

// scratchDir holds the files that are mounted over others. In the end it is hidden.
const scratchDir = ".belay/scratch"

// newTree makes a root with what every sandbox has.
func newTree() (*tree, error) {
	t := &tree{}
	if err := t.begin(); err != nil {
		return nil, hint.Errorf(privilegeHint(), "cannot mount in the sandbox: %w", err)
	}
	return t, t.kernelFolders()
}

// build adds mounts and makes the tree the root. serve hands /dev/fuse to the supervisor, for the i'th mount.
func (t *tree) build(mounts []Mount, trees []int, serve func(i, fd int, connection uint32)) error {
	defer unix.Close(t.root)
	// Until now the host's new mounts have reached this namespace, such as an autofs folder that the plan touched.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return hint.Errorf(privilegeHint(), "cannot mount in the sandbox: %w", err)
	}
	for i, m := range mounts {
		if m.Kind != Fuse {
			continue
		}
		// Made first, so that its server starts while the rest is mounted.
		mount, fd, err := newFuse()
		if err != nil {
			return err
		}
		defer unix.Close(mount)
		serve(i, fd, statx(mount).Dev_minor)
		trees = append(trees, mount)
		mounts[i].Tree = len(trees)
	}
	slices.SortStableFunc(mounts, func(a, b Mount) int { return strings.Count(a.Target, "/") - strings.Count(b.Target, "/") })
	for _, m := range mounts {
		given := -1
		if m.Tree > 0 {
			given = trees[m.Tree-1]
		}
		err := t.add(m, given)
		if hint.Of(err) != "" {
			return err
		}
		if err != nil && (!m.Optional || !errors.Is(err, unix.EROFS)) {
			return hint.Errorf(t.mountHint(m, err), "cannot mount %s in the sandbox: %w", m.Target, err)
		}
	}
	if err := t.finish(); err != nil {
		return fmt.Errorf("cannot enter the sandbox's root: %w", err)
	}
	return nil
}

func (t *tree) mountHint(m Mount, err error) string {
	if errors.Is(err, unix.EROFS) || errors.Is(err, unix.ENOENT) && t.holder(m.Target) == Fuse {
		return "it does not exist, and the folder above is not belay's to change: make it first, or choose another place"
	}
	return askDoctor
}

func (t *tree) begin() (err error) {
	if err := unix.Sethostname([]byte(Hostname)); err != nil {
		return err
	}
	if t.root, err = newFS("tmpfs", plain|unix.MOUNT_ATTR_NOATIME, "mode=755"); err != nil { // lookups through /bin stay cached
		return err
	}
	// On top of the old root it hides nothing, since a lookup of "/" starts beneath it.
	if err := unix.MoveMount(t.root, "", unix.AT_FDCWD, "/", unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return err
	}
	return errors.Join(unix.Mkdirat(t.root, ".belay", 0o755), unix.Mkdirat(t.root, scratchDir, 0o700))
}

// kernelFolders mounts /proc, /sys and /dev.
func (t *tree) kernelFolders() error {
	if err := t.mountNew("/proc", "proc", plain|unix.MOUNT_ATTR_NOEXEC); err != nil {
		return hint.Errorf("a container that hides parts of /proc forbids a new one: in Docker, pass --security-opt systempaths=unconfined",
			"cannot mount /proc in the sandbox: %w", err)
	}
	// Containers refuse a new sysfs. Programs only use it to count processors, and manage without.
	_ = t.mountNew("/sys", "sysfs", sealed|unix.MOUNT_ATTR_NOEXEC)
	var errs []error
	if os.Geteuid() == 0 {
		// These files check the user and no capability. Covering them stops a nested sandbox from mounting a /proc of
		// its own, so it is left undone for other users, who cannot write them anyway.
		for _, name := range []string{"sys", "sysrq-trigger", "irq", "bus", "fs"} {
			errs = append(errs, t.seal("/proc/"+name))
		}
		for _, path := range []string{
			"/proc/kcore", "/proc/keys", "/proc/timer_list", "/proc/vmallocinfo", "/proc/slabinfo", "/proc/kpageflags",
			"/proc/kpagecount", "/proc/kpagecgroup", "/proc/acpi", "/proc/scsi", "/proc/asound", "/proc/mtrr", "/proc/driver",
			"/proc/dynamic_debug", "/proc/latency_stats", "/sys/firmware", "/sys/devices/virtual/powercap",
		} {
			errs = append(errs, t.cover(path))
		}
	}
	// /dev is a folder of the root, which ends up read-only.
	for _, name := range devices {
		errs = append(errs, t.add(Mount{Kind: Device, Source: "/dev/" + name, Target: "/dev/" + name}, -1))
	}
	errs = append(errs, t.mountNew("/dev/pts", "devpts", noSuid|unix.MOUNT_ATTR_NOEXEC, "ptmxmode=666", "mode=620"))
	for name, to := range map[string]string{
		"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2",
	} {
		errs = append(errs, unix.Symlinkat(to, t.root, "dev/"+name))
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("cannot set up /dev and /proc in the sandbox: %w", err)
	}
	return nil
}

// add mounts m. given is the descriptor that m.Tree names, or -1.
func (t *tree) add(m Mount, given int) (err error) {
	mount, attrs := given, uint64(plain)
	switch m.Kind {
	case Cover:
		return t.cover(m.Target)
	case Symlink:
		return t.symlink(m.Source, m.Target)
	case Tmpfs:
		mount, err = newFS("tmpfs", plain, sized(m.Size, "mode=1777")...)
	case Overlay:
		mount, err = t.overlay(m)
	case File:
		if path.Dir(m.Target) == "/.belay" {
			return t.write(m.Target[1:], m.Data, 0o644) // the root ends up read-only
		}
		mount, err = t.file(m.Data, 0o644)
		attrs = sealed
	case Writable, Home:
		mount, err = cloneTree(m.Source)
	case Device:
		// Read-only stops a chmod of the host's node, and not a write to the device.
		mount, err = cloneTree(m.Source)
		attrs = noSuid | unix.MOUNT_ATTR_RDONLY
	case ReadOnly, System:
		if attrs = sealed; given < 0 {
			mount, err = cloneTree(m.Source)
		}
	}
	if err != nil {
		return err
	}
	if mount != given {
		defer unix.Close(mount)
	}
	if err := restrict(mount, attrs); err != nil {
		return err
	}
	if err := t.attach(mount, m.Target); err != nil {
		return err
	}
	t.placed = append(t.placed, m)
	if m.Kind == Fuse { // until the first stat, the kernel takes the root for a folder that nobody may enter
		return unix.Fstat(mount, new(unix.Stat_t))
	}
	return nil
}

func (t *tree) mountNew(target, fstype string, attrs int, options ...string) error {
	mount, err := newFS(fstype, attrs, options...)
	if err != nil {
		return err
	}
	defer unix.Close(mount)
	return t.attach(mount, target)
}

// existing opens what is at path inside, or returns -1 if there is nothing.
func (t *tree) existing(path string) (int, error) {
	fd, err := unix.Openat2(t.root, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EACCES) {
		return -1, nil
	}
	return fd, err
}

// seal makes what is at path read-only.
func (t *tree) seal(path string) error {
	at, err := t.existing(path)
	if at < 0 {
		return err
	}
	defer unix.Close(at)
	mount, err := unix.OpenTree(at, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH|unix.AT_RECURSIVE)
	if err != nil {
		return err
	}
	defer unix.Close(mount)
	return errors.Join(restrict(mount, sealed), move(mount, at))
}

// cover hides a folder under an empty one, or a file under one that cannot be read.
func (t *tree) cover(path string) error {
	at, err := t.existing(path)
	if at < 0 {
		return err
	}
	defer unix.Close(at)
	if !isDir(at) {
		mount, err := t.file(nil, 0)
		if err != nil {
			return err
		}
		defer unix.Close(mount)
		return errors.Join(restrict(mount, sealed), move(mount, at))
	}
	name := t.scratchName()
	if err := unix.Mkdirat(t.root, name, 0o755); err != nil {
		return err
	}
	mount, err := unix.OpenTree(t.root, name, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	t.covers = append(t.covers, mount)
	return move(mount, at)
}

func (t *tree) scratchName() string {
	t.scratch++
	return scratchDir + "/" + strconv.Itoa(t.scratch)
}

// file returns a mount of a new file.
func (t *tree) file(data []byte, mode uint32) (int, error) {
	name := t.scratchName()
	if err := t.write(name, data, mode); err != nil {
		return -1, err
	}
	return unix.OpenTree(t.root, name, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
}

// write makes a file in the root.
func (t *tree) write(name string, data []byte, mode uint32) error {
	fd, err := unix.Openat(t.root, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, mode)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if n, err := unix.Write(fd, data); n < len(data) {
		return cmp.Or[error](err, unix.ENOSPC)
	}
	return nil
}

func (t *tree) overlay(m Mount) (int, error) {
	lower, err := openSource(m.Source)
	if err != nil {
		return -1, err
	}
	defer unix.Close(lower)
	upper, err := newFS("tmpfs", plain, sized(m.Size, "mode=755")...)
	if err != nil {
		return -1, err
	}
	defer unix.Close(upper)
	err = errors.Join(t.attach(upper, "/"+t.scratchName()), unix.Mkdirat(upper, "upper", 0o755), unix.Mkdirat(upper, "work", 0o755))
	if err != nil {
		return -1, err
	}
	// Named by descriptor, so that a comma or colon in the path means nothing.
	at := func(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }
	mount, err := newFS("overlay", plain, "lowerdir="+at(lower), "upperdir="+at(upper)+"/upper", "workdir="+at(upper)+"/work", "userxattr")
	if err != nil {
		return -1, hint.Errorf("it must be a folder with nothing mounted beneath it, on a kernel with overlayfs; or use access: ro",
			"cannot make an overlay of %s: %w", m.Source, err)
	}
	return mount, nil
}

// finish seals the root and leaves the host's behind.
func (t *tree) finish() error {
	errs := []error{t.cover("/" + scratchDir)}
	for _, mount := range append(t.covers, t.root) {
		errs = append(errs, unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: sealed}))
	}
	for _, mount := range t.covers {
		unix.Close(mount)
	}
	if err := errors.Join(append(errs, unix.Fchdir(t.root))...); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return err
	}
	return errors.Join(unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/"))
}
