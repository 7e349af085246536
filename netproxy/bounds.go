package netproxy

import (
	"sync"
	"time"

	"github.com/belay-sandbox/belay/policy"
)

// The limits that docs/network.md states. Nothing limits how long an established connection lasts or is silent.
const (
	maxClients       = 4096
	maxRequests      = 4096     // at once; HTTP/2 could otherwise multiply maxClients by maxStreams
	maxHeader        = 64 << 10 // a request's line and headers
	maxReplyHeader   = 1 << 20
	maxStreams       = 100 // at once, on one HTTP/2 connection
	maxLoggedPath    = 1024
	maxCredential    = 16 << 10
	maxCertificates  = 1024
	handshakeTimeout = 10 * time.Second // for a client's headers, SOCKS greeting or TLS handshake
	dialTimeout      = 30 * time.Second
)

// A bucket enforces network.rate: Count connections at once, and then Count in every Per.
type bucket struct {
	mu    sync.Mutex
	spent float64
	at    time.Time
}

func (b *bucket) take(rate policy.Rate, now time.Time) bool {
	if rate.Count == 0 {
		return true
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	count := float64(rate.Count)
	if now.After(b.at) {
		b.spent, b.at = max(0, min(b.spent, count)-count*now.Sub(b.at).Seconds()/rate.Per.Seconds()), now
	}
	if b.spent+1 > count {
		return false
	}
	b.spent++
	return true
}
