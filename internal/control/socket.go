package control

import (
	"cmp"
	"crypto/rand"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/internal/unixsock"
	"github.com/belay-sandbox/belay/internal/wire"
)

// patience is how long either side waits for the other's part of a short exchange. A session that was
// suspended with Ctrl-Z still has its socket, and must not hang its callers.
const patience = 5 * time.Second

// hello opens a conversation.
type hello struct{ Key, Op string }

// A Failure is an error on its way through the socket, with its hint. The zero value is none. One answers each
// hello.
type Failure struct{ Text, Hint string }

// FailureOf packs err, which may be nil.
func FailureOf(err error) Failure {
	if err == nil {
		return Failure{}
	}
	return Failure{err.Error(), hint.Of(err)}
}

// Err unpacks the error.
func (f Failure) Err() error {
	if f.Text == "" {
		return nil
	}
	return hint.Errorf(f.Hint, "%s", f.Text)
}

// Server is a session's entry in the registry, and its control socket.
type Server struct {
	key      string
	record   *os.File
	socket   string
	listener *net.UnixListener
}

// Handlers holds, for each op, what serves a Dial of it. The connection is closed when that returns.
type Handlers map[string]func(*wire.Conn)

// Listen registers a session and opens its control socket, where callers wait until Serve. It fails if a running
// session has the same name.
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
	if _, taken := named(others, s.Name); taken {
		return nil, hint.Errorf("choose another name, or end that session with `belay stop "+s.Name+"`",
			"a session called %q is already running", s.Name)
	}
	srv := &Server{key: rand.Text(), socket: reg.path(s.ID + socketSuffix)}
	data, err := json.Marshal(record{version, s, srv.key})
	if err == nil {
		srv.record, err = reg.claim(s.ID+recordSuffix, data)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot register the session: %w", err)
	}
	if srv.listener, err = unixsock.Listen(srv.socket); err != nil {
		_ = release(srv.record)
		return nil, fmt.Errorf("cannot open the control socket %s: %w", srv.socket, err)
	}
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

// Close takes the session out of the registry. Conversations under way go on.
func (s *Server) Close() error {
	_ = os.Remove(s.socket) // otherwise cleared as stale
	return errors.Join(s.listener.Close(), release(s.record))
}

// Serve answers callers, each in a goroutine of its own, until Close.
func (s *Server) Serve(handlers Handlers) {
	unixsock.Accept(s.listener, func(socket *net.UnixConn) { go s.serve(socket, handlers) })
}

func (s *Server) serve(socket *net.UnixConn, handlers Handlers) {
	conn := wire.New(socket)
	defer conn.Close()
	_ = socket.SetDeadline(time.Now().Add(patience))
	var h hello
	if receive(conn, &h) != nil || subtle.ConstantTimeCompare([]byte(h.Key), []byte(s.key)) != 1 {
		return
	}
	serve := handlers[h.Op]
	var err error
	if serve == nil {
		err = hint.Errorf("use the belay that started it", "it does not take %q requests", h.Op)
	}
	if conn.Send(FailureOf(err)) == nil && err == nil {
		_ = socket.SetDeadline(time.Time{})
		serve(conn)
	}
}

// Dial opens a conversation with the handler of op in a running session.
func Dial(s Session, op string) (*wire.Conn, error) {
	socket, key, err := connect(s.ID)
	if errors.Is(err, os.ErrNotExist) {
		err = hint.Errorf(seePs, "it has ended")
	}
	if err == nil {
		_ = socket.SetDeadline(time.Now().Add(patience))
		conn := wire.New(socket)
		if err = conn.Send(hello{key, op}); err == nil {
			err = receiveFailure(conn)
		}
		if err == nil {
			return conn, socket.SetDeadline(time.Time{})
		}
		conn.Close()
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = hint.Errorf("if it was suspended, resume it with `fg`", "it does not answer")
	}
	return nil, fmt.Errorf("cannot reach session %s: %w", text.Safe(s.Label()), err)
}

func connect(id string) (socket *net.UnixConn, key string, err error) {
	dir, err := registryDir()
	if err != nil {
		return nil, "", err
	}
	rec, err := readRecord(filepath.Join(dir, id+recordSuffix))
	if err == nil && rec.V != version {
		err = hint.Errorf("use the belay that started it", "it was started by another version of belay")
	}
	if err == nil {
		socket, err = unixsock.Dial(filepath.Join(dir, id+socketSuffix))
	}
	return socket, rec.Key, err
}

// A Call is an op that is one request and one reply.
type Call[Request, Reply any] string

type result[Reply any] struct {
	Failure Failure
	Reply   Reply
}

// Handle adds the call to handlers.
func (op Call[Request, Reply]) Handle(handlers Handlers, answer func(Request) (Reply, error)) {
	handlers[string(op)] = func(conn *wire.Conn) {
		var request Request
		if receive(conn, &request) == nil {
			reply, err := answer(request)
			_ = conn.Send(result[Reply]{FailureOf(err), reply}) // the caller has gone
		}
	}
}

// Make makes the call to a running session. An error from there keeps its text and hint.
func (op Call[Request, Reply]) Make(s Session, request Request) (Reply, error) {
	var r result[Reply]
	conn, err := Dial(s, string(op))
	if err != nil {
		return r.Reply, err
	}
	defer conn.Close()
	defer time.AfterFunc(6*patience, func() { conn.Close() }).Stop()
	if err = conn.Send(request); err == nil {
		err = receive(conn, &r)
	}
	return r.Reply, cmp.Or(err, r.Failure.Err())
}

func receive[Message any](conn *wire.Conn, msg *Message) error {
	fds, err := conn.Receive(msg)
	wire.CloseAll(fds)
	return err
}

func receiveFailure(conn *wire.Conn) error {
	var f Failure
	err := receive(conn, &f)
	return cmp.Or(err, f.Err())
}
