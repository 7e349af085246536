package fusefs

import (
	"encoding/binary"
	"os"
	"strings"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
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

// answerTo serves one request in a buffer as large as a worker's, and returns the reply's errno and its body.
func answerTo(t *testing.T, f *fileSystem, opcode uint32, body []byte) (unix.Errno, []byte) {
	header := fuse.InHeader{Opcode: opcode, NodeId: fuse.FUSE_ROOT_ID, Caller: fuse.Caller{Pid: 1}}
	request, err := binary.Append(make([]byte, 0, transferSize), binary.NativeEndian, header)
	testenv.Must(t, err)
	c := call{fileSystem: f, message: message{request: append(request, body...), reply: make([]byte, transferSize)}}
	reply := c.answer()
	var answer fuse.OutHeader
	size, err := binary.Decode(reply, binary.NativeEndian, &answer)
	testenv.Must(t, err)
	equal(t, "length in the header", int(answer.Length), len(reply))
	return unix.Errno(-answer.Status), reply[size:]
}

// Before Linux 5.17 the offer ends after its flags. No kernel takes a reply of more than 64 bytes.
func TestShortInitOfAnOldKernelIsAnswered(t *testing.T) {
	offer, err := binary.Append(nil, binary.NativeEndian, [4]uint32{7, 34, 1 << 17, fuse.CAP_MAX_PAGES | fuse.CAP_WRITEBACK_CACHE})
	testenv.Must(t, err)
	errno, reply := answerTo(t, &fileSystem{}, opInit, offer)
	equal(t, "errno", errno, 0)
	equal(t, "size", len(reply), 64)
	equal(t, "flags", binary.NativeEndian.Uint32(reply[12:]), fuse.CAP_MAX_PAGES)
	equal(t, "largest request", int(binary.NativeEndian.Uint16(reply[28:]))*os.Getpagesize(), maxTransfer)
}

func TestPanicFailsOneRequestAndLeavesNoLockHeld(t *testing.T) {
	p, err := policy.Parse(nil)
	testenv.Must(t, err)
	var notice string
	f, err := newFileSystem(Config{
		Root: testenv.Scratch(t), Gate: gate.New(p, gate.Hooks{Notice: func(line string) { notice = line }}),
		Step: func(uint32) uint64 { panic("on purpose") },
	}, markFolder)
	testenv.Must(t, err)
	defer f.close()
	errno, reply := answerTo(t, f, opSymlink, []byte("link\x00target\x00"))
	equal(t, "errno", errno, unix.EIO)
	equal(t, "size", len(reply), 0)
	equal(t, "cause is in the notice", strings.Contains(notice, "on purpose"), true)
	if !f.renames.TryLock() {
		t.Fatal("the call still holds its lock")
	}
	f.renames.Unlock()
}
