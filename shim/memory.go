package shim

import (
	"bytes"
	"encoding/binary"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// chunk divides every page size, so a read never runs into an unmapped page.
	chunk = 1024
	// maxArguments is the most that the kernel takes, whatever the stack limit.
	maxArguments = 6 << 20
)

// memory reads another process a chunk at a time. The strings of an argv mostly lie together, so a few
// remembered chunks save most of the system calls.
type memory struct {
	fetch  func(address uint64, into []byte) error
	budget int
	oldest int
	starts [8]uint64 // plus one, so that zero means empty
	chunks [8][chunk]byte
}

var memories = sync.Pool{New: func() any { return new(memory) }}

// readExec returns the path and the arguments of an exec that a thread is waiting in.
func readExec(thread int, path, argv uint64, pointer int) (string, []string, error) {
	m := memories.Get().(*memory)
	defer memories.Put(m)
	m.starts = [len(m.starts)]uint64{}
	m.fetch = func(address uint64, into []byte) error {
		local := unix.Iovec{Base: &into[0], Len: chunk}
		_, err := unix.ProcessVMReadv(thread, []unix.Iovec{local}, []unix.RemoteIovec{{Base: uintptr(address), Len: chunk}}, 0)
		return err
	}
	return m.exec(path, argv, pointer)
}

func (m *memory) exec(pathAt, argvAt uint64, pointer int) (path string, argv []string, err error) {
	if pointer == 4 { // a 64-bit program can make a 32-bit call with anything in the upper halves
		pathAt, argvAt = uint64(uint32(pathAt)), uint64(uint32(argvAt))
	}
	m.budget = maxArguments
	if path, err = m.string(pathAt); err != nil {
		return "", nil, err
	}
	for at := argvAt; argvAt != 0; at += uint64(pointer) {
		var word [8]byte
		for n := 0; n < pointer; {
			b, err := m.from(at + uint64(n))
			if err != nil {
				return "", nil, err
			}
			n += copy(word[n:pointer], b)
		}
		address := binary.LittleEndian.Uint64(word[:])
		if address == 0 {
			break
		}
		m.budget -= pointer
		arg, err := m.string(address)
		if err != nil {
			return "", nil, err
		}
		argv = append(argv, arg)
	}
	if len(argv) == 0 {
		argv = []string{""} // as the kernel does
	}
	return path, argv, nil
}

// from returns the bytes from an address to the end of its chunk.
func (m *memory) from(address uint64) ([]byte, error) {
	start := address &^ (chunk - 1)
	slot := slices.Index(m.starts[:], start+1)
	if slot < 0 {
		slot, m.oldest = m.oldest, (m.oldest+1)%len(m.starts)
		m.starts[slot] = 0
		if err := m.fetch(start, m.chunks[slot][:]); err != nil {
			return nil, err
		}
		m.starts[slot] = start + 1
	}
	return m.chunks[slot][address-start:], nil
}

func (m *memory) string(address uint64) (string, error) {
	var s []byte
	for {
		b, err := m.from(address + uint64(len(s)))
		if err != nil {
			return "", err
		}
		b, _, ended := bytes.Cut(b, []byte{0})
		if m.budget -= len(b); m.budget < 0 {
			return "", unix.E2BIG
		}
		if ended {
			return string(s) + string(b), nil
		}
		s = append(s, b...)
	}
}
