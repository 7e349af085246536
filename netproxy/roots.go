package netproxy

import (
	"bytes"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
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

// appendDER reports false if the text is damaged.
func (r root) appendDER(out []byte) ([]byte, bool) {
	text := []byte(r)
	if bytes.IndexByte(text, ' ') >= 0 || bytes.IndexByte(text, '\t') >= 0 {
		text = bytes.Join(bytes.Fields(text), nil)
	}
	out, err := base64.StdEncoding.AppendDecode(out, text)
	return out, err == nil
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

// hostRoots returns the certificates that programs on the host trust, and those of network.ca_file. A file that is
// missing or cannot be trusted is left out. It fails only if there was no descriptor to read one with.
func (p *Proxy) hostRoots() (system, added []root, err error) {
	read := func(path string) ([]root, bool) {
		data, failure := p.config.readHostFile(path)
		if errors.Is(failure, unix.EMFILE) || errors.Is(failure, unix.ENFILE) {
			err = failure
		}
		return certificatesIn(data), failure == nil
	}
	added, _ = read(p.config.getenv("NODE_EXTRA_CA_CERTS"))
	for _, path := range append([]string{p.config.getenv("SSL_CERT_FILE")}, systemBundles()...) {
		var found bool
		if system, found = read(path); found {
			break
		}
	}
	return system, append(added, p.caFile...), err
}

// roots is for checking real servers. The session's CA is not in it.
func (p *Proxy) roots() *x509.CertPool {
	p.readingRoots.Lock()
	defer p.readingRoots.Unlock()
	if p.rootPool != nil {
		return p.rootPool
	}
	pool := x509.NewCertPool()
	system, added, err := p.hostRoots()
	if err != nil {
		return pool // this connection fails, and the next tries again
	}
	for _, c := range append(system, added...) {
		der, _ := c.appendDER(nil)
		if cert, err := x509.ParseCertificate(der); err == nil {
			pool.AddCert(cert)
		}
	}
	p.rootPool = pool
	return pool
}
