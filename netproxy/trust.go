package netproxy

import (
	"bytes"
	"cmp"
	"crypto/sha1"
	"encoding"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
)

// The files that make a sandbox trust the session's CA.
const (
	trustDir   = "/.belay/ca"
	bundleFile = "ca-bundle.pem" // the host's roots and the session's CA
	addedFile  = "ca.pem"        // what a client with roots of its own lacks
	javaFile   = "ca-bundle.jks"
	stampFile  = "stamp"
	lockFile   = "lock"
)

// A Bind is a file or folder of the host that the sandbox has to see, read-only, at Target.
type Bind struct{ Source, Target string }

// WriteTrust writes what makes a sandbox trust the session's CA, in a folder beneath parent that it holds until
// Close. The first Bind is that folder, and the others are for programs that read no variable. There are none if
// nothing is inspected. It may overlap with Start, and comes before Environ.
func (p *Proxy) WriteTrust(parent string) ([]Bind, error) {
	if p.authority == nil {
		return nil, nil
	}
	held, err := holdFolder(parent)
	if err == nil {
		defer p.own(held)
		p.trustSource = filepath.Dir(held.Name())
		err = p.writeStores(p.trustSource)
	}
	if err != nil {
		return nil, hint.Errorf("free some space on that disk, or remove "+parent+" while no session runs", "write the session's CA: %w", err)
	}
	binds := []Bind{{p.trustSource, trustDir}}
	for _, path := range systemBundles() {
		real, err := filepath.EvalSymlinks(path)
		if b := (Bind{filepath.Join(p.trustSource, bundleFile), real}); err == nil && !slices.Contains(binds, b) {
			binds = append(binds, b)
		}
	}
	return binds, nil
}

// holdFolder returns the lock of the first numbered folder that no running session has. That is a file, since NFS
// shows a lock on the folder itself to no other machine.
func holdFolder(parent string) (*os.File, error) {
	for n := 0; ; n++ {
		dir := filepath.Join(parent, strconv.Itoa(n))
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return nil, err
		}
		f, err := os.OpenFile(filepath.Join(dir, lockFile), os.O_RDWR|os.O_CREATE, 0o600)
		if err != nil {
			return nil, err
		}
		if err = state.Flock(f, unix.LOCK_EX|unix.LOCK_NB); err == nil {
			return f, nil
		}
		if _ = f.Close(); !errors.Is(err, unix.EWOULDBLOCK) {
			return nil, err
		}
	}
}

// A stamp describes the stores in a folder up to the session's CA, which comes last. Writing the host's roots would
// add milliseconds to each start, so they are kept from the session before.
type stamp struct {
	sources             []byte // a digest of what they were made from
	bundle, added, java int64  // where the CA begins
	javaSum             []byte // the state of that store's checksum there
}

const stampFormat = "%x %d %d %d %x\n"

func (p *Proxy) writeStores(dir string) error {
	ca, err := p.authority()
	if err != nil {
		return err
	}
	sources := p.describeRoots()
	s, ok := readStamp(dir)
	if !ok || !bytes.Equal(s.sources, sources) {
		if s, err = p.writeRoots(dir, sources); err != nil {
			return err
		}
	}
	sum := sha1.New()
	if err := sum.(encoding.BinaryUnmarshaler).UnmarshalBinary(s.javaSum); err != nil {
		return err
	}
	text, entry := encodePEM(ca.cert.Raw), appendJavaEntry(nil, "belay", ca.cert.Raw)
	sum.Write(entry)
	return cmp.Or(writeFrom(dir, bundleFile, s.bundle, text), writeFrom(dir, addedFile, s.added, text),
		writeFrom(dir, javaFile, s.java, sum.Sum(entry)))
}

// describeRoots changes with the host's roots. It also changes at a boot, since the files are never synced.
func (p *Proxy) describeRoots() []byte {
	sum := sha1.New()
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	sum.Write(append(boot, bytes.Join(p.caFile, nil)...))
	system, extra := p.config.rootFiles()
	for _, path := range []string{system, extra} {
		var st unix.Stat_t
		_ = unix.Stat(path, &st) // there may be none
		fmt.Fprintln(sum, st.Dev, st.Ino, st.Size, st.Mtim.Nano(), st.Ctim.Nano())
	}
	return sum.Sum(nil)
}

// readStamp reports false unless the stores are there too.
func readStamp(dir string) (s stamp, ok bool) {
	reaches := func(name string, size int64) bool {
		info, err := os.Stat(filepath.Join(dir, name))
		return err == nil && info.Size() >= size
	}
	text, _ := os.ReadFile(filepath.Join(dir, stampFile))
	_, err := fmt.Sscanf(string(text), stampFormat, &s.sources, &s.bundle, &s.added, &s.java, &s.javaSum)
	return s, err == nil && bytes.HasSuffix(text, []byte("\n")) &&
		reaches(bundleFile, s.bundle) && reaches(addedFile, s.added) && reaches(javaFile, s.java)
}

// writeRoots leaves no stamp unless it has finished.
func (p *Proxy) writeRoots(dir string, sources []byte) (stamp, error) {
	system, added, err := p.hostRoots()
	if err = cmp.Or(err, os.RemoveAll(filepath.Join(dir, stampFile))); err != nil {
		return stamp{}, err
	}
	write := func(name string, data []byte) int64 {
		if err == nil {
			err = writeFrom(dir, name, 0, data)
		}
		return int64(len(data))
	}
	all := append(system, added...)
	java, sum := beginJavaStore(all)
	javaSum, _ := sum.(encoding.BinaryMarshaler).MarshalBinary() // it cannot fail
	s := stamp{sources, write(bundleFile, encodePEM(all...)), write(addedFile, encodePEM(added...)), write(javaFile, java), javaSum}
	write(stampFile, fmt.Appendf(nil, stampFormat, s.sources, s.bundle, s.added, s.java, s.javaSum))
	return s, err
}

// writeFrom replaces the end of a file.
func writeFrom(dir, name string, offset int64, data []byte) error {
	f, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	_, err = f.WriteAt(data, offset)
	return cmp.Or(err, f.Truncate(offset+int64(len(data))), f.Close())
}

// beginJavaStore returns a JKS store and its checksum, both short of one last entry. Of the formats that Java reads,
// only this one needs no password.
func beginJavaStore(roots []root) ([]byte, hash.Hash) {
	const magicAndVersion = "\xfe\xed\xfe\xed\x00\x00\x00\x02"
	store := binary.BigEndian.AppendUint32([]byte(magicAndVersion), uint32(len(roots)+1))
	for i, der := range roots {
		store = appendJavaEntry(store, "root"+strconv.Itoa(i), der)
	}
	// The checksum is for tools that give the customary password: that in UTF-16, a fixed phrase, the data.
	sum := sha1.New()
	for _, letter := range []byte("changeit") {
		sum.Write([]byte{0, letter})
	}
	sum.Write([]byte("Mighty Aphrodite"))
	sum.Write(store)
	return store, sum
}

func appendJavaEntry(out []byte, alias string, der []byte) []byte {
	const trustedCertificate = 2
	text := func(s string) { out = append(binary.BigEndian.AppendUint16(out, uint16(len(s))), s...) }
	out = binary.BigEndian.AppendUint32(out, trustedCertificate)
	text(alias)
	out = binary.BigEndian.AppendUint64(out, 0) // when it was added
	text("X.509")
	return append(binary.BigEndian.AppendUint32(out, uint32(len(der))), der...)
}

func trustVariables(dir string, env []string) map[string]string {
	java := fmt.Sprintf("%s -Djavax.net.ssl.trustStore=%s", lookupEnv(env, "JAVA_TOOL_OPTIONS"), filepath.Join(dir, javaFile))
	set := map[string]string{"JAVA_TOOL_OPTIONS": strings.TrimSpace(java)}
	for _, name := range []string{"NODE_EXTRA_CA_CERTS", "DENO_CERT", "CODEX_CA_CERTIFICATE", "GOOSE_CA_CERT_PATH"} {
		set[name] = filepath.Join(dir, addedFile)
	}
	for _, name := range []string{
		"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO",
		"AWS_CA_BUNDLE", "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", "NIX_SSL_CERT_FILE", "BUNDLE_SSL_CA_CERT", "CONDA_SSL_VERIFY",
		"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "HEX_CACERTS_PATH", "COMPOSER_CAFILE", "npm_config_cafile",
	} {
		set[name] = filepath.Join(dir, bundleFile)
	}
	return set
}
