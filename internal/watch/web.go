package watch

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	mathrand "math/rand/v2"
	"net"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/belay-sandbox/belay/internal/approve"
	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/hint"
)

//go:embed page
var assets embed.FS

// Page is the web view.
//
// Its token is the first part of the path. It is not a cookie, because browsers send those to every port of
// localhost, and so to the servers that a sandbox publishes.
type Page struct {
	board            *Board
	port             uint16
	token, challenge string
	server           http.Server
	mark             io.Closer
	listeners        []net.Listener
}

// NewPage starts to listen on a port of the loopback interface, or on a random one if port is 0.
func NewPage(b *Board, port uint16) (*Page, error) {
	p := &Page{board: b, token: rand.Text(), challenge: rand.Text()}
	var err error
	for range 20 {
		p.port = cmp.Or(port, 49152+mathrand.N[uint16](16384))
		if err = p.listen(); err == nil {
			p.server = http.Server{Handler: p.guard(p.routes()), ReadTimeout: 30 * time.Second, MaxHeaderBytes: 64 << 10}
			return p, nil
		}
	}
	return nil, hint.Errorf("choose another with --port, or leave the choice to belay", "cannot open the page: %w", err)
}

// listen takes both loopback addresses, since a browser may mean either by localhost, and another server on
// the one left free would be sent the token.
func (p *Page) listen() error {
	mark, err := control.MarkPage(p.port)
	if err != nil {
		return err
	}
	v4, err := net.Listen("tcp4", fmt.Sprintf("127.0.0.1:%d", p.port))
	if err != nil {
		mark.Close()
		return err
	}
	p.mark, p.listeners = mark, []net.Listener{v4}
	v6, err := net.Listen("tcp6", fmt.Sprintf("[::1]:%d", p.port))
	switch {
	case err == nil:
		p.listeners = append(p.listeners, v6)
	case errors.Is(err, syscall.EADDRINUSE): // any other error means that there is no IPv6
		v4.Close()
		mark.Close()
		return err
	}
	return nil
}

// URL returns the page's address, with its token.
func (p *Page) URL() string {
	return fmt.Sprintf("http://%s:%d/%s/", approve.RelyingParty, p.port, p.token)
}

// Serve answers requests until ctx ends, and then closes the page.
func (p *Page) Serve(ctx context.Context) error {
	defer p.mark.Close()
	defer p.server.Close()
	failed := make(chan error, len(p.listeners))
	for _, l := range p.listeners {
		go func() { failed <- p.server.Serve(l) }()
	}
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return nil
	}
}

// guard lets through only the page's own requests: Host stops DNS rebinding, and Origin other pages.
func (p *Page) guard(next http.Handler) http.Handler {
	next = http.StripPrefix("/"+p.token, next)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h := w.Header()
		h.Set("Content-Security-Policy", "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "+
			"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'")
		h.Set("Cross-Origin-Opener-Policy", "same-origin")
		h.Set("Referrer-Policy", "same-origin")
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Cache-Control", "no-store")
		name, hasPort := strings.CutSuffix(r.Host, fmt.Sprintf(":%d", p.port))
		token, _, slash := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
		origin := r.Header.Get("Origin")
		switch {
		case !hasPort || !slices.Contains([]string{"localhost", "127.0.0.1", "[::1]"}, name):
			http.Error(w, "belay: this page is only served as localhost", http.StatusForbidden)
		case origin != "http://"+r.Host && (origin != "" || r.Method != http.MethodGet):
			http.Error(w, "belay: this request comes from another page", http.StatusForbidden)
		case subtle.ConstantTimeCompare([]byte(token), []byte(p.token)) != 1:
			http.Error(w, "belay: open the whole address that `belay watch --web` printed", http.StatusForbidden)
		case !slash:
			http.Redirect(w, r, "/"+p.token+"/", http.StatusFound)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

// pageState is a snapshot, with what the page needs to enrol and use a passkey.
type pageState struct {
	snapshot
	Enrolled  approve.Enrolment `json:"enrolled"`
	Challenge string            `json:"challenge"`
}

func (p *Page) routes() http.Handler {
	files, _ := fs.Sub(assets, "page") // the name is valid
	mux := http.NewServeMux()
	mux.Handle("GET /", http.FileServerFS(files))
	mux.HandleFunc("GET /state", func(w http.ResponseWriter, _ *http.Request) {
		enrolled, err := approve.Enrolled()
		state := pageState{p.board.look(), enrolled, p.challenge}
		if err != nil {
			state.Problem = explain(err)
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(state) // the browser has gone
	})
	mux.Handle("POST /answer", action(p.board.answer))
	mux.Handle("POST /diff", action(p.board.diff))
	mux.Handle("POST /plan", action(p.board.plan))
	mux.Handle("POST /undo", action(p.board.undo))
	mux.Handle("POST /enrol", action(func(c approve.Ceremony) (report, error) {
		return report{Title: "The passkey is enrolled"}, approve.EnrolPasskey(&c, p.challenge)
	}))
	return mux
}

func action[Request any](do func(Request) (report, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var request Request
		if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 64<<10)).Decode(&request); err != nil {
			http.Error(w, explain(err), http.StatusBadRequest)
			return
		}
		result, err := do(request)
		if err != nil {
			http.Error(w, explain(err), http.StatusConflict)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(result)
	}
}
