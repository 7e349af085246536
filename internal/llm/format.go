package llm

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"strings"
)

// A format is one of the providers' APIs. Only requests and errors go by it: replies are read by their shape,
// so that a gateway with paths of its own is counted too.
type format int

const (
	anthropic format = iota
	openAIChat
	openAI
	gemini
)

// formatOf also reports whether the path is one that makes a model run.
func formatOf(req *http.Request) (f format, generates bool) {
	path := strings.ToLower(strings.TrimRight(req.URL.Path, "/"))
	switch last := path[strings.LastIndexAny(path, "/:")+1:]; {
	case last == "messages" || last == "rawpredict" || last == "streamrawpredict":
		return anthropic, true
	case last == "completions":
		return openAIChat, true
	case last == "responses":
		return openAI, true
	case last == "generatecontent" || last == "streamgeneratecontent":
		return gemini, true
	case req.Header.Get("Anthropic-Version") != "":
		return anthropic, false
	case req.Header.Get("X-Goog-Api-Key") != "" || strings.Contains(path, ":"):
		return gemini, false
	}
	return openAI, false
}

// modelInPath returns the model that a Gemini or Vertex URL names.
func modelInPath(path string) string {
	_, rest, _ := strings.Cut(path, "/models/")
	model, _, _ := strings.Cut(rest, ":")
	return model
}

// errorJSON is an error that the format's clients will show.
func (f format) errorJSON(status int, message string) string {
	switch message = quote(message); f {
	case anthropic:
		return `{"type":"error","error":{"type":"invalid_request_error","message":` + message + `}}`
	case gemini:
		return fmt.Sprintf(`{"error":{"code":%d,"message":%s,"status":"FAILED_PRECONDITION"}}`, status, message)
	}
	return `{"error":{"message":` + message + `,"type":"invalid_request_error","param":null,"code":"belay_refused"}}`
}

func (f format) errorReply(req *http.Request, status int, message string) *http.Response {
	body := f.errorJSON(status, message)
	return &http.Response{
		StatusCode: status, ProtoMajor: 1, ProtoMinor: 1, Request: req,
		Header:        http.Header{"Content-Type": {"application/json"}, "X-Should-Retry": {"false"}},
		ContentLength: int64(len(body)), Body: io.NopCloser(strings.NewReader(body)),
	}
}

// askForUsage makes an OpenAI chat stream end with its token counts, and reports whether it would not have.
func askForUsage(body []byte, root value) ([]byte, bool) {
	options := root.get("stream_options")
	if root.get("stream").raw() != "true" || options.get("include_usage").raw() == "true" {
		return body, false
	}
	wanted := `{`
	for key, option := range options.children() {
		if key.isString() && key.text() != "include_usage" {
			wanted += key.raw() + ":" + option.raw() + ","
		}
	}
	wanted += `"include_usage":true}`
	if options.raw() == "" {
		root.get("stream").set(`true,"stream_options":` + wanted)
	} else {
		for i := options.i; i < int(root.doc.spans[options.i].next); i++ {
			if _, edited := root.doc.edits[i]; edited {
				return body, false // what DLP took out must stay out
			}
		}
		options.set(wanted)
	}
	return root.render(), true
}

// usage is what a reply says it cost. Input includes cached tokens, and output includes thinking.
type usage struct {
	model         string
	input, output int64
	final         bool // not just the first counts of a stream
}

// usageOf reads a whole reply, or one event of a stream, whose counts are totals so far.
func usageOf(event value) usage {
	if inner := event.get("message", "response"); inner.isObject() && !event.get("usage").isObject() {
		u := usageOf(inner)
		u.final = u.final && event.get("type").text() != "message_start"
		return u
	}
	counts := event.get("usage", "usageMetadata")
	u := usage{model: event.get("model", "modelVersion").text()}
	u.add(counts)
	for _, pass := range counts.get("iterations").children() {
		if pass.get("type").text() == "compaction" { // Anthropic leaves these out of the totals
			u.add(pass)
		}
	}
	u.final = u.input+u.output > 0
	for _, candidate := range event.get("candidates").children() { // Gemini has counts in every event
		u.final = u.final && candidate.get("finishReason").text() != ""
	}
	return u
}

func (u *usage) add(counts value) {
	for key, n := range counts.children() {
		switch key.text() {
		case "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "prompt_tokens",
			"promptTokenCount", "toolUsePromptTokenCount":
			u.input += n.count()
		case "output_tokens", "completion_tokens", "candidatesTokenCount", "responseTokenCount", "thoughtsTokenCount":
			u.output += n.count()
		}
	}
}

// A delta is a string that goes on in later events of its channel. With no string, it ends all the channels
// whose names start with its own.
type delta struct {
	channel string
	value
	isJSON bool // a piece of a tool call's arguments
}

// deltasOf lists the deltas in an event. Thinking is not among them: it is signed.
func deltasOf(event value) (deltas []delta) {
	add := func(channel string, v value, isJSON bool) {
		if len(v.raw()) > len(`""`) && v.isString() {
			deltas = append(deltas, delta{channel, v, isJSON})
		}
	}
	end := func(channel string) { deltas = append(deltas, delta{channel: channel}) }
	place := func(v value) string { return cmp.Or(v.get("index", "output_index").raw(), "0") + "/" }

	switch kind, piece := event.get("type").text(), event.get("delta"); {
	case kind == "content_block_delta":
		add(place(event), piece.get("text"), false)
		add(place(event), piece.get("partial_json"), true)
	case kind == "content_block_stop" || strings.HasSuffix(kind, ".done"):
		end(place(event))
	case strings.HasSuffix(kind, ".delta") && !strings.Contains(kind, "reasoning") && !strings.HasSuffix(kind, "audio.delta"):
		add(place(event)+kind+event.get("content_index").raw(), piece, strings.Contains(kind, "arguments"))
	}
	for _, choice := range event.get("choices").children() {
		at, piece := place(choice), choice.get("delta")
		add(at+"content", choice.get("text"), false)
		add(at+"content", piece.get("content"), false)
		add(at+"refusal", piece.get("refusal"), false)
		add(at+"function", piece.get("function_call").get("arguments"), true)
		for _, call := range piece.get("tool_calls").children() {
			add(at+place(call), call.get("function").get("arguments"), true)
			add(at+place(call), call.get("custom").get("input"), false)
		}
		if choice.get("finish_reason").text() != "" {
			end(at)
		}
	}
	for _, candidate := range cmp.Or(event.get("response"), event).get("candidates").children() {
		for _, part := range candidate.get("content").get("parts").children() {
			if !part.get("text").isString() {
				end(place(candidate))
			} else if !isThinking(part) {
				add(place(candidate), part.get("text"), false)
			}
		}
		if candidate.get("finishReason").text() != "" {
			end(place(candidate))
		}
	}
	return deltas
}

// isThinking reports whether v is a model's reasoning, or a piece of it, in any of the formats.
func isThinking(v value) bool {
	kind := v.get("type").text()
	return strings.Contains(kind, "thinking") || strings.Contains(kind, "reasoning") || v.get("thought").raw() == "true"
}

// holdsData reports whether a member is the user's or a tool's own JSON, in which no key means anything to the
// provider. The member is in parent, which is itself called parentKey.
func holdsData(parentKey string, parent value, key string) bool {
	switch key {
	case "input":
		return strings.HasSuffix(parent.get("type").text(), "tool_use")
	case "response":
		return parentKey == "functionResponse" || parentKey == "function_response"
	}
	return key == "args" || key == "arguments" || key == "metadata"
}
