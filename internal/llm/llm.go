// Package llm stands between the sandbox and model providers. It counts tokens, enforces llm.max_tokens, and
// applies DLP to requests and undoes it in replies.
//
// Requests come from the sandbox and are not trusted. A provider is trusted to report its usage, and with nothing else.
package llm

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/dlp"
	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/internal/httpbody"
	"github.com/belay-sandbox/belay/policy"
)

// Config is what a Proxy needs.
type Config struct {
	Gate *gate.Gate
	// Secrets are the real values of the session's credentials.
	Secrets []string
	// StateDir is the workspace's state folder. If it is empty, tokens differ from one session to the next.
	StateDir string
}

// A Proxy serves one session. It is safe for concurrent use.
type Proxy struct {
	gate       *gate.Gate
	settings   policy.LLM // none of which follows a reload
	scanner    func() (*dlp.Scanner, error)
	vault      func() *dlp.Vault
	held       *semaphore.Weighted
	used       atomic.Int64
	lastFound  atomic.Value // a string
	noticeFull sync.Once
}

// New returns a Proxy. It does no work until the first request.
func New(config Config) *Proxy {
	p := &Proxy{gate: config.Gate, settings: config.Gate.Policy().LLM, held: semaphore.NewWeighted(maxHeld)}
	p.scanner = sync.OnceValues(func() (*dlp.Scanner, error) {
		var patterns []dlp.Pattern
		for _, pattern := range p.settings.DLP.Patterns {
			regex, err := regexp.Compile(pattern.Regex)
			if err != nil {
				return nil, err
			}
			patterns = append(patterns, dlp.Pattern{Name: pattern.Name, Regex: regex})
		}
		return dlp.NewScanner(p.settings.DLP.Detect, patterns, config.Secrets)
	})
	p.vault = sync.OnceValue(func() *dlp.Vault {
		key, err := tokenKey(config.StateDir)
		if err != nil {
			p.gate.Notice("DLP tokens will differ in the next session: " + err.Error())
		}
		return dlp.NewVault(key)
	})
	return p
}

// tokenKey returns a usable key even with an error. The key is kept so that a resumed conversation has the tokens
// that its signed thinking mentions and the provider has cached.
func tokenKey(dir string) ([]byte, error) {
	key := rand.Text()
	if dir == "" {
		return []byte(key), nil
	}
	// A symlink is made whole or not at all, so sessions that start together agree.
	path := filepath.Join(dir, "dlp-key.v1")
	err := os.Symlink(key, path)
	if errors.Is(err, os.ErrExist) {
		var kept string
		kept, err = os.Readlink(path)
		key = cmp.Or(kept, key)
	}
	return []byte(key), err
}

// A call is one request and its reply.
type call struct {
	*Proxy
	format    format
	generates bool
	event     audit.Event
	meter     meter
	hideUsage bool // the client did not ask for the event that has the counts
}

// RoundTrip sends req, made by a step to one of llm.hosts, through next, or answers it with a refusal.
func (p *Proxy) RoundTrip(req *http.Request, step uint64, next http.RoundTripper) (*http.Response, error) {
	c := &call{Proxy: p, event: audit.Event{Step: step, Kind: audit.LLM, Op: audit.OpRequest, Target: req.URL.Host}}
	c.format, c.generates = formatOf(req)
	c.meter = meter{call: c, requested: modelInPath(req.URL.Path)}
	req = req.Clone(req.Context())
	httpbody.AskForReadable(req.Header)
	if req.Header.Get("Upgrade") != "" {
		return c.upgrade(req, next)
	}
	posts := req.Method == http.MethodPost
	c.generates = c.generates && posts
	if posts && c.spent() {
		return c.refuse(req, http.StatusBadRequest, c.overBudget()), nil
	}
	send := next.RoundTrip
	if req.Body != nil && req.Body != http.NoBody && (c.generates || c.inspects()) {
		send = func(req *http.Request) (*http.Response, error) { return c.send(req, next) }
	}
	reply, err := send(req)
	if err == nil && reply.StatusCode/100 == 2 && req.Method != http.MethodHead {
		c.watch(reply, posts)
	} else if err != nil && req.Context().Err() != nil {
		c.meter.settle(c.generates) // the client hung up, perhaps while the model ran
	}
	return reply, err
}

func (p *Proxy) inspects() bool { return p.settings.DLP.Mode != policy.DLPOff }

func (p *Proxy) spent() bool {
	return p.settings.MaxTokens > 0 && p.used.Load() >= p.settings.MaxTokens
}

func (p *Proxy) overBudget() policy.Decision {
	return policy.Decision{
		Effect: policy.Deny, Rule: "llm.max_tokens", Hint: "raise llm.max_tokens, or start a new session",
		Reason: fmt.Sprintf("this session has used %d tokens, and its limit is %d", p.used.Load(), p.settings.MaxTokens),
	}
}

func uninspectable(why error) policy.Decision {
	return policy.Decision{
		Effect: policy.Deny, Rule: "llm.dlp", Hint: "set llm.dlp.mode to off to send such requests",
		Reason: "the request cannot be checked for private data: " + why.Error(),
	}
}

// deny logs a refusal, and returns what to tell the client.
func (c *call) deny(req *http.Request, d policy.Decision) string {
	c.gate.Admit(req.Context(), d, c.event)
	return fmt.Sprintf("belay refused this request: %s (%s)", d.Reason, d.Rule)
}

// refuse is mostly given status 400: clients retry a 429, and take a 401 or 403 for a failed login.
func (c *call) refuse(req *http.Request, status int, d policy.Decision) *http.Response {
	if req.Body != nil {
		// Some clients read no reply until they have sent everything.
		_, _ = io.CopyN(io.Discard, req.Body, maxBody)
		_ = req.Body.Close()
	}
	return c.format.errorReply(req, status, c.deny(req, d))
}
