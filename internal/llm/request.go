package llm

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"

	"github.com/klauspost/compress/zstd"
)

const (
	maxBody = 32 << 20    // of a request, before and after decompression
	maxHeld = 4 * maxBody // by all requests together; further ones wait
)

var errTooLarge = fmt.Errorf("it is larger than %d MiB", maxBody>>20)

func encodingOf(h http.Header) string {
	if encoding := strings.ToLower(strings.Join(h["Content-Encoding"], ",")); encoding != "identity" {
		return encoding
	}
	return ""
}

// AskForReadableReply narrows the compression that a request accepts to what belay can read. It never widens it,
// since an error or a file reaches the client as it came. A range of a gzip stream cannot be read.
func AskForReadableReply(h http.Header) {
	encoding := "identity"
	for offer := range strings.SplitSeq(strings.ToLower(strings.Join(h["Accept-Encoding"], ",")), ",") {
		name, weight, weighted := strings.Cut(offer, ";")
		if strings.TrimSpace(name) == "gzip" && (!weighted || strings.ContainsAny(weight, "123456789")) && h.Get("Range") == "" {
			encoding = "gzip"
		}
	}
	h.Set("Accept-Encoding", encoding)
	h.Del("Sec-Websocket-Extensions")
}

// decompressor returns nil for an encoding that it does not know.
func decompressor(encoding string) func(io.Reader) (io.Reader, error) {
	switch encoding {
	case "":
		return func(r io.Reader) (io.Reader, error) { return r, nil }
	case "gzip", "x-gzip":
		return func(r io.Reader) (io.Reader, error) { return gzip.NewReader(r) }
	case "deflate":
		return func(r io.Reader) (io.Reader, error) { return zlib.NewReader(r) }
	case "zstd": // with a concurrency of 1 it starts no goroutine, and needs no Close
		return func(r io.Reader) (io.Reader, error) {
			return zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxBody))
		}
	}
	return nil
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
		open := decompressor(encoding)
		if open == nil {
			return root, errors.New("its encoding is not gzip, deflate or zstd")
		}
		plain, err := open(bytes.NewReader(body))
		if err == nil {
			body, err = readAll(plain, int64(len(body)))
		}
		if err != nil {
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
