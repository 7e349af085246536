package llm

import (
	"bytes"
	"encoding/binary"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/belay-sandbox/belay/internal/audit"
)

// wsFrame masks with zeros, if at all.
func wsFrame(first byte, masked bool, payload string) string {
	header := []byte{first, byte(len(payload))}
	if len(payload) > 0xffff {
		header = binary.BigEndian.AppendUint64([]byte{first, 127}, uint64(len(payload)))
	} else if len(payload) > 125 {
		header = binary.BigEndian.AppendUint16([]byte{first, 126}, uint16(len(payload)))
	}
	if masked {
		header[1] |= 0x80
		header = append(header, 0, 0, 0, 0)
	}
	return string(header) + payload
}

type fakeConn struct {
	io.Reader
	written bytes.Buffer
}

func (c *fakeConn) Write(p []byte) (int, error) { return c.written.Write(p) }
func (c *fakeConn) Close() error                { return nil }

func (r *rig) dial(t *testing.T, conn *fakeConn) *http.Response {
	req := post(responses, "", "Upgrade", "websocket", "Sec-WebSocket-Extensions", "permessage-deflate")
	req.Method = http.MethodGet
	reply, err := r.RoundTrip(req, 7, provider(func(req *http.Request) (*http.Response, error) {
		if req.Header.Get("Sec-WebSocket-Extensions") != "" {
			t.Error("compression was offered")
		}
		return &http.Response{StatusCode: http.StatusSwitchingProtocols, Body: conn}, nil
	}))
	must(t, err)
	return reply
}

const (
	opPing    = 9
	completed = `{"type":"response.completed","response":{"model":"m","usage":{"input_tokens":30,"output_tokens":12}}}`
)

func TestWebSocketResponsesAreCountedAndLimited(t *testing.T) {
	r := newRig(t, "max_tokens: 100")
	frames := wsFrame(finalBit|opText, false, completed+strings.Repeat(" ", 200)) +
		wsFrame(opText, false, completed[:9]) + wsFrame(finalBit|opPing, false, "x") + wsFrame(opContinuation, false, completed[9:]) + wsFrame(finalBit, false, "") +
		wsFrame(finalBit|opText, false, completed+strings.Repeat(" ", 70000))
	conn := &fakeConn{Reader: iotest.OneByteReader(strings.NewReader(frames))}
	socket := r.dial(t, conn).Body.(io.ReadWriteCloser)
	create, ping := wsFrame(finalBit|opText, true, `{"type":"response.create"}`), wsFrame(finalBit|opPing, true, "\x81")
	_, _ = io.WriteString(socket, create)
	if got, _ := io.ReadAll(socket); string(got) != frames || len(r.events) != 3 || r.used.Load() != 126 || r.last().Model != "m" || r.last().Step != 7 {
		t.Fatalf("logged %+v", r.events)
	}
	_, _ = io.WriteString(socket, ping)
	_, _ = io.WriteString(socket, create)
	got, _ := io.ReadAll(socket)
	event, err := parse(got[4 : len(got)-4])
	if err != nil || !strings.Contains(event.get("error").get("message").text(), "llm.max_tokens") || got[len(got)-4] != finalBit|opClose {
		t.Errorf("got %q", got)
	}
	if conn.written.String() != create+ping || r.last().Decision != audit.Deny {
		t.Errorf("the server got %q", conn.written.String())
	}
	if reply := r.dial(t, conn); reply.StatusCode != http.StatusBadRequest {
		t.Errorf("a new socket got status %d", reply.StatusCode)
	}
}

func TestWebSocketIsRefusedWithDLP(t *testing.T) {
	r := newRig(t, "dlp: {mode: redact}")
	if reply := r.dial(t, nil); reply.StatusCode != http.StatusUpgradeRequired || r.last().Decision != audit.Deny {
		t.Errorf("status %d, logged %+v", reply.StatusCode, r.events)
	}
}

func FuzzWebSocketPassesUnchanged(f *testing.F) {
	f.Add(wsFrame(finalBit|opText, false, completed) + wsFrame(opText, true, strings.Repeat("x", 130)) + "\x01\x7f\xff\xff\xff\xff\xff\xff\xff\xffx")
	r := newRig(f, "")
	f.Fuzz(func(t *testing.T, frames string) {
		r.events = nil
		conn := &fakeConn{Reader: iotest.HalfReader(strings.NewReader(frames))}
		socket := r.dial(t, conn).Body.(io.ReadWriteCloser)
		_, _ = io.WriteString(socket, frames)
		if got, _ := io.ReadAll(socket); string(got) != frames || conn.written.String() != frames || socket.Close() != nil {
			t.Fatalf("read %q, wrote %q", got, conn.written.String())
		}
	})
}
