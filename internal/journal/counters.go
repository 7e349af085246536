package journal

import (
	"fmt"
	"os"
	"runtime/debug"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/state"
)

// counters is a file that every session on the workspace maps, so that a
// sequence number costs no system call. All of it can be derived again.
type counters struct {
	version int64
	seq     atomic.Int64
	usage   atomic.Int64 // bytes; only ever an overestimate, corrected before it is acted on
	purges  atomic.Int64 // a change tells running sessions that their logs are gone
	boot    [40]byte
}

func (s store) openCounters() (*counters, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, err
	}
	var boot [40]byte
	copy(boot[:], id)
	f, err := os.OpenFile(s.path("counters"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if err := state.Flock(f, unix.LOCK_EX); err != nil {
		return nil, err
	}
	// The mapping would keep the lock alive after the close.
	defer func() { _ = state.Flock(f, unix.LOCK_UN) }()

	var c counters
	stored := unsafe.Slice((*byte)(unsafe.Pointer(&c)), unsafe.Sizeof(c))
	n, _ := f.ReadAt(stored, 0)
	// After a power cut the file may be older than the logs.
	if lost := n < len(stored); lost || c.version != 1 || c.boot != boot {
		c.version, c.boot = 1, boot
		c.seq.Store(max(c.seq.Load(), s.lastSeq()))
		if lost {
			c.usage.Store(s.measure())
		}
		if _, err := f.WriteAt(stored, 0); err != nil {
			return nil, err
		}
	}
	return mapped[counters](f)
}

// mapped returns the start of f as a T that is shared with every other process that maps it.
func mapped[T any](f *os.File) (*T, error) {
	p, err := unix.MmapPtr(int(f.Fd()), 0, nil, unsafe.Sizeof(*new(T)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %s: %w", f.Name(), err)
	}
	return (*T)(p), nil
}

func unmap[T any](p *T) error {
	if p == nil {
		return nil
	}
	return unix.MunmapPtr(unsafe.Pointer(p), unsafe.Sizeof(*p))
}

// add adds to a mapped number. On a full copy-on-write filesystem, storing to a mapped page raises SIGBUS.
func add(counter *atomic.Int64, delta int64) (n int64, err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			err = unix.ENOSPC
		}
	}()
	return counter.Add(delta), nil
}
