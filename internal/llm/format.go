package llm

import (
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
	case last == "generatecontent" || last == "streamgeneratecontent" || last == "interactions":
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

// isThinking reports whether v is a model's reasoning, or a piece of it, in any of the formats.
func isThinking(v value) bool {
	kind := v.get("type").text()
	return strings.Contains(kind, "thinking") || strings.Contains(kind, "reasoning") || strings.HasPrefix(kind, "thought") ||
		v.get("thought").raw() == "true"
}

// holdsData reports whether a member is the user's or a tool's own JSON, in which no key means anything to the
// provider. The member is in parent, which is itself called parentKey.
func holdsData(parentKey string, parent value, key string) bool {
	switch key {
	case "input":
		return strings.HasSuffix(parent.get("type").text(), "tool_use")
	case "result":
		return parent.get("type").text() == "function_result"
	case "response":
		return parentKey == "functionResponse" || parentKey == "function_response"
	}
	return key == "args" || key == "arguments" || key == "metadata"
}
