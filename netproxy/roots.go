package netproxy

import (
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

// readAddedRoots returns the certificates in the host's NODE_EXTRA_CA_CERTS and in network.ca_file.
func readAddedRoots(caFile string, config Config) ([]root, error) {
	extra, _ := config.readHostFile(config.getenv("NODE_EXTRA_CA_CERTS"))
	if caFile == "" {
		return certificatesIn(extra), nil
	}
	data, err := config.readHostFile(caFile)
	if err != nil {
		return nil, fmt.Errorf("network.ca_file: %w", err)
	}
	certs := certificatesIn(data)
	if len(certs) == 0 {
		return nil, hint.Errorf("convert it with: openssl x509 -inform der -in FILE", "network.ca_file: %s holds no PEM certificate", caFile)
	}
	return append(certificatesIn(extra), certs...), nil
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

// systemBundle returns the file of the roots that programs on the host trust, or "".
func (p *Proxy) systemBundle() string {
	for _, path := range append([]string{p.config.getenv("SSL_CERT_FILE")}, systemBundles()...) {
		if real, ok := p.config.Writable.Resolve(path); ok && unix.Access(real, unix.R_OK) == nil {
			if info, err := os.Stat(real); err == nil && !info.IsDir() {
				return real
			}
		}
	}
	return ""
}

func (p *Proxy) hostRoots() ([]root, error) {
	path := p.systemBundle()
	if path == "" {
		return p.addedRoots, nil
	}
	data, err := os.ReadFile(path)
	return append(certificatesIn(data), p.addedRoots...), err
}

// roots is for checking real servers. The session's CA is not in it.
func (p *Proxy) roots() *x509.CertPool {
	p.readingRoots.Lock()
	defer p.readingRoots.Unlock()
	if p.rootPool != nil {
		return p.rootPool
	}
	pool := x509.NewCertPool()
	roots, err := p.hostRoots()
	if err != nil {
		return pool // this connection fails, and the next tries again
	}
	for _, der := range roots {
		if cert, err := x509.ParseCertificate(der); err == nil {
			pool.AddCert(cert)
		}
	}
	p.rootPool = pool
	return pool
}
