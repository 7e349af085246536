package llm

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"pgregory.net/rapid"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// In each event, $ is a piece of text and # is which of two interleaved channels it belongs to.
var streams = []struct {
	name, delta, field, end string
	isJSON                  bool
}{
	{"anthropic text", `{"type":"content_block_delta","index":#,"delta":{"type":"text_delta","text":$}}`, "text", `{"type":"content_block_stop","index":#}`, false},
	{"anthropic tool", `{"type":"content_block_delta","index":#,"delta":{"type":"input_json_delta","partial_json":$}}`, "partial_json", `{"type":"content_block_stop","index":#}`, true},
	{"chat text", `{"choices":[{"index":#,"delta":{"content":$}}]}`, "content", `{"choices":[{"index":#,"finish_reason":"stop"}]}`, false},
	{"chat tool", `{"choices":[{"delta":{"tool_calls":[{"index":#,"function":{"arguments":$}}]}}]}`, "arguments", `{"choices":[{"finish_reason":"tool_calls"}]}`, true},
	{"responses text", `{"type":"response.output_text.delta","output_index":#,"delta":$}`, "delta", `{"type":"response.output_text.done","output_index":#}`, false},
	{"responses tool", `{"type":"response.function_call_arguments.delta","output_index":#,"delta":$}`, "delta", `{"type":"response.output_item.done","output_index":#}`, true},
	{"responses custom tool", `{"type":"response.custom_tool_call_input.delta","output_index":#,"delta":$}`, "delta", `{"type":"response.output_item.done","output_index":#}`, false},
	{"gemini", `{"candidates":[{"index":#,"content":{"parts":[{"text":$}]}}]}`, "text", `{"candidates":[{"index":#,"finishReason":"STOP"}]}`, false},
	{"gemini partial arguments", `{"candidates":[{"index":#,"content":{"parts":[{"functionCall":{"partialArgs":[{"jsonPath":"a","stringValue":$,"willContinue":true}]}}]}}]}`,
		"stringValue", `{"candidates":[{"index":#,"content":{"parts":[{"functionCall":{"partialArgs":[{"jsonPath":"a"}]}}]}}]}`, false},
	{"gemini interaction text", `{"event_type":"step.delta","index":#,"delta":{"type":"text","text":$}}`, "text", `{"event_type":"step.stop","index":#}`, false},
	{"gemini interaction tool", `{"event_type":"step.delta","index":#,"delta":{"type":"arguments_delta","arguments":$}}`, "arguments", `{"event_type":"step.stop","index":#}`, true},
	{"gemini code assist", `{"response":{"candidates":[{"index":#,"content":{"parts":[{"text":$}]}}]}}`, "text", `{"response":{"candidates":[{"index":#,"finishReason":"STOP"}]}}`, false},
}

func event(template string, channel int, piece string) string {
	return strings.NewReplacer("#", fmt.Sprint(channel), "$", js(piece)).Replace(template)
}

// stringAt finds a field with encoding/json.
func stringAt(v any, field string) (s string) {
	switch v := v.(type) {
	case map[string]any:
		if s, ok := v[field].(string); ok {
			return s
		}
		for _, child := range v {
			s += stringAt(child, field)
		}
	case []any:
		return stringAt(v[0], field)
	}
	return s
}

func TestTokensAreRestoredWhereverTheStreamIsSplit(t *testing.T) {
	r := newRig(t, tokenizing)
	a, b := r.token(t, email), r.token(t, quoted)
	restore := strings.NewReplacer(a, email, b, quoted).Replace
	for _, s := range streams {
		testenv.Seed(t)
		t.Run(s.name, rapid.MakeCheck(func(t *rapid.T) {
			var want, got [2]string
			var left [2][]rune
			for i := range want {
				text := strings.Join(rapid.SliceOf(rapid.SampledFrom([]string{a, b, a[:12], "B", "BELAY_", " ", "😀", "\n", `"`, "0"})).Draw(t, "text"), "")
				if want[i] = restore(text); s.isJSON {
					text, want[i] = js([]string{text}), js([]string{want[i]})
				}
				left[i] = []rune(text)
			}
			var events []string
			var channels []int
			for len(left[0])+len(left[1]) > 0 {
				i := rapid.IntRange(0, 1).Draw(t, "channel")
				n := min(len(left[i]), rapid.IntRange(0, 40).Draw(t, "length"))
				events, channels, left[i] = append(events, event(s.delta, i, string(left[i][:n]))), append(channels, i), left[i][n:]
			}
			events = append(events, event(s.end, 0, ""), event(s.end, 1, ""))
			stream, asArray := sse(events...), rapid.Bool().Draw(t, "array")
			if asArray {
				stream = "[" + strings.Join(events, ",\r\n") + "]"
			}
			out := r.exchange(t, post(messages, "{}"), ok(iotest.HalfReader(strings.NewReader(stream)))).got
			if !asArray {
				out = "[" + strings.ReplaceAll(strings.TrimPrefix(out, "data: "), "\n\ndata: ", ",") + "]"
			}
			var decoded []any
			if must(t, json.Unmarshal([]byte(out), &decoded)); len(decoded) != len(events) {
				t.Fatalf("%d events became %d", len(events), len(decoded))
			}
			for i, channel := range channels {
				got[channel] += stringAt(decoded[i], s.field)
			}
			if got != want {
				t.Fatalf("got %q, want %q", got, want)
			}
		}))
	}
}

func TestWholeRepliesAreRestoredExceptThinking(t *testing.T) {
	r := newRig(t, tokenizing)
	token, never := r.token(t, quoted), r.token(t, credential)
	// $ is restored, % is restored inside JSON, and ! stays a token.
	for _, template := range []string{
		`{"content":[{"type":"thinking","thinking":"!","signature":"s"},{"type":"text","text":"$ ` + never + `"},{"type":"tool_use","input":{"$":{"type":"thinking","arguments":"$"}}}]}`,
		`{"choices":[{"message":{"content":"$","reasoning":"!","tool_calls":[{"function":{"arguments":"{\"a\":\"%\"}"}}]}}]}`,
		`{"output":[{"type":"reasoning","summary":[{"text":"!"}]},{"type":"function_call","arguments":"[\"%\"]"}]}`,
		`{"candidates":[{"content":{"parts":[{"thought":true,"text":"!"},{"text":"$"},{"functionCall":{"args":{"a":"$"}},"thoughtSignature":"s"}]}}]}`,
		sse(`{"type":"content_block_delta","delta":{"type":"thinking_delta","thinking":"!"}}`, `{"type":"response.reasoning_summary_text.delta","delta":"!"}`,
			`{"type":"response.function_call_arguments.done","arguments":"[\"%\"]"}`),
	} {
		want := strings.NewReplacer("$", escape(quoted), "%", escape(escape(quoted)), "!", token).Replace(template)
		if res := r.send(t, messages, "{}", strings.NewReplacer("$", token, "%", token, "!", token).Replace(template)); res.got != want {
			t.Errorf("got  %s\nwant %s", res.got, want)
		}
	}
}

// stepper gives one piece for each Read, so that a test can see how far the proxy has read ahead.
type stepper []string

func (s *stepper) Read(p []byte) (int, error) {
	if len(*s) == 0 {
		return 0, io.EOF
	}
	n := copy(p, (*s)[0])
	*s = (*s)[1:]
	return n, nil
}

func TestEventsWaitOnlyForAPossibleToken(t *testing.T) {
	r := newRig(t, tokenizing)
	r.token(t, email)
	for _, s := range streams {
		plain, open, end, ping := sse(event(s.delta, 0, "hi")), sse(event(s.delta, 0, "plan B")), sse(event(s.end, 0, "")), sse(`{"type":"ping"}`)
		source := &stepper{plain, open, ping, plain, open, end, plain}
		reply, err := r.RoundTrip(post(messages, "{}"), 1, provider(func(*http.Request) (*http.Response, error) { return ok(source), nil }))
		must(t, err)
		for _, want := range []string{plain, ping, open + plain, open + end} {
			buffer := make([]byte, 4096)
			if n, _ := reply.Body.Read(buffer); string(buffer[:n]) != want {
				t.Errorf("%s: got %q, want %q", s.name, buffer[:n], want)
			}
		}
	}
}

func TestWaitingEventsAreBounded(t *testing.T) {
	r := newRig(t, tokenizing)
	r.token(t, email)
	source := stepper{sse(event(streams[0].delta, 0, "B"))}
	for range 2 * maxQueued / 1000 {
		source = append(source, sse(event(streams[0].delta, 1, strings.Repeat("x", 1000))))
	}
	reply, err := r.RoundTrip(post(messages, "{}"), 1, provider(func(*http.Request) (*http.Response, error) { return ok(&source), nil }))
	must(t, err)
	if _, err := reply.Body.Read(make([]byte, 1)); err != nil || len(source) == 0 {
		t.Errorf("the whole stream was held: %v", err)
	}
}

func FuzzReplyWithoutTokensPassesUnchanged(f *testing.F) {
	for _, c := range counted {
		f.Add(c.reply)
	}
	for _, s := range streams {
		f.Add(sse(event(s.delta, 0, "a B"), event(s.delta, 0, "C"), event(s.end, 0, "")))
	}
	r := newRig(f, tokenizing)
	r.token(f, email)
	f.Fuzz(func(t *testing.T, reply string) {
		r.events = nil
		got := r.send(t, messages, "{}", reply).got
		// Where a piece ends in B, text may move and pings may overtake.
		if !strings.Contains(reply, "B") && !strings.Contains(reply, `\u`) && got != reply {
			t.Fatalf("got %q", got)
		}
	})
}

func TestRestoredValueDoesNotLeaveInTheNextRequest(t *testing.T) {
	const key = "q7Zx2Lm9Vb4Nc8Rt1Yw6Hk3J"
	r, bare := newRig(t, tokenizing), `{"system":"connect('`+key+`')"}`
	if sent := r.send(t, messages, bare, "{}").sent; sent != bare {
		t.Fatalf("the key should have no shape of its own: %s", sent)
	}
	token := r.token(t, "API_KEY="+key)
	if sent := r.send(t, messages, bare, "{}").sent; sent != strings.Replace(bare, key, token, 1) {
		t.Errorf("sent %s", sent)
	}
}
