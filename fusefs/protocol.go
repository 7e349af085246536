package fusefs

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// This file is all that knows the layout of messages, which is that of linux/fuse.h. go-fuse supplies the structs.

const (
	opLookup      = 1
	opForget      = 2
	opGetAttr     = 3
	opSetAttr     = 4
	opReadlink    = 5
	opSymlink     = 6
	opMknod       = 8
	opMkdir       = 9
	opUnlink      = 10
	opRmdir       = 11
	opRename      = 12
	opLink        = 13
	opOpen        = 14
	opRead        = 15
	opWrite       = 16
	opStatFs      = 17
	opRelease     = 18
	opFsync       = 20
	opFlush       = 25
	opInit        = 26
	opFsyncDir    = 30
	opGetLock     = 31
	opSetLock     = 32
	opSetLockWait = 33
	opAccess      = 34
	opCreate      = 35
	opInterrupt   = 36
	opIoctl       = 39
	opBatchForget = 42
	opFallocate   = 43
	opReadDirPlus = 44
	opRename2     = 45
	opLseek       = 46
)

// A signal ends a request in some other way than with an errno.
type signal string

func (s signal) Error() string { return string(s) }

const (
	errNoReply     = signal("the request takes no reply")
	errUnsupported = signal("the kernel must stop sending this operation")
	errNotAlone    = signal("the operation must start again with no other running")
)

// A message is a request and its reply so far.
type message struct {
	header  *fuse.InHeader
	request []byte
	rest    []byte // of the request: its names or data
	reply   []byte
}

// rewind starts reading the request and writing the reply afresh.
func (m *message) rewind() {
	m.header, m.reply = in[fuse.InHeader](m), m.reply[:0]
	out[fuse.OutHeader](m)
}

// in returns the fixed part of a request, which begins with the header.
func in[T any](m *message) *T {
	fixed := (*T)(unsafe.Pointer(&m.request[0]))
	m.rest = m.request[min(int(unsafe.Sizeof(*fixed)), len(m.request)):] // an older kernel's INIT is shorter
	return fixed
}

// name returns the next name after the fixed part.
func (m *message) name() string {
	name, rest, _ := bytes.Cut(m.rest, []byte{0})
	m.rest = rest
	return string(name)
}

// out adds a zeroed struct to the reply.
func out[T any](m *message) (added *T) {
	start := len(m.reply)
	m.reply = m.reply[:start+int(unsafe.Sizeof(*added))]
	clear(m.reply[start:])
	return (*T)(unsafe.Pointer(&m.reply[start]))
}

// room returns the place for up to size bytes of data in the reply, and keep makes them part of it.
func (m *message) room(size uint32) []byte { return m.reply[len(m.reply):][:min(size, maxTransfer)] }
func (m *message) keep(size int)           { m.reply = m.reply[:len(m.reply)+size] }

// answer serves a request and returns the reply, if it takes one.
func (c *call) answer() []byte {
	c.rewind()
	err := c.dispatch()
	if errors.Is(err, errNoReply) {
		return nil
	} else if err != nil {
		c.rewind()
	}
	*(*fuse.OutHeader)(unsafe.Pointer(&c.reply[0])) = fuse.OutHeader{
		Length: uint32(len(c.reply)), Status: -int32(status(err)), Unique: c.header.Unique,
	}
	return c.reply
}

// status passes an error on, unless the kernel would read more into it. After ENOSYS it stops sending that
// operation, be it OPEN or FSYNC. It discards a reply with one of its internal errors, which NFS lets out, and
// the request then waits for ever.
func status(err error) unix.Errno {
	const firstInternal = 512
	errno, ok := errors.AsType[unix.Errno](err)
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errUnsupported):
		return unix.ENOSYS
	case !ok || errno >= firstInternal:
		return unix.EIO
	case errno == unix.ENOSYS:
		return unix.EOPNOTSUPP
	}
	return errno
}

// dispatch serves what needs no verdict, some of which takes long, and has the rest run.
func (c *call) dispatch() (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			c.Gate.Notice(fmt.Sprintf("a workspace operation failed on a bug in belay: %v", cause))
			err = unix.EIO
		}
	}()
	m := &c.message
	c.pid, c.node = m.header.Pid, c.nodeByID(m.header.NodeId)
	if id, ok := m.handleID(); ok {
		if c.handle, c.approved = c.useHandle(id); c.handle == nil {
			return unix.EBADF
		}
		defer c.handle.put()
	}
	switch m.header.Opcode {
	case opInit:
		negotiate(in[fuse.InitIn](m), out[fuse.InitOut](m))
	case opForget:
		c.forget(m.header.NodeId, in[fuse.ForgetIn](m).Nlookup)
		return errNoReply
	case opBatchForget: // a count, and then pairs of a node and its lookups
		for pairs := m.rest[8:]; len(pairs) >= 16; pairs = pairs[16:] {
			c.forget(binary.NativeEndian.Uint64(pairs), binary.NativeEndian.Uint64(pairs[8:]))
		}
		return errNoReply
	case opInterrupt:
		return c.kernel.interrupt(in[fuse.InterruptIn](m).Unique)
	case opRelease:
		c.release(in[fuse.ReleaseIn](m).Fh)
	case opFlush:
		c.flush(in[fuse.FlushIn](m).LockOwner)
	case opFsync:
		return c.fsync(c.handle.fd, in[fuse.FsyncIn](m).FsyncFlags)
	case opFsyncDir:
		return c.fsyncDir()
	case opLseek:
		return c.lseek(in[fuse.LseekIn](m), out[fuse.LseekOut](m))
	case opGetLock:
		return c.getLock(in[fuse.LkIn](m), &out[fuse.LkOut](m).Lk)
	case opSetLock, opSetLockWait:
		return c.setLock(in[fuse.LkIn](m), m.header.Opcode == opSetLockWait)
	case opIoctl:
		return unix.ENOTTY
	default:
		return c.run(c.operate)
	}
	return nil
}

// handleID returns the open file that a request goes through.
func (m *message) handleID() (id uint64, ok bool) {
	switch m.header.Opcode {
	case opRead, opWrite, opFallocate, opFsync, opLseek, opFlush, opGetLock, opSetLock, opSetLockWait:
		return binary.NativeEndian.Uint64(m.rest), true
	case opSetAttr:
		fixed := in[fuse.SetAttrIn](m)
		return fixed.Fh, fixed.Valid&fuse.FATTR_FH != 0 && fixed.Valid&fuse.FATTR_SIZE != 0
	}
	return 0, false
}

// operate is one attempt at an operation that the policy judges.
func (c *call) operate() error {
	m := &c.message
	m.rewind()
	switch m.header.Opcode {
	case opLookup:
		return c.lookup(m.name(), out[fuse.EntryOut](m))
	case opGetAttr:
		return c.getAttr(out[fuse.AttrOut](m))
	case opSetAttr:
		return c.setAttr(in[fuse.SetAttrIn](m), out[fuse.AttrOut](m))
	case opAccess:
		return c.access(in[fuse.AccessIn](m).Mask)
	case opReadlink:
		return c.readlink()
	case opReadDirPlus:
		return c.list(in[fuse.ReadIn](m))
	case opStatFs:
		return c.statFs(out[fuse.StatfsOut](m))
	case opOpen:
		return c.open(c.node, int(in[fuse.OpenIn](m).Flags), out[fuse.OpenOut](m))
	case opCreate:
		return c.create(in[fuse.CreateIn](m), m.name(), out[fuse.CreateOut](m))
	case opRead:
		return c.read(in[fuse.ReadIn](m))
	case opWrite:
		fixed := in[fuse.WriteIn](m)
		return c.write(fixed, m.rest, out[fuse.WriteOut](m))
	case opFallocate:
		return c.fallocate(in[fuse.FallocateIn](m))
	case opMkdir:
		return c.make(in[fuse.MkdirIn](m).Mode|unix.S_IFDIR, m.name(), "", out[fuse.EntryOut](m))
	case opMknod:
		return c.make(in[fuse.MknodIn](m).Mode, m.name(), "", out[fuse.EntryOut](m))
	case opSymlink:
		return c.make(unix.S_IFLNK, m.name(), m.name(), out[fuse.EntryOut](m))
	case opLink:
		return c.link(in[fuse.LinkIn](m).Oldnodeid, m.name(), out[fuse.EntryOut](m))
	case opUnlink, opRmdir:
		return c.delete(m.name(), m.header.Opcode == opRmdir)
	case opRename: // its fixed part is one node, like that of a link
		return c.rename(in[fuse.LinkIn](m).Oldnodeid, m.name(), m.name(), 0)
	case opRename2:
		fixed := in[fuse.RenameIn](m)
		return c.rename(fixed.Newdir, m.name(), m.name(), uint(fixed.Flags))
	}
	return errUnsupported // extended attributes, OPENDIR, O_TMPFILE, statx, poll, copy_file_range
}

func negotiate(offer *fuse.InitIn, reply *fuse.InitOut) {
	// Without EXPLICIT_INVAL_DATA the kernel drops a file's content when it learns a new size, which may be before
	// the watcher does. It would otherwise serve the padding of the old last page.
	const wanted = fuse.CAP_ASYNC_READ | fuse.CAP_BIG_WRITES | fuse.CAP_MAX_PAGES | fuse.CAP_READDIRPLUS |
		fuse.CAP_PARALLEL_DIROPS | fuse.CAP_POSIX_LOCKS | fuse.CAP_FLOCK_LOCKS | fuse.CAP_CACHE_SYMLINKS |
		fuse.CAP_ATOMIC_O_TRUNC | fuse.CAP_HANDLE_KILLPRIV_V2
	*reply = fuse.InitOut{
		Major: 7, Minor: 34, Flags: offer.Flags & wanted, // the version of Linux 5.15
		MaxReadAhead: offer.MaxReadAhead, MaxWrite: maxTransfer, MaxPages: uint16(maxTransfer / os.Getpagesize()),
		MaxBackground: 64, CongestionThreshold: 48,
	}
}

// invalidate drops a node's attributes and, unless offset is negative, its content from there on, or length bytes.
func (d *device) invalidate(node uint64, offset, length int64) error {
	return d.notify(-fuse.NOTIFY_INVAL_INODE, nil, node, uint64(offset), uint64(length))
}

// expire drops a name.
func (d *device) expire(parent uint64, base string) error {
	return d.notify(-fuse.NOTIFY_INVAL_ENTRY, []byte(base+"\x00"), parent, uint64(len(base)))
}

// store caches the start of a file.
func (d *device) store(node uint64, content []byte) error {
	return d.notify(-fuse.NOTIFY_STORE_CACHE, content, node, 0, uint64(len(content)))
}

// notify sends a struct fuse_out_header, the fields and the data. A 32-bit field with its padding counts as one
// of 64 bits, which is right on a little-endian machine.
func (d *device) notify(code uint32, data []byte, fields ...uint64) (err error) {
	order := binary.LittleEndian
	header := order.AppendUint32(make([]byte, 0, 40), uint32(16+8*len(fields)+len(data)))
	header = order.AppendUint64(order.AppendUint32(header, code), 0)
	for _, field := range fields {
		header = order.AppendUint64(header, field)
	}
	if closed := d.conn.Control(func(fd uintptr) { _, err = unix.Writev(int(fd), [][]byte{header, data}) }); closed != nil {
		return closed
	}
	return err
}
