package netproxy

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"encoding/pem"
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
func readCAFile(caFile string, config Config) ([]root, error) {
	if caFile == "" {
		return nil, nil
	}
	data, err := config.readHostFile(caFile)
	if err != nil {
		return nil, fmt.Errorf("network.ca_file: %w", err)
	}
	certs := certificatesIn(data)
	if len(certs) == 0 {
		return nil, hint.Errorf("convert it with: openssl x509 -inform der -in FILE", "network.ca_file: %s holds no PEM certificate", caFile)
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

// A root is a certificate in DER.
type root = []byte

// certificatesIn leaves out everything else, such as a key kept in the same file.
func certificatesIn(data []byte) (certs []root) {
	data = bytes.ReplaceAll(data, []byte("\ufeff"), nil) // a byte order mark would hide the certificate after it
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			certs = append(certs, block.Bytes)
		}
	}
	return certs
}

func encodePEM(certs ...root) (out []byte) {
	for _, der := range certs {
		out = append(out, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	return out
}

// rootFiles returns the files of the roots that all programs on the host trust, and that Node adds. Either may be "".
func (c Config) rootFiles() (system, extra string) {
	first := func(paths ...string) string {
		for _, path := range paths {
			if real, ok := c.Writable.Resolve(path); ok && unix.Access(real, unix.R_OK) == nil {
				if info, err := os.Stat(real); err == nil && !info.IsDir() {
					return real
				}
			}
		}
		return ""
	}
	return first(append([]string{c.getenv("SSL_CERT_FILE")}, systemBundles()...)...), first(c.getenv("NODE_EXTRA_CA_CERTS"))
}

// hostRoots returns the system's certificates, and those that Node and network.ca_file add.
func (p *Proxy) hostRoots() (system, added []root, err error) {
	read := func(path string) []root {
		if path == "" {
			return nil
		}
		data, failure := os.ReadFile(path)
		err = cmp.Or(err, failure)
		return certificatesIn(data)
	}
	systemFile, extraFile := p.config.rootFiles()
	system, added = read(systemFile), append(read(extraFile), p.caFile...)
	return system, added, err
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
	for _, der := range append(system, added...) {
		if cert, err := x509.ParseCertificate(der); err == nil {
			pool.AddCert(cert)
		}
	}
	p.rootPool = pool
	return pool
}
