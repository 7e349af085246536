package llm

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/belay-sandbox/belay/internal/httpbody"
	"github.com/belay-sandbox/belay/policy"
)

// watch makes a reply count its tokens, if counts is set, and restore DLP's, as it is read.
func (c *call) watch(reply *http.Response, counts bool) {
	b := &replyBody{call: c, source: reply.Body, counts: counts}
	plain := httpbody.Decode(reply.Body, httpbody.Encoding(reply.Header))
	if c.settings.DLP.Mode == policy.DLPTokenize {
		b.restorer.vault = c.vault()
	}
	// The backend of Codex's subscriptions sends its events with no type.
	kind := strings.ToLower(reply.Header.Get("Content-Type"))
	readable := c.generates || strings.Contains(kind, "json") || strings.Contains(kind, "event-stream")
	if plain == nil || !readable || !counts && b.restorer.vault == nil {
		c.meter.settle(c.generates)
		return
	}
	reply.Body, b.plain = b, bufio.NewReader(plain)
	httpbody.MarkDecoded(reply)
}

// A replyBody passes a reply on frame by frame. It is not safe for concurrent use.
type replyBody struct {
	*call
	source   io.Closer
	counts   bool
	plain    *bufio.Reader
	next     framer
	restorer restorer
	out      bytes.Buffer
	err      error
}

func (b *replyBody) Read(p []byte) (int, error) {
	for b.out.Len() == 0 && b.err == nil {
		if b.err = b.advance(); b.err != nil {
			b.restorer.flush(&b.out)
			b.meter.settle(b.generates)
		}
	}
	if b.out.Len() == 0 {
		return 0, b.err
	}
	return b.out.Read(p)
}

// begin tells events from JSON by the first byte that is not padding. It passes padding on a byte at a time, since
// some providers send it to keep a slow reply alive.
func (b *replyBody) begin() error {
	first, err := b.plain.Peek(1)
	if err != nil {
		return err
	}
	switch first[0] {
	case ' ', '\t', '\r', '\n', 0xef, 0xbb, 0xbf: // events may begin with a byte order mark
		_, err = io.CopyN(&b.out, b.plain, 1)
	case '{', '[':
		b.next = objects(b.plain)
	default:
		b.next = events(b.plain)
	}
	return err
}

func (b *replyBody) advance() error {
	if b.next == nil { // not before the first Read, as the body may come long after the headers
		return b.begin()
	}
	f, err := b.next()
	event, _ := parse(f.data)
	deltas := deltasOf(event)
	if b.counts {
		b.meter.observe(event, deltas)
	}
	switch {
	case b.hideUsage && event.get("usage").isObject() && event.get("choices").raw() == "[]":
	case b.restorer.vault == nil:
		b.out.Write(f.raw)
	default:
		b.restorer.add(f, event, deltas, &b.out)
	}
	return err
}

func (b *replyBody) Close() error {
	if b.err == nil {
		b.err = errors.New("the reply is closed")
		b.meter.settle(b.generates)
	}
	return b.source.Close()
}
