// Package netproxy is a sandbox's only way out: an HTTP proxy, a SOCKS5 proxy and the capture of plain TCP.
//
// It runs outside the sandbox, on sockets that were made inside. Whichever way a connection comes in (entrance.go),
// it takes the one path in route.go: decide, resolve, check each address, dial that address. Every decision on the
// way is in decide.go. Nothing that a client sends is trusted, nor any reply from DNS. The policy, the host's roots
// and its upstream proxy are.
package netproxy

import (
	"context"
	"crypto/x509"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/belay-sandbox/belay/dnsguard"
	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/llm"
)

// Config is what a Proxy needs.
type Config struct {
	Gate *gate.Gate
	// Environ is the host's environment, for credentials, the upstream proxy and SSL_CERT_FILE.
	Environ []string
	// Writable are the places from which no credential command, credential file or root is taken.
	Writable hostexec.Writable
	// StateDir is the workspace's state folder. It may be empty.
	StateDir string
	// Step returns the step that owns a "tcp" or "udp" socket in the sandbox, or 0. It may be nil.
	Step func(network string, client, server netip.AddrPort) uint64
}

func (c Config) getenv(names ...string) string {
	for _, name := range names {
		if value := lookupEnv(c.Environ, name); value != "" {
			return value
		}
	}
	return ""
}

func lookupEnv(env []string, name string) string {
	for _, variable := range slices.Backward(env) {
		if value, ok := strings.CutPrefix(variable, name+"="); ok {
			return value
		}
	}
	return ""
}

// A Proxy serves one sandbox.
type Proxy struct {
	config      Config
	gate        *gate.Gate
	dns         *dnsguard.Guard
	upstream    upstream
	credentials []credential
	authority   func() (*authority, error) // made on first use; nil unless the policy had a host to inspect at the start
	caFile      []root
	trustSource string // the host's folder behind trustDir
	llm         *llm.Proxy
	rate        bucket
	requests    atomic.Int32
	pipes       chan *pipe

	readingRoots sync.Mutex
	rootPool     *x509.CertPool

	httpPort, socksPort uint16
	shared              bool // the sandbox uses the host's own network

	ctx     context.Context
	cancel  context.CancelFunc
	serving sync.WaitGroup

	mu        sync.Mutex
	listeners []io.Closer
	clients   map[*client]struct{}
}

// New reads the credentials. Follow it with Start or StartShared.
func New(ctx context.Context, config Config) (*Proxy, error) {
	if config.Step == nil {
		config.Step = func(string, netip.AddrPort, netip.AddrPort) uint64 { return 0 }
	}
	pol := config.Gate.Policy()
	p := &Proxy{
		config:   config,
		gate:     config.Gate,
		dns:      dnsguard.New(config.Gate, config.Step),
		upstream: upstreamOf(pol, config),
		pipes:    make(chan *pipe, maxPipes),
		clients:  map[*client]struct{}{},
	}
	for range maxPipes {
		p.pipes <- nil // made when first needed
	}
	taken := slices.Concat(pol.Network.HostPorts, pol.Network.Publish, pol.Network.LoginPorts)
	p.httpPort, p.socksPort = freePort(usualHTTPPort, taken), freePort(usualSOCKSPort, taken)

	var err error
	if p.caFile, err = readCAFile(pol.Network.CAFile, config); err != nil {
		return nil, err
	}
	if p.credentials, err = loadCredentials(ctx, pol, config); err != nil {
		return nil, err
	}
	if len(p.credentials) > 0 || len(pol.LLM.Hosts) > 0 || restrictsRequests(pol) {
		p.authority = sync.OnceValues(newAuthority)
	}
	p.llm = llm.New(llm.Config{Gate: p.gate, Secrets: p.Secrets(), StateDir: config.StateDir})
	p.ctx, p.cancel = context.WithCancel(context.Background())
	return p, nil
}

// Secrets returns the credentials' real values, for the caller to keep out of its log.
func (p *Proxy) Secrets() []string {
	secrets := make([]string, len(p.credentials))
	for i, c := range p.credentials {
		secrets[i] = c.real
	}
	return secrets
}

// Environ returns env, the sandbox's environment, with the proxy, CA and stand-in variables in place.
func (p *Proxy) Environ(env []string) []string {
	set := map[string]string{"BELAY_SOCKS5": loopback(p.socksPort).String()}
	for _, name := range []string{"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"} {
		// Not socks5://, even in ALL_PROXY: several clients fail on that.
		set[name] = "http://" + loopback(p.httpPort).String()
		set[strings.ToLower(name)] = set[name]
	}
	direct, dir := "localhost,127.0.0.1,::1,0.0.0.0", trustDir
	if p.shared {
		dir = p.trustSource
		direct = ""                     // localhost is the host's, which only the proxy may reach
		set["NODE_USE_ENV_PROXY"] = "1" // there is no capture to fall back on
	}
	set["NO_PROXY"], set["no_proxy"] = direct, direct
	if p.authority != nil {
		maps.Copy(set, trustVariables(dir, env))
	}
	for _, c := range p.credentials {
		set[c.Env] = c.standIn
	}
	env = slices.DeleteFunc(slices.Clone(env), func(variable string) bool {
		name, value, _ := strings.Cut(variable, "=")
		_, replaced := set[name]
		return replaced || p.holdsSecret(value)
	})
	for _, name := range slices.Sorted(maps.Keys(set)) {
		if set[name] != "" {
			env = append(env, name+"="+set[name])
		}
	}
	return env
}

// Reload closes the connections that the live policy would not have let through as they are.
func (p *Proxy) Reload() {
	if p.authority == nil && restrictsRequests(p.gate.Policy()) {
		p.gate.Notice("methods and paths need a certificate authority, which this session lacks: HTTPS to those hosts is refused until you restart it")
	}
	for _, c := range p.openClients() {
		c.recheck()
	}
}

// Close ends all connections, and returns when they have been logged.
func (p *Proxy) Close() {
	p.mu.Lock()
	p.cancel()
	listeners := p.listeners
	p.listeners = nil
	p.mu.Unlock()
	for _, l := range listeners {
		_ = l.Close()
	}
	for _, c := range p.openClients() {
		c.abort()
	}
	p.serving.Wait()
	for len(p.pipes) > 0 {
		(<-p.pipes).close()
	}
}

func (p *Proxy) openClients() []*client {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Keys(p.clients))
}
