// Package dnsguard is the sandbox's resolver, and the client that resolves allowed names outside it.
//
// A lookup is a message to whoever serves the name, so the sandbox's packets are never forwarded. An allowed
// name is answered with a made-up address that stands for it, and is really resolved only when a connection
// to it has been allowed. Queries are not trusted; the policy and the upstream resolver are.
package dnsguard

import (
	"context"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/netutil"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/policy"
)

const (
	maxQuery      = 1232 // bytes; also the largest reply over UDP
	udpWorkers    = 4    // what they cannot keep up with waits in the socket's buffer, or is dropped there
	maxTCPClients = 32
	maxForwarded  = 32 // queries that wait for the upstream resolver
	tcpTimeout    = 5 * time.Second
	answerTTL     = 60 // seconds
)

// Config is what a Server needs.
type Config struct {
	Gate     *gate.Gate
	Resolver *Resolver
	Names    *Names
	// IPv6 says that the made-up IPv6 addresses lead somewhere.
	IPv6 bool
	// Step returns the step that owns a socket in the sandbox, or 0.
	Step func(network string, client, server netip.AddrPort) uint64
}

// A Server answers the sandbox's queries.
type Server struct {
	config    Config
	forwarded atomic.Int32
}

// NewServer returns a Server that is not yet serving.
func NewServer(config Config) *Server { return &Server{config: config} }

// ServeUDP starts answering on conn, until that is closed. dns.Server is not used because it starts a
// goroutine for every packet, without limit.
func (s *Server) ServeUDP(ctx context.Context, conn *net.UDPConn) {
	server := conn.LocalAddr().(*net.UDPAddr).AddrPort()
	for range udpWorkers {
		go func() {
			packet := make([]byte, maxQuery+1)
			for {
				n, client, err := conn.ReadFromUDPAddrPort(packet)
				if err != nil {
					return
				}
				s.serve(ctx, packet[:n], asker{"udp", client, server, func(reply []byte) {
					_, _ = conn.WriteToUDPAddrPort(reply, client)
				}})
			}
		}()
	}
}

// ServeTCP starts answering on l, until that is closed.
func (s *Server) ServeTCP(ctx context.Context, l net.Listener) {
	l = netutil.LimitListener(l, maxTCPClients)
	go func() {
		for ctx.Err() == nil {
			if conn, err := l.Accept(); err == nil {
				go s.serveStream(ctx, conn)
			} else {
				time.Sleep(50 * time.Millisecond) // out of descriptors, or closing
			}
		}
	}()
}

func (s *Server) serveStream(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	stream := &dns.Conn{Conn: conn}
	from := asker{"tcp", conn.RemoteAddr().(*net.TCPAddr).AddrPort(), conn.LocalAddr().(*net.TCPAddr).AddrPort(),
		func(reply []byte) {
			_ = conn.SetWriteDeadline(time.Now().Add(tcpTimeout))
			_, _ = stream.Write(reply)
		}}
	packet := make([]byte, maxQuery)
	for ctx.Err() == nil {
		_ = conn.SetReadDeadline(time.Now().Add(tcpTimeout))
		n, err := stream.Read(packet) // fails on a query that does not fit
		if err != nil {
			return
		}
		s.serve(ctx, packet[:n], from)
	}
}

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
		reply.SetEdns0(maxQuery, false)
	}
	if a.network == "tcp" {
		size = dns.MaxMsgSize
	}
	reply.Truncate(size)
	if packet, err := reply.Pack(); err == nil {
		a.send(packet)
	}
}

func (s *Server) serve(ctx context.Context, packet []byte, from asker) {
	query := new(dns.Msg)
	err := query.Unpack(packet)
	switch {
	case query.Response:
	case err != nil || len(packet) > maxQuery || len(query.Question) != 1:
		from.reply(&dns.Msg{MsgHdr: query.MsgHdr}, dns.RcodeFormatError)
	case query.Opcode != dns.OpcodeQuery || query.Question[0].Qclass != dns.ClassINET:
		from.reply(query, dns.RcodeNotImplemented)
	case query.IsEdns0() != nil && query.IsEdns0().Version() != 0:
		from.reply(query, dns.RcodeBadVers) // RFC 6891, section 6.1.3
	default:
		s.answer(ctx, query, from)
	}
}

func (s *Server) answer(ctx context.Context, query *dns.Msg, from asker) {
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
	d := s.config.Gate.Policy().Lookup(host)
	switch {
	case d.Effect == policy.Deny:
		s.refuse(ctx, d, host, from)
		from.reply(query, dns.RcodeNameError)
	case q.Qtype == dns.TypeA || q.Qtype == dns.TypeAAAA && s.config.IPv6:
		// If the policy says to ask, that is done for the connection, when the port is known.
		v4, v6, ok := s.config.Names.assign(host.Name, time.Now())
		if !ok {
			s.refuse(ctx, policy.Decision{Effect: policy.Deny, Rule: "bounds", Reason: "too many different names in one minute"}, host, from)
			from.reply(query, dns.RcodeRefused)
			return
		}
		from.reply(query, dns.RcodeSuccess, addressRecord(q, v4, v6)...)
	case d.Effect == policy.Allow && (q.Qtype == dns.TypeSRV || q.Qtype == dns.TypeTXT || q.Qtype == dns.TypeMX):
		s.forward(ctx, query, host, from)
	default:
		from.reply(query, dns.RcodeSuccess)
	}
}

func (s *Server) refuse(ctx context.Context, d policy.Decision, host policy.Host, from asker) {
	step := s.config.Step(from.network, from.client, from.server)
	s.config.Gate.Admit(ctx, d, audit.Event{Step: step, Kind: audit.DNS, Op: "lookup", Target: host.Name})
}

// forward answers with real records, which database and mail clients need to find their servers.
func (s *Server) forward(ctx context.Context, query *dns.Msg, host policy.Host, from asker) {
	if s.forwarded.Add(1) > maxForwarded {
		s.forwarded.Add(-1)
		from.reply(query, dns.RcodeServerFailure)
		return
	}
	q := query.Question[0]
	s.config.Gate.Record(audit.Event{
		Step: s.config.Step(from.network, from.client, from.server), Kind: audit.DNS, Op: "lookup",
		Target: host.Name, Decision: audit.Allow,
	})
	fetch := func() {
		defer s.forwarded.Add(-1)
		upstream, err := s.config.Resolver.exchange(ctx, host.Name, q.Qtype)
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
