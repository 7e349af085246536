// Package httpbody sees through what an HTTP body is wrapped in, compression or WebSocket frames, for those who
// have to read it on its way. It trusts neither end.
package httpbody

import (
	"compress/gzip"
	"compress/zlib"
	"io"
	"net/http"
	"strings"
	"sync"

	"github.com/klauspost/compress/zstd"
)

const maxWindow = 32 << 20 // of a zstd stream, which names its own

// AskForReadable narrows the compression that a request accepts to what belay can read. It never widens it,
// since an error or a file reaches the client as it came. A range of a gzip stream cannot be read.
func AskForReadable(h http.Header) {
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

// Encoding returns a message's Content-Encoding in small letters, or "" if it is plain.
func Encoding(h http.Header) string {
	if encoding := strings.ToLower(strings.Join(h["Content-Encoding"], ",")); encoding != "identity" {
		return encoding
	}
	return ""
}

// Decode returns the plain content of body, or nil if it does not know the encoding. It reads nothing yet, since a
// body may come long after its headers.
func Decode(body io.Reader, encoding string) io.Reader {
	switch encoding {
	case "":
		return body
	case "gzip", "x-gzip":
		return lazily(func() (io.Reader, error) { return gzip.NewReader(body) })
	case "deflate":
		return lazily(func() (io.Reader, error) { return zlib.NewReader(body) })
	case "zstd": // with a concurrency of 1 it starts no goroutine, and needs no Close
		return lazily(func() (io.Reader, error) {
			return zstd.NewReader(body, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
		})
	}
	return nil
}

// MarkDecoded makes a reply's headers fit a body that is plain, and of unknown length.
func MarkDecoded(reply *http.Response) {
	reply.ContentLength = -1
	reply.Header.Del("Content-Length")
	reply.Header.Del("Content-Encoding")
}

type lazyReader func() (io.Reader, error)

func lazily(open func() (io.Reader, error)) lazyReader { return sync.OnceValues(open) }

func (open lazyReader) Read(b []byte) (int, error) {
	r, err := open()
	if err != nil {
		return 0, err
	}
	return r.Read(b)
}
