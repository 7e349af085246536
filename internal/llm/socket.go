package llm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"sync"
)

// The opcodes and header bits of RFC 6455.
const (
	opContinuation = 0
	opText         = 1
	opClose        = 8 // the first of the control frames
	opMask         = 0x0f
	finalBit       = 0x80
	maskedBit      = 0x80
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

// A frameWalker follows the frames in one direction of a WebSocket, however the bytes are cut.
type frameWalker struct {
	header []byte // so far, of the next frame
	first  byte   // of the current frame's header
	left   uint64 // of its payload
}

func (w *frameWalker) between() bool { return w.left == 0 && len(w.header) == 0 }

// next takes a byte of a header or a piece of a payload from the start of b.
func (w *frameWalker) next(b []byte) (payload, rest []byte) {
	if w.left > 0 {
		n := min(w.left, uint64(len(b)))
		w.left -= n
		return b[:n], b[n:]
	}
	w.header = append(w.header, b[0])
	if h := w.header; len(h) >= 2 {
		length, extra := uint64(h[1]&^maskedBit), 0
		if length >= 126 {
			length, extra = 0, 2+6*int(length-126)
		}
		if len(h) == 2+extra+4*int(h[1]/maskedBit) {
			for _, c := range h[2 : 2+extra] {
				length = length<<8 | uint64(c)
			}
			w.header, w.first, w.left = h[:0], h[0], length
		}
	}
	return nil, b[1:]
}

// A socket is the server's end of a WebSocket.
type socket struct {
	*call
	req      *http.Request
	conn     io.ReadWriteCloser
	mu       sync.Mutex // for what follows, and the meter
	up, down frameWalker
	message  []byte
	farewell *bytes.Reader // what the client reads after a refusal
}

func (s *socket) Read(p []byte) (int, error) {
	n, err := s.conn.Read(p)
	s.mu.Lock()
	defer s.mu.Unlock()
	for rest := p[:n]; len(rest) > 0; {
		var payload []byte
		if payload, rest = s.down.next(rest); s.down.first&opMask >= opClose {
			continue
		}
		if len(s.message) <= maxFrame {
			s.message = append(s.message, payload...)
		}
		if s.down.between() && s.down.first&finalBit != 0 {
			event, _ := parse(s.message)
			s.message = nil
			if s.meter.observe(event, deltasOf(event)); s.meter.final {
				s.meter.settle(true)
			}
		}
	}
	switch {
	case s.farewell == nil || !s.down.between():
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
		if op := rest[0] & opMask; s.up.between() && op != opContinuation && op < opClose && s.spent() {
			event := `{"type":"error","status":400,` + openAI.errorJSON(0, s.deny(s.req, s.overBudget()))[1:]
			frames := binary.BigEndian.AppendUint16([]byte{finalBit | opText, 126}, uint16(len(event)))
			const policyViolation = 1008
			frames = binary.BigEndian.AppendUint16(append(append(frames, event...), finalBit|opClose, 2), policyViolation)
			s.farewell = bytes.NewReader(frames)
			break
		}
		var payload []byte
		payload, rest = s.up.next(rest)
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
