package netproxy

import (
	"errors"
	"net/http"

	"github.com/belay-sandbox/belay/internal/audit"
)

// An exchange is one request that belay can read, and its reply.
type exchange struct {
	route     *route
	inspected bool
	event     audit.Event
	trailer   http.Header // the client's own, which is filled when its body ends: a clone would stay empty
}

// serveRequest serves every such request: sent to the proxy's port, in the clear in a tunnel, or decrypted.
func (c *client) serveRequest(w http.ResponseWriter, req *http.Request) {
	if !c.beginRequest() {
		panic(http.ErrAbortHandler)
	}
	defer c.requests.Done()
	r, err := c.routeOf(req)
	if err != nil {
		writeError(w, err)
		return
	}
	t, path := r.target, req.URL.EscapedPath()
	x := &exchange{route: r, inspected: c.proxy.inspects(c.proxy.gate.Policy(), t), event: c.event(audit.OpRequest, t)}
	x.event.Method, x.event.Path = req.Method[:min(len(req.Method), maxLoggedPath)], path[:min(len(path), maxLoggedPath)]
	defer c.proxy.requests.Add(-1)
	if c.proxy.requests.Add(1) > maxRequests {
		writeError(w, c.refuse(tooManyRequests(), x.event))
		return
	}
	pm, err := c.admit(r.mayRequest(req.Method, path), x.event)
	if err != nil {
		writeError(w, err)
		return
	}
	defer c.release(pm)
	x.forward(w, req)
}

func (c *client) beginRequest() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return false
	}
	c.requests.Add(1)
	return true
}

// routeOf never lets a header choose where a tunnel leads.
func (c *client) routeOf(req *http.Request) (*route, error) {
	switch {
	case req.Method == http.MethodConnect:
		return nil, malformed{errors.New("CONNECT must be the first request, to the proxy itself"), http.StatusBadRequest}
	case req.URL.Opaque != "":
		return nil, malformed{errors.New("the request names no path"), http.StatusBadRequest}
	case c.inTunnel:
		return c.route, c.route.checkName(req.Host)
	case req.URL.Scheme != "http" && req.URL.Scheme != "https" || req.ProtoMajor != 1:
		return nil, malformed{errors.New("expected CONNECT, or a request for a whole URL"), http.StatusBadRequest}
	}
	port, secure := uint16(80), req.URL.Scheme == "https"
	if secure {
		port = 443
	}
	// net/http has replaced any Host header with the URL's host.
	t, err := parseTarget(req.URL.Host, port)
	if err != nil {
		return nil, err
	}
	if c.route != nil && c.route.target == c.proxy.named(t) && c.route.secure == secure {
		return c.route, nil
	}
	if c.route != nil {
		c.route.close()
	}
	if c.route, err = c.newRoute(t); err == nil {
		c.route.secure = secure
	}
	return c.route, err
}
