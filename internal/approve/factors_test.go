package approve

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-webauthn/webauthn/protocol"
	"github.com/go-webauthn/webauthn/protocol/webauthncbor"
	"github.com/pquerna/otp/totp"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/testenv"
)

// enrolApp returns the code of a newly enrolled authenticator at any time.
func enrolApp(t *testing.T) func(time.Time) string {
	t.Helper()
	app, err := NewAuthenticator()
	testenv.Must(t, err)
	code := func(at time.Time) string {
		code, err := totp.GenerateCode(app.Secret, at)
		testenv.Must(t, err)
		return code
	}
	if app.Enrol("wrong") == nil {
		t.Fatal("enrolled with a wrong code")
	}
	testenv.Must(t, app.Enrol(code(time.Now())))
	return code
}

func TestAYesNeedsACodeAndANoDoesNot(t *testing.T) {
	s := newSession(t, asking+"approvals: {second_factor: totp}")
	q, result := s.hold(connect("a.test"), 1)
	yes := func(code string) error { return s.Answer(Answer{ID: q.ID, Allow: true, Scope: Once, Code: code}) }
	if err := yes("123456"); !strings.Contains(hint.Of(err), "--enroll") {
		t.Errorf("with nothing enrolled: %v", err)
	}
	code := enrolApp(t)(time.Now().Add(period * time.Second))
	if yes("") == nil || yes("wrong") == nil {
		t.Fatal("a yes went through without the code")
	}
	testenv.Must(t, yes(code[:3]+" "+code[3:]))
	expect(t, result, "yes")

	q, result = s.hold(connect("a.test"), 1)
	if err := yes(code); err == nil || !strings.Contains(err.Error(), "has been used") {
		t.Errorf("a replay gave %v", err)
	}
	testenv.Must(t, s.Answer(Answer{ID: q.ID, Scope: Once}))
	expect(t, result, "said no")
	if _, err := NewAuthenticator(); err == nil {
		t.Error("the authenticator could be replaced")
	}
}

func TestACodeWorksOnceAcrossProcesses(t *testing.T) {
	if code := os.Getenv("BELAY_TEST_CODE"); code != "" {
		testenv.Must(t, CheckCode(code))
		return
	}
	testenv.Isolate(t)
	code := enrolApp(t)(time.Now().Add(period * time.Second))
	var accepted atomic.Int32
	var wg sync.WaitGroup
	for range 6 {
		wg.Go(func() {
			child := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
			if child.Env = append(os.Environ(), "BELAY_TEST_CODE="+code); child.Run() == nil {
				accepted.Add(1)
			}
		})
	}
	if wg.Wait(); accepted.Load() != 1 {
		t.Errorf("accepted %d times", accepted.Load())
	}
}

func TestGuessesAreLimited(t *testing.T) {
	testenv.Isolate(t)
	code := enrolApp(t)
	start := time.Now().Add(time.Hour)
	now, guesses := start, 0
	for ; now.Sub(start) < 24*time.Hour; now = now.Add(5 * time.Minute) {
		for strings.Contains(checkCode("wrong", now).Error(), "is wrong") {
			guesses++
		}
	}
	if guesses < freeGuesses || guesses > 20 {
		t.Errorf("%d guesses in a day", guesses)
	}
	if checkCode(code(now), now) == nil {
		t.Error("a right code was told apart during the lock")
	}
	now = now.Add(10 * time.Hour)
	if checkCode(code(now.Add(-time.Hour)), now) == nil {
		t.Error("an old code was accepted")
	}
	now = now.Add(10 * time.Hour)
	testenv.Must(t, checkCode(code(now), now))
}

func TestTheQRCodeScansAsTheURL(t *testing.T) {
	modules := testenv.NPM(t, "page")
	testenv.Isolate(t)
	app, err := NewAuthenticator()
	testenv.Must(t, err)
	drawn, err := app.QR(false)
	testenv.Must(t, err)
	// Each character becomes 4 by 8 pixels, as a terminal would show it.
	const scan = `const lines = process.argv[2].trimEnd().split("\n"), w = 4 * lines[0].length, h = 8 * lines.length;
		const lit = (x, y) => (y % 8 < 4 ? "█▀" : "█▄").includes(lines[y >> 3][x >> 2]);
		const pixels = Uint8ClampedArray.from({length: 4 * w * h}, (_, i) => lit((i >> 2) % w, (i >> 2) / w | 0) ? 255 : 0);
		console.log(require(process.argv[1] + "/jsqr")(pixels, w, h, {inversionAttempts: "dontInvert"}).data);`
	out, err := exec.Command("node", "-e", scan, modules, drawn).CombinedOutput()
	if got := strings.TrimSpace(string(out)); got != app.URL || !strings.Contains(got, app.Secret) {
		t.Errorf("scanned %q (%v), want %q", got, err, app.URL)
	}
}

// device is a passkey in software, with everything that it and its browser would claim.
type device struct {
	key                 *ecdsa.PrivateKey
	kind, origin, party string
	challenge           string
	flags               byte
	counter             uint32
	framed              bool
}

// newDevice returns a passkey on a page, and the origin of another server on localhost.
func newDevice(t testing.TB) (d device, elsewhere string) {
	t.Helper()
	var ports [2]uint16
	for i := range ports {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		testenv.Must(t, err)
		t.Cleanup(func() { l.Close() })
		ports[i] = l.Addr().(*net.TCPAddr).AddrPort().Port()
	}
	mark, err := control.MarkPage(ports[0])
	testenv.Must(t, err)
	t.Cleanup(func() { mark.Close() })
	d = device{kind: "webauthn.get", origin: fmt.Sprint("http://localhost:", ports[0]), party: "localhost", challenge: "challenge", flags: userPresent, counter: 5}
	d.key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	testenv.Must(t, err)
	return d, fmt.Sprint("http://localhost:", ports[1])
}

func (d device) sign() *Ceremony {
	client, _ := json.Marshal(map[string]any{
		"type": d.kind, "origin": d.origin, "crossOrigin": d.framed, "challenge": base64.RawURLEncoding.EncodeToString([]byte(d.challenge)),
	})
	party, clientHash := sha256.Sum256([]byte(d.party)), sha256.Sum256(client)
	data := binary.BigEndian.AppendUint32(append(party[:], d.flags), d.counter)
	digest := sha256.Sum256(slices.Concat(data, clientHash[:]))
	signature, _ := ecdsa.SignASN1(rand.Reader, d.key, digest[:])
	return &Ceremony{client, data, signature}
}

func (d device) create() *Ceremony {
	d.kind, d.flags, d.counter = "webauthn.create", userPresent|hasCredential, 1
	point, _ := d.key.PublicKey.Bytes()
	key, _ := webauthncbor.Marshal(map[int]any{1: 2, 3: -7, -1: 1, -2: point[1:33], -3: point[33:]})
	c := d.sign()
	c.AuthenticatorData = slices.Concat(c.AuthenticatorData, make([]byte, modelLength), []byte{0, 2, 'i', 'd'}, key)
	return c
}

func TestPasskeysAreJudgedAsTheLibraryJudgesThem(t *testing.T) {
	good, elsewhere := newDevice(t)
	stranger, _ := newDevice(t)
	key, err := good.create().newKey(good.challenge)
	testenv.Must(t, err)
	for name, spoil := range map[string]func(*device){
		"":               func(*device) {},
		"other key":      func(d *device) { d.key = stranger.key },
		"other question": func(d *device) { d.challenge = "other" },
		"other port":     func(d *device) { d.origin = elsewhere },
		"other site":     func(d *device) { d.origin = strings.Replace(d.origin, "localhost", "localhost.test", 1) },
		"other party":    func(d *device) { d.party = "example.test" },
		"other ceremony": func(d *device) { d.kind = "webauthn.create" },
		"untouched":      func(d *device) { d.flags = 0 },
		"framed":         func(d *device) { d.framed = true },
	} {
		d, enrolled := good, *key
		spoil(&d)
		c := d.sign()
		ours, theirs := enrolled.verify(c, good.challenge), libraryVerdict(t, c, good, key)
		if (ours == nil) != (name == "") || (theirs == nil) != (name == "") {
			t.Errorf("%q: ours %v, the library's %v", name, ours, theirs)
		}
	}
}

func libraryVerdict(t *testing.T, c *Ceremony, want device, key *passkey) error {
	t.Helper()
	encode := base64.RawURLEncoding.EncodeToString
	body, _ := json.Marshal(map[string]any{"id": encode(key.ID), "rawId": encode(key.ID), "type": "public-key", "response": map[string]string{
		"clientDataJSON": encode(c.ClientData), "authenticatorData": encode(c.AuthenticatorData), "signature": encode(c.Signature),
	}})
	parsed, err := protocol.ParseCredentialRequestResponseBytes(body)
	testenv.Must(t, err)
	return parsed.Verify(encode([]byte(want.challenge)), want.party, "", []string{want.origin}, nil, nil,
		protocol.TopOriginExplicitVerificationMode, false, false, true, key.PublicKey, protocol.SignaturePolicy{})
}

func TestAPasskeySignsOneQuestionAndOneScope(t *testing.T) {
	s := newSession(t, asking+"approvals: {second_factor: webauthn}")
	d, _ := newDevice(t)
	q, result := s.hold(connect("a.test"), 1)
	yes := func(scope Scope, c *Ceremony) error {
		return s.Answer(Answer{ID: q.ID, Allow: true, Scope: scope, Passkey: c})
	}
	d.challenge = q.Challenge + ":once"
	if yes(Once, d.sign()) == nil {
		t.Fatal("a passkey that is not enrolled was accepted")
	}
	testenv.Must(t, EnrolPasskey(d.create(), d.challenge))
	if stranger, _ := newDevice(t); EnrolPasskey(stranger.create(), stranger.challenge) == nil {
		t.Error("the passkey could be replaced")
	}
	proof := d.sign()
	if yes(Once, nil) == nil || yes(Always, proof) == nil {
		t.Fatal("a yes went through without its proof")
	}
	testenv.Must(t, yes(Once, proof))
	expect(t, result, "yes")

	q, result = s.hold(connect("a.test"), 1)
	if d.challenge = q.Challenge + ":once"; yes(Once, proof) == nil || yes(Once, d.sign()) == nil {
		t.Fatal("a replay, or a counter that stood still, was accepted")
	}
	d.counter++
	testenv.Must(t, yes(Once, d.sign()))
	expect(t, result, "yes")
}

func FuzzPasskeyData(f *testing.F) {
	d, _ := newDevice(f)
	made := d.create()
	f.Add(made.AuthenticatorData)
	f.Fuzz(func(t *testing.T, data []byte) {
		key, err := (&Ceremony{ClientData: made.ClientData, AuthenticatorData: data}).newKey(d.challenge)
		if err == nil && !bytes.Contains(data, slices.Concat(key.ID, key.PublicKey)) {
			t.Errorf("%x is not in %x", key.PublicKey, data)
		}
	})
}

func TestAlertsReachTerminalAndDesktopAsText(t *testing.T) {
	dir := testenv.Isolate(t)
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "notify-send"), []byte("#!/bin/sh\nprintf '%s\\n' \"$@\" >> "+dir+"/shown\n"), 0o755))
	t.Setenv("PATH", dir)
	t.Setenv("VTE_VERSION", "")
	t.Setenv("TERM", "xterm")
	alert := func(n *Notifier) string {
		n.Alert("read \x1b\\<b>\a", "belay approve x")
		shown, _ := os.ReadFile(filepath.Join(dir, "shown"))
		return string(shown)
	}
	if alert(&Notifier{}) != "" {
		t.Error("notified with no desktop")
	}
	t.Setenv("WAYLAND_DISPLAY", "none")
	if alert(&Notifier{Host: []string{dir}}) != "" {
		t.Error("ran a notify-send that a sandbox could have written")
	}
	var terminal strings.Builder
	n := &Notifier{Terminal: &terminal}
	if got := alert(n); got != "--app-name=belay\n--\nbelay needs an answer\n"+`read \\x1b\\&lt;b&gt;\\a (belay approve x)`+"\n" {
		t.Errorf("the desktop got %s", got)
	}
	n.last = time.Now().Add(time.Hour)
	alert(n)
	if got := terminal.String(); got != "\x1b]9;belay needs an answer: "+`read \x1b\<b>\a (belay approve x)`+"\x1b\\\a" {
		t.Errorf("the terminal got %q", got)
	}
}
