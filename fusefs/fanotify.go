package fusefs

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// A group is an unprivileged fanotify group, which reports changes by folder and name. A nil one reports nothing.
type group struct {
	fd   int
	stop int // an eventfd that ends wait

	waiting sync.Mutex // held while the kernel has fd in a poll
	reading sync.Mutex // held from reading events until they have taken effect
	buf     []byte     // nil once closed, which takes both locks
}

// An event with no folder says that anything may have changed.
type event struct {
	mask         uint64
	pid          int
	folder, base string
}

const nameEvents = unix.FAN_CREATE | unix.FAN_DELETE | unix.FAN_MOVED_FROM | unix.FAN_MOVED_TO

func newGroup() *group {
	fd, err := unix.FanotifyInit(unix.FAN_CLASS_NOTIF|unix.FAN_REPORT_DFID_NAME|unix.FAN_CLOEXEC|unix.FAN_NONBLOCK, unix.O_RDONLY)
	if err != nil {
		return nil
	}
	stop, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		unix.Close(fd)
		return nil
	}
	return &group{fd: fd, stop: stop, buf: make([]byte, 32<<10)}
}

// A markFunc puts a folder under the watch of a group.
type markFunc func(group, folder int) error

func markFolder(group, folder int) error {
	// CLOSE_WRITE is the only sign of a write through mmap.
	const mask = nameEvents | unix.FAN_MODIFY | unix.FAN_ATTRIB | unix.FAN_CLOSE_WRITE | unix.FAN_ONDIR | unix.FAN_EVENT_ON_CHILD
	return unix.FanotifyMark(group, unix.FAN_MARK_ADD, mask, folder, ".")
}

// folderKey returns a folder's filesystem id and file handle, as events name it. It returns nothing on a
// filesystem that can change without this kernel knowing.
func folderKey(fd int) string {
	const identifyOnly = 0x200 // AT_HANDLE_FID, Linux 6.5: the form that fanotify reports, which overlayfs needs
	remote := []int64{
		unix.NFS_SUPER_MAGIC, unix.V9FS_MAGIC, unix.FUSE_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC,
		unix.SMB2_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, unix.AFS_FS_MAGIC,
	}
	var st unix.Statfs_t
	if unix.Fstatfs(fd, &st) != nil || slices.Contains(remote, st.Type) {
		return ""
	}
	handle, _, err := unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH|identifyOnly)
	if errors.Is(err, unix.EINVAL) {
		handle, _, err = unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH)
	}
	if err != nil {
		return ""
	}
	var key []byte
	for _, field := range []int32{st.Fsid.Val[0], st.Fsid.Val[1], handle.Type()} {
		key = binary.NativeEndian.AppendUint32(key, uint32(field))
	}
	return string(append(key, handle.Bytes()...))
}

// wait returns when there may be events. It does not use Go's poller, which every event would wake.
func (g *group) wait() (open bool) {
	if g == nil {
		return false
	}
	g.waiting.Lock()
	defer g.waiting.Unlock()
	if g.buf != nil {
		// After an error, reading finds nothing and the wait begins again.
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(g.fd), Events: unix.POLLIN}, {Fd: int32(g.stop), Events: unix.POLLIN}}, -1)
	}
	return g.buf != nil
}

// drain applies the events that are waiting.
func (g *group) drain(apply func(event)) {
	if g == nil {
		return
	}
	g.reading.Lock()
	defer g.reading.Unlock()
	for more := g.buf != nil; more; {
		size, _ := unix.Read(g.fd, g.buf)
		for _, e := range parseEvents(g.buf[:max(size, 0)]) {
			apply(e)
		}
		more = size > len(g.buf)/2
	}
}

// parseEvents reads a series of struct fanotify_event_metadata, each followed by one fanotify_event_info_fid.
// One that lacks it, as after an overflow, or has another form, becomes an event with no folder.
func parseEvents(buf []byte) (events []event) {
	const version, header, fsid, handleSize, handleType, handle = 4, 24, 28, 36, 40, 44
	order := binary.NativeEndian
	for len(buf) >= header {
		size := int(order.Uint32(buf))
		if size < header || size > len(buf) || buf[version] != unix.FANOTIFY_METADATA_VERSION {
			return append(events, event{})
		}
		e := event{mask: order.Uint64(buf[8:]), pid: int(order.Uint32(buf[20:]))}
		if size >= handle && order.Uint16(buf[6:]) == header && buf[header] == unix.FAN_EVENT_INFO_TYPE_DFID_NAME {
			if end := handle + int(order.Uint32(buf[handleSize:])); end < size {
				base, _, _ := bytes.Cut(buf[end:size], []byte{0})
				e.folder, e.base = string(buf[fsid:handleSize])+string(buf[handleType:end]), string(base)
			}
		}
		events, buf = append(events, e), buf[size:]
	}
	return events
}

// close lets go of the group without waiting for it. Whoever drops the last reference to a group sleeps
// for up to 25 ms, even a process that is exiting. So that reference is left in flight on a socket that only
// itself keeps alive, for the kernel's own garbage collector to drop.
func (g *group) close() {
	if g == nil {
		return
	}
	_, _ = unix.Write(g.stop, binary.NativeEndian.AppendUint64(nil, 1)) // fails only when its count is full
	g.waiting.Lock()
	g.reading.Lock()
	g.buf = nil
	g.reading.Unlock()
	g.waiting.Unlock()
	unix.Close(g.stop)

	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(pair[0])
		defer unix.Close(pair[1])
		_ = unix.Sendmsg(pair[0], []byte{0}, unix.UnixRights(g.fd, pair[1]), nil, 0) // failing only costs the time
	}
	unix.Close(g.fd)
}
