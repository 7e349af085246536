package netproxy

import (
	"crypto/sha1"
	"encoding/binary"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const (
	bundleFile = "ca-bundle.pem" // the host's roots and the session's CA
	addedFile  = "ca.pem"        // what a client with roots of its own lacks
	javaFile   = "ca-bundle.jks"
)

// A TrustFile makes programs in the sandbox trust the session's CA.
type TrustFile struct {
	Name string
	Data []byte
	// Replaces are the host's files that it should be mounted over, for programs that read no variable.
	Replaces []string
}

// TrustFiles returns none if nothing is inspected. Otherwise it takes milliseconds, which the caller can overlap
// with other work, Start included.
func (p *Proxy) TrustFiles() ([]TrustFile, error) {
	if p.authority == nil {
		return nil, nil
	}
	ca, err := p.authority()
	if err != nil {
		return nil, fmt.Errorf("make the session's CA: %w", err)
	}
	system, added, err := p.hostRoots()
	if err != nil {
		return nil, fmt.Errorf("read the host's certificates: %w", err)
	}
	added = append(added, rootOf(ca.cert.Raw))
	all := slices.Concat(system, added)
	var replaced []string
	for _, path := range systemBundles() {
		if real, err := filepath.EvalSymlinks(path); err == nil && !slices.Contains(replaced, real) {
			replaced = append(replaced, real)
		}
	}
	return []TrustFile{{bundleFile, encodePEM(all...), replaced}, {addedFile, encodePEM(added...), nil}, {javaFile, encodeJKS(all), nil}}, nil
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

// encodePEM and encodeJKS allocate once: fresh memory is most of what they cost.
func encodePEM(certs ...root) []byte {
	out := make([]byte, 0, textSize(certs))
	for _, c := range certs {
		out = append(append(append(out, beginCertificate...), c...), endCertificate+"\n"...)
	}
	return out
}

func textSize(certs []root) (n int) {
	for _, c := range certs {
		n += len(beginCertificate) + len(c) + len(endCertificate) + 1
	}
	return n
}

// encodeJKS writes a Java trust store. Of the formats that Java reads, only this one needs no password.
func encodeJKS(certs []root) []byte {
	const magic, version, trustedCertificate = 0xfeedfeed, 2, 2
	big := binary.BigEndian
	text := func(b []byte, s string) []byte { return append(big.AppendUint16(b, uint16(len(s))), s...) }
	out, count := make([]byte, 12, 12+textSize(certs)+sha1.Size), 0
	for _, c := range certs {
		entry := text(big.AppendUint32(out, trustedCertificate), "root"+strconv.Itoa(count))
		entry = text(big.AppendUint64(entry, 0), "X.509") // after the time when it was added
		length := len(entry)
		if entry, ok := c.appendDER(big.AppendUint32(entry, 0)); ok {
			big.PutUint32(entry[length:], uint32(len(entry)-length-4))
			out, count = entry, count+1
		}
	}
	big.PutUint32(out, magic)
	big.PutUint32(out[4:], version)
	big.PutUint32(out[8:], uint32(count))
	// The format's checksum, for tools that give the customary password: that in UTF-16, a fixed phrase, the data.
	sum := sha1.New()
	for _, letter := range []byte("changeit") {
		sum.Write([]byte{0, letter})
	}
	sum.Write([]byte("Mighty Aphrodite"))
	sum.Write(out)
	return sum.Sum(out)
}
