package policy

import (
	"net/netip"
	"net/url"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// Nothing here opens a socket: the addresses are only judged.

func hostOf(t *testing.T, text string) Host {
	t.Helper()
	h, err := ParseHost(text)
	testenv.Must(t, err)
	return h
}

func TestHostsHaveOneForm(t *testing.T) {
	for want, spellings := range map[string]string{
		"example.test":       "Example.TEST. ｅxample。test",
		"xn--bcher-kva.test": "BÜCHER.test XN--BCHER-KVA.test",
		"_db._tcp.1.test":    "_DB._tcp.1.test",
		"0xg":                "0xG",
		"127.0.0.1":          "127.0.0.1. 127.1 127.0.1 2130706433 0x7f000001 0X7F.1 0177.0.0.01 ::ffff:127.0.0.1 [::ffff:7f00:1] １２７.0.0.1",
		"2001:db8::1":        "[2001:DB8:0::1]",
	} {
		_, err := netip.ParseAddr(want)
		for text := range strings.FieldsSeq(spellings) {
			if h := hostOf(t, text); h.String() != want || h.IsAddr() != (err == nil) {
				t.Errorf("%s: got %#v, want %s", text, h, want)
			}
		}
	}
	for _, text := range []string{
		"", ".", "a..b", "a.b..", "a b", "a/b", `a\.b`, "a@b", "a:80", "*.a", "a\x00.b", "a\xff", "a／b", "fe80::1%eth0", "[a]",
		"1.2.3.4.5", "256.1.1.1", "1.2.3.08", "a.1", "4294967296", "1_0.1", strings.Repeat("a", 64), strings.Repeat("a.", 127) + "a",
	} {
		if h, err := ParseHost(text); err == nil {
			t.Errorf("%q was read as %s", text, h)
		}
	}
}

func FuzzParseHost(f *testing.F) {
	for _, text := range []string{"Bücher.test.", "0x7f.1", "[::ffff:1.2.3.4]"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		h, err := ParseHost(text)
		if err != nil {
			return
		}
		if again, err := ParseHost(h.String()); err != nil || again != h || h.IsAddr() == (h.Name != "") {
			t.Errorf("%#v became %#v, %v", h, again, err)
		}
	})
}

// wantNetwork judges "host" as a lookup, "host:port" as a connection, "host:port address" as a resolved address,
// and "host:port METHOD /path" as a request.
func wantNetwork(t *testing.T, yaml string, want map[string]Effect) {
	t.Helper()
	p := policyOf(t, yaml)
	for text, effect := range want {
		words := strings.Split(text, " ")
		u := url.URL{Host: words[0]}
		h := hostOf(t, u.Hostname())
		d := p.Lookup(h)
		if u.Port() != "" {
			switch port := netip.MustParseAddrPort("0.0.0.0:" + u.Port()).Port(); len(words) {
			case 1:
				d = p.Connect(h, port)
			case 2:
				d = p.Address(h, port, netip.MustParseAddr(words[1]))
			default:
				d = p.Request(h, port, words[1], words[2])
			}
		}
		if d.Effect != effect || d.Rule == "" || effect != Allow && d.Reason == "" {
			t.Errorf("%s: got %+v, want %s", text, d, effect)
		}
	}
}

func TestAllowedAndBlockedHosts(t *testing.T) {
	const lists = `allowed: [a.test, "*.b.test", {domain: c.test, ports: [22]}, no.b.test, {cidr: 8.8.0.0/16}],
		blocked: [no.b.test, {domain: web.b.test, ports: [80]}, {cidr: 8.8.4.0/24}, {cidr: 0.0.0.0/0}]}`
	for mode, unlisted := range map[string]Effect{"allowlist": Deny, "ask": Ask, "open": Allow} {
		wantNetwork(t, "network: {mode: "+mode+", "+lists, map[string]Effect{
			"a.test:80": Allow, "A.test.:443": Allow, "x.y.b.test:443": Allow, "c.test:22": Allow, "8.8.8.8:53": Allow, "web.b.test:443": Allow,
			"a.test:22": unlisted, "x.a.test:443": unlisted, "b.test:443": unlisted, "xb.test:443": unlisted, "c.test:443": unlisted, "9.9.9.9:80": unlisted,
			"no.b.test:443": Deny, "no.b.test:22": Deny, "web.b.test:80": Deny, "8.8.4.4:53": Deny, "[64:ff9b::8.8.4.4]:53": Deny, "10.0.0.1:80": Deny,
			"c.test": Allow, "web.b.test": Allow, "no.b.test": Deny, "d.test": unlisted,
			"a.test:443 9.9.9.9": Allow, "a.test:443 8.8.4.4": Deny, "a.test:443 ::ffff:8.8.4.4": Deny,
		})
	}
	wantNetwork(t, "network: {mode: none, "+lists, map[string]Effect{"a.test:443": Deny, "a.test": Deny, "8.8.8.8:53": Deny})
	wantNetwork(t, "", map[string]Effect{"a.test:443": Deny, "a.test": Deny})
	if d := policyOf(t, "").Connect(Host{Name: "a.test"}, 22); d.Hint != "belay allow a.test:22" {
		t.Errorf("got %+v", d)
	}
}

func TestAddressesThatAreNotPublicMustBeNamed(t *testing.T) {
	private := strings.Fields("127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 100.64.0.1 198.18.0.1 ::1 fd12::1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: ::10.0.0.1")
	never := strings.Fields("169.254.169.254 fe80::1 100.100.100.200 168.63.129.16 fd00:ec2::254 64:ff9b::169.254.169.254 0.0.0.0 :: 224.0.0.1")
	for yaml, reachesPrivate := range map[string]Effect{
		"mode: open":        Deny,
		"allowed: [a.test]": Deny,
		`allowed: [a.test, {domain: "*.test", private: true}]`: Deny,
		"allowed: [{domain: a.test, private: true}]":           Allow,
		`allowed: [a.test, {cidr: 0.0.0.0/0}, {cidr: "::/0"}]`: Allow,
	} {
		want := map[string]Effect{"a.test:443 8.8.8.8": Allow, "a.test:443 2606:4700::1": Allow, "a.test:443 64:ff9b::8.8.8.8": Allow}
		for _, addr := range private {
			want["a.test:443 "+addr] = reachesPrivate
		}
		for _, addr := range never {
			want["a.test:443 "+addr], want[netip.AddrPortFrom(netip.MustParseAddr(addr), 80).String()] = Deny, Deny
		}
		wantNetwork(t, "network: {"+yaml+"}", want)
	}
	wantNetwork(t, "network: {allowed: [{cidr: 169.254.0.0/16}, {cidr: 169.254.169.254/32, ports: [80]}]}", map[string]Effect{
		"169.254.169.254:80": Allow, "169.254.169.254:81": Deny, "169.254.1.1:80": Deny,
	})
}

func TestRequestsFollowTheMostSpecificEntry(t *testing.T) {
	const yaml = `network:
  allowed:
    - {domain: "*.test", methods: [GET]}
    - "*.free.test"
    - api.test
    - {domain: api.test, methods: [GET], paths: ["/repos/acme/**", "/@*"]}
    - {domain: api.test, methods: [POST], paths: [/login]}
  blocked: [{domain: a.free.test, methods: [PUT], paths: ["/admin/**"]}]`
	wantNetwork(t, yaml, map[string]Effect{
		"x.test:443 GET /a": Allow, "x.test:443 POST /a": Deny, "x.test:443 get /a": Deny, "x.test:443  ": Deny,
		"x.free.test:443 POST /a": Allow, "x.free.test:443  ": Allow, "other:443 GET /": Deny,

		"api.test:443 GET /repos/acme": Allow, "api.test:443 GET //repos/%61cme/a/b": Allow, "api.test:443 GET /@scope%2fname": Allow,
		"api.test:443 POST /login": Allow, "api.test:443 POST /login/x": Deny, "api.test:443 POST /repos/acme/a": Deny,
		"api.test:443 GET /repos/acme2": Deny, "api.test:443 GET /x/repos/acme": Deny, "api.test:443 GET /repos%2facme/a": Deny,
		"api.test:443 GET /repos/acme/%2e%2e/x": Deny, "api.test:443 GET /repos/acme/..%2fx": Deny,
		"api.test:443 GET /repos/acme/..%5cx": Deny, "api.test:443 GET /repos/acme/..;/x": Deny,

		"a.free.test:443": Allow, "a.free.test:443 GET /admin": Allow, "a.free.test:443 PUT /x": Allow,
		"a.free.test:443 put /admin/x": Deny, "a.free.test:443 PUT /admin%2fx": Deny, "a.free.test:443  ": Deny,
	})
	p := policyOf(t, yaml+"\nllm: {hosts: [\"*.llm\"]}\ncredentials: [{env: A, hosts: [any.key, \"one.key:8443\"]}]")
	for name, want := range map[string]bool{
		"x.test": true, "a.free.test": true, "x.free.test": false, "a.llm": true, "llm": false, "any.key": true, "x.any.key": false, "one.key": false,
	} {
		if p.Inspects(Host{Name: name}, 443) != want {
			t.Errorf("%s: inspection should be %v", name, want)
		}
	}
	if !p.Credentials[0].Covers(Host{Name: "one.key"}, 8443) {
		t.Error("the credential does not cover its port")
	}
}

func TestCleanPath(t *testing.T) {
	for path, want := range map[string]string{
		"": "/", "/a//b/./c/": "/a/b/c/", "/a/%2E%2e/../b": "/b", "/a/b/..": "/a/", "/%41%2f%20": "/A%2F%20", "/%": "/%25", "/%2": "/%252",
	} {
		if got := CleanPath(path); got != want {
			t.Errorf("%q: got %q, want %q", path, got, want)
		}
	}
}

func FuzzCleanPath(f *testing.F) {
	f.Add("/a/%2e%2E//b%2f%%32%65")
	f.Fuzz(func(t *testing.T, path string) {
		clean := CleanPath(path)
		if _, err := url.PathUnescape(clean); err != nil || CleanPath(clean) != clean || strings.Contains(clean+"/", "/../") {
			t.Errorf("%q is not clean (%v)", clean, err)
		}
	})
}
