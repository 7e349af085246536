package control

import (
	"crypto/rand"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/internal/wire"
)

// patience is how long either side waits for the other's part of a short exchange. A session that was
// suspended with Ctrl-Z still has its socket, and must not hang its callers.
const patience = 5 * time.Second

// hello opens a conversation.
type hello struct {
	V       int
	Key, Op string
}

// outcome answers a hello, and precedes the reply to a Call.
type outcome struct{ Err, Hint string }

func outcomeOf(err error) outcome {
	if err == nil {
		return outcome{}
	}
	return outcome{err.Error(), hint.Of(err)}
}

// Server is a session's entry in the registry, and its control socket.
type Server struct {
	key      string
	record   *os.File
	socket   string
	listener *net.UnixListener

	mu       sync.Mutex
	handlers map[string]func(*wire.Conn)
}

// Listen registers a session and opens its control socket. It fails if a running session has the same name.
func Listen(s Session) (*Server, error) {
	if err := CheckName(s.Name); err != nil {
		return nil, err
	}
	reg, err := lockRegistry()
	if err != nil {
		return nil, err
	}
	defer reg.unlock()
	others, err := reg.sessions()
	if err != nil {
		return nil, err
	}
	for _, other := range others {
		if s.Name != "" && (s.Name == other.Name || s.Name == other.ID) {
			return nil, hint.Errorf("choose another name, or end that session with `belay stop "+s.Name+"`",
				"a session called %q is already running", s.Name)
		}
	}
	srv := &Server{key: rand.Text(), socket: reg.path(s.ID + socketSuffix), handlers: map[string]func(*wire.Conn){}}
	data, err := json.Marshal(record{version, s, srv.key})
	if err == nil {
		srv.record, err = reg.claim(s.ID+recordSuffix, data)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot register the session: %w", err)
	}
	if srv.listener, err = net.ListenUnix("unix", shortAddress(reg.dir, s.ID)); err != nil {
		_ = release(srv.record)
		return nil, fmt.Errorf("cannot open the control socket %s: %w", srv.socket, err)
	}
	srv.listener.SetUnlinkOnClose(false) // the short address means nothing once the folder is closed
	go srv.accept()
	return srv, nil
}

// CheckName reports whether a session may be given this name. It may have none.
func CheckName(name string) error {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
	if len(name) > 64 || strings.Trim(name, allowed) != "" || strings.HasPrefix(name, "-") {
		return hint.Errorf("use up to 64 letters, digits, dots, underscores and dashes, with no dash first",
			"%q cannot be the name of a session", name)
	}
	return nil
}

// shortAddress names a socket through its open folder, since a socket's path holds only 108 bytes.
func shortAddress(dir *os.File, id string) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d/%s%s", dir.Fd(), id, socketSuffix)}
}

// Handle has serve called, in a goroutine of its own, for each Dial of op. The connection is closed when
// serve returns.
func (s *Server) Handle(op string, serve func(*wire.Conn)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.handlers[op] = serve
}

// Close takes the session out of the registry. Conversations under way go on.
func (s *Server) Close() error {
	_ = os.Remove(s.socket) // otherwise cleared as stale
	return errors.Join(s.listener.Close(), release(s.record))
}

func (s *Server) accept() {
	for {
		socket, err := s.listener.AcceptUnix()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(50 * time.Millisecond) // out of descriptors, for now
		default:
			go s.serve(socket)
		}
	}
}

func (s *Server) serve(socket *net.UnixConn) {
	conn := wire.New(socket)
	defer conn.Close()
	_ = socket.SetDeadline(time.Now().Add(patience))
	var h hello
	if receive(conn, &h) != nil || subtle.ConstantTimeCompare([]byte(h.Key), []byte(s.key)) != 1 {
		return
	}
	s.mu.Lock()
	serve := s.handlers[h.Op]
	s.mu.Unlock()
	var err error
	if h.V != version {
		err = hint.Errorf("use the belay that started it", "it was started by another version of belay")
	} else if serve == nil {
		err = hint.Errorf("it may still be starting: try again", "it does not take %q requests", h.Op)
	}
	if conn.Send(outcomeOf(err)) == nil && err == nil {
		_ = socket.SetDeadline(time.Time{})
		serve(conn)
	}
}

// Dial opens a conversation with the handler of op in a running session.
func Dial(s Session, op string) (*wire.Conn, error) {
	conn, socket, err := dial(s, op)
	if err != nil {
		return nil, fmt.Errorf("cannot reach session %s: %w", text.Safe(s.Label()), err)
	}
	_ = socket.SetDeadline(time.Time{})
	return conn, nil
}

func dial(s Session, op string) (*wire.Conn, *net.UnixConn, error) {
	path, err := registryDir()
	if err != nil {
		return nil, nil, err
	}
	rec, err := readRecord(filepath.Join(path, s.ID+recordSuffix))
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil, hint.Errorf("`belay ps` lists the running ones", "it has ended")
	} else if err != nil {
		return nil, nil, err
	}
	dir, err := os.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer dir.Close()
	socket, err := net.DialUnix("unix", nil, shortAddress(dir, s.ID))
	if err != nil {
		return nil, nil, err
	}
	_ = socket.SetDeadline(time.Now().Add(patience))
	conn := wire.New(socket)
	if err = conn.Send(hello{version, rec.Key, op}); err == nil {
		err = receiveOutcome(conn)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = hint.Errorf("if it was suspended, resume it with `fg`", "it does not answer")
	}
	if err != nil {
		conn.Close()
		return nil, nil, err
	}
	return conn, socket, nil
}

// Answer serves an op that is one request and one reply.
func Answer[Request, Reply any](s *Server, op string, answer func(Request) (Reply, error)) {
	s.Handle(op, func(conn *wire.Conn) {
		var request Request
		if receive(conn, &request) != nil {
			return
		}
		reply, err := answer(request)
		if conn.Send(outcomeOf(err)) == nil && err == nil {
			_ = conn.Send(reply) // the caller has gone
		}
	})
}

// Call makes a request of an op that is served by Answer. An error from there keeps its text and hint.
func Call[Reply, Request any](s Session, op string, request Request) (Reply, error) {
	var reply Reply
	conn, err := Dial(s, op)
	if err != nil {
		return reply, err
	}
	defer conn.Close()
	defer time.AfterFunc(6*patience, func() { conn.Close() }).Stop()
	if err = conn.Send(request); err == nil {
		err = receiveOutcome(conn)
	}
	if err == nil {
		err = receive(conn, &reply)
	}
	return reply, err
}

func receive[Message any](conn *wire.Conn, msg *Message) error {
	fds, err := conn.Receive(msg)
	wire.CloseAll(fds)
	return err
}

func receiveOutcome(conn *wire.Conn) error {
	var o outcome
	if err := receive(conn, &o); err != nil || o.Err == "" {
		return err
	}
	return hint.Errorf(o.Hint, "%s", o.Err)
}
