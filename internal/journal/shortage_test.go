package journal

import (
	"errors"
	"fmt"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// withSpare runs do while this process can open only so many more descriptors.
func (f *fixture) withSpare(spare int, do func()) {
	var usual unix.Rlimit
	f.must(unix.Getrlimit(unix.RLIMIT_NOFILE, &usual))
	limit := 0
	for ; spare > 0; limit++ {
		if _, err := unix.FcntlInt(uintptr(limit), unix.F_GETFD, 0); err != nil {
			spare--
		}
	}
	f.must(unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(limit), Max: usual.Max}))
	defer func() { f.must(unix.Setrlimit(unix.RLIMIT_NOFILE, &usual)) }()
	do()
}

func TestWantOfDescriptorsDoesNotFalsifyTheHistory(t *testing.T) {
	for spare := range 5 {
		f := newFixture(t, map[string]string{"a": "a", "b": "b"})
		f.must(f.remove("b"))
		want := len(f.load().Records)
		f.must(f.begin())
		s, _ := Stat(f.dir, "a")
		f.must(f.note(&Record{Op: Rename, Step: 1, Path: "a", To: "c", State: s}))
		f.end()
		f.log.marker.release() // killed before the rename
		f.withSpare(spare, func() {
			if h, err := Load(f.ws); err == nil && len(h.Records) != want {
				t.Errorf("with %d descriptors: %d records and no error, want %d", spare, len(h.Records), want)
			}
		})
		if got := len(f.load().Records); got != want {
			t.Errorf("after a load with %d descriptors: %d records, want %d", spare, got, want)
		}
	}
}

func TestSessionsCanMakeOneTrashAtOnce(t *testing.T) {
	f := newFixture(t, map[string]string{"a": "a"})
	f.must(f.remove("a")) // makes the journal's folders
	for round := range 300 {
		var errs [4]error
		var all sync.WaitGroup
		for i := range errs {
			all.Go(func() {
				fd, err := f.j.adopt(f.ws.Root, fmt.Sprint(f.ws.Root, "/trash", round), true)
				errs[i] = errors.Join(err, unix.Close(fd))
			})
		}
		all.Wait()
		f.must(errors.Join(errs[:]...))
	}
}
