package netproxy

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/llm"
)

// sendWithCredentials puts the real values into req's headers and takes them out of the reply. It sends that
// one request: a redirect goes back to the client, whose next request is judged afresh.
func sendWithCredentials(req *http.Request, credentials []credential, transport http.RoundTripper) (*http.Response, error) {
	var in, out swaps
	for _, c := range credentials {
		in, out = append(in, swap{c.standIn, c.real}), append(out, swap{c.real, c.standIn})
	}
	req = req.WithContext(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{
		Got1xxResponse: func(_ int, header textproto.MIMEHeader) error {
			out.applyToHeader(http.Header(header))
			return nil
		},
	}))
	req.Header = req.Header.Clone()
	in.longestFirst()
	in.applyToHeader(req.Header)
	for i, value := range req.Header["Authorization"] {
		scheme, encoded, _ := strings.Cut(value, " ")
		pair, err := base64.StdEncoding.DecodeString(encoded)
		if swapped := in.applyToString(string(pair)); strings.EqualFold(scheme, "Basic") && err == nil && swapped != string(pair) {
			real := base64.StdEncoding.EncodeToString([]byte(swapped))
			req.Header["Authorization"][i] = scheme + " " + real
			out = append(out, swap{strings.TrimRight(real, "="), strings.TrimRight(encoded, "=")})
		}
	}
	out.longestFirst()
	llm.AskForReadableReply(req.Header)

	reply, err := transport.RoundTrip(req)
	if err != nil {
		if scrubbed := out.applyToString(err.Error()); scrubbed != err.Error() { // it can quote a malformed reply
			err = errors.New(scrubbed)
		}
		return nil, err
	}
	if err := out.applyToReply(reply); err != nil {
		_ = reply.Body.Close()
		return nil, err
	}
	return reply, nil
}

// A swap replaces text with other text of the same length, so no length or frame around it changes.
type swap struct{ from, to string }

type swaps []swap

// longestFirst keeps a value that contains another from being left half replaced.
func (s swaps) longestFirst() {
	slices.SortFunc(s, func(a, b swap) int { return cmp.Compare(len(b.from), len(a.from)) })
}

func (s swaps) apply(b []byte) {
	for _, swap := range s {
		for rest, from := b, []byte(swap.from); ; {
			i := bytes.Index(rest, from)
			if i < 0 {
				break
			}
			rest = rest[i+copy(rest[i:], swap.to):]
		}
	}
}

func (s swaps) applyToString(text string) string {
	b := []byte(text)
	s.apply(b)
	return string(b)
}

func (s swaps) applyToHeader(header http.Header) {
	for _, values := range header {
		for i, value := range values {
			values[i] = s.applyToString(value)
		}
	}
}

func (s swaps) applyToReply(reply *http.Response) error {
	s.applyToHeader(reply.Header)
	if socket, ok := reply.Body.(io.ReadWriteCloser); ok && reply.StatusCode == http.StatusSwitchingProtocols {
		reply.Body = &scrubbedSocket{ReadWriteCloser: socket, frames: bufio.NewReader(socket), swaps: s}
		return nil
	}
	body := reply.Body
	var plain io.Reader = body
	switch encoding := strings.ToLower(strings.Join(reply.Header["Content-Encoding"], ",")); encoding {
	case "", "identity":
	case "gzip", "x-gzip":
		plain, reply.ContentLength = &gunzipper{compressed: body}, -1
		reply.Header.Del("Content-Encoding")
		reply.Header.Del("Content-Length")
	default:
		return fmt.Errorf("the reply has the encoding %.40q, in which belay cannot look for the credential", encoding)
	}
	reply.Body = &scrubbedBody{scrubber{source: plain, swaps: s}, body, reply}
	return nil
}

// A gunzipper does not wait for the body until it is read, since that may be long after the headers.
type gunzipper struct {
	compressed io.Reader
	plain      *gzip.Reader
}

func (g *gunzipper) Read(b []byte) (n int, err error) {
	if g.plain == nil {
		if g.plain, err = gzip.NewReader(g.compressed); err != nil {
			return 0, err
		}
	}
	return g.plain.Read(b)
}

// A scrubber applies swaps to a stream. It holds back only an ending that could be the start of a match.
type scrubber struct {
	source io.Reader
	swaps  swaps
	data   []byte // read, and not yet returned
	ready  int    // how much of data is final
	buffer []byte
	err    error
}

func (s *scrubber) Read(b []byte) (int, error) {
	for s.ready == 0 {
		if s.err != nil {
			return 0, s.err
		}
		s.buffer = slices.Grow(append(s.buffer[:0], s.data...), len(b))
		var n int
		n, s.err = s.source.Read(s.buffer[len(s.buffer):cap(s.buffer)])
		s.data = s.buffer[:len(s.buffer)+n]
		if s.ready = len(s.data); !errors.Is(s.err, io.EOF) {
			s.ready = s.swaps.safeEnd(s.data)
		}
		s.swaps.apply(s.data[:s.ready])
	}
	n := copy(b, s.data[:s.ready])
	s.data, s.ready = s.data[n:], s.ready-n
	return n, nil
}

// safeEnd returns the last place where b can be cut without cutting a match, whatever follows b.
func (s swaps) safeEnd(b []byte) int {
	end := len(b)
	for moved := true; moved; {
		moved = false
		for _, swap := range s {
			for start := max(0, end-len(swap.from)+1); start < end; start++ {
				if n := min(len(swap.from), len(b)-start); string(b[start:start+n]) == swap.from[:n] {
					end, moved = start, true
				}
			}
		}
	}
	return end
}

type scrubbedBody struct {
	scrubber
	io.Closer
	reply *http.Response
}

func (b *scrubbedBody) Read(p []byte) (int, error) {
	n, err := b.scrubber.Read(p)
	if errors.Is(err, io.EOF) {
		b.swaps.applyToHeader(b.reply.Trailer) // which have just arrived
	}
	return n, err
}

// A scrubbedSocket scrubs a WebSocket frame by frame, so that the end of a message is never held back.
// A server's frames are not masked (RFC 6455, section 5.1).
type scrubbedSocket struct {
	io.ReadWriteCloser
	frames *bufio.Reader
	swaps  swaps
	frame  io.Reader
}

func (s *scrubbedSocket) Read(b []byte) (int, error) {
	for {
		if s.frame == nil {
			size, err := frameSize(s.frames)
			if err != nil {
				return 0, err
			}
			s.frame = &scrubber{source: io.LimitReader(s.frames, size), swaps: s.swaps}
		}
		if n, err := s.frame.Read(b); !errors.Is(err, io.EOF) {
			return n, err
		}
		s.frame = nil
	}
}

// frameSize returns the size of the next frame, with its header.
func frameSize(frames *bufio.Reader) (int64, error) {
	head, err := frames.Peek(2)
	if err != nil {
		return 0, err
	}
	switch length := head[1]; {
	case length < 126:
		return 2 + int64(length), nil
	case length == 126:
		if head, err = frames.Peek(4); err == nil {
			return 4 + int64(binary.BigEndian.Uint16(head[2:])), nil
		}
	case length == 127:
		if head, err = frames.Peek(10); err == nil && binary.BigEndian.Uint64(head[2:]) < 1<<62 {
			return 10 + int64(binary.BigEndian.Uint64(head[2:])), nil
		}
	}
	return 0, cmp.Or(err, errors.New("the server sent a malformed WebSocket frame"))
}
