package dnsguard

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

// listenBoth listens on one loopback port for UDP and TCP.
func listenBoth(t testing.TB) (*net.UDPConn, net.Listener) {
	for {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		testenv.Must(t, err)
		t.Cleanup(func() { l.Close() })
		if conn, err := net.ListenPacket("udp", l.Addr().String()); err == nil {
			t.Cleanup(func() { conn.Close() })
			return conn.(*net.UDPConn), l
		}
	}
}

// A zone is an upstream DNS server that remembers what it was asked.
type zone struct {
	addr    netip.AddrPort
	mu      sync.Mutex
	queries []*dns.Msg
}

func newZone(t testing.TB, rcode int, records ...string) *zone {
	conn, l := listenBoth(t)
	z := &zone{addr: netip.MustParseAddrPort(l.Addr().String())}
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		z.mu.Lock()
		z.queries = append(z.queries, query)
		z.mu.Unlock()
		reply, q := new(dns.Msg).SetRcode(query, rcode), query.Question[0]
		for _, text := range records {
			if record, _ := dns.NewRR(text); record.Header().Name == q.Name && record.Header().Rrtype == q.Qtype {
				reply.Answer = append(reply.Answer, record)
			}
		}
		if w.LocalAddr().Network() == "udp" {
			reply.Truncate(dns.MinMsgSize)
		}
		_ = w.WriteMsg(reply)
	})
	go func() { _ = dns.ActivateAndServe(nil, conn, handler) }()
	go func() { _ = dns.ActivateAndServe(l, nil, handler) }()
	return z
}

func (z *zone) asked() []*dns.Msg {
	z.mu.Lock()
	defer z.mu.Unlock()
	return slices.Clone(z.queries)
}

type rig struct {
	*Guard
	t      testing.TB
	addr   string
	mu     sync.Mutex
	events []audit.Event
}

func newRig(t testing.TB, upstream *zone, network string) *rig {
	pol, err := policy.Parse(fmt.Appendf(nil, "network: {dns: {servers: [%q]}, %s}", upstream.addr, network))
	testenv.Must(t, err)
	r := &rig{t: t}
	r.Guard = New(gate.New(pol, gate.Hooks{Record: func(e audit.Event) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.events = append(r.events[:min(len(r.events), 100)], e)
	}}),
		func(string, netip.AddrPort, netip.AddrPort) uint64 { return 7 })
	conn, l := listenBoth(t)
	r.Serve(t.Context(), conn, l, true)
	r.addr = l.Addr().String()
	return r
}

func (r *rig) send(network string, query *dns.Msg) *dns.Msg {
	r.t.Helper()
	reply, _, err := (&dns.Client{Net: network, Timeout: time.Minute}).Exchange(query, r.addr)
	testenv.Must(r.t, err)
	return reply
}

func (r *rig) ask(network, name string, qtype uint16) *dns.Msg {
	r.t.Helper()
	return r.send(network, new(dns.Msg).SetQuestion(name, qtype))
}

func TestAllowedNameGetsAnAddressOfItsOwnWithoutALookup(t *testing.T) {
	upstream := newZone(t, dns.RcodeSuccess)
	r := newRig(t, upstream, `allowed: ["*.ok.test"]`)
	for _, network := range []string{"udp", "tcp"} {
		for _, name := range []string{"a.ok.test", "B.Ok.Test"} {
			v4 := r.ask(network, name+".", dns.TypeA).Answer[0].(*dns.A).A
			v6 := r.ask(network, name+".", dns.TypeAAAA).Answer[0].(*dns.AAAA).AAAA
			for _, ip := range []net.IP{v4, v6} {
				if got, _ := r.Name(netip.MustParseAddr(ip.String())); got != strings.ToLower(name) {
					t.Errorf("%s stands for %q, want %s", ip, got, name)
				}
			}
		}
	}
	if asked := upstream.asked(); len(asked) > 0 {
		t.Errorf("upstream was asked %v", asked)
	}
}

func TestDeniedNameNeverLeaves(t *testing.T) {
	upstream := newZone(t, dns.RcodeSuccess)
	types := []uint16{dns.TypeA, dns.TypeAAAA, dns.TypeTXT, dns.TypeSRV, dns.TypeMX, dns.TypeNS, dns.TypeANY, dns.TypeHTTPS, dns.TypePTR}
	r := newRig(t, upstream, `allowed: ["*.ok.test"], blocked: [no.ok.test]`)
	for _, name := range []string{
		"secret.test.", "ok.test.", "no.ok.test.", "a.ok.test.evil.test.", `secret\.ok.test.`, `a\000.ok.test.`, "1.0.0.127.in-addr.arpa.", ".",
	} {
		for _, qtype := range types {
			if reply := r.ask("udp", name, qtype); reply.Rcode != dns.RcodeNameError {
				t.Errorf("%s: %v", name, reply)
			}
		}
	}
	// Where a person would be asked, nobody has said yes yet.
	asking := newRig(t, upstream, "mode: ask")
	for _, qtype := range types {
		if reply := asking.ask("udp", "secret.test.", qtype); reply.Rcode != dns.RcodeSuccess {
			t.Errorf("%v", reply)
		}
	}
	if asked := upstream.asked(); len(asked) > 0 {
		t.Errorf("upstream was asked %v", asked)
	}
	r.mu.Lock()
	if e := r.events[0]; e.Kind != audit.DNS || e.Target != "secret.test" || e.Decision != audit.Deny || e.Step != 7 {
		t.Errorf("%+v", e)
	}
	r.mu.Unlock()

	newRig(t, upstream, "allowed: [secret.test]").ask("udp", "secret.test.", dns.TypeTXT)
	if len(upstream.asked()) == 0 {
		t.Error("the name does not leave even when it is allowed, so this test shows nothing")
	}
}

func TestRecordsComeFromAFreshQuery(t *testing.T) {
	upstream := newZone(t, dns.RcodeSuccess, "_db._tcp.ok.test. SRV 0 0 5432 db.ok.test.")
	query := new(dns.Msg).SetQuestion("_DB._tcp.oK.test.", dns.TypeSRV).SetEdns0(4096, true)
	query.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_LOCAL{Code: 65001, Data: []byte("smuggled")}}
	reply := newRig(t, upstream, `allowed: ["*.ok.test"]`).send("udp", query)
	if len(reply.Answer) != 1 || reply.Answer[0].(*dns.SRV).Port != 5432 {
		t.Fatal(reply)
	}
	if sent := upstream.asked()[0]; sent.Question[0].Name != "_db._tcp.ok.test." || len(sent.IsEdns0().Option) > 0 {
		t.Errorf("upstream got %v", sent)
	}
}

func TestLargeAnswerIsFetchedAndServedOverTCP(t *testing.T) {
	var records []string
	for i := range 40 {
		records = append(records, fmt.Sprintf("ok.test. TXT %0100d", i))
	}
	r := newRig(t, newZone(t, dns.RcodeSuccess, records...), "allowed: [ok.test]")
	if reply := r.ask("udp", "ok.test.", dns.TypeTXT); !reply.Truncated {
		t.Errorf("over UDP: %v", reply)
	}
	if reply := r.ask("tcp", "ok.test.", dns.TypeTXT); len(reply.Answer) != len(records) {
		t.Errorf("over TCP: %d records", len(reply.Answer))
	}
}

func TestClientThatHasClosedItsHalfGetsItsAnswer(t *testing.T) {
	r := newRig(t, newZone(t, dns.RcodeSuccess, "ok.test. TXT hello"), "allowed: [ok.test]")
	conn, err := dns.Dial("tcp", r.addr)
	testenv.Must(t, err)
	defer conn.Close()
	testenv.Must(t, conn.WriteMsg(new(dns.Msg).SetQuestion("ok.test.", dns.TypeTXT)))
	testenv.Must(t, conn.Conn.(*net.TCPConn).CloseWrite())
	if reply, err := conn.ReadMsg(); err != nil || len(reply.Answer) != 1 {
		t.Error(reply, err)
	}
}

func TestUnknownEDNSVersionIsNamedAsSuch(t *testing.T) {
	query := new(dns.Msg).SetQuestion("ok.test.", dns.TypeA).SetEdns0(4096, false)
	query.IsEdns0().SetVersion(1)
	if reply := newRig(t, newZone(t, dns.RcodeSuccess), "allowed: [ok.test]").send("udp", query); reply.Rcode != dns.RcodeBadVers {
		t.Error(reply)
	}
}

func TestMalformedAndOversizedQueriesAreRefused(t *testing.T) {
	r := newRig(t, newZone(t, dns.RcodeSuccess), "allowed: [ok.test]")
	two := new(dns.Msg).SetQuestion("ok.test.", dns.TypeA)
	two.Question = append(two.Question, dns.Question{Name: "secret.test.", Qtype: dns.TypeA, Qclass: dns.ClassINET})
	large := new(dns.Msg).SetQuestion("ok.test.", dns.TypeA).SetEdns0(4096, false)
	large.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_PADDING{Padding: make([]byte, maxQuery)}}
	options := new(dns.Msg).SetQuestion("ok.test.", dns.TypeA).SetEdns0(4096, false).SetEdns0(4096, false)
	for name, query := range map[string]*dns.Msg{"two OPT records": options, "no question": {}, "two questions": two, "oversized": large} {
		if reply := r.send("udp", query); reply.Rcode != dns.RcodeFormatError {
			t.Errorf("%s: %v", name, reply)
		}
	}
	if reply, _, err := (&dns.Client{Net: "tcp", Timeout: time.Minute}).Exchange(large, r.addr); err == nil {
		t.Errorf("oversized over TCP: %v", reply)
	}
}

func TestRepliesFollowTheRFCs(t *testing.T) {
	r := newRig(t, newZone(t, dns.RcodeSuccess), "allowed: [ok.test]")
	if reply := r.send("udp", new(dns.Msg).SetQuestion("ok.test.", dns.TypeA).SetEdns0(4096, true)); !reply.IsEdns0().Do() {
		t.Errorf("the DO bit was not copied: %v", reply)
	}
	if reply := r.send("udp", &dns.Msg{MsgHdr: dns.MsgHdr{Opcode: 15}}); reply.Rcode != dns.RcodeNotImplemented || reply.Opcode != 15 {
		t.Errorf("an unknown opcode: %v", reply)
	}
	if reply := r.send("udp", new(dns.Msg).SetEdns0(4096, false)); reply.Rcode != dns.RcodeFormatError || reply.IsEdns0() == nil {
		t.Errorf("without OPT, this FORMERR would mean that EDNS is unknown: %v", reply)
	}
	r.serve(t.Context(), make([]byte, headerSize-1), asker{send: func([]byte) { t.Error("less than a header got a reply") }})
}

func TestUpstreamMustAnswerTheQuestionButNeedNotKnowEDNS(t *testing.T) {
	conn, _ := listenBoth(t)
	go func() {
		_ = dns.ActivateAndServe(nil, conn, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			reply := new(dns.Msg).SetReply(query)
			if query.IsEdns0() != nil {
				reply.Rcode = dns.RcodeFormatError
			}
			reply.Question[0].Name = "OK.test."
			_ = w.WriteMsg(reply)
		}))
	}()
	g := newRig(t, &zone{addr: conn.LocalAddr().(*net.UDPAddr).AddrPort()}, "mode: open")
	if addrs, err := g.ResolveAll(t.Context(), "ok.test"); addrs != nil || err != nil {
		t.Error(addrs, err)
	}
	if _, err := g.ResolveAll(t.Context(), "other.test"); err == nil || !strings.Contains(err.Error(), "another question") {
		t.Error(err)
	}
}

func TestFloodOfNamesIsRefusedAndSparesNamesInUse(t *testing.T) {
	var names names
	now := time.Now()
	kept, _, _ := names.assign("kept.test", now)
	accepted := 1
	for i := range 2 * maxNames {
		if _, _, ok := names.assign(fmt.Sprint("a", i, ".test"), now); ok {
			accepted++
		}
	}
	if accepted != maxNames {
		t.Errorf("%d names were accepted", accepted)
	}
	for i := range lastNumber + 100 { // round the whole range
		now = now.Add(time.Minute)
		names.assign("kept.test", now)
		if addr, _, ok := names.assign(fmt.Sprint("b", i, ".test"), now); !ok || addr == kept {
			t.Fatalf("name %d: %v, %v", i, addr, ok)
		}
	}
	if name, _ := names.name(kept); name != "kept.test" || len(names.byName) != maxNames || len(names.byNumber) != maxNames {
		t.Errorf("%q, with %d names", name, len(names.byName))
	}
}

func TestResolverPrefersHostsThenFailsOverThenCaches(t *testing.T) {
	broken := newZone(t, dns.RcodeServerFailure)
	good := newZone(t, dns.RcodeSuccess, "a.test. A 127.0.0.2", "a.test. AAAA ::1", "fixed.test. A 127.0.0.9")
	r := newResolver(policy.DNS{
		Servers: []netip.AddrPort{broken.addr, good.addr},
		Hosts:   map[string]netip.Addr{"fixed.test": netip.MustParseAddr("127.0.0.3")},
	})
	for range 3 {
		for name, want := range map[string]string{"a.test": "[127.0.0.2 ::1]", "fixed.test": "[127.0.0.3]"} {
			if addrs, err := r.resolve(t.Context(), wanted{name: name}); err != nil || fmt.Sprint(addrs) != want {
				t.Fatalf("%s: %v, %v", name, addrs, err)
			}
		}
	}
	if n := len(good.asked()); n >= 6 {
		t.Errorf("%d queries: nothing was cached", n)
	}
	if _, err := r.resolve(t.Context(), wanted{name: "absent.test"}); err == nil || !strings.Contains(err.Error(), "no such host") {
		t.Error(err)
	}
}

func FuzzQuery(f *testing.F) {
	upstream := newZone(f, dns.RcodeSuccess)
	r := newRig(f, upstream, "allowed: [ok.test]")
	for _, name := range []string{"ok.test.", `a\.ok.test.`, "localhost."} {
		packet, _ := new(dns.Msg).SetQuestion(name, dns.TypeTXT).Pack()
		f.Add(packet)
	}
	f.Fuzz(func(t *testing.T, packet []byte) {
		r.serve(t.Context(), packet, asker{network: "udp", send: func([]byte) {}})
		for _, query := range upstream.asked() {
			if query.Question[0].Name != "ok.test." {
				t.Fatalf("upstream was asked %v", query)
			}
		}
	})
}
