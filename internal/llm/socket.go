package llm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"sync"

	"github.com/belay-sandbox/belay/internal/httpbody"
)

// The opcodes and header bits of RFC 6455.
const (
	opContinuation = 0
	opText         = 1
	opClose        = 8 // the first of the control frames
	opMask         = 0x0f
	finalBit       = 0x80
)

// upgrade serves a request for a WebSocket, whose messages are counted but not edited.
func (c *call) upgrade(req *http.Request, next http.RoundTripper) (*http.Response, error) {
	switch {
	case c.spent():
		return c.refuse(req, http.StatusBadRequest, c.overBudget()), nil
	case c.inspects(): // at this status Codex goes on over HTTP at once
		return c.refuse(req, http.StatusUpgradeRequired, uninspectable(errors.New("it asks for a WebSocket; use plain HTTP"))), nil
	}
	reply, err := next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if conn, ok := reply.Body.(io.ReadWriteCloser); ok && reply.StatusCode == http.StatusSwitchingProtocols {
		reply.Body = &socket{call: c, req: req, conn: conn}
	} else if reply.StatusCode/100 == 2 { // the server took it for an ordinary request
		c.generates = c.generates && req.Method == http.MethodPost
		c.watch(reply, req.Method == http.MethodPost)
	}
	return reply, nil
}

// A socket is the server's end of a WebSocket.
type socket struct {
	*call
	req      *http.Request
	conn     io.ReadWriteCloser
	mu       sync.Mutex // for what follows, and the meter
	up, down httpbody.Frames
	message  []byte
	farewell *bytes.Reader // what the client reads after a refusal
}

func (s *socket) Read(p []byte) (int, error) {
	n, err := s.conn.Read(p)
	s.mu.Lock()
	defer s.mu.Unlock()
	for rest := p[:n]; len(rest) > 0; {
		var payload []byte
		if payload, rest = s.down.Next(rest); s.down.First&opMask >= opClose {
			continue
		}
		if len(s.message) <= maxFrame {
			s.message = append(s.message, payload...)
		}
		if s.down.Between() && s.down.First&finalBit != 0 {
			event, _ := parse(s.message)
			s.message = nil
			if s.meter.observe(event, deltasOf(event)); s.meter.final {
				s.meter.settle(true)
			}
		}
	}
	switch {
	case s.farewell == nil || !s.down.Between():
		return n, err
	case n > 0:
		return n, nil
	}
	return s.farewell.Read(p)
}

// Write refuses a new message once the tokens are spent, with an error event and the end of the connection.
func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	for rest := p; len(rest) > 0 && s.farewell == nil; {
		if op := rest[0] & opMask; s.up.Between() && op != opContinuation && op < opClose && s.spent() {
			event := `{"type":"error","status":400,` + openAI.errorJSON(0, s.deny(s.req, s.overBudget()))[1:]
			frames := binary.BigEndian.AppendUint16([]byte{finalBit | opText, 126}, uint16(len(event)))
			const policyViolation = 1008
			frames = binary.BigEndian.AppendUint16(append(append(frames, event...), finalBit|opClose, 2), policyViolation)
			s.farewell = bytes.NewReader(frames)
			break
		}
		var payload []byte
		payload, rest = s.up.Next(rest)
		s.meter.sent += int64(len(payload))
	}
	refused := s.farewell != nil
	s.mu.Unlock()
	if refused {
		_ = s.conn.Close() // which wakes Read
		return len(p), nil
	}
	return s.conn.Write(p)
}

func (s *socket) Close() error {
	s.mu.Lock()
	s.meter.settle(s.meter.model != "" || s.meter.received > 0)
	s.mu.Unlock()
	return s.conn.Close()
}
