package control

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// MarkPage marks a port of the host's loopback as an approval page's, until the mark is closed or this
// process ends. Mark before listening, so that the page is never open and unmarked.
//
// The mark is an abstract unix socket, because that has the same scope as the port: it holds for the
// sandboxes of every user and every state folder.
func MarkPage(port uint16) (io.Closer, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		if err = unix.Bind(fd, pageAddress(port)); err == nil {
			return os.NewFile(uintptr(fd), "page mark"), nil
		}
		_ = unix.Close(fd)
	}
	return nil, fmt.Errorf("port %d: %w", port, err)
}

// IsPage reports whether an approval page holds this port, or that cannot be ruled out. No sandbox may be
// connected to such a port, whatever its policy says. Ask once the connection is made and before any byte
// is relayed: asking earlier would race with a page that is just starting.
func IsPage(port uint16) bool {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return true
	}
	defer unix.Close(fd)
	return !errors.Is(unix.Connect(fd, pageAddress(port)), unix.ECONNREFUSED)
}

func pageAddress(port uint16) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: "@belay-page-" + strconv.Itoa(int(port))}
}
