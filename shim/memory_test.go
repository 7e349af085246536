package shim

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func memoryOf(image []byte) *memory {
	image = append(image, make([]byte, chunk-len(image)%chunk)...)
	return &memory{fetch: func(address uint64, into []byte) error {
		if address >= uint64(len(image)) {
			return unix.EFAULT
		}
		copy(into, image[address:])
		return nil
	}}
}

func TestArgumentsAreReadWhereverTheyLie(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		pointer := 4 << random.IntN(2)
		image, table, want := []byte("/bin/x\x00"), []byte{}, []string{}
		for i := range 1 + random.IntN(40) {
			image = append(image, make([]byte, random.IntN(3*chunk))...)
			table = append(table, binary.LittleEndian.AppendUint64(nil, uint64(len(image)))[:pointer]...)
			want = append(want, strings.Repeat(string(rune('A'+i)), random.IntN(2)*random.IntN(3*chunk)))
			image = append(append(image, want[i]...), 0)
		}
		argvAt := uint64(len(image))
		if pointer == 4 {
			argvAt |= 0xbad << 32
		}
		path, argv, err := memoryOf(slices.Concat(image, table, make([]byte, 8))).exec(0, argvAt, pointer)
		if path != "/bin/x" || !slices.Equal(argv, want) || err != nil {
			t.Fatalf("%q, %d arguments of %d, %v", path, len(argv), len(want), err)
		}
	}
}

func TestEndlessArgumentsAreCutOff(t *testing.T) {
	endless := &memory{fetch: func(_ uint64, into []byte) error {
		copy(into, strings.Repeat("x", chunk))
		return nil
	}}
	if _, _, err := endless.exec(1, 1, 8); !errors.Is(err, unix.E2BIG) {
		t.Error(err)
	}
}

func FuzzMemory(f *testing.F) {
	f.Add([]byte("a\x00\x02\x00\x00\x00"), uint64(0), uint64(2), true)
	f.Fuzz(func(t *testing.T, image []byte, path, argvAt uint64, narrow bool) {
		pointer := 8
		if narrow {
			pointer = 4
		}
		if _, argv, err := memoryOf(image).exec(path, argvAt, pointer); err == nil && len(argv) == 0 {
			t.Error("no argv[0]")
		}
	})
}
