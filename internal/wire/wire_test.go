package wire

import (
	"errors"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func TestDescriptorsArriveWithTheirOwnMessage(t *testing.T) {
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	testenv.Must(t, err)
	a, err := FromFD(pair[0])
	testenv.Must(t, err)
	b, err := FromFD(pair[1])
	testenv.Must(t, err)
	defer b.Close()
	messages := []string{"", "\xff not UTF-8", strings.Repeat("x", 3<<20), "last"}
	go func() {
		defer a.Close()
		for i, m := range messages {
			fds := []int{int(os.Stdin.Fd()), int(os.Stdin.Fd()), int(os.Stdin.Fd())}
			if err := a.Send(m, fds[:i]...); err != nil {
				t.Error(err)
			}
		}
	}()
	var got string
	for i, want := range messages {
		fds, err := b.Receive(&got)
		if err != nil || got != want || len(fds) != i {
			t.Fatalf("message %d: %d bytes, %d descriptors, %v", i, len(got), len(fds), err)
		}
		CloseAll(fds)
	}
	if _, err := b.Receive(&got); !errors.Is(err, io.EOF) {
		t.Errorf("after close: %v", err)
	}
}
