package llm

import (
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/dlp"
	"github.com/belay-sandbox/belay/policy"
)

const maxFindings = 100_000

// inspect edits a request as llm.dlp says, and decides whether it may be sent.
func (c *call) inspect(root value) policy.Decision {
	scanner, err := c.scanner()
	if err != nil {
		return uninspectable(err)
	}
	mode := c.settings.DLP.Mode
	in := &inspection{scanner: scanner, swap: dlp.Redact, found: map[string]int{}}
	if mode == policy.DLPTokenize {
		in.vault = c.vault()
		in.swap = in.vault.Tokenize
	}
	in.request("", root)
	switch {
	case in.err != nil:
		return uninspectable(in.err)
	case in.total > 0 && mode == policy.DLPBlock:
		return policy.Decision{
			Effect: policy.Deny, Rule: "llm.dlp", Reason: "it holds private data: " + in.summary(),
			Hint: "start a conversation without it, or set llm.dlp.mode to tokenize or redact",
		}
	case in.total > 0:
		e := c.event
		e.Op, e.Rule, e.Reason = string(mode), "llm.dlp", in.summary()
		// Each request repeats the conversation so far, and with it the findings.
		if c.lastFound.Swap(e.Reason) != e.Reason {
			c.gate.Record(e)
		}
	}
	if mode == policy.DLPTokenize && c.vault().Full() {
		c.noticeFull.Do(func() { c.gate.Notice("DLP has no room for more tokens, so new findings are redacted") })
	}
	return policy.Decision{Effect: policy.Allow}
}

// An inspection takes the private data out of one request. It reads every string unless it knows a reason not
// to, so a field that a provider adds tomorrow is covered.
type inspection struct {
	scanner *dlp.Scanner
	vault   *dlp.Vault // nil unless findings are tokenized
	swap    func(kind, value string) string
	found   map[string]int // by kind
	total   int
	err     error
}

func (in *inspection) summary() string {
	var parts []string
	for _, kind := range slices.Sorted(maps.Keys(in.found)) {
		parts = append(parts, fmt.Sprintf("%d %s", in.found[kind], kind))
	}
	return strings.Join(parts, ", ")
}

func (in *inspection) clean(s string) (_ string, changed bool) {
	var matches []dlp.Match
	if in.vault != nil {
		matches = in.vault.Find(in.scanner, s)
	} else {
		matches = in.scanner.Find(s)
	}
	if in.total += len(matches); in.total > maxFindings {
		in.err = fmt.Errorf("it has more than %d findings", maxFindings)
	}
	if len(matches) == 0 || in.err != nil {
		return s, false
	}
	for _, m := range matches {
		in.found[m.Kind]++
	}
	return dlp.Replace(s, matches, in.swap), true
}

// data cleans all of v: keys, strings and numbers.
func (in *inspection) data(v value) {
	for i := v.i; i < int(v.doc.spans[v.i].next); i++ {
		item := value{v.doc, i}
		s := item.text()
		if raw := item.raw(); raw[0] >= '0' && raw[0] <= '9' {
			s = raw
		}
		if s, changed := in.clean(s); changed {
			item.set(quote(s))
		}
	}
}

// keep leaves v as it is, which a credential's value must not get through.
func (in *inspection) keep(v value) {
	for i := v.i; i < int(v.doc.spans[v.i].next); i++ {
		if in.scanner.HoldsCredential(value{v.doc, i}.text()) {
			in.err = errors.New("a credential's value is in a part that cannot be changed")
		}
	}
}

// request cleans a part of a request in one of the formats. The part is called name.
func (in *inspection) request(name string, v value) {
	if v.isString() {
		in.data(v)
		return
	}
	if isThinking(v) && v.get("signature", "data", "encrypted_content", "thoughtSignature", "thought_signature").text() != "" {
		in.keep(v)
		return
	}
	mediaType := v.get("media_type", "mimeType", "mime_type").text()
	encoded := isEncoded(name, v.get("type").text(), mediaType)
	isData := map[string]bool{} // asked once for each key, however often it is repeated
	for k, child := range v.children() {
		key := k.text()
		if _, known := isData[key]; !known && child.isObject() {
			isData[key] = holdsData(name, v, key)
		}
		if k.isString() {
			in.keep(k)
		}
		switch raw := child.raw(); {
		case !child.isString() && isData[key]:
			in.data(child)
		case !child.isString():
			in.request(key, child)
		case key == "arguments":
			in.arguments(child)
		case key == "data" && encoded:
			in.attachment(child, "", mediaType)
		case strings.HasPrefix(raw, `"data:`) && (key == "url" || key == "image_url" || key == "file_data"):
			header, _, _ := strings.Cut(child.text(), ",")
			in.attachment(child, header+",", header)
		case isSeal(key) || isIdentifier(key, raw):
			in.keep(child)
		default:
			in.data(child)
		}
	}
}

// arguments cleans JSON that is sent as a string, and keeps it JSON.
func (in *inspection) arguments(v value) {
	inner, err := parse([]byte(v.text()))
	if err != nil {
		in.data(v)
	} else if in.data(inner); inner.edited() {
		v.set(quote(string(inner.render())))
	}
}

// attachment cleans the base64 that follows a prefix, if it is text. An image, a sound or a PDF passes unread.
func (in *inspection) attachment(v value, prefix, mediaType string) {
	encoded, ok := strings.CutPrefix(v.text(), prefix)
	content, err := base64.StdEncoding.DecodeString(encoded)
	isMedia := slices.ContainsFunc([]string{"image/", "audio/", "video/", "/pdf"}, func(s string) bool { return strings.Contains(mediaType, s) })
	switch {
	case !ok || err != nil:
		in.data(v)
	case isMedia || mediaType == "":
		in.keep(v)
	default:
		if s, changed := in.clean(string(content)); changed {
			v.set(quote(prefix + base64.StdEncoding.EncodeToString([]byte(s))))
		}
	}
}

// isEncoded reports whether the "data" of a part, with this name, type and media type, is base64.
func isEncoded(name, kind, mediaType string) bool {
	return kind == "base64" || name == "inlineData" || name == "inline_data" || name == "input_audio" ||
		mediaType != "" && slices.Contains([]string{"image", "audio", "video", "document"}, kind)
}

// isSeal reports whether a key holds what the provider signed or encrypted.
func isSeal(key string) bool {
	return key == "signature" || key == "thoughtSignature" || key == "thought_signature" || strings.HasPrefix(key, "encrypted_")
}

// isIdentifier reports whether a string is one that the provider looks up, which a pattern for, say, eight digits
// must not change.
func isIdentifier(key, raw string) bool {
	switch key {
	case "model", "type", "role", "id", "tool_use_id", "tool_call_id", "call_id", "item_id", "file_id", "previous_response_id":
		return len(raw) <= 256 && !strings.ContainsAny(raw, ` \@`)
	}
	return false
}
