package watch

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/testenv"
)

func newBoard(t *testing.T) *Board {
	t.Helper()
	ws, err := state.Open(testenv.Isolate(t))
	testenv.Must(t, err)
	return NewBoard(ws)
}

func TestThePageNeedsItsTokenHostAndOrigin(t *testing.T) {
	page, err := NewPage(newBoard(t), 0)
	testenv.Must(t, err)
	go page.Serve(t.Context()) //nolint:errcheck // ends with the test
	host, base := fmt.Sprint("localhost:", page.port), "/"+page.token
	own := "http://" + host
	for _, c := range []struct {
		method, host, origin, path string
		want                       int
	}{
		{"GET", host, "", base + "/", 200},
		{"GET", host, "", base, 200},
		{"GET", host, own, base + "/state", 200},
		{"POST", host, own, base + "/answer", 409}, // let in, and there is no such session
		{"POST", host, own, base + "/undo", 409},
		{"GET", host, "", base + "/answer", 404},
		{"GET", host, "", "/", 403},
		{"GET", host, "", "/state", 403},
		{"GET", host, "", base + "x/state", 403},
		{"GET", fmt.Sprint("rebound.test:", page.port), "", base + "/state", 403},
		{"GET", host, "http://localhost:3000", base + "/state", 403},
		{"POST", host, "http://localhost:3000", base + "/answer", 403},
		{"POST", host, "null", base + "/answer", 403},
		{"POST", host, "", base + "/answer", 403},
	} {
		request, _ := http.NewRequest(c.method, fmt.Sprintf("http://127.0.0.1:%d%s", page.port, c.path), strings.NewReader("{}"))
		if request.Host = c.host; c.origin != "" {
			request.Header.Set("Origin", c.origin)
		}
		reply, err := http.DefaultClient.Do(request)
		testenv.Must(t, err)
		reply.Body.Close()
		if csp := reply.Header.Get("Content-Security-Policy"); reply.StatusCode != c.want || !strings.HasPrefix(csp, "default-src 'none'") {
			t.Errorf("%+v: got %d, with the policy %q", c, reply.StatusCode, csp)
		}
	}
	if !control.IsPage(page.port) {
		t.Error("sandboxes are not told to keep off the port")
	}
	if _, err := NewPage(page.board, page.port); err == nil {
		t.Error("two pages shared a port")
	}
}
