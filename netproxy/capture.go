package netproxy

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/dnsguard"
)

const loopbackIndex = 1 // in every network namespace

// capture serves programs that ignore proxy variables. It routes everything to lo, where nftables redirects
// TCP to one listener and rejects the rest. It only adds a way to reach the proxy: the sandbox is confined by
// having no other interface, so no guarantee rests on these rules.
func (p *Proxy) capture(inside opener) (ipv6 bool, err error) {
	// The rules come first. With routes but no rules, a connection would wait for its timeout.
	if err := p.installRules(inside); err != nil {
		return false, fmt.Errorf("add the rules: %w", err)
	}
	routing, err := openNetlink(inside, unix.NETLINK_ROUTE)
	if err != nil {
		return false, err
	}
	defer routing.Close()
	start := func(self netip.Addr, listener netip.AddrPort) error {
		if _, err := p.listen(inside, listener, (*client).serveCaptured); err != nil {
			return err
		}
		return tellKernel(routing, routeToSelf(self))
	}
	self4, self6 := dnsguard.Self()
	if err := start(self4, loopback(capturePort)); err != nil {
		return false, fmt.Errorf("route to the proxy: %w", err)
	}
	return start(self6, loopback6(capturePort)) == nil, nil
}

func (p *Proxy) installRules(inside opener) error {
	socket, err := openNetlink(inside, unix.NETLINK_NETFILTER)
	if err != nil {
		return err
	}
	// Some kernels make this close wait until the rules' transaction has been freed, which takes an RCU grace period.
	defer p.serving.Go(func() { _ = socket.Close() })

	// The library cannot be given a socket, and a Go program cannot enter another user's network namespace.
	// Its dial hook hands over the finished batch.
	conn, err := nftables.New(nftables.WithTestDial(func(batch []netlink.Message) ([]netlink.Message, error) {
		if len(batch) == 0 {
			return nil, io.EOF
		}
		return nil, tellKernel(socket, batch)
	}))
	if err != nil {
		return err
	}
	table := conn.AddTable(&nftables.Table{Name: "belay", Family: nftables.TableFamilyINet})
	addChain := func(typ nftables.ChainType, priority *nftables.ChainPriority, rest ...expr.Any) {
		chain := conn.AddChain(&nftables.Chain{
			Name: string(typ), Table: table, Type: typ, Hooknum: nftables.ChainHookOutput, Priority: priority,
		})
		self4, self6 := dnsguard.Self()
		for _, local := range [][]byte{{127}, self4.AsSlice(), netip.IPv6Loopback().AsSlice(), self6.AsSlice()} {
			conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: acceptTo(local)})
		}
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: rest})
	}
	addChain(nftables.ChainTypeNAT, nftables.ChainPriorityNATDest,
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
		&expr.Cmp{Register: 1, Data: []byte{unix.IPPROTO_TCP}},
		&expr.Immediate{Register: 1, Data: binary.BigEndian.AppendUint16(nil, capturePort)},
		&expr.Redir{RegisterProtoMin: 1})
	// A drop on the way out fails the sender's system call at once, and needs no further kernel module.
	addChain(nftables.ChainTypeFilter, nftables.ChainPriorityFilter, &expr.Verdict{Kind: expr.VerdictDrop})
	return conn.Flush()
}

// acceptTo is the rule that accepts packets whose destination begins with prefix.
func acceptTo(prefix []byte) []expr.Any {
	family, offset := byte(unix.NFPROTO_IPV4), uint32(16)
	if len(prefix) > 4 {
		family, offset = unix.NFPROTO_IPV6, 24
	}
	return []expr.Any{
		&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1},
		&expr.Cmp{Register: 1, Data: []byte{family}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: uint32(len(prefix))},
		&expr.Cmp{Register: 1, Data: prefix},
		&expr.Verdict{Kind: expr.VerdictAccept},
	}
}

// routeToSelf gives lo the address self and the default route.
func routeToSelf(self netip.Addr) []netlink.Message {
	family, kind, scope := byte(unix.AF_INET), byte(unix.RTN_UNICAST), byte(unix.RT_SCOPE_LINK)
	if self.Is6() {
		// IPv6 turns any other kind of route through lo into "unreachable".
		family, kind, scope = unix.AF_INET6, unix.RTN_LOCAL, unix.RT_SCOPE_HOST
	}
	index := binary.NativeEndian.AppendUint32(nil, loopbackIndex)
	message := func(typ netlink.HeaderType, head []byte, attribute uint16, value []byte) netlink.Message {
		attributes, _ := netlink.MarshalAttributes([]netlink.Attribute{{Type: attribute, Data: value}})
		data := append(head, attributes...)
		return netlink.Message{Data: data, Header: netlink.Header{
			Length: uint32(unix.NLMSG_HDRLEN + len(data)), Type: typ, Flags: netlink.Request | netlink.Create,
		}}
	}
	ifaddrmsg := append([]byte{family, byte(self.BitLen()), unix.IFA_F_NODAD, unix.RT_SCOPE_UNIVERSE}, index...)
	rtmsg := []byte{family, 0, 0, 0, unix.RT_TABLE_MAIN, unix.RTPROT_STATIC, scope, kind, 0, 0, 0, 0}
	return []netlink.Message{
		message(unix.RTM_NEWADDR, ifaddrmsg, unix.IFA_LOCAL, self.AsSlice()),
		message(unix.RTM_NEWROUTE, rtmsg, unix.RTA_OIF, index),
	}
}

func openNetlink(socket opener, protocol int) (*os.File, error) {
	fd, err := socket(netlinkKind(protocol))
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "netlink"), nil
}

// tellKernel sends messages and returns the first error. The kernel has answered by the time sendto returns.
func tellKernel(socket *os.File, messages []netlink.Message) error {
	var packet []byte
	for _, m := range messages {
		m.Header.Flags &^= netlink.Acknowledge | netlink.Echo // errors are sent regardless
		b, err := m.MarshalBinary()
		if err != nil {
			return err
		}
		packet = append(packet, b...)
	}
	// Without a destination, the kernel would also check whoever made the socket, which may have had no privileges left.
	if err := unix.Sendto(int(socket.Fd()), packet, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return os.NewSyscallError("sendto", err)
	}
	// With no acknowledgement asked for, a message can only be an error, whose code follows its header.
	var reply [unix.NLMSG_HDRLEN + 4]byte
	if _, _, err := unix.Recvfrom(int(socket.Fd()), reply[:], unix.MSG_DONTWAIT); errors.Is(err, unix.EAGAIN) {
		return nil
	} else if err != nil {
		return os.NewSyscallError("recvfrom", err)
	}
	return fmt.Errorf("the kernel answered: %w", unix.Errno(-int32(binary.NativeEndian.Uint32(reply[unix.NLMSG_HDRLEN:]))))
}
