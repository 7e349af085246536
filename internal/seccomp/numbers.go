package seccomp

import (
	_ "embed"
	"sort"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// numbers has a line for each system call: its name, then its number in each ABI, or a dash. It is text because a
// library's maps would be built at every start, twice. A test keeps it equal to theirs.
//
//go:embed numbers.txt
var numbers string

// An abi is one of the ways in which a machine's programs call the kernel.
type abi struct {
	id     uint32 // as in struct seccomp_data
	column int    // in numbers, after the name
}

var (
	amd64 = abi{unix.AUDIT_ARCH_X86_64, 0}
	i386  = abi{unix.AUDIT_ARCH_I386, 1}
	arm64 = abi{unix.AUDIT_ARCH_AARCH64, 2}
	arm   = abi{unix.AUDIT_ARCH_ARM, 3}
)

func (a abi) number(name string) (uint32, bool) {
	columns := lineOf(name)
	for range a.column {
		_, columns, _ = strings.Cut(columns, " ")
	}
	cell, _, _ := strings.Cut(columns, " ")
	n, err := strconv.ParseUint(cell, 10, 32)
	return uint32(n), err == nil
}

// Known reports whether any supported architecture has a call of this name, so that one policy serves them all.
func Known(name string) bool { return lineOf(name) != "" }

// lineOf returns what follows a name in numbers, which is sorted.
func lineOf(name string) string {
	at := func(i int) (key, columns string) {
		line, _, _ := strings.Cut(numbers[strings.LastIndexByte(numbers[:i], '\n')+1:], "\n")
		key, columns, _ = strings.Cut(line, "\t")
		return key, columns
	}
	key, columns := at(sort.Search(len(numbers), func(i int) bool { key, _ := at(i); return key >= name }))
	if key != name {
		return ""
	}
	return columns
}
