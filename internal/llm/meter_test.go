package llm

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/belay-sandbox/belay/internal/audit"
)

// Each of these replies cost 30 tokens in and 12 out, of the model m.
var counted = []struct{ name, path, reply string }{
	{"anthropic", messages, `{"type":"message","model":"m","usage":{"input_tokens":5,"cache_creation_input_tokens":10,"cache_read_input_tokens":15,"output_tokens":12}}`},
	{"anthropic stream", messages, "event: message_start\n" + sse(
		`{"type":"message_start","message":{"model":"m","usage":{"input_tokens":10,"cache_read_input_tokens":20,"output_tokens":1}}}`,
		`{"type":"ping"}`, `{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"B"}}`,
		`{"type":"content_block_stop","index":0}`, `{"type":"message_delta","usage":{"output_tokens":12}}`, `{"type":"message_stop"}`)},
	{"anthropic compaction", messages, `{"model":"m","usage":{"input_tokens":5,"output_tokens":2,"iterations":[` +
		`{"type":"compaction","input_tokens":25,"output_tokens":10},{"type":"message","input_tokens":5,"output_tokens":2}]}}`},
	{"chat", completions, "\n\n" + `{"model":"m","usage":{"prompt_tokens":30,"completion_tokens":12,"total_tokens":42,"prompt_tokens_details":{"cached_tokens":9}}}`},
	{"chat stream", completions, ": wait\n\n" + sse(`{"model":"m","choices":[{"delta":{"content":"}\""}}],"usage":null}`,
		`{"model":"m","choices":[],"usage":{"prompt_tokens":30,"completion_tokens":12}}`, "[DONE]")},
	{"responses", responses, `{"object":"response","model":"m","usage":{"input_tokens":30,"output_tokens":12}}`},
	{"responses stream", responses, sse(`{"type":"response.created","response":{"model":"m","usage":null}}`,
		"{\"type\":\"response.completed\",\ndata: \"response\":{\"usage\":{\"input_tokens\":30,\"output_tokens\":12}}}")},
	{"gemini", "/v1beta/models/m:generateContent", `{"usageMetadata":{"promptTokenCount":30,"candidatesTokenCount":2,"thoughtsTokenCount":10,"totalTokenCount":42}}`},
	{"gemini stream", generate, strings.ReplaceAll(sse(`{"modelVersion":"m","usageMetadata":{"promptTokenCount":30,"candidatesTokenCount":2}}`,
		`{"usageMetadata":{"promptTokenCount":30,"candidatesTokenCount":12}}`), "\n", "\r\n")},
	{"gemini array", generate, `[{"modelVersion":"m","x":"}\\","usageMetadata":{"promptTokenCount":30}}` + "\n,\r\n" + `{"usageMetadata":{"promptTokenCount":30,"candidatesTokenCount":12}}]`},
	{"gemini code assist", "/v1internal:generateContent", `{"response":{"modelVersion":"m","usageMetadata":{"promptTokenCount":30,"candidatesTokenCount":12}}}`},
	{"gemini interaction", interactions, `{"model":"m","usage":{"total_input_tokens":25,"total_tool_use_tokens":5,"total_cached_tokens":9,` +
		`"total_output_tokens":2,"total_thought_tokens":10,"total_tokens":42}}`},
	{"gemini interaction stream", interactions, sse(`{"event_type":"interaction.created","interaction":{"model":"m"}}`,
		`{"event_type":"step.stop","index":0,"usage":{"total_input_tokens":30,"total_output_tokens":2}}`,
		`{"event_type":"interaction.completed","interaction":{"usage":{"total_input_tokens":30,"total_output_tokens":12}}}`)},
	{"anthropic advisor", messages, `{"model":"m","usage":{"input_tokens":5,"output_tokens":2,"iterations":[` +
		`{"type":"message","input_tokens":5,"output_tokens":2},{"type":"advisor_message","input_tokens":25,"output_tokens":10}]}}`},
	{"a byte order mark", completions, "\ufeff" + sse(`{"model":"m","usage":{"prompt_tokens":30,"completion_tokens":12}}`)},
	{"a gateway's own path", "/ask", `{"model":"m","usage":{"input_tokens":30,"output_tokens":12}}`},
}

func TestTokensAreCountedAndRepliesPassUnchanged(t *testing.T) {
	for _, settings := range []string{"", tokenizing} {
		for _, c := range counted {
			for _, encoding := range []string{"", "gzip", "deflate", "zstd"} {
				r := newRig(t, settings)
				if settings != "" {
					r.token(t, email)
					r.events = nil
				}
				reply := ok(iotest.OneByteReader(strings.NewReader(compress(encoding, c.reply))))
				reply.Header.Set("Content-Encoding", encoding)
				res := r.exchange(t, post(c.path, `{}`, "Accept-Encoding", "br, gzip"), reply)
				if res.got != c.reply || reply.Header.Get("Content-Encoding") != "" || res.header.Get("Accept-Encoding") != "gzip" {
					t.Errorf("%s %s: got %q", c.name, encoding, res.got)
				}
				e := r.last()
				if len(r.events) != 1 || e.Kind != audit.LLM || e.Step != 7 || e.Model != "m" || e.InputTokens != 30 || e.OutputTokens != 12 || e.Reason != "" {
					t.Errorf("%s %s: logged %+v", c.name, encoding, r.events)
				}
			}
		}
	}
}

func TestWhatRunsNoModelIsNotCounted(t *testing.T) {
	r := newRig(t, tokenizing)
	r.send(t, messages+"/count_tokens", `{}`, `{"input_tokens":30}`)
	fetch := post(responses+"/resp_1", "")
	fetch.Method = http.MethodGet
	r.exchange(t, fetch, ok(strings.NewReader(counted[5].reply)))
	r.exchange(t, post(messages, `{}`), &http.Response{StatusCode: 529, Body: http.NoBody})
	if len(r.events) > 0 || r.used.Load() > 0 {
		t.Errorf("logged %+v", r.events)
	}
}

func TestSpentBudgetRefusesInTheProvidersFormat(t *testing.T) {
	for path, want := range map[string]string{
		messages:    `{"type":"error","error":{"type":"invalid_request_error","message":"belay refused`,
		completions: `"type":"invalid_request_error","param":null,"code":"belay_refused"}}`,
		responses:   `{"error":{"message":"belay refused`,
		generate:    `{"error":{"code":400,"message":"belay refused`,
	} {
		r := newRig(t, "max_tokens: 84")
		for range 2 {
			if res := r.send(t, messages, `{}`, counted[0].reply); res.status != http.StatusOK {
				t.Fatalf("within the limit: %+v", res)
			}
		}
		res := r.send(t, path, `{}`, `{}`)
		if _, err := parse([]byte(res.got)); err != nil || res.sent != "" || res.status != 400 || !strings.Contains(res.got, want) || !strings.Contains(res.got, "used 84 tokens") {
			t.Errorf("%s: %+v", path, res)
		}
		if e := r.last(); e.Decision != audit.Deny || e.Rule != "llm.max_tokens" || e.Step != 7 {
			t.Errorf("logged %+v", e)
		}
	}
}

func TestBrokenReplyIsBrokenForTheClientAndEstimated(t *testing.T) {
	r, cut := newRig(t, ""), errors.New("cut")
	start := sse(`{"type":"response.output_text.delta","delta":"`+strings.Repeat("x", 40)+`"}`) + "data: {"
	reply, err := r.RoundTrip(post(responses, `{"model":"m"}`+strings.Repeat(" ", 3)), 1, provider(func(*http.Request) (*http.Response, error) {
		return ok(io.MultiReader(strings.NewReader(start), iotest.ErrReader(cut))), nil
	}))
	must(t, err)
	got, err := io.ReadAll(reply.Body)
	must(t, reply.Body.Close())
	if e := r.last(); string(got) != start || !errors.Is(err, cut) || e.Model != "m" || e.InputTokens != 4 || e.OutputTokens != 10 || !strings.Contains(e.Reason, "estimated") {
		t.Errorf("got %q, %v, logged %+v", got, err, e)
	}
}

func TestGeminiStreamThatEndsEarlyIsEstimated(t *testing.T) {
	r := newRig(t, "")
	r.send(t, generate, `{}`, sse(`{"candidates":[{"content":{"parts":[{"text":"12345678"}]}}],"usageMetadata":{"promptTokenCount":30}}`))
	if e := r.last(); e.InputTokens != 30 || e.OutputTokens != 2 || e.Reason == "" {
		t.Errorf("logged %+v", e)
	}
}

// An error passes as it came, so it must come in an encoding that the client knows.
func TestProviderIsNotOfferedWhatTheClientCannotRead(t *testing.T) {
	for offer, want := range map[string]string{"": "identity", "br": "identity", "gzip;q=0.0": "identity", "br, GZIP; q=0.5": "gzip"} {
		res := newRig(t, "").exchange(t, post(messages, `{}`, "Accept-Encoding", offer), &http.Response{StatusCode: 429, Body: http.NoBody})
		if got := res.header.Get("Accept-Encoding"); got != want {
			t.Errorf("for %q the provider was offered %q", offer, got)
		}
	}
}

func TestHangingUpIsNotFree(t *testing.T) {
	r := newRig(t, "")
	ctx, cancel := context.WithCancel(t.Context())
	_, err := r.RoundTrip(post(messages, `{"a":12}`).WithContext(ctx), 1, provider(func(*http.Request) (*http.Response, error) {
		cancel()
		return nil, ctx.Err()
	}))
	if err == nil || r.used.Load() != 2 {
		t.Errorf("before the reply: %v, used %d", err, r.used.Load())
	}
	reply, err := r.RoundTrip(post(messages, `{"a":12}`), 1, provider(func(*http.Request) (*http.Response, error) {
		return ok(strings.NewReader(counted[1].reply)), nil
	}))
	must(t, err)
	must(t, reply.Body.Close())
	if r.used.Load() != 4 {
		t.Errorf("during the reply: used %d", r.used.Load())
	}
}

func TestChatStreamIsAskedForUsageUnseen(t *testing.T) {
	const usage = `{"model":"m","choices":[],"usage":{"prompt_tokens":30,"completion_tokens":12}}`
	for request, want := range map[string]string{
		`{"stream":true}`:                                                `{"stream":true,"stream_options":{"include_usage":true}}`,
		`{"stream":true,"stream_options":null}`:                          `{"stream":true,"stream_options":{"include_usage":true}}`,
		`{"stream_options":{"include_usage":false,"a":1},"stream":true}`: `{"stream_options":{"a":1,"include_usage":true},"stream":true}`,
		`{"stream":true,"stream_options":{"include_usage":true}}`:        `{"stream":true,"stream_options":{"include_usage":true}}`,
	} {
		r := newRig(t, "")
		res := r.send(t, completions, request, sse(usage, "[DONE]"))
		if res.sent != want || strings.Contains(res.got, usage) != (request == want) || r.last().InputTokens != 30 {
			t.Errorf("%s: %+v", request, res)
		}
	}
}

func TestServerThatRejectsTheUsageOptionGetsTheRequestWithout(t *testing.T) {
	r := newRig(t, "dlp: {mode: redact}")
	var sent []byte
	reply, err := r.RoundTrip(post(completions, `{"stream":true,"user":"`+email+`"}`), 1, provider(func(req *http.Request) (*http.Response, error) {
		if sent, _ = io.ReadAll(req.Body); strings.Contains(string(sent), "stream_options") {
			return &http.Response{StatusCode: http.StatusUnprocessableEntity, Body: http.NoBody}, nil
		}
		return ok(strings.NewReader("")), nil
	}))
	if err != nil || reply.StatusCode != http.StatusOK || string(sent) != `{"stream":true,"user":"[REDACTED:email]"}` {
		t.Errorf("sent %s, got %v", sent, err)
	}
}

func TestOversizedFramePassesAndTheNextIsRead(t *testing.T) {
	large := `{"x":"` + strings.Repeat("a", maxFrame+9000) + `"}`
	for _, reply := range []string{sse(large, counted[0].reply), "[" + large + "," + counted[0].reply + "]"} {
		r := newRig(t, "")
		if res := r.send(t, messages, `{}`, reply); res.got != reply || r.last().InputTokens != 30 {
			t.Errorf("got %d of %d bytes, logged %+v", len(res.got), len(reply), r.last())
		}
	}
}
