package shim

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// New symlinks have an access time to update, so the kernel's cache alone cannot follow them.
func TestProgramsAreFoundBeneathTheRoot(t *testing.T) {
	for path, want := range map[string]any{
		"/usr/bin/gcc": "/usr/bin/gcc", "/bin/gcc": "/usr/bin/gcc", "/bin//cc": "/usr/bin/gcc", "/bin/up": "/usr/bin/gcc",
		"/bin/absent": unix.ENOENT, "/no/such/file": unix.ENOENT, "/bin/host": unix.ENOENT,
		"/bin/gcc/x": unix.ENOTDIR, "/loop": unix.ELOOP, "/etc/text": unix.EAGAIN,
	} {
		root := testenv.Scratch(t)
		testenv.Write(t, root, map[string]string{"usr/bin/gcc": "", "etc/text": ""})
		testenv.Must(t, os.Chmod(root+"/usr/bin/gcc", 0o755))
		for link, target := range map[string]string{
			"bin": "usr/bin", "usr/bin/cc": "/etc/cc", "etc/cc": "../usr/bin/gcc", "usr/bin/up": "/../../usr/bin/gcc",
			"usr/bin/host": "/usr/bin/env", "loop": "loop",
		} {
			testenv.Must(t, os.Symlink(target, filepath.Join(root, link)))
		}
		dir, err := os.Open(root)
		testenv.Must(t, err)
		defer dir.Close()
		w := walker{
			root: int(dir.Fd()), isFuse: func(*unix.Statx_t) bool { return true },
			pathOf: func(fd int) (string, error) { return os.Readlink(fmt.Sprint("/proc/self/fd/", fd)) },
		}
		if _, err := w.program("/never-looked-up"); !errors.Is(err, unix.EAGAIN) {
			t.Errorf("a FUSE folder was asked: %v", err)
		}
		w.isFuse = func(*unix.Statx_t) bool { return false }
		// A mount or a rename anywhere on the machine can also make a cached lookup give up.
		testenv.Eventually(t, fmt.Sprint(path, " gives ", want), func() bool {
			w.links = 0
			got, err := w.program(path)
			if errno, ok := want.(unix.Errno); ok {
				return errors.Is(err, errno)
			}
			return got == fmt.Sprint(root, want)
		})
	}
}

func TestAnEmptyPathIsTheCurrentFolder(t *testing.T) {
	x, err := locate([]string{"link"}, "", func(path string) (string, error) { return "/real/" + path, nil })
	if x.Resolved != "/real/link" || err != nil {
		t.Errorf("found %+v, %v", x, err)
	}
}
