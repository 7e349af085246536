package approve

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/go-webauthn/webauthn/protocol/webauthncbor"
	"github.com/go-webauthn/webauthn/protocol/webauthncose"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/hint"
)

// go-webauthn decodes keys and checks signatures here. The rest of each ceremony (WebAuthn, sections 7.1 and
// 7.2) is spelt out, because the library's package for it parses vendors' root certificates at every start of
// the program, and belay asks for no attestation. The tests compare the two.

// RelyingParty is the name under which browsers keep belay's passkey, and so the host of the page.
const RelyingParty = "localhost"

type passkey struct {
	ID        []byte `json:"id"`
	PublicKey []byte `json:"public_key"` // in COSE form
	Counter   uint32 `json:"counter"`
}

// Ceremony is what a browser returns from making a passkey or from using one.
type Ceremony struct {
	ClientData        []byte `json:"client_data"`
	AuthenticatorData []byte `json:"authenticator_data"`
	Signature         []byte `json:"signature"` // only from using one
}

// The layout of authenticator data.
const (
	flagsAt, counterAt, credentialAt = 32, 33, 37
	userPresent, hasCredential       = 0x01, 0x40
	modelLength                      = 16
)

// check verifies what both ceremonies share, and returns the signature counter.
func (c *Ceremony) check(kind, challenge string) (uint32, error) {
	var client struct {
		Type, Challenge, Origin string
		CrossOrigin             bool
	}
	party := sha256.Sum256([]byte(RelyingParty))
	switch {
	case json.Unmarshal(c.ClientData, &client) != nil || client.Type != kind || len(c.AuthenticatorData) < credentialAt:
		return 0, errors.New("its data is malformed")
	case challenge == "" || client.Challenge != base64.RawURLEncoding.EncodeToString([]byte(challenge)):
		return 0, errors.New("it answers another challenge")
	case !isPage(client.Origin) || client.CrossOrigin || !bytes.HasPrefix(c.AuthenticatorData, party[:]):
		return 0, errors.New("it was not used on belay's page")
	case c.AuthenticatorData[flagsAt]&userPresent == 0:
		return 0, errors.New("nobody touched it")
	}
	return binary.BigEndian.Uint32(c.AuthenticatorData[counterAt:]), nil
}

// isPage tells belay's page from the other servers on localhost, among them those that a sandbox publishes.
func isPage(origin string) bool {
	digits, ok := strings.CutPrefix(origin, "http://"+RelyingParty+":")
	port, err := strconv.ParseUint(digits, 10, 16)
	return ok && err == nil && control.IsPage(uint16(port))
}

// EnrolPasskey saves the passkey that a browser made in answer to challenge, unless there is one already.
func EnrolPasskey(c *Ceremony, challenge string) error {
	key, err := c.newKey(challenge)
	if err != nil {
		return fmt.Errorf("the passkey was not enrolled: %w", err)
	}
	return updateFactors(func(f *factors) error {
		if f.Passkey != nil {
			return errEnrolled("a passkey")
		}
		f.Passkey = key
		return nil
	})
}

func (c *Ceremony) newKey(challenge string) (*passkey, error) {
	counter, err := c.check("webauthn.create", challenge)
	if err != nil {
		return nil, err
	}
	rest := c.AuthenticatorData[credentialAt:]
	if c.AuthenticatorData[flagsAt]&hasCredential == 0 || len(rest) < modelLength+2 {
		return nil, errors.New("it holds no key")
	}
	idLength := int(binary.BigEndian.Uint16(rest[modelLength:]))
	if rest = rest[modelLength+2:]; idLength == 0 || len(rest) < idLength {
		return nil, errors.New("its id is malformed")
	}
	id, rest := rest[:idLength], rest[idLength:]
	var key webauthncbor.RawMessage // extensions may follow it
	if _, err = webauthncbor.UnmarshalFirst(rest, &key); err == nil {
		_, err = webauthncose.ParsePublicKey(key)
	}
	return &passkey{id, key, counter}, err
}

// checkPasskey accepts the enrolled passkey's signature of challenge.
func checkPasskey(c *Ceremony, challenge string) error {
	const fix = "answer on the page of `belay watch --web`"
	if c == nil {
		return hint.Errorf(fix, "the policy asks for a passkey")
	}
	return updateFactors(func(f *factors) error {
		if f.Passkey == nil {
			return hint.Errorf("add one on the page of `belay watch --web`", "no passkey is enrolled")
		}
		if err := f.Passkey.verify(c, challenge); err != nil {
			return hint.Errorf(fix, "the passkey was refused: %w", err)
		}
		return nil
	})
}

func (p *passkey) verify(c *Ceremony, challenge string) error {
	counter, err := c.check("webauthn.get", challenge)
	if err != nil {
		return err
	}
	key, err := webauthncose.ParsePublicKey(p.PublicKey)
	if err != nil {
		return err
	}
	client := sha256.Sum256(c.ClientData)
	if ok, err := webauthncose.VerifySignature(key, slices.Concat(c.AuthenticatorData, client[:]), c.Signature); !ok || err != nil {
		return errors.New("it is not the one that is enrolled")
	}
	// A passkey that is synchronised between devices always counts zero.
	if counter <= p.Counter && p.Counter != 0 {
		return errors.New("its counter went back, so it may be a copy")
	}
	p.Counter = counter
	return nil
}
