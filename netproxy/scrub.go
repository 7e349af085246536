package netproxy

import (
	"errors"
	"io"
	"net/http"
	"slices"

	"github.com/belay-sandbox/belay/internal/httpbody"
)

// A scrubber applies swaps to a stream. It holds back only an ending that could be the start of a match.
type scrubber struct {
	source io.Reader
	swaps  swaps
	frames *httpbody.Frames // if the stream is a WebSocket, of which the end of a frame is never held back
	data   []byte           // read, and not yet returned
	ready  int              // how much of data is final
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
		for rest := s.data[len(s.buffer):]; s.frames != nil && len(rest) > 0; {
			if _, rest = s.frames.Next(rest); s.frames.Masked { // which would hide a match (RFC 6455, section 5.1)
				s.err = errors.New("the server sent a malformed WebSocket frame")
				return 0, s.err
			}
		}
		if s.ready = len(s.data); !errors.Is(s.err, io.EOF) && (s.frames == nil || !s.frames.Between()) {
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

type scrubbedSocket struct {
	*scrubber
	io.WriteCloser
}
