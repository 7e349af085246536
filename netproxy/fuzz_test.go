package netproxy

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/belay-sandbox/belay/internal/httpbody"
)

func FuzzSOCKS(f *testing.F) {
	f.Add([]byte("\x05\x01\x00\x05\x01\x00\x03\x06a.test\x01\xbb"))
	f.Add([]byte("\x05\x02\x02\x00\x05\x01\x00\x01\x7f\x00\x00\x01\x00\x50"))
	f.Add([]byte("\x05\x01\x00\x05\x01\x00\x04" + strings.Repeat("\x01", 18)))
	f.Fuzz(func(t *testing.T, request []byte) {
		got, err := readSOCKS(bytes.NewReader(request), io.Discard)
		if err != nil {
			return
		}
		// What is logged, and written in a CONNECT to an upstream proxy, must mean what was judged.
		if again, err := parseTarget(got.String(), 0); err != nil || again != got || strings.ContainsAny(got.String(), " \r\n") {
			t.Errorf("%q reads as %v, %v", got, again, err)
		}
	})
}

// FuzzHello checks that the name in a hello does not depend on how it arrives, and that what was read is kept
// for the server as it came.
func FuzzHello(f *testing.F) {
	client, server := net.Pipe()
	go func() {
		_ = tls.Client(client, &tls.Config{ServerName: "a.test", CurvePreferences: []tls.CurveID{tls.X25519}}).Handshake()
	}()
	hello := &opening{conn: server}
	if name, err := hello.serverName(); name != "a.test" {
		f.Fatal(name, err)
	}
	server.Close()
	f.Add(hello.seen)
	f.Fuzz(func(t *testing.T, data []byte) {
		whole, pieces := &opening{conn: bytes.NewReader(data)}, &opening{conn: iotest.OneByteReader(bytes.NewReader(data))}
		name, err := whole.serverName()
		if again, errAgain := pieces.serverName(); again != name || (err == nil) != (errAgain == nil) {
			t.Errorf("%q, %v in one piece; %q, %v in many", name, err, again, errAgain)
		}
		if !bytes.HasPrefix(data, whole.seen) || !bytes.HasPrefix(data, pieces.seen) {
			t.Error("the server would get other bytes")
		}
	})
}

// FuzzOpening checks that no request that net/http would serve is waved through as another protocol.
func FuzzOpening(f *testing.F) {
	for _, seed := range []string{"GET / HTTP/1.1\r\nHost: a\r\n\r\n", "get * HTTP/1.0\n\n", "SSH-2.0-x\r\n", "\x00\x00\x00\x08"} {
		f.Add([]byte(seed))
	}
	f.Add([]byte(strings.Repeat("M", 100) + " / HTTP/1.1\r\n\r\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if _, err := http.ReadRequest(bufio.NewReader(bytes.NewReader(data))); err != nil {
			return
		}
		for n := range len(data) + 1 {
			if got := protocolOf(data[:n]); got != plainHTTP && (got != undecided || n == len(data)) {
				t.Fatalf("%q is taken for protocol %d", data[:n], got)
			}
		}
	})
}

// FuzzBundle checks that a bundle yields the certificates that encoding/pem finds in it, and nothing else.
func FuzzBundle(f *testing.F) {
	f.Add([]byte("one"), []byte("two"), "\n", "# a comment")
	f.Add(bytes.Repeat([]byte("x"), 200), []byte("y"), "\r\n", "-----BEGIN CERTIFICATE-----")
	f.Add([]byte("one"), []byte("two"), " \n", "")
	f.Fuzz(func(t *testing.T, first, second []byte, newline, between string) {
		certificatesIn(first)
		if !slices.Contains([]string{"\n", "\r\n", " \n"}, newline) || strings.Contains(between, "END") {
			return
		}
		key := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: first})
		text := fmt.Sprintf("%s%s\n%s%s", encodePEM(first), between, key, encodePEM(second))
		certs := certificatesIn([]byte(strings.TrimSpace(strings.ReplaceAll(text, "\n", newline))))
		bundle := encodePEM(certs...)
		for i, want := range [][]byte{first, second} {
			var block *pem.Block
			if block, bundle = pem.Decode(bundle); block == nil || block.Type != "CERTIFICATE" || !bytes.Equal(block.Bytes, want) || !bytes.Equal(certs[i], want) {
				t.Fatalf("%q gave %v", text, block)
			}
		}
		if len(bundle) > 0 {
			t.Errorf("%q is left", bundle)
		}
	})
}

func FuzzScrubbedSocket(f *testing.F) {
	f.Add([]byte("\x81\x06secret\x82\x7e\x00\x01s\x82\x7f\x00\x00\x00\x00\x00\x00\x00\x01s"))
	f.Fuzz(func(t *testing.T, frames []byte) {
		got, _ := io.ReadAll(&scrubber{source: iotest.HalfReader(bytes.NewReader(frames)), frames: new(httpbody.Frames), swaps: swaps{{"secret", "secret"}}})
		if !bytes.HasPrefix(frames, got) {
			t.Errorf("%q became %q", frames, got)
		}
	})
}

func TestMaskedFrameFromAServerIsNotPassed(t *testing.T) {
	got, err := io.ReadAll(&scrubber{source: strings.NewReader("\x81\x81\x01\x01\x01\x01x"), frames: new(httpbody.Frames)})
	if len(got) > 0 || err == nil {
		t.Errorf("%q, %v", got, err)
	}
}

func TestScrubbingAStreamEqualsReplacingInTheWhole(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	word := func(n int) string {
		b := make([]byte, n)
		for i := range b {
			b[i] = "ab"[random.IntN(2)]
		}
		return string(b)
	}
	for range 5000 {
		long, short, text := word(5), word(3), word(random.IntN(40))
		want := strings.ReplaceAll(strings.ReplaceAll(text, long, "LLLLL"), short, "SSS")
		var pieces []io.Reader
		for rest := text; rest != ""; {
			n := 1 + random.IntN(min(len(rest), 7))
			pieces, rest = append(pieces, strings.NewReader(rest[:n])), rest[n:]
		}
		got, err := io.ReadAll(&scrubber{source: io.MultiReader(pieces...), swaps: swaps{{long, "LLLLL"}, {short, "SSS"}}})
		if err != nil || string(got) != want {
			t.Fatalf("%s without %s and %s: %s, want %s (%v)", text, long, short, got, want, err)
		}
	}
}

func TestStandInHasTheKeysShapeAndNoneOfItsSecret(t *testing.T) {
	for real, shape := range map[string]string{
		"sk-ant-api03-Abc_def123":  `sk-ant-api03-\w{3}_\w{6}`,
		"github_pat_11AB_cdEF22":   `github_pat_\w{4}_\w{6}`,
		"0123abcd-89ef-4a5b":       `[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}`,
		"hunter_2 with $ymbols, é": `\w{25}`,
		"------":                   `[0-9a-zA-Z]{6}`,
	} {
		made := standIn(real, [32]byte{})
		if !regexp.MustCompile("^"+shape+"$").MatchString(made) || standIn(made, [32]byte{}) == made {
			t.Errorf("%s became %s", real, made)
		}
	}
	if a, b := standIn("ghp_Aaaaaaaaz1", [32]byte{}), standIn("ghp_zZ0zzzzzzz", [32]byte{}); a != b {
		t.Errorf("%s and %s differ, so they tell something of the keys", a, b)
	}
}
