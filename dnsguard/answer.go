package dnsguard

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/policy"
)

// An asker is where a query came from.
type asker struct {
	network        string
	client, server netip.AddrPort
	send           func([]byte)
}

func (a asker) reply(query *dns.Msg, rcode int, records ...dns.RR) {
	reply := new(dns.Msg).SetRcode(query, rcode)
	reply.RecursionAvailable, reply.Answer = true, records
	size := dns.MinMsgSize
	if opt := query.IsEdns0(); opt != nil {
		size = min(int(opt.UDPSize()), maxQuery)
		reply.SetEdns0(maxQuery, opt.Do()) // RFC 3225, section 3
	}
	if a.network == "tcp" {
		size = dns.MaxMsgSize
	}
	reply.Truncate(size)
	if packet, err := reply.Pack(); err == nil {
		a.send(packet)
	}
}

func (g *Guard) serve(ctx context.Context, packet []byte, from asker) {
	query := new(dns.Msg)
	err := query.Unpack(packet)
	options := slices.DeleteFunc(slices.Clone(query.Extra), func(rr dns.RR) bool { return rr.Header().Rrtype != dns.TypeOPT })
	switch {
	case query.Response || len(packet) < headerSize:
	case query.Opcode != dns.OpcodeQuery: // whatever follows the header
		from.reply(query, dns.RcodeNotImplemented)
	case err != nil || len(packet) > maxQuery || len(query.Question) != 1 || len(options) > 1: // RFC 6891, section 6.1.1
		from.reply(&dns.Msg{MsgHdr: query.MsgHdr, Extra: options}, dns.RcodeFormatError)
	case query.IsEdns0() != nil && query.IsEdns0().Version() != 0: // section 6.1.3
		from.reply(query, dns.RcodeBadVers)
	case query.Question[0].Qclass != dns.ClassINET:
		from.reply(query, dns.RcodeNotImplemented)
	default:
		g.answer(ctx, query, from)
	}
}

func (g *Guard) answer(ctx context.Context, query *dns.Msg, from asker) {
	q := query.Question[0]
	// ParseHost refuses the backslash with which a dot inside a label is written.
	host, err := policy.ParseHost(q.Name)
	if err != nil || host.IsAddr() || strings.HasSuffix(host.Name, ".arpa") && q.Qtype == dns.TypePTR {
		from.reply(query, dns.RcodeNameError) // programs try reverse lookups unasked: not worth a refusal
		return
	}
	if host.Name == "localhost" || strings.HasSuffix(host.Name, ".localhost") {
		from.reply(query, dns.RcodeSuccess, addressRecord(q, netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback())...)
		return
	}
	d := g.gate.Policy().Lookup(host)
	switch {
	case d.Effect == policy.Deny:
		g.gate.Admit(ctx, d, g.event(host, from))
		from.reply(query, dns.RcodeNameError)
	case q.Qtype == dns.TypeA || q.Qtype == dns.TypeAAAA && g.ipv6:
		// If the policy says to ask, that is done for the connection, when the port is known.
		v4, v6, ok := g.names.assign(host.Name, time.Now())
		if !ok {
			d = policy.Decision{Effect: policy.Deny, Rule: "bounds", Reason: "too many different names in one minute"}
			g.gate.Admit(ctx, d, g.event(host, from))
			from.reply(query, dns.RcodeRefused)
			return
		}
		from.reply(query, dns.RcodeSuccess, addressRecord(q, v4, v6)...)
	case d.Effect == policy.Allow && (q.Qtype == dns.TypeSRV || q.Qtype == dns.TypeTXT || q.Qtype == dns.TypeMX):
		g.forward(ctx, query, host, from)
	default:
		from.reply(query, dns.RcodeSuccess)
	}
}

func (g *Guard) event(host policy.Host, from asker) audit.Event {
	return audit.Event{Step: g.step(from.network, from.client, from.server), Kind: audit.DNS, Op: "lookup", Target: host.Name}
}

// forward answers with real records, which database and mail clients need to find their servers.
func (g *Guard) forward(ctx context.Context, query *dns.Msg, host policy.Host, from asker) {
	if g.forwarded.Add(1) > maxForwarded {
		g.forwarded.Add(-1)
		from.reply(query, dns.RcodeServerFailure)
		return
	}
	q := query.Question[0]
	g.gate.Record(g.event(host, from))
	fetch := func() {
		defer g.forwarded.Add(-1)
		upstream, err := g.resolver.exchange(ctx, host.Name, q.Qtype)
		if err != nil {
			from.reply(query, dns.RcodeServerFailure)
			return
		}
		var records []dns.RR
		for _, record := range upstream.Answer {
			if record.Header().Rrtype == q.Qtype {
				record.Header().Name = q.Name // any aliases on the way are left out
				records = append(records, record)
			}
		}
		from.reply(query, upstream.Rcode, records...)
	}
	if from.network == "tcp" {
		fetch() // or a client that has closed its half would be hung up on before the answer
	} else {
		go fetch()
	}
}

func addressRecord(q dns.Question, v4, v6 netip.Addr) []dns.RR {
	header := dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: dns.ClassINET, Ttl: answerTTL}
	switch q.Qtype {
	case dns.TypeA:
		return []dns.RR{&dns.A{Hdr: header, A: v4.AsSlice()}}
	case dns.TypeAAAA:
		return []dns.RR{&dns.AAAA{Hdr: header, AAAA: v6.AsSlice()}}
	}
	return nil
}
