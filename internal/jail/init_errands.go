package jail

import (
	"os"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// These run in init because they touch the workspace's mount. Init has no more rights there than a command.

func resolveProgram(path string) (string, error) {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return "", err
	}
	if st.Mode&unix.S_IFMT != unix.S_IFREG || st.Mode&0o111 == 0 {
		return "", unix.EACCES
	}
	return os.Readlink("/proc/self/fd/" + strconv.Itoa(fd))
}

func writeStderr(pid int, text string) error {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return err
	}
	defer unix.Close(process)
	fd, err := unix.PidfdGetfd(process, 2, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	_, err = unix.Write(fd, []byte(text))
	return err
}

// openInMount opens a path beneath the root of a mount, and neither leaves that mount nor follows a symlink.
func openInMount(root, path string, flags uint64) (int, error) {
	dir, err := unix.Open(root, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer unix.Close(dir)
	return unix.Openat2(dir, "./"+path, &unix.OpenHow{
		Flags: flags | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
}

func touch(root, path string, mtime int64) error {
	fd, err := openInMount(root, path, unix.O_PATH)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return unix.UtimesNanoAt(fd, "", []unix.Timespec{{Nsec: unix.UTIME_OMIT}, unix.NsecToTimespec(mtime)}, unix.AT_EMPTY_PATH)
}

func warm(root string, entries int, budget time.Duration, halted *atomic.Bool) {
	const hugeFolder = 256 << 10 // listing any of a folder makes the server read all of it
	deadline := time.Now().Add(budget)
	buf := make([]byte, 32<<10)
	for queue := []string{"."}; len(queue) > 0 && entries > 0 && !halted.Load() && time.Now().Before(deadline); queue = queue[1:] {
		fd, err := openInMount(root, queue[0], unix.O_RDONLY|unix.O_DIRECTORY)
		if err != nil {
			continue
		}
		// A listing makes the kernel forget the folder's times, so the last Fstat is part of the work.
		var st unix.Stat_t
		for unix.Fstat(fd, &st) == nil && st.Size < hugeFolder && !halted.Load() {
			n, _ := unix.Getdents(fd, buf)
			if n <= 0 {
				break
			}
			// struct linux_dirent64: inode and offset, a 16-bit length, the type, the name.
			for d := buf[:n]; len(d) > 0; d = d[int(d[16])|int(d[17])<<8:] {
				entries--
				if d[18] != unix.DT_DIR {
					continue
				}
				// Searches pass over the last two.
				if name := unix.ByteSliceToString(d[19:]); name != "." && name != ".." && name != ".git" && name != "node_modules" {
					queue = append(queue, queue[0]+"/"+name)
				}
			}
		}
		unix.Close(fd)
	}
}
