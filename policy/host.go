package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unicode/utf8"

	"golang.org/x/net/idna"
)

// A Host is a name or an address, in its one normal form.
type Host struct {
	Name string // lower-case ASCII, with no final dot
	Addr netip.Addr
}

// IsAddr reports whether h is an address and not a name.
func (h Host) IsAddr() bool { return h.Addr.IsValid() }

func (h Host) String() string {
	if h.IsAddr() {
		return h.Addr.String()
	}
	return h.Name
}

// ParseHost normalises a host. Whatever a resolver would take for an address, such as 0x7f.1, is one.
func ParseHost(text string) (Host, error) {
	const maxName, maxLabel = 253, 63
	invalid := func() (Host, error) { return Host{}, fmt.Errorf("%.300q is not a host name or an address", text) }
	name := text
	if len(name) > 4*maxName {
		return invalid()
	}
	if strings.Contains(name, ":") {
		if strings.HasPrefix(name, "[") && strings.HasSuffix(name, "]") {
			name = name[1 : len(name)-1]
		}
		addr, err := netip.ParseAddr(name)
		if err != nil || addr.Zone() != "" {
			return invalid()
		}
		return Host{Addr: addr.Unmap()}, nil
	}
	if strings.ContainsFunc(name, func(r rune) bool { return r >= utf8.RuneSelf }) {
		var err error
		name, err = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.StrictDomainName(false), idna.CheckHyphens(false)).ToASCII(name)
		if err != nil || !utf8.ValidString(text) {
			return invalid()
		}
	}
	name = strings.ToLower(strings.TrimSuffix(name, "."))
	labels := strings.Split(name, ".")
	if len(name) > maxName || slices.ContainsFunc(labels, func(label string) bool {
		return label == "" || len(label) > maxLabel || strings.Trim(label, "abcdefghijklmnopqrstuvwxyz0123456789-_") != ""
	}) {
		return invalid()
	}
	if digits, base := splitNumber(labels[len(labels)-1]); strings.Trim(digits, "0123456789abcdef"[:max(base, 10)]) != "" {
		return Host{Name: name}, nil
	}
	if addr, ok := parseIPv4(labels); ok {
		return Host{Addr: addr}, nil
	}
	return invalid()
}

func splitNumber(label string) (digits string, base int) {
	if rest, ok := strings.CutPrefix(label, "0x"); ok {
		return "0" + rest, 16
	} else if label[0] == '0' {
		return label, 8
	}
	return label, 10
}

// parseIPv4 reads what inet_aton does: up to four numbers, of which the last fills the bytes that are left.
func parseIPv4(labels []string) (netip.Addr, bool) {
	if len(labels) > 4 {
		return netip.Addr{}, false
	}
	var sum uint64
	for i, label := range labels {
		size := 8
		if i == len(labels)-1 {
			size = 32 - 8*i
		}
		digits, base := splitNumber(label)
		n, err := strconv.ParseUint(digits, base, size)
		if err != nil {
			return netip.Addr{}, false
		}
		sum = sum<<size | n
	}
	return netip.AddrFrom4([4]byte{byte(sum >> 24), byte(sum >> 16), byte(sum >> 8), byte(sum)}), true
}

// An addressClass says what it takes to reach an address.
type addressClass uint8

const (
	publicAddress   addressClass = iota
	privateAddress               // private: true, or a range that covers it
	metadataAddress              // a range of that one address
	noAddress                    // nothing: it names no one host
)

type addressRange struct {
	netip.Prefix
	class addressClass
}

// specialRanges lists the stricter classes first.
var specialRanges = sync.OnceValue(func() (ranges []addressRange) {
	for i, list := range []string{
		"0.0.0.0/8 224.0.0.0/4 255.255.255.255/32 ::/128 ff00::/8",
		// Link-local, and the metadata services of Alibaba, Azure, Oracle, AWS and Google that lie elsewhere.
		"169.254.0.0/16 fe80::/10 100.100.100.200/32 168.63.129.16/32 192.0.0.192/32 fd00:ec2::/32 fd20:ce::254/128",
		`10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16
		198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 240.0.0.0/4 ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 3fff::/20`,
	} {
		for text := range strings.FieldsSeq(list) {
			ranges = append(ranges, addressRange{netip.MustParsePrefix(text), noAddress - addressClass(i)})
		}
	}
	return ranges
})

func classOf(addr netip.Addr) addressClass {
	if !addr.IsValid() {
		return noAddress
	}
	addr = carried(addr)
	for _, r := range specialRanges() {
		if r.Contains(addr) {
			return r.class
		}
	}
	return publicAddress
}

// carried returns the IPv4 address to which a NAT64 or 6to4 address leads, and any other address as it is.
func carried(addr netip.Addr) netip.Addr {
	switch b := addr.As16(); {
	case [12]byte(b[:12]) == [12]byte{0, 0x64, 0xff, 0x9b}:
		return netip.AddrFrom4([4]byte(b[12:]))
	case b[0] == 0x20 && b[1] == 0x02:
		return netip.AddrFrom4([4]byte(b[2:6]))
	}
	return addr
}
