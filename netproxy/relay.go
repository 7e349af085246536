package netproxy

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// Pipes count against a quota (fs.pipe-user-pages-soft) beyond which all of the user's new pipes are tiny.
	// So there are few, and unlike io.Copy a connection holds one only while data is moving.
	maxPipes   = 8
	pipeSize   = 1 << 20
	bufferSize = 16 << 10
)

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// relay copies both ways until both are finished, passing on a half-close as one and a reset as one. The
// client's side waits for screen. If that returns errTakenOver, relay stops with both ends open and says so.
func (c *client) relay(l *link, screen func() error) (takenOver bool) {
	down := make(chan bool, 1) // whether it was stopped by the deadline below
	go func() {
		err := c.proxy.pump(c.conn, l.Conn, &l.received)
		stopped := errors.Is(err, os.ErrDeadlineExceeded)
		if err != nil && !stopped {
			c.abort()
		}
		down <- stopped
	}()
	err := screen()
	if errors.Is(err, errTakenOver) {
		_ = l.SetReadDeadline(time.Unix(1, 0))
		takenOver = <-down // else the server has hung up, and the client was told
		_ = l.SetReadDeadline(time.Time{})
		return takenOver
	}
	if err == nil {
		err = c.proxy.pump(l.Conn, c.conn, &l.sent)
	}
	if err != nil {
		if tcp, ok := l.Conn.(*socket); ok {
			tcp.resetOnClose()
		}
		c.abort()
	}
	<-down
	return false
}

// pump copies src to dst, and returns an error only if src failed. If dst fails, the other direction will
// find that out, after it has passed on what dst last said.
func (p *Proxy) pump(dst, src net.Conn, count *atomic.Int64) error {
	move := func() (int, error) { return copyOnce(dst, src) }
	from, ok1 := src.(*socket)
	to, ok2 := dst.(*socket)
	if ok1 && ok2 {
		move = (&mover{pipes: p.pipes, from: from, to: to}).move
	}
	for {
		n, err := move()
		count.Add(int64(n))
		switch {
		case errors.Is(err, io.EOF):
			_ = closeWrite(dst)
			return nil
		case errors.Is(err, errDestination):
			return nil
		case err != nil:
			return err
		}
	}
}

var errDestination = errors.New("the other end takes no more")

// copyOnce serves links that are not bare sockets: TLS to an upstream proxy.
func copyOnce(dst io.Writer, src io.Reader) (int, error) {
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	n, err := src.Read(buffer[:])
	if _, failed := dst.Write(buffer[:n]); failed != nil {
		return n, errDestination
	}
	return n, err
}

// A mover moves data from one socket to another, and holds neither buffer nor pipe while it waits for some.
type mover struct {
	pipes    chan *pipe
	from, to *socket
	bulk     bool // the last read was large, so splicing will pay
}

func (m *mover) move() (n int, err error) {
	var (
		through *pipe
		buffer  *[bufferSize]byte
	)
	release := func() {
		if through != nil {
			m.pipes <- through
		} else if buffer != nil {
			buffers.Put(buffer)
		}
		through, buffer = nil, nil
	}
	defer release()
	waitErr := m.from.raw.Read(func(fd uintptr) bool {
		if m.bulk {
			through = takePipe(m.pipes)
		}
		if through != nil {
			n, err = splice(int(fd), through.write, pipeSize)
		} else {
			buffer = buffers.Get().(*[bufferSize]byte)
			n, err = transfer(unix.SYS_RECVFROM, fd, buffer[:])
		}
		if errors.Is(err, unix.EAGAIN) {
			release()
			return false
		}
		return true
	})
	m.bulk = n >= bufferSize
	switch {
	case waitErr != nil:
		return 0, waitErr
	case errors.Is(err, unix.EINTR):
		return 0, nil
	case err != nil:
		return 0, err
	case n == 0:
		return 0, io.EOF
	case through == nil:
		_, err = m.to.Write(buffer[:n])
	default:
		if err = through.drain(m.to.raw, n); err != nil {
			through.close() // it still holds this connection's data
			through = nil
			m.pipes <- nil
		}
	}
	if err != nil {
		return n, errDestination
	}
	return n, nil
}

type pipe struct{ read, write int }

// takePipe returns an empty pipe, or nil if all are in use. A nil in the channel is one not yet made.
func takePipe(pipes chan *pipe) *pipe {
	select {
	case p := <-pipes:
		if p != nil {
			return p
		}
	default:
		return nil
	}
	var fds [2]int
	if unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		pipes <- nil
		return nil
	}
	_, _ = unix.FcntlInt(uintptr(fds[0]), unix.F_SETPIPE_SZ, pipeSize)
	return &pipe{fds[0], fds[1]}
}

func (p *pipe) drain(to syscall.RawConn, n int) (err error) {
	waitErr := to.Write(func(fd uintptr) bool {
		for err = nil; n > 0 && (err == nil || errors.Is(err, unix.EINTR)); {
			var moved int
			moved, err = splice(p.read, int(fd), n)
			n -= moved
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return errors.Join(waitErr, err)
}

func (p *pipe) close() {
	if p != nil {
		_, _ = unix.Close(p.read), unix.Close(p.write)
	}
}

func splice(from, to, limit int) (int, error) {
	n, err := unix.Splice(from, nil, to, nil, limit, unix.SPLICE_F_NONBLOCK)
	return max(int(n), 0), err
}
