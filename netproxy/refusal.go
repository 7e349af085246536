package netproxy

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"strings"

	"github.com/belay-sandbox/belay/policy"
)

// A refusal is a decision that has been logged, on its way to the client.
type refusal struct {
	policy.Decision
	target string
}

func (r *refusal) Error() string {
	reason := r.Reason
	if r.Effect == policy.Ask {
		reason = "it needs a person's approval, and got none"
	}
	return fmt.Sprintf("belay refused %s: %s", r.target, reason)
}

// A malformed error says that the client's request made no sense.
type malformed struct {
	error
	status int
}

// errorReply tells an HTTP client what went wrong, and what would help.
func errorReply(err error) *http.Response {
	status, cause, body := http.StatusBadGateway, "upstream-failed", fmt.Sprintf("belay allowed this, but it failed: %v\n", err)
	if r, ok := errors.AsType[*refusal](err); ok {
		status, cause, body = http.StatusForbidden, "blocked-by-allowlist", r.Error()+"\n"
		if r.Decision == tooFast() || r.Decision == tooManyRequests() {
			status, cause = http.StatusTooManyRequests, "rate-limited"
		}
		if r.Hint != "" {
			body += "The user, outside the sandbox, can change that: " + r.Hint + "\n"
		}
	} else if m, ok := errors.AsType[malformed](err); ok {
		status, cause, body = m.status, "bad-request", fmt.Sprintf("belay's proxy: %v\n", err)
	} else if n, ok := errors.AsType[net.Error](err); ok && n.Timeout() {
		status = http.StatusGatewayTimeout
	}
	return &http.Response{
		StatusCode: status, ProtoMajor: 1, ProtoMinor: 1, Close: true,
		Header: http.Header{
			"X-Proxy-Error":          {cause},
			"Content-Type":           {"text/plain; charset=utf-8"},
			"X-Content-Type-Options": {"nosniff"},
		},
		ContentLength: int64(len(body)), Body: io.NopCloser(strings.NewReader(body)),
	}
}

func writeError(w http.ResponseWriter, err error) int {
	reply := errorReply(err)
	maps.Copy(w.Header(), reply.Header)
	w.WriteHeader(reply.StatusCode)
	_, _ = io.Copy(w, reply.Body)
	return reply.StatusCode
}
