package fusefs

import (
	"bytes"
	"encoding/binary"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A watcher hears of the host's edits through fanotify, with a mark on each folder that the sandbox has seen.
// Where no mark can be had, timeouts are short and it polls what has no timeout.
type watcher struct {
	fs      *fileSystem
	mark    markFunc
	group   int // -1 without fanotify
	stop    int // an eventfd that ends the wait for events
	touches chan string
	missed  atomic.Bool // a name could not be rechecked, so the next poll rechecks all

	// Guarded by fileSystem.mu.
	folders map[string]*node // by filesystem id and file handle, as events name them
	devices map[uint64]string
	polled  map[*node]struct{}

	waiting sync.Mutex // held while the kernel has the group in a poll
	reading sync.Mutex // held from reading events until they have taken effect
	buf     []byte     // nil once closed, which takes both locks
}

// A markFunc puts a folder under the watch of a fanotify group.
type markFunc func(group, folder int) error

const (
	nameEvents = unix.FAN_CREATE | unix.FAN_DELETE | unix.FAN_MOVED_FROM | unix.FAN_MOVED_TO

	// batchDelay lets events gather and merge. Most are echoes of the sandbox's own changes.
	batchDelay = 2 * time.Millisecond
)

func markFolder(group, folder int) error {
	// CLOSE_WRITE is the only sign of a write through mmap.
	const mask = nameEvents | unix.FAN_MODIFY | unix.FAN_ATTRIB | unix.FAN_CLOSE_WRITE | unix.FAN_ONDIR | unix.FAN_EVENT_ON_CHILD
	return unix.FanotifyMark(group, unix.FAN_MARK_ADD, mask, folder, ".")
}

func newWatcher(f *fileSystem, mark markFunc) *watcher {
	w := &watcher{
		fs: f, mark: mark, group: -1, touches: make(chan string, 1024),
		folders: map[string]*node{}, devices: map[uint64]string{}, polled: map[*node]struct{}{},
	}
	fd, err := unix.FanotifyInit(unix.FAN_CLASS_NOTIF|unix.FAN_REPORT_DFID_NAME|unix.FAN_CLOEXEC|unix.FAN_NONBLOCK, unix.O_RDONLY)
	if err != nil {
		return w
	}
	if w.stop, err = unix.Eventfd(0, unix.EFD_CLOEXEC); err != nil {
		unix.Close(fd)
		return w
	}
	w.group, w.buf = fd, make([]byte, 32<<10)
	w.watch(f.root, f.rootFD())
	return w
}

func (w *watcher) start() {
	if w.group >= 0 {
		go w.listen()
	}
	if w.fs.Touch != nil {
		go w.relayTouches()
	}
	go w.poll()
}

// watch marks a folder, if it is not marked and can be.
func (w *watcher) watch(n *node, fd int) {
	f := w.fs
	f.mu.Lock()
	watched := n.watched()
	filesystem, seen := w.devices[n.inode.dev]
	path, _ := f.folderPath(n)
	f.mu.Unlock()
	// What happens in a pinned folder bypasses the mount, and must not be touched as if the host had done it.
	if watched || slices.Contains(f.reserved.pinned, path) || w.group < 0 {
		return
	}
	if !seen {
		filesystem = filesystemID(fd)
	}
	key := ""
	if filesystem != "" {
		if handle, err := fileHandle(fd); err == nil && w.mark(w.group, fd) == nil {
			key = filesystem + handle
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	w.devices[n.inode.dev] = filesystem
	if key != "" {
		n.folder.watch, w.folders[key] = key, n
	}
}

// forget stops routing events to a folder. It needs fileSystem.mu.
func (w *watcher) forget(n *node) {
	if w.folders[n.folder.watch] == n {
		delete(w.folders, n.folder.watch)
	}
	n.folder.watch = ""
}

// filesystemID returns nothing for a filesystem that can change without this kernel knowing.
func filesystemID(fd int) string {
	var st unix.Statfs_t
	remote := []int64{
		unix.NFS_SUPER_MAGIC, unix.V9FS_MAGIC, unix.FUSE_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC,
		unix.SMB2_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, unix.AFS_FS_MAGIC,
	}
	if unix.Fstatfs(fd, &st) != nil || slices.Contains(remote, st.Type) {
		return ""
	}
	id, _ := binary.Append(nil, binary.NativeEndian, st.Fsid.Val) // fails only for types of no fixed size
	return string(id)
}

func fileHandle(fd int) (string, error) {
	const identifyOnly = 0x200 // AT_HANDLE_FID, Linux 6.5: the form that fanotify reports, which overlayfs needs
	handle, _, err := unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH|identifyOnly)
	if errors.Is(err, unix.EINVAL) {
		handle, _, err = unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH)
	}
	if err != nil {
		return "", err
	}
	return string(append(binary.NativeEndian.AppendUint32(nil, uint32(handle.Type())), handle.Bytes()...)), nil
}

// listen does not use Go's poller, which would be woken by every event, also during batchDelay.
func (w *watcher) listen() {
	for w.wait() {
		w.catchUp()
		time.Sleep(batchDelay)
	}
}

func (w *watcher) wait() (open bool) {
	w.waiting.Lock()
	defer w.waiting.Unlock()
	if w.buf != nil {
		// After an error, reading finds nothing and the wait begins again.
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(w.group), Events: unix.POLLIN}, {Fd: int32(w.stop), Events: unix.POLLIN}}, -1)
	}
	return w.buf != nil
}

// catchUp acts on the events that are waiting.
func (w *watcher) catchUp() {
	w.reading.Lock()
	defer w.reading.Unlock()
	for w.buf != nil {
		size, _ := unix.Read(w.group, w.buf)
		if size <= 0 {
			break
		}
		for _, e := range parseEvents(w.buf[:size]) {
			w.apply(e)
		}
		if size < len(w.buf)/2 {
			break
		}
	}
}

type event struct {
	mask         uint64
	pid          int
	folder, base string
}

// parseEvents reads a series of struct fanotify_event_metadata, each followed by one fanotify_event_info_fid.
func parseEvents(buf []byte) (events []event) {
	const header, fsid, handleSize, handleType, handle = 24, 28, 36, 40, 44
	order := binary.NativeEndian
	for len(buf) >= header {
		size := int(order.Uint32(buf))
		if size < header || size > len(buf) {
			break
		}
		e := event{mask: order.Uint64(buf[8:]), pid: int(order.Uint32(buf[20:]))}
		if size >= handle {
			if end := handle + int(order.Uint32(buf[handleSize:])); end < size {
				base, _, _ := bytes.Cut(buf[end:size], []byte{0})
				e.folder, e.base = string(buf[fsid:handleSize])+string(buf[handleType:end]), string(base)
			}
		}
		events, buf = append(events, e), buf[size:]
	}
	return events
}

func (w *watcher) apply(e event) {
	f := w.fs
	if e.mask&unix.FAN_Q_OVERFLOW != 0 {
		f.recheckAll(suspectAttributes | suspectContent)
		return
	}
	f.mu.Lock()
	dir := w.folders[e.folder]
	f.mu.Unlock()
	if dir == nil {
		return
	}
	// An event from this process is nearly always the sandbox's own change. It is still compared with the
	// table, because it can also come from an undo or from a second sandbox in the same program.
	var why suspicion
	if e.pid != f.pid {
		why = suspicionOf(e.mask)
	}
	if e.base == "." {
		f.invalidate(dir, attributesOnly)
		return
	}
	path, exists := f.recheck(name{dir, e.base}, why)
	if path == "" || why&(suspectName|suspectAuthor) == 0 || f.Touch == nil {
		return
	}
	if !exists {
		path, _ = f.currentPath(dir)
	}
	select {
	case w.touches <- path:
	default: // a watcher that has a thousand changes to get through needs no more
	}
}

func suspicionOf(mask uint64) suspicion {
	why := suspectAttributes
	if mask&nameEvents != 0 {
		why |= suspectName
	}
	if mask&unix.FAN_MODIFY != 0 {
		why |= suspectContent | suspectAuthor
	}
	if mask&unix.FAN_CLOSE_WRITE != 0 {
		why |= suspectContent
	}
	return why
}

func (w *watcher) relayTouches() {
	for {
		select {
		case path := <-w.touches:
			w.fs.Touch(w.fs.fromRoot(path))
		case <-w.fs.done:
			return
		}
	}
}

// pollIfUnwatched takes note of a listing or an open file, which the kernel caches with no timeout.
// It needs fileSystem.mu.
func (w *watcher) pollIfUnwatched(n *node) {
	if !n.watched() {
		w.polled[n] = struct{}{}
	}
}

func (w *watcher) poll() {
	f := w.fs
	ticker := time.NewTicker(shortTimeout)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-f.done:
			return
		}
		if w.missed.Swap(false) {
			f.recheckAll(suspectAttributes | suspectContent)
		}
		f.mu.Lock()
		f.retries.clear(time.Now().Add(-retryTime))
		due := slices.Collect(maps.Keys(w.polled))
		maps.DeleteFunc(w.polled, func(n *node, _ struct{}) bool { return len(n.handles) == 0 })
		if slices.ContainsFunc(f.descriptors.ring, func(n *node) bool { return n != nil && n.folder.descriptor != nil && !n.watched() }) {
			f.dropDescriptors()
		}
		f.mu.Unlock()
		for _, n := range due {
			if n.folder != nil {
				f.expire(n)
			} else if h := f.anyHandle(n); h != nil {
				n.change.Lock()
				_ = f.examine(h) // if that fails, so will the sandbox's next read
				n.change.Unlock()
				h.put()
				f.refresh(n)
			}
		}
	}
}

// close lets go of the fanotify group without waiting for it. Whoever drops the last reference to a group sleeps
// for up to 25 ms, even a process that is exiting. So that reference is left in flight on a socket that only
// itself keeps alive, for the kernel's own garbage collector to drop.
func (w *watcher) close() {
	if w.group < 0 {
		return
	}
	_, _ = unix.Write(w.stop, binary.NativeEndian.AppendUint64(nil, 1)) // fails only when its count is full
	w.waiting.Lock()
	w.reading.Lock()
	w.buf = nil
	w.reading.Unlock()
	w.waiting.Unlock()
	unix.Close(w.stop)

	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(pair[0])
		defer unix.Close(pair[1])
		_ = unix.Sendmsg(pair[0], []byte{0}, unix.UnixRights(w.group, pair[1]), nil, 0) // failing only costs the time
	}
	unix.Close(w.group)
}
