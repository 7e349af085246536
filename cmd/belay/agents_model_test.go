package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"math/big"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// impersonate serves HTTPS on loopback under real hosts' names.
//
// The presets are then tested as they are, with port 443 and no base URL: the policy names this server as the
// upstream proxy, which ends every tunnel at itself, and the rig's resolver, which knows no name. So whatever a
// preset allows, belay dials nothing but loopback.
func (n *netRig) impersonate(handler http.HandlerFunc, hosts ...string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	testenv.Must(n.t, err)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: "test"}, DNSNames: hosts,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	testenv.Must(n.t, err)
	testenv.Write(n.t, n.outside, map[string]string{"server.crt": string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))})
	n.caFile = n.outside + "/server.crt"

	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}}
	server.StartTLS()
	n.t.Cleanup(server.Close)
	port := n.serve(func(w http.ResponseWriter, req *http.Request) {
		if req.Method != http.MethodConnect {
			http.NotFound(w, req)
			return
		}
		to, err := net.Dial("tcp", server.Listener.Addr().String())
		if err != nil {
			return
		}
		defer to.Close()
		from, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer from.Close()
		fmt.Fprint(from, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(to, buffered); to.Close() }()
		_, _ = io.Copy(from, to)
	})
	// As the user's own policy, which leaves the picking of presets as it is with no file.
	testenv.Write(n.t, n.dir, map[string]string{"../home/.config/belay/policy.yaml": fmt.Sprintf(
		"network: {dns: {servers: [%q]}, upstream_proxy: 'http://127.0.0.1:%d', ca_file: %s}\n", n.resolver, port, n.caFile)})
}

type object = map[string]any

// A toolCall is one turn of a scripted model.
type toolCall struct {
	name  string
	input object
}

// A scriptedModel answers each request of an agent's main conversation with the next tool call.
type scriptedModel struct {
	script []toolCall

	mu      sync.Mutex
	keys    map[string]bool // the values of the headers that carry a key
	bodies  []string        // of every request
	results []string        // of the tool calls, as JSON, from the longest conversation
}

const modelsLastWords = "The script has ended."

func (m *scriptedModel) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	data, _ := io.ReadAll(req.Body)
	var body object
	_ = json.Unmarshal(data, &body)
	var reply func(http.ResponseWriter, *toolCall, string)
	switch path := req.URL.Path; {
	case req.Header.Get("Upgrade") != "":
		w.WriteHeader(http.StatusUpgradeRequired) // Codex then does without WebSockets
		return
	case path == "/v1/messages":
		reply = replyAsAnthropic
	case path == "/v1/responses":
		reply = replyAsOpenAI
	case strings.HasSuffix(path, ":streamGenerateContent"):
		reply = replyAsGemini
	default:
		http.NotFound(w, req)
		return
	}
	results := toolResults(body)
	m.mu.Lock()
	m.keys[req.Header.Get("X-Api-Key")+req.Header.Get("X-Goog-Api-Key")+strings.TrimPrefix(req.Header.Get("Authorization"), "Bearer ")] = true
	m.bodies = append(m.bodies, string(data))
	if len(results) > len(m.results) {
		m.results = results
	}
	m.mu.Unlock()
	var call *toolCall
	// A request that offers no such tool is a side matter, such as a title for the conversation.
	if turn := len(results); turn < len(m.script) && strings.Contains(string(data), `"name":"`+m.script[turn].name+`"`) {
		call = &m.script[turn]
	}
	w.Header().Set("Content-Type", "text/event-stream")
	reply(w, call, fmt.Sprint("call_", len(results)))
}

// toolResults finds the results of tool calls in a request, in any of the three formats.
func toolResults(value any) (found []string) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			found = append(found, toolResults(item)...)
		}
	case object:
		if kind, _ := value["type"].(string); kind == "tool_result" || strings.HasSuffix(kind, "_call_output") || value["functionResponse"] != nil {
			return []string{jsonOf(value)}
		}
		for _, item := range value {
			found = append(found, toolResults(item)...)
		}
	}
	return found
}

func jsonOf(value any) string {
	data, _ := json.Marshal(value)
	return string(data)
}

func sendEvents(w io.Writer, events ...object) {
	for _, e := range events {
		fmt.Fprintf(w, "event: %s\ndata: %s\n\n", e["type"], jsonOf(e))
	}
}

func replyAsAnthropic(w http.ResponseWriter, call *toolCall, id string) {
	block, delta, stop := object{"type": "text", "text": ""}, object{"type": "text_delta", "text": modelsLastWords}, "end_turn"
	if call != nil {
		block = object{"type": "tool_use", "id": id, "name": call.name, "input": object{}}
		delta, stop = object{"type": "input_json_delta", "partial_json": jsonOf(call.input)}, "tool_use"
	}
	sendEvents(w,
		object{"type": "message_start", "message": object{
			"id": "msg_" + id, "type": "message", "role": "assistant", "model": "scripted", "content": []any{}, "usage": object{"input_tokens": 100, "output_tokens": 1},
		}},
		object{"type": "content_block_start", "index": 0, "content_block": block},
		object{"type": "content_block_delta", "index": 0, "delta": delta},
		object{"type": "content_block_stop", "index": 0},
		object{"type": "message_delta", "delta": object{"stop_reason": stop}, "usage": object{"output_tokens": 10}},
		object{"type": "message_stop"})
}

func replyAsOpenAI(w http.ResponseWriter, call *toolCall, id string) {
	item := object{"type": "message", "id": "msg_" + id, "role": "assistant", "content": []any{object{"type": "output_text", "text": modelsLastWords}}}
	if call != nil && call.input["patch"] != nil {
		item = object{"type": "custom_tool_call", "call_id": id, "name": call.name, "input": call.input["patch"]}
	} else if call != nil {
		item = object{"type": "function_call", "call_id": id, "name": call.name, "arguments": jsonOf(call.input)}
	}
	sendEvents(w,
		object{"type": "response.created", "response": object{"id": "resp_" + id}},
		object{"type": "response.output_item.done", "output_index": 0, "item": item},
		object{"type": "response.completed", "response": object{
			"id": "resp_" + id, "model": "scripted", "usage": object{"input_tokens": 100, "output_tokens": 10, "total_tokens": 110},
		}})
}

func replyAsGemini(w http.ResponseWriter, call *toolCall, _ string) {
	part := object{"text": modelsLastWords}
	if call != nil {
		part = object{"functionCall": object{"name": call.name, "args": call.input}}
	}
	fmt.Fprintf(w, "data: %s\n\n", jsonOf(object{
		"candidates":    []any{object{"content": object{"role": "model", "parts": []any{part}}, "finishReason": "STOP"}},
		"usageMetadata": object{"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}, "modelVersion": "scripted",
	}))
}

// result returns what the agent reported of the nth tool call.
func (m *scriptedModel) result(t *testing.T, n int) string {
	t.Helper()
	m.mu.Lock()
	defer m.mu.Unlock()
	if n >= len(m.results) {
		t.Fatalf("the model got only %d results: %s", len(m.results), m.results)
	}
	return m.results[n]
}
