// Package jail makes the namespaces of a sandbox and the init process that lives in them.
//
// The supervisor's half (jail.go, calls.go) starts this same binary again as init, and sends it a Spec.
// Init's half (init*.go) builds the Spec, gives up every privilege, and then starts commands on request.
// Init trusts the supervisor, and nothing that it finds in a place that a sandbox can write. It knows no policy.
//
// This package imports little on purpose: see package early.
package jail

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Kind says what a Mount shows.
type Kind uint8

// The kinds of Mount.
const (
	ReadOnly Kind = iota // Source, with what is mounted beneath it
	Writable             // Source
	Home                 // Source, writable; whatever an earlier sandbox put in the way of a mount point is moved aside
	System               // as ReadOnly, and if root runs belay, only what anyone may read
	Device               // the device or unix socket at Source, which can be used but not changed
	Tmpfs                // an empty folder in memory, of at most Size bytes
	Overlay              // Source, with changes kept in memory, up to Size bytes
	Cover                // nothing: hides the file or folder at Target, if there is one
	File                 // Data, read-only
	Symlink              // a link to Source
	Fuse                 // the file system that Serve provides
)

// A Mount is one thing in the sandbox's tree. Folders are mounted before what is beneath them, and of two at one
// Target the later is on top.
type Mount struct {
	Kind     Kind
	Target   string // absolute, inside
	Source   string // absolute, on the host; a symlink on the way is an error
	Size     int64
	Data     []byte
	Optional bool // leave it out if Target is missing from a read-only folder

	// Serve takes over the descriptor of /dev/fuse, even if it fails. It must return once it answers requests.
	Serve func(fd int) error

	Tree int // set by Build: the position, from 1, of a prepared mount among the descriptors sent
}

// A Spec is everything that init builds. Without namespaces there is no tree to build, and Mounts only says which
// sources Landlock leaves open.
type Spec struct {
	Mounts []Mount

	Filter []unix.SockFilter // seccomp
	Listen bool              // Filter needs a listener
	Nested bool              // commands may mount, which Landlock's file rules would forbid
	Ports  []uint16          // without namespaces: the only TCP ports that commands may connect to

	Processes uint64 // RLIMIT_NPROC, or 0
	Tasks     []int  // descriptors of cgroup v1 "tasks" files, for commands to start in
}

// Options is what must be known before the clone.
type Options struct {
	Shared bool     // make no namespaces
	Cgroup *os.File // a cgroup v2 folder to start in, or nil
}

// Hostname is the sandbox's host name.
const Hostname = "belay"

// A Command is a program for init to start.
type Command struct {
	Argv, Env []string
	Dir       string
	Terminal  int  // which of the three streams is to be the controlling terminal, or -1
	Job       bool // Ctrl-Z can stop it; for at most one command
}

// The rest of this file is the protocol. The supervisor sends requests; init answers each with one or more
// replies of the same ID, in any order among requests.

const initName = "belay-init"

type op uint8

const (
	opPrepare op = iota // what needs no Spec
	opBuild
	opSpawn
	opSignal
	opHalt
	opSockets
	opTerminal
	opResolve
	opWriteStderr
	opWarm
	opTouch
	opAbortOnDeath
	opCollect // from init to itself
)

type request struct {
	ID      uint64
	Op      op
	Spec    *Spec
	Command *Command
	Text    string
	N       [2]int64
	Sockets [][3]int
}

type reply struct {
	ID    uint64
	More  bool // another reply follows
	N     int64
	Text  string
	Usage *syscall.Rusage // of all the processes reaped so far

	Connection uint32          // of a FUSE mount
	Errnos     []syscall.Errno // one for each socket asked for

	Error, Hint string
	Errno       syscall.Errno

	fds []int
}

// initError is a failure that init reported.
type initError struct {
	text, hint string
	errno      syscall.Errno
}

func (e initError) Error() string { return e.text }
func (e initError) Hint() string  { return e.hint }
func (e initError) Unwrap() error { return e.errno }
