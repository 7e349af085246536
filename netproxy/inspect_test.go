package netproxy

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/testenv"
)

const realKey = "sk-ant-api03-R3alS3cretVa1ue0123456789"

func credentialFor(hostPort string) string {
	return fmt.Sprintf("\ncredentials: [{env: KEY, hosts: [%q]}]", hostPort)
}

func (w *world) standIn() string { return lookupEnv(w.proxy.Environ(nil), "KEY") }

func TestOnlyHostsThatNeedItAreInspected(t *testing.T) {
	w := newWorld(t)
	server := w.serveHTTPS("a.test", describe)
	w.start(allowing(allow(server)) + credentialFor(server)) // whose variable is not set
	if w.proxy.authority != nil || len(w.trustFiles()) > 0 || w.standIn() != "" {
		t.Error("there is nothing to inspect")
	}
	w.start(allowing(allow(server), allow(named("seen.test", server), "methods: [GET]")))
	for name, inspected := range map[string]bool{"a.test": false, "seen.test": true} {
		conn := tls.Client(w.tunnel(named(name, server)), w.clientTLS(name))
		testenv.Must(t, conn.Handshake())
		if real := conn.ConnectionState().PeerCertificates[0].CheckSignatureFrom(w.ca.cert) == nil; real == inspected {
			t.Errorf("%s: the server's own certificate: %v", name, real)
		}
	}
	ca, _ := w.proxy.authority()
	for name, data := range w.trustFiles() {
		if key, _ := ca.key.Bytes(); bytes.Contains(data, key) || bytes.Contains(data, []byte("PRIVATE")) {
			t.Errorf("%s holds a key", name)
		}
	}
}

func TestMethodsAndPathsAreEnforced(t *testing.T) {
	w := newWorld(t)
	plain, secure := w.serveHTTP("a.test", describe), w.serveHTTPS("a.test", describe)
	const limits = `methods: [GET], paths: ["/repos/acme/**"]`
	w.start(allowing(allow(plain, limits), allow(secure, limits)))
	for _, client := range []*http.Client{w.client("http", false), w.client("socks5", true)} {
		for _, base := range []string{"https://" + secure, "http://" + plain} {
			has(t, fetch(client, "GET", base+"/repos/acme/x?token=hush"), "200 ", "GET /repos/acme/x?token=hush")
			has(t, fetch(client, "GET", base+"/other/../repos/./acme/x"), "200 ", "GET /repos/acme/x")
			has(t, fetch(client, "POST", base+"/repos/acme/x"), "403 belay refused")
			for _, path := range []string{"/repos/evil", "/repos/acme/../evil", "/repos/acme/%2e%2e/evil", "/repos/acme/..%2fevil", "/x?/repos/acme/"} {
				has(t, fetch(client, "GET", base+path), "403 belay refused")
			}
		}
	}
	if e := w.logged(audit.OpRequest, secure, audit.Allow); e.Method != "GET" || e.Path != "/repos/acme/x" || *e.Status != 200 || e.Step != 7 {
		t.Errorf("%+v", e)
	}
	if got := say(w.tunnel(plain), "not HTTP\x00\r\n\r\n"); got != "" {
		t.Errorf("another protocol reached the server: %q", got)
	}
}

func TestRealServerIsVerified(t *testing.T) {
	w := newWorld(t)
	server := w.serveHTTPS("a.test", describe)
	text := allowing(allow(server, "methods: [GET]"))
	stranger, err := newAuthority()
	testenv.Must(t, err)
	theirs := w.caFile
	w.caFile = filepath.Join(t.TempDir(), "other.pem") // all that the host trusts
	testenv.Must(t, os.WriteFile(w.caFile, encodePEM(stranger.cert.Raw), 0o600))
	w.start(text)
	has(t, fetch(w.client("http", true), "GET", "https://"+server), "502 ", "unknown authority")
	w.start(text + ", ca_file: " + theirs)
	has(t, fetch(w.client("http", true), "GET", "https://"+server), "200 ")
}

func TestSchemeMayChangeOnOneConnectionToTheProxy(t *testing.T) {
	w := newWorld(t)
	server := w.serveHTTPS("a.test", describe)
	w.start(allowing(allow(server)))
	has(t, say(w.dial(w.proxy.httpPort), "GET http://"+server+"/ HTTP/1.1\r\nHost: a\r\n\r\n"+
		"GET https://"+server+"/x HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"), " 400 ", " 200 ", "GET /x")
}

func TestRootsAreReadAgainAfterAShortageOfDescriptors(t *testing.T) {
	if !inOwnNetwork(t) { // for a process of its own
		return
	}
	w := newWorld(t)
	server := w.serveHTTPS("a.test", describe)
	w.start(allowing(allow(server, "methods: [GET]")))
	var limit unix.Rlimit
	testenv.Must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	testenv.Must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}))
	w.proxy.roots()
	testenv.Must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	has(t, fetch(w.client("http", true), "GET", "https://"+server), "200 ")
}

// everyReader runs test against each way in which belay comes to read a request, and against none.
func everyReader(t *testing.T, handler http.HandlerFunc, test func(client *http.Client, url string)) {
	w := newWorld(t)
	plain, secure := w.serveHTTP("a.test", handler), w.serveHTTPS("a.test", handler)
	keyed, unread := named("keyed.test", secure), named("unread.test", secure)
	w.start(allowing(allow(plain), allow(secure, "methods: [GET, POST]"), allow(keyed), allow(unread))+credentialFor(keyed), "KEY="+realKey)
	for _, client := range []*http.Client{w.client("http", false), w.client("socks5", true)} {
		for _, url := range []string{"http://" + plain, "https://" + secure, "https://" + keyed, "https://" + unread} {
			test(client, url)
		}
	}
}

func TestStreamsFlowBothWaysUnbuffered(t *testing.T) {
	everyReader(t, func(w http.ResponseWriter, req *http.Request) {
		rc := http.NewResponseController(w)
		_ = rc.EnableFullDuplex()
		for lines := bufio.NewScanner(req.Body); lines.Scan(); _ = rc.Flush() {
			fmt.Fprintln(w, lines.Text())
		}
		w.Header().Set(http.TrailerPrefix+"Done", "yes")
	}, func(client *http.Client, url string) {
		body, send := io.Pipe()
		go fmt.Fprintln(send, "one")
		reply, err := client.Post(url, "text/plain", body)
		testenv.Must(t, err)
		defer reply.Body.Close()
		in := bufio.NewReader(reply.Body)
		one, _ := in.ReadString('\n')
		fmt.Fprintln(send, "two")
		two, _ := in.ReadString('\n')
		send.Close()
		if _, err := io.ReadAll(in); one+two != "one\ntwo\n" || err != nil || reply.Trailer.Get("Done") != "yes" {
			t.Errorf("%s: %q, %v, %v", url, one+two, err, reply.Trailer)
		}
	})
}

func TestReplyCutShortIsCutShort(t *testing.T) {
	everyReader(t, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "half")
		_ = http.NewResponseController(w).Flush()
		panic(http.ErrAbortHandler)
	}, func(client *http.Client, url string) {
		if got := fetch(client, "GET", url); strings.HasPrefix(got, "200") {
			t.Errorf("%s: %s", url, got)
		}
	})
}

func TestReplyCutShortIsAResetForAClientThatReadsToTheEnd(t *testing.T) {
	w := newWorld(t)
	server := w.serveHTTP("a.test", func(out http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(out, "half")
		_ = http.NewResponseController(out).Flush()
		panic(http.ErrAbortHandler)
	})
	w.start(allowing(allow(server)))
	conn := w.tunnel(server)
	fmt.Fprint(conn, "GET / HTTP/1.0\r\n\r\n")
	if got, err := io.ReadAll(conn); err == nil {
		t.Errorf("%q looks whole", got)
	}
}

func TestWebSocketPasses(t *testing.T) {
	const frame = "\x81\x03yes" // it ends as the key begins, which must not hold it back
	everyReader(t, func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		_, _ = io.Copy(conn, conn)
	}, func(client *http.Client, url string) {
		req, _ := http.NewRequest("GET", url, nil)
		req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}}
		reply, err := client.Transport.RoundTrip(req)
		testenv.Must(t, err)
		defer reply.Body.Close()
		socket, ok := reply.Body.(io.ReadWriter)
		if !ok || !echoes(socket, frame) || !echoes(socket, "\x82\x7e\x01\x00"+strings.Repeat("s", 256)) {
			t.Errorf("%s: %s", url, reply.Status)
		}
		if ok && strings.Contains(url, "keyed") && echoes(socket, "\x81"+string(rune(len(realKey)))+realKey) {
			t.Error("the key came back in a frame")
		}
	})
}

func TestUpgradeCannotShedInspection(t *testing.T) {
	w := newWorld(t)
	server := w.serveHTTP("a.test", func(out http.ResponseWriter, req *http.Request) { fmt.Fprintf(out, "[%s]", req.Header.Get("Upgrade")) })
	seen := named("seen.test", server)
	w.start(allowing(allow(server), allow(seen, "methods: [GET]")))
	client := w.client("http", false)
	has(t, fetch(client, "GET", "http://"+server, "Connection", "Upgrade", "Upgrade", "tcp"), "[tcp]")
	has(t, fetch(client, "GET", "http://"+seen, "Connection", "Upgrade", "Upgrade", "tcp"), "[]")
	has(t, fetch(client, "GET", "http://"+server, "Connection", "Upgrade", "Upgrade", "h2c"), "[]")
}

func TestCredentialGoesOnlyToItsHostOverTLS(t *testing.T) {
	w := newWorld(t)
	// It reports in capitals, which the scrubber leaves alone.
	report := func(out http.ResponseWriter, req *http.Request) {
		if to := req.URL.Query().Get("to"); to != "" {
			http.Redirect(out, req, to, http.StatusFound)
			return
		}
		_, password, _ := req.BasicAuth()
		fmt.Fprint(out, strings.ToUpper(req.Header.Get("X-Api-Key")+password))
	}
	plain, secure := w.serveHTTP("a.test", report), w.serveHTTPS("a.test", report)
	other := named("other.test", secure)
	w.start(allowing(allow(plain), allow(secure), allow(other, "methods: [GET]"))+
		fmt.Sprintf("\ncredentials: [{env: KEY, hosts: [%q, %q]}]", plain, secure), "KEY="+realKey)
	key, real := w.standIn(), "200 "+strings.ToUpper(realKey)
	unswapped := "200 " + strings.ToUpper(key)
	basic := "Basic " + base64.StdEncoding.EncodeToString([]byte("git:"+key))
	for _, client := range []*http.Client{w.client("http", false), w.client("socks5", true)} {
		has(t, fetch(client, "GET", "https://"+secure, "X-Api-Key", key), real)
		has(t, fetch(client, "GET", "https://"+secure, "Authorization", basic), real)
		has(t, fetch(client, "GET", "http://"+plain, "X-Api-Key", key), unswapped)
		has(t, fetch(client, "GET", "https://"+other, "X-Api-Key", key), unswapped)
		has(t, fetch(client, "GET", "https://"+secure+"/?to=https://"+other, "X-Api-Key", key), unswapped)
		has(t, fetch(client, "GET", "https://"+secure, "X-Api-Key", key, "Host", other), "403 ")
		has(t, fetch(client, "GET", "https://"+other, "X-Api-Key", key, "Host", secure), "403 ")
	}
	w.proxy.Close()
	if all := fmt.Sprint(w.events, w.proxy.Environ([]string{"KEY=" + realKey, "COPY=x" + realKey})); strings.Contains(all, realKey) {
		t.Errorf("the key is in %s", all)
	}
}

func TestEchoedCredentialIsSwappedBack(t *testing.T) {
	w := newWorld(t)
	server := w.serveHTTPS("a.test", func(out http.ResponseWriter, req *http.Request) {
		value := req.Header.Get("Authorization")
		out.Header().Set("Echo", value)
		out.Header().Set("Trailer", "Late")
		out.Header().Set("Content-Encoding", req.URL.Path[1:])
		if req.URL.Path == "/gzip" {
			compressed := gzip.NewWriter(out)
			fmt.Fprint(compressed, value)
			compressed.Close()
		} else {
			for _, b := range []byte(value) {
				_, _ = out.Write([]byte{b})
				_ = http.NewResponseController(out).Flush()
			}
		}
		out.Header().Set("Late", value)
	})
	w.start(allowing(allow(server))+credentialFor(server), "KEY="+realKey)
	for _, client := range []*http.Client{w.client("http", false), w.client("http", true)} {
		for _, sent := range []string{"Bearer " + w.standIn(), "Basic " + base64.StdEncoding.EncodeToString([]byte("u:"+w.standIn()))} {
			for _, encoding := range []string{"identity", "gzip"} {
				req, _ := http.NewRequest("GET", "https://"+server+"/"+encoding, nil)
				req.Header.Set("Authorization", sent)
				reply, err := client.Do(req)
				testenv.Must(t, err)
				body, err := io.ReadAll(reply.Body)
				reply.Body.Close()
				if err != nil || string(body) != sent || reply.Header.Get("Echo") != sent || reply.Trailer.Get("Late") != sent {
					t.Errorf("%s: %q, %v, %v, %v", encoding, body, reply.Header, reply.Trailer, err)
				}
			}
			has(t, fetch(client, "GET", "https://"+server+"/br", "Authorization", sent), "502 ", "cannot look for the credential")
		}
	}
}

func TestModelRequestsPassThroughTheLLMProxy(t *testing.T) {
	w := newWorld(t)
	bodies := make(chan string, 1)
	server := w.serveHTTPS("a.test", func(out http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		bodies <- req.Header.Get("X-Api-Key") + string(body)
		out.Header().Set("Content-Type", "application/json")
		fmt.Fprint(out, `{"type":"message","model":"m","content":[],"usage":{"input_tokens":3,"output_tokens":4}}`)
	})
	w.start(allowing(allow(server))+credentialFor(server)+"\nllm: {hosts: [a.test], dlp: {mode: redact}}", "KEY="+realKey)
	req, _ := http.NewRequest("POST", "https://"+server+"/v1/messages",
		strings.NewReader(`{"model":"m","messages":[{"role":"user","content":"my key is `+realKey+`"}]}`))
	req.Header = http.Header{"Content-Type": {"application/json"}, "X-Api-Key": {w.standIn()}}
	reply, err := w.client("http", true).Do(req)
	testenv.Must(t, err)
	reply.Body.Close()
	if got := <-bodies; !strings.HasPrefix(got, realKey) || strings.Count(got, realKey) != 1 {
		t.Errorf("the key belongs in the header only: %s", got)
	}
	if got := say(w.tunnel(server), "not HTTP\x00"); got != "" {
		t.Errorf("another protocol reached the server: %q", got)
	}
}

func TestCredentialSourcesStayOutOfTheSandboxsReach(t *testing.T) {
	w := newWorld(t)
	dir := testenv.Scratch(t)
	testenv.Write(t, dir, map[string]string{"key": realKey + "\n", "two": "line one\nline two"})
	testenv.Must(t, os.Symlink(testenv.Need(t, "echo"), dir+"/echo"))
	load := func(source string, writable ...string) string {
		config := w.config("mode: allowlist\ncredentials: [{env: KEY, hosts: [a.test], " + source + "}]")
		config.Writable = hostexec.Writable(writable)
		p, err := New(t.Context(), config)
		if err != nil {
			return "error: " + err.Error()
		}
		defer p.Close()
		return p.credentials[0].real
	}
	for _, source := range []string{"file: " + dir + "/key", "command: [" + dir + "/echo, " + realKey + "]"} {
		if got := load(source); got != realKey {
			t.Errorf("%s: %s", source, got)
		}
		has(t, load(source, dir), "error: credential KEY", "a sandbox can write")
	}
	has(t, load("file: "+dir+"/absent"), "no such file")
	has(t, load("file: "+dir+"/two"), "cannot go in an HTTP header")
	has(t, load(`command: ["false"]`), "exit status 1")
	has(t, load(`command: [sh, -c, 'echo folder:$PWD:']`), "folder:/:")
}

func TestCredentialsHostIsAskedOnlyForEncodingsThatCanBeScrubbed(t *testing.T) {
	w := newWorld(t)
	server := w.serveHTTPS("a.test", func(out http.ResponseWriter, req *http.Request) { fmt.Fprint(out, req.Header["Accept-Encoding"]) })
	w.start(allowing(allow(server))+credentialFor(server), "KEY="+realKey)
	client, url := w.client("http", false), "https://"+server
	has(t, fetch(client, "GET", url, "Accept-Encoding", "br, gzip, zstd"), "[gzip]")
	has(t, fetch(client, "GET", url, "Accept-Encoding", "gzip", "Range", "bytes=5-"), "[identity]")
	has(t, fetch(client, "GET", url), "[identity]")
}

func TestRequestTrailersPass(t *testing.T) {
	w := newWorld(t)
	server := w.serveHTTPS("a.test", func(out http.ResponseWriter, req *http.Request) {
		_, _ = io.Copy(io.Discard, req.Body)
		fmt.Fprint(out, req.Trailer)
	})
	w.start(allowing(allow(server))+credentialFor(server), "KEY="+realKey)
	has(t, say(tls.Client(w.tunnel(server), w.clientTLS("a.test")), "PUT / HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\n"+
		"Transfer-Encoding: chunked\r\nTrailer: Sum\r\n\r\n1\r\nx\r\n0\r\nSum: 120\r\n\r\n"), "Sum:[120]")
}

// Clients connect ahead of need, and servers drop a connection on which no TLS handshake begins.
func TestFirstRequestMayComeAfterTheServerHasHungUp(t *testing.T) {
	w := newWorld(t)
	var accepted atomic.Int32
	hangUp := make(chan struct{})
	server := w.serveTCP("a.test", func(conn *net.TCPConn) {
		if accepted.Add(1) == 1 {
			<-hangUp
			return
		}
		secured := tls.Server(conn, w.serverTLS())
		_, _ = http.ReadRequest(bufio.NewReader(secured))
		fmt.Fprint(secured, "HTTP/1.1 204 No Content\r\n\r\n")
	})
	w.start(allowing(allow(server, "methods: [GET]")))
	conn := tls.Client(w.tunnel(server), w.clientTLS("a.test"))
	testenv.Must(t, conn.Handshake())
	close(hangUp)
	c := w.proxy.openClients()[0]
	c.mu.Lock()
	first := c.links[0]
	c.mu.Unlock()
	testenv.Eventually(t, "the server has hung up", first.hungUp)
	has(t, say(conn, "GET / HTTP/1.0\r\n\r\n"), " 204 ")
}
