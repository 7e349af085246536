package netproxy

import (
	"bytes"
	"crypto/sha1"
	"crypto/x509"
	"encoding/base64"
	"encoding/binary"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/belay-sandbox/belay/internal/hint"
)

// The files in Config.CertDir.
const (
	bundleFile = "ca-bundle.pem" // the host's roots and the session's CA
	addedFile  = "ca.pem"        // what a client with roots of its own lacks
	javaFile   = "ca-bundle.jks"
)

// systemBundles are where distributions keep their roots.
func systemBundles() []string {
	return []string{
		"/etc/ssl/certs/ca-certificates.crt", // Debian, Arch, Alpine, NixOS
		"/etc/pki/tls/certs/ca-bundle.crt",   // Fedora
		"/etc/ssl/ca-bundle.pem",             // SUSE
		"/etc/ssl/cert.pem",
	}
}

// readCAFile returns the certificates in network.ca_file.
func readCAFile(path string, config Config) ([]root, error) {
	if path == "" {
		return nil, nil
	}
	data, err := config.readHostFile(path)
	if err != nil {
		return nil, fmt.Errorf("network.ca_file: %w", err)
	}
	certs := certificatesIn(data)
	if len(certs) == 0 {
		return nil, hint.Errorf("convert it with: openssl x509 -inform der -in FILE", "network.ca_file: %s holds no PEM certificate", path)
	}
	return certs, nil
}

// readHostFile reads a file that no sandbox can have put there.
func (c Config) readHostFile(path string) ([]byte, error) {
	real, ok := c.Writable.Resolve(path)
	if ok {
		return os.ReadFile(real)
	}
	if _, err := os.Stat(path); err != nil {
		return nil, hint.Errorf("correct the path in the policy", "%w", err)
	}
	return nil, hint.Errorf("move it out of the workspace and any writable mount", "%s is in a place that a sandbox can write", path)
}

const (
	beginCertificate = "-----BEGIN CERTIFICATE-----"
	endCertificate   = "-----END CERTIFICATE-----"
)

// A root is a certificate as the base64 text between its PEM markers. The system's bundle is read at the start
// of most sessions, and a round trip through encoding/pem would add milliseconds to each.
type root []byte

func rootOf(der []byte) root {
	return certificatesIn(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))[0]
}

// der returns nil if the text is damaged.
func (r root) der() []byte {
	der, err := base64.StdEncoding.AppendDecode(nil, r)
	if err != nil {
		der, err = base64.StdEncoding.AppendDecode(nil, bytes.Join(bytes.Fields(r), nil))
	}
	if err != nil {
		return nil
	}
	return der
}

// certificatesIn leaves out everything else, such as a key kept in the same file.
func certificatesIn(data []byte) (certs []root) {
	for len(data) > 0 {
		_, data, _ = bytes.Cut(data, []byte(beginCertificate))
		if n := bytes.IndexByte(data, '-'); n >= 0 && bytes.HasPrefix(data[n:], []byte(endCertificate)) {
			certs, data = append(certs, data[:n]), data[n:]
		}
	}
	return certs
}

// hostRoots returns the certificates that programs on the host trust, and those of network.ca_file.
func (p *Proxy) hostRoots() (system, added []root) {
	extra, _ := p.config.readHostFile(p.config.getenv("NODE_EXTRA_CA_CERTS"))
	added = append(certificatesIn(extra), p.caFile...)
	for _, path := range append([]string{p.config.getenv("SSL_CERT_FILE")}, systemBundles()...) {
		if data, err := p.config.readHostFile(path); err == nil {
			return certificatesIn(data), added
		}
	}
	return nil, added
}

// rootPool is for checking real servers. The session's CA is not in it.
func (p *Proxy) rootPool() *x509.CertPool {
	pool := x509.NewCertPool()
	for _, c := range slices.Concat(p.hostRoots()) {
		if cert, err := x509.ParseCertificate(c.der()); err == nil {
			pool.AddCert(cert)
		}
	}
	return pool
}

// Files returns the files that make the sandbox trust the session's CA, by path. Those outside
// Config.CertDir replace the host's own, for programs that read no variable. It is empty if nothing is inspected.
func (p *Proxy) Files() map[string][]byte {
	if p.authority == nil {
		return nil
	}
	system, added := p.hostRoots()
	added = append(added, rootOf(p.authority.cert.Raw))
	all := slices.Concat(system, added)
	bundle := encodePEM(all...)
	files := map[string][]byte{
		filepath.Join(p.config.CertDir, bundleFile): bundle,
		filepath.Join(p.config.CertDir, addedFile):  encodePEM(added...),
		filepath.Join(p.config.CertDir, javaFile):   encodeJKS(all),
	}
	for _, path := range systemBundles() {
		if real, err := filepath.EvalSymlinks(path); err == nil {
			files[real] = bundle
		}
	}
	return files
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

func encodePEM(certs ...root) []byte {
	var parts [][]byte
	for _, c := range certs {
		parts = append(parts, []byte(beginCertificate), c, []byte(endCertificate+"\n"))
	}
	return bytes.Join(parts, nil)
}

// encodeJKS writes a Java trust store. Of the formats that Java reads, only this one needs no password.
func encodeJKS(certs []root) []byte {
	const magic, version, trustedCertificate = 0xfeedfeed, 2, 2
	out := make([]byte, 0, 1200*len(certs)) // about their size
	number := func(n uint32) { out = binary.BigEndian.AppendUint32(out, n) }
	text := func(s string) { out = append(binary.BigEndian.AppendUint16(out, uint16(len(s))), s...) }
	number(magic)
	number(version)
	var ders [][]byte
	for _, c := range certs {
		if der := c.der(); der != nil {
			ders = append(ders, der)
		}
	}
	number(uint32(len(ders)))
	for i, der := range ders {
		number(trustedCertificate)
		text("root" + strconv.Itoa(i))
		out = binary.BigEndian.AppendUint64(out, 0) // when it was added
		text("X.509")
		number(uint32(len(der)))
		out = append(out, der...)
	}
	// The format's checksum, for tools that give the customary password: that in UTF-16, a fixed phrase, the data.
	sum := sha1.New()
	for _, letter := range []byte("changeit") {
		sum.Write([]byte{0, letter})
	}
	sum.Write([]byte("Mighty Aphrodite"))
	sum.Write(out)
	return sum.Sum(out)
}
