package main

import (
	"compress/gzip"
	"crypto/sha1"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/testenv"
)

// modelSaid is what the model repeats, as text and in a tool call: the token if it got one.
var modelSaid = regexp.MustCompile(`BELAY_\w+|\[REDACTED:\w+\]|ada@example\.org`)

var sdkCalls = []string{"anthropic", "anthropic-stream", "chat", "chat-stream", "responses", "responses-stream", "gemini", "gemini-stream"}

// modelReply returns a whole reply in a path's format and the events that stream it. Each costs 30 + 12 tokens.
func modelReply(path, request string) (whole string, events []string) {
	text := modelSaid.FindString(request)
	args := fmt.Sprintf(`{"to":%q}`, text)
	add := func(more ...string) { events = append(events, more...) }
	inPieces := func(format, s string) {
		for piece := range slices.Chunk([]byte(s), 4) {
			add(fmt.Sprintf(format, piece))
		}
	}
	const usage = `"usage":{"input_tokens":30,"output_tokens":12}`
	switch {
	case strings.HasSuffix(path, "/messages"):
		const message, call = `"id":"a","type":"message","role":"assistant","model":"m"`, `"type":"tool_use","id":"t","name":"mail"`
		whole = fmt.Sprintf(`{%s,"content":[{"type":"text","text":%q},{%s,"input":%s}],%s}`, message, text, call, args, usage)
		add(`{"type":"message_start","message":{`+message+`,"content":[],"usage":{"input_tokens":30,"output_tokens":1}}}`,
			`{"type":"content_block_start","index":0,"content_block":{"type":"text","text":""}}`)
		inPieces(`{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":%q}}`, text)
		add(`{"type":"content_block_stop","index":0}`, `{"type":"content_block_start","index":1,"content_block":{`+call+`,"input":{}}}`)
		inPieces(`{"type":"content_block_delta","index":1,"delta":{"type":"input_json_delta","partial_json":%q}}`, args)
		add(`{"type":"content_block_stop","index":1}`, `{"type":"message_delta","delta":{"stop_reason":"tool_use"},"usage":{"output_tokens":12}}`, `{"type":"message_stop"}`)
	case strings.HasSuffix(path, "/completions"):
		const usage, chunk = `"usage":{"prompt_tokens":30,"completion_tokens":12}`, `{"id":"a","model":"m","choices":[{"index":0,"delta":`
		whole = fmt.Sprintf(`{"model":"m","choices":[{"message":{"content":%q,"tool_calls":[{"function":{"arguments":%q}}]}}],%s}`, text, args, usage)
		inPieces(chunk+`{"role":"assistant","content":%q}}]}`, text)
		inPieces(chunk+`{"tool_calls":[{"index":0,"id":"t","type":"function","function":{"name":"mail","arguments":%q}}]}}]}`, args)
		if add(chunk + `{},"finish_reason":"tool_calls"}]}`); strings.Contains(request, `"include_usage":true`) {
			add(`{"id":"a","model":"m","choices":[],` + usage + `}`)
		}
		add("[DONE]")
	case strings.HasSuffix(path, "/responses"):
		whole = fmt.Sprintf(`{"model":"m","output":[{"type":"message","content":[{"type":"output_text","text":%q}]},{"type":"function_call","arguments":%q}],%s}`, text, args, usage)
		inPieces(`{"type":"response.output_text.delta","output_index":0,"content_index":0,"delta":%q}`, text)
		inPieces(`{"type":"response.function_call_arguments.delta","output_index":1,"delta":%q}`, args)
		add(`{"type":"response.completed","response":` + whole + `}`)
	default:
		const parts = `{"modelVersion":"m","candidates":[{"content":{"role":"model","parts":[`
		end := `{"functionCall":{"name":"mail","args":` + args + `}}]},"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":30,"candidatesTokenCount":12}}`
		whole = fmt.Sprintf(`%s{"text":%q},%s`, parts, text, end)
		inPieces(parts+`{"text":%q}]}}]}`, text)
		add(parts + end)
	}
	return whole, events
}

// A modelServer answers in every provider's format, with gzip, and keeps what it was sent.
type modelServer struct {
	mu       sync.Mutex
	received []string
}

func (m *modelServer) reply(req *http.Request, request []byte) (string, []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.received = append(m.received, fmt.Sprint(req.Header, string(request)))
	return modelReply(req.URL.Path, string(request))
}

func (m *modelServer) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	if req.Header.Get("Upgrade") != "" {
		m.serveSocket(w, req)
		return
	}
	request, _ := io.ReadAll(req.Body)
	whole, events := m.reply(req, request)
	w.Header().Set("Content-Encoding", "gzip")
	out := gzip.NewWriter(w)
	defer out.Close()
	if !strings.Contains(string(request), `"stream":true`) && !strings.Contains(req.URL.Path, ":stream") {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(out, whole)
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	for _, event := range events {
		if kind, named := strings.CutPrefix(event, `{"type":"`); named {
			fmt.Fprintf(out, "event: %s\n", kind[:strings.IndexByte(kind, '"')])
		}
		fmt.Fprintf(out, "data: %s\n\n", event)
		_, _ = out.Flush(), http.NewResponseController(w).Flush()
	}
}

// serveSocket takes messages of under 126 bytes.
func (m *modelServer) serveSocket(w http.ResponseWriter, req *http.Request) {
	conn, in, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer conn.Close()
	accept := sha1.Sum([]byte(req.Header.Get("Sec-WebSocket-Key") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
	fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %s\r\n\r\n",
		base64.StdEncoding.EncodeToString(accept[:]))
	const text = 0x81
	for header := make([]byte, 6); ; {
		if _, err := io.ReadFull(in, header); err != nil || header[0] != text {
			return
		}
		request := make([]byte, header[1]&0x7f)
		_, _ = io.ReadFull(in, request)
		for i := range request {
			request[i] ^= header[2+i%4]
		}
		_, events := m.reply(req, request)
		for _, event := range events {
			_, _ = conn.Write(append(binary.BigEndian.AppendUint16([]byte{text, 126}, uint16(len(event))), event...))
		}
	}
}

// sdkRun is what the SDKs printed, line by line, what the provider got, and what belay made of it.
type sdkRun struct {
	lines, received []string
	summary         string
	counts          []audit.Event
}

const modelKey = "the-real-key-0123456789"

func runSDKs(t *testing.T, settings string, calls ...string) sdkRun {
	sdks := filepath.Dir(testenv.NPM(t, "sdks"))
	dir, outside, model := testenv.Isolate(t), testenv.Scratch(t), &modelServer{}
	server := httptest.NewTLSServer(model) // its certificate is for example.com
	defer server.Close()
	port := server.Listener.Addr().(*net.TCPAddr).Port
	testenv.Write(t, outside, map[string]string{
		"ca.pem": string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})),
		"key":    modelKey,
		"policy.yaml": fmt.Sprintf(`
filesystem: {mounts: [{path: %q}]}
network: {allowed: [{domain: example.com, ports: [%d], private: true}], dns: {hosts: {example.com: 127.0.0.1}}, ca_file: ca.pem}
credentials: [{env: MODEL_KEY, file: key, hosts: [example.com]}]
llm: {hosts: [example.com], %s}`, sdks, port, settings),
	})
	o := runIn(t, dir, "belay", append([]string{"run", "--policy", outside + "/policy.yaml", "--",
		"node", sdks + "/calls.mjs", fmt.Sprint("https://example.com:", port), "write to ada@example.org"}, calls...)...)
	model.mu.Lock()
	defer model.mu.Unlock()
	run := sdkRun{lines: slices.Collect(strings.Lines(o.stdout)), received: model.received, summary: o.stderr}
	if o.status != 0 || len(run.lines) != len(calls) {
		t.Fatalf("%+v", o)
	}
	for line := range strings.Lines(mustRun(t, dir, "belay", "log", "--json")) {
		var e audit.Event
		if testenv.Must(t, json.Unmarshal([]byte(line), &e)); e.Kind == audit.LLM && e.InputTokens > 0 {
			if run.counts = append(run.counts, e); e.Model != "m" || e.InputTokens != 30 || e.OutputTokens != 12 || e.Step == 0 {
				t.Errorf("logged %s", line)
			}
		}
	}
	return run
}

func sdkAnswer(call, said string) string {
	return fmt.Sprintf("%s [%q,{\"to\":%q}]\n", call, said, said)
}

func TestSDKsGetBackWhatTheProviderNeverSaw(t *testing.T) {
	run := runSDKs(t, "dlp: {mode: tokenize}", append(slices.Clone(sdkCalls), "websocket")...)
	if len(run.received) != len(sdkCalls) || len(run.counts) != len(sdkCalls) || !strings.Contains(run.summary, "240 tokens in, 96 out") {
		t.Fatalf("%+v", run)
	}
	for i, call := range sdkCalls {
		if got := run.received[i]; run.lines[i] != sdkAnswer(call, "ada@example.org") || strings.Contains(got, "ada@") || !strings.Contains(got, modelKey) {
			t.Errorf("the provider got %s\nand the SDK %s", got, run.lines[i])
		}
	}
	if got := run.lines[len(sdkCalls)]; !strings.Contains(got, "426") {
		t.Errorf("got %s", got)
	}
}

func TestSDKsShowARefusalAsTheProvidersOwnError(t *testing.T) {
	run := runSDKs(t, "max_tokens: 100", append([]string{"chat-stream", "websocket", "websocket", "websocket"}, sdkCalls...)...)
	if len(run.received) != 3 || len(run.counts) != 3 || !strings.Contains(run.received[0], "ada@example.org") || run.lines[2] != sdkAnswer("websocket", "ada@example.org") {
		t.Fatalf("%+v", run)
	}
	typed := regexp.MustCompile(`failed: (BadRequestError|ApiError|WebSocketError) .*belay refused this request: this session has used 126 tokens`)
	for _, line := range run.lines[3:] {
		if !typed.MatchString(line) {
			t.Errorf("got %s", line)
		}
	}
}
