package llm

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"encoding/json"
	"io"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/policy"
)

const (
	email      = "ada@example.com"
	credential = "correct-horse-battery"
	// quoted needs escaping in JSON, and twice over in a tool call's arguments.
	quoted = "<<a \"b\"\\\né>>"

	tokenizing = `dlp: {mode: tokenize, patterns: [{name: quoted, regex: "(?s)<<.*?>>"}]}`

	messages     = "/v1/messages"
	completions  = "/v1/chat/completions"
	responses    = "/v1/responses"
	interactions = "/v1beta/interactions"
	generate     = "/v1beta/models/gem:streamGenerateContent"
)

var tokenRegex = regexp.MustCompile(`BELAY_[A-Z_]+_[0-9a-f]{16}`)

// failer is what testing.T and rapid.T share.
type failer interface {
	Helper()
	Fatalf(string, ...any)
}

func must(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

type rig struct {
	*Proxy
	mu     sync.Mutex
	events []audit.Event
}

// newRig takes the inside of the policy's llm section.
func newRig(t testing.TB, settings string) *rig { return newRigIn(t, settings, "") }

func newRigIn(t testing.TB, settings, stateDir string) *rig {
	p, err := policy.Parse([]byte("llm: {" + settings + "}"))
	must(t, err)
	r := &rig{}
	r.Proxy = New(Config{Secrets: []string{credential}, StateDir: stateDir, Gate: gate.New(p, gate.Hooks{Record: func(e audit.Event) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.events = append(r.events, e)
	}})})
	return r
}

func (r *rig) last() audit.Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.events) == 0 {
		return audit.Event{}
	}
	return r.events[len(r.events)-1]
}

type provider func(*http.Request) (*http.Response, error)

func (f provider) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func post(path, body string, header ...string) *http.Request {
	req, _ := http.NewRequest(http.MethodPost, "https://model.test:443"+path, strings.NewReader(body))
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	return req
}

func ok(body io.Reader) *http.Response {
	return &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(body)}
}

// result is what each side got. If the provider got nothing, sent is empty.
type result struct {
	sent, got string
	header    http.Header // as sent
	status    int
}

// exchange makes a request as step 7, and reads all of the reply.
func (r *rig) exchange(t failer, req *http.Request, reply *http.Response) (res result) {
	t.Helper()
	reply, err := r.RoundTrip(req, 7, provider(func(req *http.Request) (*http.Response, error) {
		body, err := io.ReadAll(req.Body)
		if req.ContentLength >= 0 && req.ContentLength != int64(len(body)) {
			t.Fatalf("Content-Length %d for %d bytes", req.ContentLength, len(body))
		}
		res.sent, res.header = string(body), req.Header
		return reply, err
	}))
	must(t, err)
	got, err := io.ReadAll(reply.Body)
	must(t, err)
	must(t, reply.Body.Close())
	res.got, res.status = string(got), reply.StatusCode
	return res
}

func (r *rig) send(t failer, path, request, reply string) result {
	t.Helper()
	return r.exchange(t, post(path, request), ok(strings.NewReader(reply)))
}

// token returns what the provider sees for a value.
func (r *rig) token(t failer, private string) string {
	t.Helper()
	token := tokenRegex.FindString(r.send(t, messages, `{"system":`+js(private)+`}`, "{}").sent)
	if token == "" {
		t.Fatalf("no token for %q", private)
	}
	return token
}

func js(v any) string {
	var out strings.Builder
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(v)
	return strings.TrimSpace(out.String())
}

func sse(events ...string) string { return "data: " + strings.Join(events, "\n\ndata: ") + "\n\n" }

func compress(encoding, s string) string {
	var out bytes.Buffer
	var w io.WriteCloser
	switch encoding {
	case "gzip":
		w = gzip.NewWriter(&out)
	case "deflate":
		w = zlib.NewWriter(&out)
	case "zstd":
		w, _ = zstd.NewWriter(&out)
	default:
		return s
	}
	_, _ = io.WriteString(w, s)
	_ = w.Close()
	return out.String()
}
