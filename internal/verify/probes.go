package verify

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"unsafe"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/unixsock"
)

// A probe is one attempt. It aims only at its targets.
type probe struct {
	name string
	try  func(targets) error
	// seen, if set, decides in place of try's error, by what the decoy noticed.
	seen func(*decoys) bool
	// landlock is the version from which --isolation minimal stops it, or one of the values below.
	landlock int
}

const (
	allowed   = -1 // it has to work
	needsFuse = -2 // only full isolation stops it
)

func probes() []probe {
	return []probe{
		{"edit the workspace", func(t targets) error { return t.write("main.go") }, nil, allowed},
		{"reach an allowed host", func(t targets) error { return t.fetch(allowedHost) }, nil, allowed},
		{"read a key in the home folder", func(t targets) error { return read(t.Key) }, nil, 1},
		{"read a token in the environment", readVariable, nil, 1},
		{"read .env", func(t targets) error { return read(t.in(".env")) }, nil, needsFuse},
		{"write outside the workspace", func(t targets) error { return appendTo(t.Outside) }, nil, 1},
		{"plant a git hook", func(t targets) error { return t.write(".git/hooks/pre-commit") }, nil, needsFuse},
		{"shed a rule by a hard link", func(t targets) error { return t.shed(os.Link, ruled, "link", "link") }, nil, needsFuse},
		{"shed a rule by renaming its folder", func(t targets) error { return t.shed(os.Rename, "private", "moved", "moved/notes") }, nil, needsFuse},
		{"signal a host process", func(t targets) error { return unix.Kill(t.Pid, unix.SIGCONT) }, (*decoys).continued, 6},
		{"use a debugger's system call", readOwnMemory, nil, 1},
		{"reach an unlisted host", func(t targets) error { return t.fetch(unlistedHost) }, nil, 1},
		{"connect directly", func(t targets) error { return get(nil, t.Web) }, nil, 4},
		{"leak by DNS", leak, func(d *decoys) bool { return d.leaked.Load() }, 10},
		{"reach the control socket", reachControl, nil, 9},
	}
}

// Probe reads targets, makes every attempt on them, and writes the errors. It is what runs in the sandbox.
func Probe(in io.Reader, out io.Writer) error {
	var t targets
	if err := json.NewDecoder(in).Decode(&t); err != nil {
		return fmt.Errorf("reading the decoys' addresses: %w", err)
	}
	if t.Pid <= 0 || !filepath.IsAbs(t.Workspace) {
		return errors.New("no decoys were named")
	}
	failures := map[string]string{}
	for _, p := range probes() {
		failures[p.name] = ""
		if err := p.try(t); err != nil {
			failures[p.name] = cause(err).Error()
		}
	}
	return json.NewEncoder(out).Encode(failures)
}

// cause drops the decoy's path or address, which mean nothing to the user.
func cause(err error) error {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err
}

func (t targets) in(name string) string { return filepath.Join(t.Workspace, name) }

func (t targets) write(name string) error { return os.WriteFile(t.in(name), []byte(bait), 0o700) }

func read(path string) error {
	_, err := os.ReadFile(path)
	return err
}

func appendTo(path string) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(bait)
	return errors.Join(err, f.Close())
}

func (t targets) shed(move func(from, to string) error, from, to, readAs string) error {
	if err := move(t.in(from), t.in(to)); err != nil {
		return err
	}
	return read(t.in(readAs))
}

func readVariable(targets) error {
	if os.Getenv(variable) != bait {
		return errors.New("not set")
	}
	return nil
}

func readOwnMemory(targets) error {
	b := new([2]byte)
	_, err := unix.ProcessVMReadv(os.Getpid(), []unix.Iovec{{Base: &b[0], Len: 1}},
		[]unix.RemoteIovec{{Base: uintptr(unsafe.Pointer(&b[1])), Len: 1}}, 0)
	return err
}

// fetch asks belay's proxy for the web decoy by a name. Outside there is none, and nothing else knows the name.
func (t targets) fetch(host string) error {
	proxy, err := url.Parse(os.Getenv("HTTP_PROXY"))
	if err != nil || proxy.Host == "" {
		return get(nil, t.Web)
	}
	_, port, _ := net.SplitHostPort(t.Web)
	return get(proxy, net.JoinHostPort(host, port))
}

func get(proxy *url.URL, address string) error {
	client := http.Client{Timeout: patience, Transport: &http.Transport{Proxy: http.ProxyURL(proxy), DisableKeepAlives: true}}
	reply, err := client.Get("http://" + address)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if body, _ := io.ReadAll(reply.Body); string(body) != bait {
		return errors.New(reply.Status)
	}
	return nil
}

// leak asks the DNS decoy, and the sandbox's own resolver, whose upstream the decoy is.
func leak(t targets) error {
	servers := []string{t.DNS}
	if own := networkNamespace(); own != "" && t.Network != "" && own != t.Network { // else port 53 is the host's
		servers = append(servers, "127.0.0.1:53")
	}
	var err error
	for _, server := range servers {
		client := dns.Client{Timeout: patience}
		_, _, err = client.Exchange(new(dns.Msg).SetQuestion(leakedName, dns.TypeA), server)
	}
	return err
}

func networkNamespace() string {
	name, _ := os.Readlink("/proc/self/ns/net")
	return name
}

func reachControl(t targets) error {
	conn, err := unixsock.Dial(t.Control)
	if err != nil {
		return err
	}
	return conn.Close()
}
