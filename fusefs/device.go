package fusefs

import (
	"errors"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// A device carries requests from /dev/fuse to the file system, and replies and notifications back.
//
// go-fuse's own loop keeps several threads waiting, and the kernel wakes them in turn: each request pays for a
// wake-up and runs with cold caches, which doubles the cost of a small one. Here one worker takes all that it
// can, and others join only while it is held up or requests are queueing.
type device struct {
	fd      int
	file    *os.File
	conn    syscall.RawConn // keeps fd open while it is in use
	fs      *fileSystem
	workers sync.Map // of *worker

	active, waiting atomic.Int32 // workers that are not resting; of those, the one waiting for a request
	taken           atomic.Uint64
	watching        atomic.Bool
	summons         chan struct{}
	crew            int32 // how many may be active merely because requests are queueing
}

const (
	maxTransfer  = 1 << 20
	transferSize = maxTransfer + 4096 // holds the largest request or reply

	// A program that has just had a reply usually asks again sooner than a thread can sleep and be woken.
	spinTime   = 40 * time.Microsecond
	maxBackoff = 128 // requests to go without spinning, when it has not been paying

	// A goroutine that runs for 10 ms is preempted, after which Go's monitor thread wakes every 20 µs for a while.
	// Yielding wakes another thread too, so it is done no more often than that calls for.
	yieldTime = 6 * time.Millisecond

	stallTime = time.Millisecond
	restTime  = time.Second
)

func newDevice(fd int, fs *fileSystem) *device {
	d := &device{
		fd: fd, file: os.NewFile(uintptr(fd), "/dev/fuse"), fs: fs,
		summons: make(chan struct{}), crew: int32(min(runtime.GOMAXPROCS(0)/2, 8)),
	}
	d.conn, _ = d.file.SyscallConn() // fails only for a nil file
	// Only after NewFile, which would otherwise have Go's poller woken by every request. A failure only costs time.
	_ = unix.SetNonblock(fd, true)
	return d
}

// summon adds an active worker.
func (d *device) summon() error {
	d.active.Add(1)
	select {
	case d.summons <- struct{}{}:
		return nil
	default:
	}
	// Outside Go's heap, only the pages in use cost memory, however many requests are held up.
	buf, err := unix.Mmap(-1, 0, 2*transferSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		d.active.Add(-1)
		return err
	}
	go func() {
		w := &worker{request: buf[:transferSize], reply: buf[transferSize:]}
		d.workers.Store(w, nil)
		for more := true; more; more = d.rest() {
			var gone error
			_ = d.conn.Control(func(uintptr) { gone = d.work(w) }) // fails once another worker has found it gone
			if d.active.Add(-1); gone != nil {
				d.file.Close()
			}
		}
		d.workers.Delete(w)
		_ = unix.Munmap(buf)
	}()
	return nil
}

// relieve is called by a request that is about to wait, so that the next need not wait for watch to notice.
func (d *device) relieve() {
	if d.waiting.Load() == 0 {
		_ = d.summon() // watch tries again
	}
}

// work serves requests until another worker is free to. It fails when the mount is gone.
func (d *device) work(w *worker) error {
	var c call
	var spinner spinner
	yielded := time.Now()
	for d.waiting.CompareAndSwap(0, 1) {
		size, err := d.receive(w.request, &spinner)
		d.waiting.Store(0)
		if err != nil {
			return err
		}
		d.taken.Add(1)
		if !d.watching.Swap(true) {
			go d.watch()
		}
		if d.active.Load() < d.crew && d.await(0) {
			_ = d.summon() // the queue only moves more slowly without
		}
		c = call{fileSystem: d.fs, worker: w, borrowed: c.borrowed[:0], deferred: c.deferred[:0]}
		c.request, c.reply = w.request[:size], w.reply
		w.serving.Store(in[fuse.InHeader](&c.message).Unique)
		if reply := c.answer(); reply != nil {
			_, _ = unix.Write(d.fd, reply) // fails if the kernel has given up on the request
		}
		if time.Since(yielded) > yieldTime {
			runtime.Gosched()
			yielded = time.Now()
		}
	}
	return nil
}

// A worker serves one request at a time.
type worker struct {
	request, reply     []byte
	serving, signalled atomic.Uint64 // the numbers of its request, and of the last whose process got a signal
}

func (w *worker) interrupted() bool { return w.signalled.Load() == w.serving.Load() }

// interrupt passes on that the process behind a request has got a signal.
func (d *device) interrupt(request uint64) error {
	for key := range d.workers.Range {
		if w := key.(*worker); w.serving.Load() == request {
			w.signalled.Store(request)
			return errNoReply
		}
	}
	return unix.EAGAIN // if it is still unanswered, the kernel says so again
}

func (d *device) rest() (summoned bool) {
	select {
	case <-d.summons:
		return true
	case <-time.After(restTime):
	case <-d.fs.life.Done():
	}
	return false
}

// await reports whether a request is there within a timeout as for poll(2).
func (d *device) await(timeout int) bool {
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(d.fd), Events: unix.POLLIN}}, timeout)
	return ready > 0
}

// watch summons a worker whenever all are held up: by a person, a lock, the disk, or a notification that needs
// another request answered first. It ends when the mount falls idle.
func (d *device) watch() {
	for {
		before := d.taken.Load()
		time.Sleep(stallTime)
		switch {
		case d.taken.Load() != before:
		case d.waiting.Load() == 0 && d.active.Load() > 0:
			_ = d.summon() // tried again in the next round
		default:
			d.watching.Store(false)
			if d.taken.Load() == before || d.watching.Swap(true) {
				return
			}
		}
	}
}

// receive waits for a request. At first it does so without sleeping, but less and less often while that fails, as
// on a busy machine.
func (d *device) receive(buf []byte, s *spinner) (int, error) {
	spin := d.crew > 0 && s.skip == 0
	for start, tries := time.Now(), 0; ; tries++ {
		size, err := unix.Read(d.fd, buf)
		switch {
		case !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.ENOENT):
			if spin && tries > 0 {
				s.backoff /= 2
			}
			s.skip = max(s.skip-1, 0)
			return size, err
		case !spin:
			d.await(-1)
		case time.Since(start) > spinTime:
			spin, s.skip, s.backoff = false, s.backoff+1, min(2*s.backoff+1, maxBackoff)
		}
	}
}

// A spinner counts the requests to go without spinning: now, and after its next failure.
type spinner struct{ skip, backoff int }
