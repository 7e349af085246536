package dnsguard

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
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

// A Resolver finds real addresses, outside the sandbox. It decides nothing: give it allowed names only.
type Resolver struct {
	settings policy.DNS

	mu    sync.Mutex
	cache map[string]*lookup
}

// A lookup is shared by all who want the same name, from when it starts until it expires.
type lookup struct {
	done  chan struct{}
	addrs []netip.Addr
	err   error

	expires time.Time // zero until done; guarded by Resolver.mu
}

// NewResolver returns a Resolver that uses settings, and the host's own resolver where they are silent.
func NewResolver(settings policy.DNS) *Resolver {
	return &Resolver{settings: settings, cache: map[string]*lookup{}}
}

// Resolve returns at least one address for a normalised name. The caller must not change the slice.
func (r *Resolver) Resolve(ctx context.Context, name string) ([]netip.Addr, error) {
	if addr, ok := r.settings.Hosts[name]; ok {
		return []netip.Addr{addr}, nil
	}
	r.mu.Lock()
	l := r.cache[name]
	if l == nil || !l.expires.IsZero() && time.Now().After(l.expires) {
		if len(r.cache) >= maxCached {
			clear(r.cache)
		}
		l = &lookup{done: make(chan struct{})}
		r.cache[name] = l
		go r.run(l, name)
	}
	r.mu.Unlock()
	select {
	case <-l.done:
		return l.addrs, l.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (r *Resolver) run(l *lookup, name string) {
	defer close(l.done)
	ctx, cancel := context.WithTimeout(context.Background(), resolveTimeout)
	defer cancel()
	keep := cacheTime
	if len(r.settings.Servers) > 0 {
		l.addrs, keep, l.err = r.askServers(ctx, name)
	} else {
		l.addrs, l.err = net.DefaultResolver.LookupNetIP(ctx, "ip", name)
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

// askServers returns name's addresses and how long they may be kept.
func (r *Resolver) askServers(ctx context.Context, name string) (addrs []netip.Addr, keep time.Duration, err error) {
	var (
		replies [2]*dns.Msg
		errs    [2]error
		both    sync.WaitGroup
	)
	for i, qtype := range []uint16{dns.TypeA, dns.TypeAAAA} {
		both.Go(func() { replies[i], errs[i] = r.exchange(ctx, name, qtype) })
	}
	both.Wait()
	keep, err = cacheTime, errors.New("no such host")
	for i, reply := range replies {
		if errs[i] != nil {
			err = errs[i]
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
	if len(addrs) == 0 {
		return nil, 0, fmt.Errorf("lookup %s: %w", name, err)
	}
	return addrs, keep, nil
}

// exchange builds a query of its own, and goes round the servers twice until one gives a definite answer.
func (r *Resolver) exchange(ctx context.Context, name string, qtype uint16) (*dns.Msg, error) {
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
		if err != nil {
			continue
		}
		if reply.Rcode == dns.RcodeSuccess || reply.Rcode == dns.RcodeNameError {
			return reply, nil
		}
		err = fmt.Errorf("%s answered %s", server, dns.RcodeToString[reply.Rcode])
	}
	return nil, err
}

func (r *Resolver) servers() (servers []string, err error) {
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
