package fusefs

import (
	"encoding/binary"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// The kernel batches FORGETs only when they pile up, which no test on a mount can count on.
func TestBatchOfForgetsFreesEachNodeWithNoLookupsLeft(t *testing.T) {
	f, err := newFileSystem(Config{Root: testenv.Scratch(t)}, markFolder)
	testenv.Must(t, err)
	defer f.close()
	request, err := binary.Append(nil, binary.NativeEndian, fuse.InHeader{Opcode: opBatchForget})
	testenv.Must(t, err)
	request = binary.NativeEndian.AppendUint64(request, 3)
	var ids []uint64
	for i, forgotten := range []uint64{2, 1, 2} {
		n := f.newNode(&unix.Statx_t{Ino: uint64(i), Mode: unix.S_IFREG})
		n.lookups, ids = 2, append(ids, n.id)
		request = binary.NativeEndian.AppendUint64(binary.NativeEndian.AppendUint64(request, n.id), forgotten)
	}
	c := call{fileSystem: f, message: message{request: request, reply: make([]byte, 16)}}
	equal(t, "length of the reply", len(c.answer()), 0)
	for i, kept := range []bool{false, true, false} {
		equal(t, "node is kept", f.nodeByID(ids[i]) != nil, kept)
	}
}
