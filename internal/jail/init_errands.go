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

func warm(root string, entries int, budget time.Duration, halted *atomic.Bool) {
	deadline := time.Now().Add(budget)
	buf := make([]byte, 32<<10)
	for queue := []string{root}; len(queue) > 0; queue = queue[1:] {
		fd, err := unix.Openat2(unix.AT_FDCWD, queue[0], &unix.OpenHow{
			Flags: unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS,
		})
		for err == nil && entries > 0 && !halted.Load() && time.Now().Before(deadline) {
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
				if name := unix.ByteSliceToString(d[19:]); name != "." && name != ".." {
					queue = append(queue, queue[0]+"/"+name)
				}
			}
		}
		if err == nil {
			unix.Close(fd)
		}
		if entries <= 0 || halted.Load() || time.Now().After(deadline) {
			return
		}
	}
}
