package dnsguard

import (
	"container/list"
	"net/netip"
	"sync"
	"time"
)

const (
	maxNames = 16384
	// A name's addresses are its number within 198.18.0.0/15, which is reserved for benchmarks, and within
	// fd62:656c:6179::/111. Number 1 is the sandbox itself.
	firstNumber = 2
	lastNumber  = 1<<17 - 2
)

// Self returns the sandbox's own addresses, which lie in the same ranges as those that stand for names.
func Self() (v4, v6 netip.Addr) { return addresses(1) }

func addresses(number uint32) (v4, v6 netip.Addr) {
	a, b, c := byte(number>>16&1), byte(number>>8), byte(number)
	return netip.AddrFrom4([4]byte{198, 18 + a, b, c}),
		netip.AddrFrom16([16]byte{0xfd, 'b', 'e', 'l', 'a', 'y', 13: a, 14: b, 15: c})
}

// names remembers which made-up address stands for which name. The zero value is ready to use.
type names struct {
	mu       sync.Mutex
	byName   map[string]*list.Element
	byNumber map[uint32]*list.Element
	byUse    list.List // of *entry, the most recently used first
	latest   uint32
}

type entry struct {
	name   string
	number uint32
	used   time.Time
}

// assign returns name's addresses. It fails rather than forget an answer that a client may still hold.
func (n *names) assign(name string, now time.Time) (v4, v6 netip.Addr, ok bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	element := n.byName[name]
	if element == nil {
		if !n.makeRoom(now) {
			return v4, v6, false
		}
		element = n.byUse.PushFront(&entry{name: name, number: n.freeNumber()})
		n.byName[name], n.byNumber[n.latest] = element, element
	}
	v4, v6 = addresses(n.touch(element, now).number)
	return v4, v6, true
}

func (n *names) makeRoom(now time.Time) bool {
	if n.byName == nil {
		n.byName, n.byNumber = map[string]*list.Element{}, map[uint32]*list.Element{}
	}
	if len(n.byName) < maxNames {
		return true
	}
	oldest := n.byUse.Back().Value.(*entry)
	if now.Sub(oldest.used) < answerTTL*time.Second {
		return false
	}
	n.byUse.Remove(n.byUse.Back())
	delete(n.byName, oldest.name)
	delete(n.byNumber, oldest.number)
	return true
}

// freeNumber goes round the whole range, so that a forgotten address is not soon given to another name.
func (n *names) freeNumber() uint32 {
	for {
		if n.latest++; n.latest < firstNumber || n.latest > lastNumber {
			n.latest = firstNumber
		}
		if n.byNumber[n.latest] == nil {
			return n.latest
		}
	}
}

func (n *names) touch(element *list.Element, now time.Time) *entry {
	n.byUse.MoveToFront(element)
	e := element.Value.(*entry)
	e.used = now
	return e
}

func (n *names) name(addr netip.Addr) (string, bool) {
	b := addr.As16()
	number := uint32(b[13]&1)<<16 | uint32(b[14])<<8 | uint32(b[15])
	if v4, v6 := addresses(number); addr.Unmap() != v4 && addr != v6 {
		return "", false
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if element := n.byNumber[number]; element != nil {
		return n.touch(element, time.Now()).name, true
	}
	return "", false
}
