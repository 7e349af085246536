// Package unixsock listens on and dials unix sockets whose paths are longer than the 108 bytes that an address holds.
package unixsock

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Listen makes a socket at path. Closing it leaves the name for the caller to remove.
func Listen(path string) (*net.UnixListener, error) {
	l, err := throughFolder(path, func(a *net.UnixAddr) (*net.UnixListener, error) { return net.ListenUnix("unix", a) })
	if err == nil {
		l.SetUnlinkOnClose(false) // the short address means nothing by then
	}
	return l, err
}

// Dial connects to the socket at path.
func Dial(path string) (*net.UnixConn, error) {
	return throughFolder(path, func(a *net.UnixAddr) (*net.UnixConn, error) { return net.DialUnix("unix", nil, a) })
}

func throughFolder[Socket any](path string, open func(*net.UnixAddr) (*Socket, error)) (*Socket, error) {
	dir, err := unix.Open(filepath.Dir(path), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: filepath.Dir(path), Err: err}
	}
	defer unix.Close(dir)
	return open(&net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir, filepath.Base(path))})
}

// Accept hands each connection to accepted, until the listener is closed.
func Accept(l *net.UnixListener, accepted func(*net.UnixConn)) {
	for {
		switch conn, err := l.AcceptUnix(); {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(10 * time.Millisecond) // out of descriptors, for now
		default:
			accepted(conn)
		}
	}
}
