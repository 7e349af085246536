package llm

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"

	"github.com/belay-sandbox/belay/internal/httpbody"
	"github.com/belay-sandbox/belay/policy"
)

const (
	maxBody = 32 << 20    // of a request, before and after decompression
	maxHeld = 4 * maxBody // by all requests together; further ones wait
)

var errTooLarge = fmt.Errorf("it is larger than %d MiB", maxBody>>20)

// send reads the whole request before any of it leaves.
func (c *call) send(req *http.Request, next http.RoundTripper) (*http.Response, error) {
	encoding, room := httpbody.Encoding(req.Header), int64(maxBody)
	if encoding == "" && req.ContentLength > 0 {
		room = min(room, req.ContentLength)
	}
	if err := c.held.Acquire(req.Context(), room); err != nil {
		return nil, err
	}
	defer func() { c.held.Release(room) }()
	body, err := readAll(req.Body, req.ContentLength)
	if err != nil {
		return nil, err
	}
	c.meter.sent = int64(len(body))
	root, err := decode(body, encoding)
	switch {
	case len(body) == 0:
		return next.RoundTrip(withBody(req, nil, false))
	case err != nil && c.inspects():
		return c.refuse(req, http.StatusBadRequest, uninspectable(err)), nil
	case err != nil:
		req.Body = readCloser{io.MultiReader(bytes.NewReader(body), req.Body), req.Body}
		return next.RoundTrip(req)
	}
	c.meter.sent = int64(len(root.raw()))
	spare := max(0, room-c.meter.sent)
	c.held.Release(spare)
	room -= spare
	if c.inspects() {
		if d := c.inspect(root); d.Effect == policy.Deny {
			return c.refuse(req, http.StatusBadRequest, d), nil
		}
	}
	c.meter.requested = modelName(cmp.Or(root.get("model").text(), c.meter.requested))
	plain := root.edited()
	if plain {
		body = root.render()
	}
	if c.format == openAIChat {
		if asking, changed := askForUsage(body, root); changed {
			reply, err := next.RoundTrip(withBody(req, asking, true))
			if err != nil || reply.StatusCode != http.StatusBadRequest && reply.StatusCode != http.StatusUnprocessableEntity {
				c.hideUsage = true
				return reply, err
			}
			_ = reply.Body.Close() // not every server with this format knows the option
		}
	}
	return next.RoundTrip(withBody(req, body, plain))
}

type readCloser struct {
	io.Reader
	io.Closer
}

// readAll reads one byte more than maxBody at most.
func readAll(r io.Reader, size int64) ([]byte, error) {
	buffer := bytes.NewBuffer(make([]byte, 0, min(max(size, 0), maxBody)+bytes.MinRead))
	_, err := buffer.ReadFrom(io.LimitReader(r, maxBody+1))
	return buffer.Bytes(), err
}

// decode returns the JSON in a body.
func decode(body []byte, encoding string) (root value, err error) {
	if len(body) > maxBody {
		return root, errTooLarge
	}
	if encoding != "" {
		plain := httpbody.Decode(bytes.NewReader(body), encoding)
		if plain == nil {
			return root, errors.New("its encoding is not gzip, deflate or zstd")
		}
		if body, err = readAll(plain, int64(len(body))); err != nil {
			return root, errors.New("it cannot be decompressed")
		}
		return decode(body, "")
	}
	return parse(body)
}

// withBody returns a copy of req that sends body, which has no encoding if plain is set.
func withBody(req *http.Request, body []byte, plain bool) *http.Request {
	req = req.Clone(req.Context())
	req.Body, req.ContentLength, req.TransferEncoding, req.GetBody, req.Trailer = http.NoBody, int64(len(body)), nil, nil, nil
	req.Header.Del("Content-Length")
	if plain {
		req.Header.Del("Content-Encoding")
	}
	if len(body) > 0 {
		held := &heldBody{}
		held.Store(bytes.NewReader(body))
		req.Body = held
	}
	return req
}

// A heldBody lets go of its bytes once they are sent, since a request lives for as long as its reply streams.
type heldBody struct{ atomic.Pointer[bytes.Reader] }

func (b *heldBody) Read(p []byte) (int, error) {
	if r := b.Load(); r != nil {
		return r.Read(p)
	}
	return 0, http.ErrBodyReadAfterClose
}

func (b *heldBody) Close() error {
	b.Store(nil)
	return nil
}
