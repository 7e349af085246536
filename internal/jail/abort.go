package jail

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// A FUSE connection ends when its server does, but a killed server can fail to end. A thread that was telling the
// kernel to drop a cache may be waiting, unkillably, for a request that no thread is left to answer, and it keeps
// /dev/fuse open. So init watches the supervisor, and aborts the connections through the fusectl file system.

// abortDelay keeps this work out of the start.
const abortDelay = 30 * time.Millisecond

// armAbort hands init what it needs, and outwaits a shortage of descriptors. Nothing can be done for a user who has
// no fusectl mounted.
func (j *Jail) armAbort(connections []uint32) {
	err := j.sendAborts(connections)
	select {
	case <-j.done:
	default:
		if errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) {
			time.AfterFunc(abortDelay, func() { j.armAbort(connections) })
		}
	}
}

func (j *Jail) sendAborts(connections []uint32) error {
	stat, err := unix.Open("/proc/self/stat", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(stat)
	fds := []int{stat}
	for _, connection := range connections {
		fd, err := openAbort(connection)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		fds = append(fds, fd)
	}
	j.send(request{Op: opAbortOnDeath}, fds, func(reply) {})
	return nil
}

func openAbort(connection uint32) (int, error) {
	const flags = unix.O_WRONLY | unix.O_CLOEXEC
	name := fmt.Sprintf("%d/abort", connection)
	fd, err := unix.Open("/sys/fs/fuse/connections/"+name, flags, 0)
	if err == nil || os.Geteuid() != 0 {
		return fd, err
	}
	mount, err := newFS("fusectl", plain)
	if err != nil {
		return -1, err
	}
	defer unix.Close(mount)
	return unix.Openat(mount, name, flags, 0)
}

// abortOnDeath runs in init. No event tells of a process that has only partly died, so it looks every second.
func abortOnDeath(stat int, aborts []int) {
	for buf := make([]byte, 1024); ; time.Sleep(time.Second) {
		if n, err := unix.Pread(stat, buf, 0); err == nil && dying(buf[:n]) {
			break
		}
	}
	for _, fd := range aborts {
		_, _ = unix.Write(fd, []byte("1")) // nothing else is left to try
	}
}

// dying reports whether the main thread of the process with this /proc/PID/stat has ended, or is to be killed.
func dying(stat []byte) bool {
	const state, pendingSignals = 3, 31 // as proc(5) counts
	position := state
	for field := range bytes.FieldsSeq(stat[bytes.LastIndexByte(stat, ')')+1:]) {
		if position == state && field[0] == 'Z' {
			return true
		}
		if position == pendingSignals {
			pending, _ := strconv.ParseUint(string(field), 10, 64)
			return pending&(1<<(unix.SIGKILL-1)) != 0
		}
		position++
	}
	return false
}
