package dnsguard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"

	"github.com/belay-sandbox/belay/policy"
)

const (
	resolveTimeout  = 10 * time.Second
	exchangeTimeout = 2 * time.Second // for one try at one server
	cacheTime       = 30 * time.Second
	failureTime     = 2 * time.Second
	maxCached       = 1024
)

// A resolver finds real addresses, outside the sandbox.
type resolver struct {
	settings policy.DNS

	mu    sync.Mutex
	cache map[wanted]*lookup
}

type wanted struct {
	name string
	all  bool // the addresses of one family will not do if the query for the other failed
}

// A lookup is shared by all who want the same name, from when it starts until it expires.
type lookup struct {
	done  chan struct{}
	addrs []netip.Addr
	err   error

	expires time.Time // zero until done; guarded by resolver.mu
}

// newResolver uses settings, and the host's own resolver where they are silent.
func newResolver(settings policy.DNS) *resolver {
	return &resolver{settings: settings, cache: map[wanted]*lookup{}}
}

func (r *resolver) resolve(ctx context.Context, w wanted) ([]netip.Addr, error) {
	if addr, ok := r.settings.Hosts[w.name]; ok {
		return []netip.Addr{addr}, nil
	} else if w.all && r.settings.LeftToProxy {
		return nil, nil
	}
	r.mu.Lock()
	l := r.cache[w]
	if l == nil || !l.expires.IsZero() && time.Now().After(l.expires) {
		if len(r.cache) >= maxCached {
			clear(r.cache)
		}
		l = &lookup{done: make(chan struct{})}
		r.cache[w] = l
		go r.run(l, w)
	}
	r.mu.Unlock()
	select {
	case <-l.done:
		return l.addrs, l.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (r *resolver) run(l *lookup, w wanted) {
	defer close(l.done)
	ctx, cancel := context.WithTimeout(context.Background(), resolveTimeout)
	defer cancel()
	keep := cacheTime
	if len(r.settings.Servers) > 0 {
		l.addrs, keep, l.err = r.askServers(ctx, w)
	} else {
		// The C library's resolver, which a program that embeds belay may have, cannot be made strict.
		l.addrs, l.err = (&net.Resolver{PreferGo: w.all, StrictErrors: w.all}).LookupNetIP(ctx, "ip", w.name)
	}
	if l.err != nil {
		keep = failureTime
	}
	for i, addr := range l.addrs {
		l.addrs[i] = addr.Unmap()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	l.expires = time.Now().Add(keep)
}

// askServers also returns how long the addresses may be kept.
func (r *resolver) askServers(ctx context.Context, w wanted) (addrs []netip.Addr, keep time.Duration, err error) {
	var (
		replies [2]*dns.Msg
		errs    [2]error
		both    sync.WaitGroup
	)
	for i, qtype := range []uint16{dns.TypeA, dns.TypeAAAA} {
		both.Go(func() { replies[i], errs[i] = r.exchange(ctx, w.name, qtype) })
	}
	both.Wait()
	keep, err = cacheTime, cmp.Or(errs[:]...)
	for _, reply := range replies {
		if reply == nil {
			continue
		}
		for _, record := range reply.Answer {
			keep = min(keep, time.Duration(record.Header().Ttl)*time.Second)
			var ip net.IP
			switch record := record.(type) {
			case *dns.A:
				ip = record.A
			case *dns.AAAA:
				ip = record.AAAA
			}
			if addr, ok := netip.AddrFromSlice(ip); ok {
				addrs = append(addrs, addr)
			}
		}
	}
	switch {
	case err != nil && (w.all || len(addrs) == 0):
		return nil, 0, fmt.Errorf("lookup %s: %w", w.name, err)
	case len(addrs) == 0:
		return nil, 0, &net.DNSError{Name: w.name, Err: "no such host", IsNotFound: true}
	}
	return addrs, keep, nil
}

// exchange builds a query of its own, and goes round the servers twice until one gives a definite answer.
func (r *resolver) exchange(ctx context.Context, name string, qtype uint16) (*dns.Msg, error) {
	servers, err := r.servers()
	if err != nil {
		return nil, err
	}
	query := new(dns.Msg).SetQuestion(dns.Fqdn(name), qtype).SetEdns0(maxQuery, false)
	err = errors.New("no DNS server is configured")
	for try := range 2 * len(servers) {
		server := servers[try%len(servers)]
		var reply *dns.Msg
		for _, network := range []string{"udp", "tcp"} {
			client := dns.Client{Net: network, Timeout: exchangeTimeout}
			if reply, _, err = client.ExchangeContext(ctx, query, server); reply == nil || !reply.Truncated {
				break
			}
		}
		switch {
		case err != nil:
		case reply.Rcode != dns.RcodeSuccess && reply.Rcode != dns.RcodeNameError:
			err = fmt.Errorf("%s answered %s", server, dns.RcodeToString[reply.Rcode])
			if reply.Rcode == dns.RcodeFormatError {
				query.Extra = nil // it may not know EDNS (RFC 6891, section 7)
			}
		case !answers(reply, query.Question[0]):
			err = fmt.Errorf("%s answered another question", server)
		default:
			return reply, nil
		}
	}
	return nil, err
}

// answers makes the check of RFC 5452, section 9.1. The library compares only the ID.
func answers(reply *dns.Msg, q dns.Question) bool {
	if !reply.Response || len(reply.Question) != 1 {
		return false
	}
	got := reply.Question[0]
	return strings.EqualFold(got.Name, q.Name) && got.Qtype == q.Qtype && got.Qclass == q.Qclass
}

func (r *resolver) servers() (servers []string, err error) {
	for _, server := range r.settings.Servers {
		servers = append(servers, server.String())
	}
	if servers != nil {
		return servers, nil
	}
	config, err := dns.ClientConfigFromFile("/etc/resolv.conf")
	if err != nil {
		return nil, err
	}
	for _, server := range config.Servers {
		servers = append(servers, net.JoinHostPort(server, config.Port))
	}
	return servers, nil
}
