package netproxy

import (
	"bytes"
	"crypto/sha1"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/testenv"
)

// trusts checks that each store holds these roots and the session's CA, and nothing of an earlier session.
func (w *world) trusts(roots ...root) {
	w.t.Helper()
	ca, _ := w.proxy.authority()
	java, _ := beginJavaStore(roots)
	java = appendJavaEntry(java, "belay", ca.cert.Raw)
	sum := sha1.Sum(append([]byte("\x00c\x00h\x00a\x00n\x00g\x00e\x00i\x00tMighty Aphrodite"), java...))
	files := w.trustFiles()
	if !bytes.Equal(files[bundleFile], encodePEM(append(roots, ca.cert.Raw)...)) || !bytes.Equal(files[javaFile], append(java, sum[:]...)) {
		w.t.Errorf("the stores differ from fresh ones: %s", files[bundleFile])
	}
	if added := certificatesIn(files[addedFile]); !reflect.DeepEqual(added, append(roots[1:], ca.cert.Raw)) {
		w.t.Errorf("%s has %d certificates", addedFile, len(added))
	}
}

func TestStoresAreReusedOnlyWhenFreeAndUpToDate(t *testing.T) {
	w := newWorld(t)
	text := allowing(allow("a.test:443", "methods: [GET]"))
	w.start(text)
	running, before := w.proxy, w.trustFiles()
	w.start(text)
	w.trusts(w.ca.cert.Raw)
	second := w.proxy
	if w.proxy = running; !reflect.DeepEqual(w.trustFiles(), before) {
		t.Error("a running session's stores were changed")
	}
	second.Close()

	var env []string
	dir := running.trustSource
	restart := func(change func() error, text string, roots ...root) {
		t.Helper()
		w.proxy.Close()
		testenv.Must(t, change())
		// A child that another test is starting can hold the lock for a moment.
		testenv.Eventually(t, "the first folder is used again", func() bool {
			if w.start(text, env...); w.proxy.trustSource != dir {
				w.proxy.Close()
			}
			return w.proxy.trustSource == dir
		})
		w.trusts(roots...)
	}
	nothing, other := func() error { return nil }, root("another root")
	stamped, err := os.Stat(filepath.Join(dir, stampFile))
	testenv.Must(t, err)
	restart(nothing, text, w.ca.cert.Raw)
	if again, err := os.Stat(filepath.Join(dir, stampFile)); err != nil || !again.ModTime().Equal(stamped.ModTime()) {
		t.Error("the roots were written again", err)
	}
	restart(func() error { return os.WriteFile(w.caFile, encodePEM(other), 0o600) }, text, other)
	restart(nothing, text+", ca_file: "+w.caFile, other, other)
	restart(nothing, text, other)
	extra := filepath.Join(t.TempDir(), "extra.pem")
	env = []string{"NODE_EXTRA_CA_CERTS=" + extra}
	restart(func() error { return os.WriteFile(extra, encodePEM(w.ca.cert.Raw), 0o600) }, text, other, w.ca.cert.Raw)
	restart(func() error { return os.WriteFile(extra, encodePEM(other), 0o600) }, text, other, other)
	for _, name := range []string{bundleFile, addedFile, javaFile, stampFile} {
		restart(func() error { return os.Truncate(filepath.Join(dir, name), 5) }, text, other, other)
		restart(func() error { return os.Remove(filepath.Join(dir, name)) }, text, other, other)
	}
}

// Windows tools save a company's root that way.
func TestRootsMayBeginWithAByteOrderMark(t *testing.T) {
	w := newWorld(t)
	other := root("another root")
	testenv.Must(t, os.WriteFile(w.caFile, fmt.Appendf(nil, "\ufeff%s\ufeff%s", encodePEM(w.ca.cert.Raw), encodePEM(other)), 0o600))
	if got, err := readCAFile(w.caFile, Config{}); !reflect.DeepEqual(got, []root{w.ca.cert.Raw, other}) {
		t.Errorf("%d certificates, %v", len(got), err)
	}
}

// Only a lock on a file is seen by the other machines that share a home over NFS.
func TestFolderWithALockedFileIsLeftAlone(t *testing.T) {
	parent := t.TempDir()
	testenv.Must(t, os.Mkdir(filepath.Join(parent, "0"), 0o755))
	theirs, err := os.Create(filepath.Join(parent, "0", lockFile))
	testenv.Must(t, err)
	defer theirs.Close()
	testenv.Must(t, state.Flock(theirs, unix.LOCK_EX))
	held, err := holdFolder(parent)
	testenv.Must(t, err)
	defer held.Close()
	if !hostexec.Within(held.Name(), filepath.Join(parent, "1")) {
		t.Error("took", held.Name())
	}
}

func TestFullDiskFailsTheStartAndNotTheNext(t *testing.T) {
	w := newWorld(t)
	text := allowing(allow("a.test:443", "methods: [GET]"))
	for _, name := range []string{bundleFile, addedFile, javaFile} {
		parent := filepath.Join(filepath.Dir(w.caFile), "trust")
		full := filepath.Join(parent, "0", name)
		testenv.Must(t, os.RemoveAll(parent))
		testenv.Must(t, os.MkdirAll(filepath.Dir(full), 0o755))
		testenv.Must(t, os.Symlink("/dev/full", full))
		p, err := New(t.Context(), w.config(text))
		testenv.Must(t, err)
		binds, err := p.WriteTrust(parent)
		if p.Close(); binds != nil || err == nil {
			t.Fatalf("%s could not be written: %v, %v", name, binds, err)
		}
		has(t, hint.Of(err), "free some space", parent)
		testenv.Must(t, os.Remove(full))
		w.start(text)
		w.trusts(w.ca.cert.Raw)
	}
}
