package llm

import (
	"bytes"
	"strings"

	"github.com/belay-sandbox/belay/internal/dlp"
)

// maxQueued bounds the bytes of the events that wait for the rest of a token.
const maxQueued = 1 << 20

// A restorer swaps tokens back in a reply. An event whose text ends with what may be the start of a token waits
// until the next piece of that text tells. If it was one, that start moves into the later event. So no event is
// ever added or dropped, and a reply without tokens passes byte for byte.
type restorer struct {
	vault *dlp.Vault
	queue []*queued
	size  int
	open  map[string]openEnd // by channel
}

type queued struct {
	frame
	event value
	open  int // how many channels wait here
}

// An openEnd is a delta whose restored text is head+tail, where tail may start a token.
type openEnd struct {
	in         *queued
	delta      value
	head, tail string
}

// add takes the next frame, and writes those that are ready.
func (r *restorer) add(f frame, event value, deltas []delta, out *bytes.Buffer) {
	isComment := f.wrap != nil && f.data == nil && bytes.HasPrefix(f.raw, []byte(":"))
	if isComment || event.get("type").text() == "ping" {
		out.Write(f.raw) // it keeps the client from timing out
		return
	}
	q := &queued{frame: f, event: event}
	r.queue, r.size = append(r.queue, q), r.size+len(f.raw)
	r.restore("", event, false)
	for _, d := range deltas {
		if d.isString() {
			r.join(q, d)
		} else {
			r.end(d.channel)
		}
	}
	if r.size > maxQueued {
		r.end("")
	}
	r.write(out)
}

func (r *restorer) flush(out *bytes.Buffer) {
	r.end("")
	r.write(out)
}

func (r *restorer) write(out *bytes.Buffer) {
	for len(r.queue) > 0 && r.queue[0].open == 0 {
		q := r.queue[0]
		r.queue[0], r.queue, r.size = nil, r.queue[1:], r.size-len(q.raw)
		if q.event.edited() {
			q.raw = q.wrap(q.event.render())
		}
		out.Write(q.raw)
	}
}

func (r *restorer) end(prefix string) {
	for channel, e := range r.open {
		if strings.HasPrefix(channel, prefix) {
			e.in.open--
			delete(r.open, channel)
		}
	}
}

// join restores a delta together with the open end of the one before it.
func (r *restorer) join(q *queued, d delta) {
	piece := d.text()
	last, waits := r.open[d.channel]
	restored, open := r.text(last.tail+piece, d.isJSON)
	if waits {
		last.in.open--
		delete(r.open, d.channel)
		if alone, openAlone := r.text(piece, d.isJSON); restored == last.tail+alone && open == openAlone {
			restored = alone
		} else {
			last.delta.set(quote(last.head))
		}
	}
	if _, edited := d.doc.edits[d.i]; edited || restored != piece {
		d.set(quote(restored))
	}
	if open > 0 {
		if r.open == nil {
			r.open = map[string]openEnd{}
		}
		r.open[d.channel] = openEnd{q, d.value, restored[:len(restored)-open], restored[len(restored)-open:]}
		q.open++
	}
}

func (r *restorer) text(s string, isJSON bool) (restored string, open int) {
	if isJSON {
		return r.vault.Restore(s, escape)
	}
	return r.vault.Restore(s, nil)
}

// restore swaps the whole tokens in a part of a reply, which is called name. Thinking keeps its tokens: it is
// signed, and goes back to the provider as it is.
func (r *restorer) restore(name string, v value, inData bool) {
	if s := v.text(); s != "" {
		if restored, _ := r.text(s, name == "arguments" && !inData); restored != s {
			v.set(quote(restored))
		}
	} else if inData || !isThinking(v) {
		for k, child := range v.children() {
			key := k.text()
			if inData {
				r.restore("", k, true)
			} else if strings.HasPrefix(key, "reasoning") {
				continue
			}
			r.restore(key, child, inData || child.isObject() && holdsData(name, v, key))
		}
	}
}
