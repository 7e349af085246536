// Package wire sends messages, each with any descriptors, between belay's own processes over a unix stream
// socket. Both ends are trusted, and must agree on a message's type, down to the order of its fields.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"sync"
	"syscall"
)

const (
	maxMessage = 64 << 20
	maxFDs     = 253 // SCM_MAX_FD
)

// Socket is an *os.File or a *net.UnixConn.
type Socket interface {
	io.ReadWriteCloser
	syscall.Conn
}

// Conn is one end of a connection. Any goroutine may Send; one at a time may Receive.
type Conn struct {
	socket  Socket
	sending sync.Mutex
}

// New takes over a connected socket.
func New(socket Socket) *Conn { return &Conn{socket: socket} }

// FromFD takes over a connected socket's descriptor.
func FromFD(fd int) (*Conn, error) {
	syscall.CloseOnExec(fd)
	if err := syscall.SetNonblock(fd, true); err != nil {
		return nil, err
	}
	return New(os.NewFile(uintptr(fd), "socket")), nil
}

// Close ends the connection, and a Receive that waits on it.
func (c *Conn) Close() error { return c.socket.Close() }

// Send writes msg and copies of fds. The caller keeps its own.
func (c *Conn) Send(msg any, fds ...int) error {
	frame := appendValue(make([]byte, 4, 128), reflect.ValueOf(msg))
	binary.BigEndian.PutUint32(frame, uint32(len(frame)-4))
	c.sending.Lock()
	defer c.sending.Unlock()
	var rights []byte
	if len(fds) > 0 {
		rights = syscall.UnixRights(fds...)
	}
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return err
	}
	var n int
	var sendErr error
	err = raw.Write(func(fd uintptr) bool {
		n, sendErr = syscall.SendmsgN(int(fd), frame, rights, nil, syscall.MSG_NOSIGNAL)
		return !errors.Is(sendErr, syscall.EAGAIN)
	})
	if err = errors.Join(err, sendErr); err == nil && n < len(frame) {
		_, err = c.socket.Write(frame[n:])
	}
	return err
}

// Receive reads the next message into what msg points to, and returns its descriptors, which the caller must close. It
// returns io.EOF once the other end has closed.
func (c *Conn) Receive(msg any) ([]int, error) {
	var head [4]byte
	n, fds, err := c.receiveRights(head[:])
	if err == nil {
		_, err = io.ReadFull(c.socket, head[n:])
	}
	size := binary.BigEndian.Uint32(head[:])
	if err == nil && size > maxMessage {
		err = fmt.Errorf("a message of %d bytes is too long", size)
	}
	if err == nil {
		body := make([]byte, size)
		if _, err = io.ReadFull(c.socket, body); err == nil {
			err = decode(body, reflect.ValueOf(msg).Elem())
		}
	}
	if err != nil {
		CloseAll(fds)
		return nil, err
	}
	return fds, nil
}

// receiveRights reads the start of a frame, which is where the kernel delivers descriptors. If this process
// has run out of them, fewer arrive than were sent, so callers check the count.
func (c *Conn) receiveRights(head []byte) (n int, fds []int, err error) {
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return 0, nil, err
	}
	control := make([]byte, syscall.CmsgSpace(4*maxFDs))
	var controlLen int
	var recvErr error
	err = raw.Read(func(fd uintptr) bool {
		n, controlLen, _, _, recvErr = syscall.Recvmsg(int(fd), head, control, syscall.MSG_CMSG_CLOEXEC)
		return !errors.Is(recvErr, syscall.EAGAIN)
	})
	if err = errors.Join(err, recvErr); err != nil {
		return 0, nil, err
	}
	messages, err := syscall.ParseSocketControlMessage(control[:controlLen])
	if len(messages) > 0 {
		fds, err = syscall.ParseUnixRights(&messages[0])
	}
	return n, fds, err
}

// CloseAll closes descriptors that Receive returned.
func CloseAll(fds []int) {
	for _, fd := range fds {
		_ = syscall.Close(fd)
	}
}
