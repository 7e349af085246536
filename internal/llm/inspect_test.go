package llm

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"strings"
	"sync"
	"testing"

	"github.com/belay-sandbox/belay/internal/audit"
)

// In these, $ marks text that DLP must read, and ! what it must leave alone.
var requests = map[string]string{
	messages: `{"model":"m", "system":[{"type":"text","text":"$"}],"thinking":{"type":"enabled"},"metadata":{"id":"$"},"messages":[
		{"role":"user","content":"to $\n","content":"$"},
		{"role":"assistant","content":[{"type":"thinking","thinking":"\u0041 !","signature":"!"},{"type":"redacted_thinking","data":"!"},
			{"type":"thinking","thinking":"unsigned $","signature":""},
			{"type":"tool_use","id":"toolu_1","input":{"$":1.50,"type":"thinking","signature":"$","x":[{"id":"$"}]}}]},
		{"role":"user","content":[{"type":"tool_result","content":[{"type":"text","text":"$"}]},
			{"type":"document","source":{"type":"text","media_type":"text/plain","data":"$"}}]}],"new_field":["$"]}`,
	completions: `{"messages":[{"content":"$","tool_calls":[{"function":{"arguments":"{\"to\": \"x\\n$\"}"}},{"function":{"arguments":"{cut $"}}],
		"reasoning_details":[{"type":"reasoning.text","text":"!","signature":"s"}]},{"content":[{"image_url":{"url":"data:$"}}]}]}`,
	responses: `{"instructions":"$","input":[{"type":"reasoning","summary":[{"text":"!"}],"encrypted_content":"!"},
		{"type":"function_call","arguments":"[\"$\"]"},{"type":"function_call_output","output":"$"},{"type":"custom_tool_call","input":"$"}]}`,
	interactions: `{"input":[{"type":"thought","signature":"s","summary":[{"type":"text","text":"!"}]},{"type":"text","text":"$"},
		{"type":"function_call","arguments":{"signature":"$"}},{"type":"function_result","result":{"signature":"$"}}]}`,
	generate: `{"systemInstruction":{"parts":[{"text":"$"}]},"contents":[{"parts":[{"text":"!","thought":true,"thoughtSignature":"s"},
		{"functionCall":{"args":{"signature":"$"}},"thoughtSignature":"!"},{"functionResponse":{"response":{"encrypted_x":"$"}}}]}]}`,
}

func fill(template, read, left string) string {
	return strings.NewReplacer("$", read, "!", left).Replace(template)
}

func TestRedactionChangesOnlyTheFindings(t *testing.T) {
	for path, template := range requests {
		request := fill(template, email, email)
		for _, encoding := range []string{"", "gzip", "deflate", "zstd"} {
			body := compress(encoding, request)
			r := newRig(t, "dlp: {mode: redact}")
			res := r.exchange(t, post(path, body, "Content-Encoding", encoding), ok(http.NoBody))
			if want := fill(template, "[REDACTED:email]", email); res.sent != want || res.header.Get("Content-Encoding") != "" {
				t.Errorf("%s: sent %s\nwant %s", encoding, res.sent, want)
			}
			if e, want := r.events[0], fmt.Sprintf("%d email", strings.Count(template, "$")); e.Op != "redact" || e.Reason != want || strings.Contains(js(r.events), email) {
				t.Errorf("logged %+v, want %s", r.events, want)
			}
			res = newRig(t, "").exchange(t, post(path, body, "Content-Encoding", encoding), ok(http.NoBody))
			if res.sent != body || res.header.Get("Content-Encoding") != encoding {
				t.Errorf("with DLP off, sent %q", res.sent)
			}
		}
	}
}

func TestInteractionsDocumentIsDecodedBeforeItIsScanned(t *testing.T) {
	request := func(text string) string {
		return `{"input":[{"type":"document","mime_type":"text/csv","data":"` + base64.StdEncoding.EncodeToString([]byte(text)) + `"}]}`
	}
	if res := newRig(t, "dlp: {mode: redact}").send(t, interactions, request(email), "{}"); res.sent != request("[REDACTED:email]") {
		t.Errorf("sent %s", res.sent)
	}
}

func TestTextIsDecodedBeforeItIsScanned(t *testing.T) {
	b64 := func(s string) string { return base64.StdEncoding.EncodeToString([]byte(s)) }
	gone := "[REDACTED:email]"
	r := newRig(t, `dlp: {mode: redact, patterns: [{name: digits, regex: "2025[0-9]{4}"}]}`)
	for request, want := range map[string]string{
		`{"a":"\ud83d\ude00 \u0061da\u0040example.com\/"}`:                       `{"a":"😀 ` + gone + `/"}`,
		`{"arguments":"{\"a\":\"ada\\u0040example.com\"}"}`:                      `{"arguments":"{\"a\":\"` + gone + `\"}"}`,
		`{"seed":4111111111111111,"args":{"n":4111111111111111}}`:                `{"seed":4111111111111111,"args":{"n":"[REDACTED:credit_card]"}}`,
		`{"model":"m-20250101","system":"20250101"}`:                             `{"model":"m-20250101","system":"[REDACTED:digits]"}`,
		`{"inlineData":{"mimeType":"text/csv","data":"` + b64(email) + `"}}`:     `{"inlineData":{"mimeType":"text/csv","data":"` + b64(gone) + `"}}`,
		`{"file_data":"data:text/plain;base64,` + b64(email) + `"}`:              `{"file_data":"data:text/plain;base64,` + b64(gone) + `"}`,
		`{"type":"base64","media_type":"image/png","data":"ab/20250101/"}`:       `{"type":"base64","media_type":"image/png","data":"ab/20250101/"}`,
		`{"image_url":"data:image/png;base64,ab/20250101/","x":"` + email + `"}`: `{"image_url":"data:image/png;base64,ab/20250101/","x":"` + gone + `"}`,
	} {
		if res := r.send(t, responses, request, "{}"); res.sent != want {
			t.Errorf("sent %s\nwant %s", res.sent, want)
		}
	}
}

func TestBlockRefusesAndNamesOnlyTheKinds(t *testing.T) {
	r := newRig(t, "dlp: {mode: block}")
	res := r.send(t, messages, `{"system":"`+email+` `+credential+`"}`, "{}")
	if res.sent != "" || res.status != 400 || !strings.Contains(res.got, "1 credential, 1 email") || strings.Contains(res.got+js(r.events), email) || r.last().Decision != audit.Deny {
		t.Errorf("%+v, logged %+v", res, r.events)
	}
	if res := r.send(t, messages, `{"system":"hello"}`, "{}"); res.status != http.StatusOK {
		t.Errorf("a clean request: %+v", res)
	}
}

func TestUninspectableRequestIsRefusedOnlyWithDLP(t *testing.T) {
	huge := `"` + strings.Repeat("a", maxBody) + `"`
	for _, c := range []struct{ path, encoding, body, why string }{
		{"/v1/files", "", "--boundary\r\n", "not JSON"},
		{messages, "", `{}{}`, "not JSON"},
		{messages, "br", `{}`, "encoding"},
		{messages, "gzip", `{}`, "decompressed"},
		{messages, "", huge + " ", "larger than 32 MiB"},
		{messages, "zstd", compress("zstd", huge), "larger than 32 MiB"},
		{messages, "", strings.Repeat("[", 300) + strings.Repeat("]", 300), "levels"},
		{messages, "", "[" + strings.Repeat("1,", maxValues) + "1]", "values"},
		{messages, "", `"` + strings.Repeat("a@b.cd ", maxFindings+1) + `"`, "findings"},
		{messages, "", `[{"type":"thinking","signature":"s","thinking":"` + credential + `"}]`, "credential"},
		{messages, "", `{"id":"` + credential + `"}`, "credential"},
		{messages, "", `{"` + credential + `":1}`, "credential"},
	} {
		res := newRig(t, "dlp: {mode: redact}").exchange(t, post(c.path, c.body, "Content-Encoding", c.encoding), ok(http.NoBody))
		if res.sent != "" || res.status != 400 || !strings.Contains(res.got, c.why) {
			t.Errorf("%s: status %d, %s", c.why, res.status, res.got)
		}
		if res = newRig(t, "").exchange(t, post(c.path, c.body, "Content-Encoding", c.encoding), ok(http.NoBody)); res.sent != c.body {
			t.Errorf("%s, with DLP off: status %d, %s", c.why, res.status, res.got)
		}
	}
}

func TestTokensAreStableAcrossSessionsOfAWorkspace(t *testing.T) {
	dir := t.TempDir()
	token := func(dir string) string { return newRigIn(t, tokenizing, dir).token(t, email) }
	if first := token(dir); first != token(dir) || first == token(t.TempDir()) || first == token("") {
		t.Errorf("token %s", first)
	}
}

func TestConcurrentRequestsGiveBackTheirMemory(t *testing.T) {
	r := newRig(t, tokenizing)
	var all sync.WaitGroup
	for i := range 24 {
		all.Go(func() {
			req := post(messages, []string{`{"a":"` + email + `"}`, "not JSON", ""}[i%3])
			req.ContentLength = -1 // so that each takes the most room
			r.exchange(t, req, ok(strings.NewReader(counted[0].reply)))
		})
	}
	all.Wait()
	if !r.held.TryAcquire(maxHeld) || r.used.Load() != 16*42 {
		t.Errorf("room was not given back, or %d tokens were counted", r.used.Load())
	}
}

func FuzzRequestStaysValid(f *testing.F) {
	for _, template := range requests {
		f.Add(fill(template, email, credential))
		f.Add(fill(template, email, "x"))
	}
	f.Add(`{"stream":true,"stream_options":{"a":"` + email + `"}}`)
	r := newRig(f, tokenizing)
	f.Fuzz(func(t *testing.T, request string) {
		r.events = nil
		if res := r.send(t, completions, request, "{}"); res.sent != "" && !json.Valid([]byte(res.sent)) {
			t.Fatalf("sent %q", res.sent)
		}
	})
}

// FuzzParse checks validation, the index and the string codec against encoding/json.
func FuzzParse(f *testing.F) {
	f.Add(fill(requests[messages], `\\\"\ud83d\ude00\ud83dx\u001f\b`, "é"))
	for _, text := range []string{`"`, `"\`, `"\"`, `"\u12"`, `"\u1g23"`, `"\u1234`, `"\x"`, "\"\n\"", `""""`, `{"a""b"}`, `t"r"ue`, `["\u12aB\/"]`, ""} {
		f.Add(text)
	}
	var decoded func(v value) any
	decoded = func(v value) (out any) {
		switch v.raw()[0] {
		case '{':
			members := map[string]any{}
			for key, child := range v.children() {
				members[key.text()] = decoded(child)
			}
			return members
		case '[':
			items := []any{}
			for _, child := range v.children() {
				items = append(items, decoded(child))
			}
			return items
		case '"':
			_ = json.Unmarshal([]byte(quote(v.text())), &out)
		default:
			_ = json.Unmarshal([]byte(v.raw()), &out)
		}
		return out
	}
	f.Fuzz(func(t *testing.T, text string) {
		if valid(text) != json.Valid([]byte(text)) {
			t.Fatalf("valid: %v", valid(text))
		}
		text = strings.ToValidUTF8(text, "?")
		var want any
		if root, err := parse([]byte(text)); err == nil && json.Unmarshal([]byte(text), &want) == nil && !reflect.DeepEqual(decoded(root), want) {
			t.Fatalf("got %#v, want %#v", decoded(root), want)
		}
	})
}
