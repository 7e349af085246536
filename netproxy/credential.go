package netproxy

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

const (
	minCredential            = 6           // anything shorter would be found in text that has nothing to do with it
	credentialCommandTimeout = time.Minute // long enough to unlock a password manager
)

// A credential is a secret with the stand-in that the sandbox holds for it. The two have the same length.
type credential struct {
	policy.Credential
	real, standIn string
}

func loadCredentials(ctx context.Context, pol *policy.Policy, config Config) ([]credential, error) {
	var loaded []credential
	for _, c := range pol.Credentials {
		// Entries for one variable share a value, which is that of the first: the uppermost layer's.
		if i := slices.IndexFunc(loaded, func(l credential) bool { return l.Env == c.Env }); i >= 0 {
			if c.File == "" && c.Command == nil || c.File == loaded[i].File && slices.Equal(c.Command, loaded[i].Command) {
				loaded = append(loaded, credential{c, loaded[i].real, loaded[i].standIn})
			}
			continue
		}
		value, err := readCredential(ctx, c, config)
		value = strings.TrimSpace(value)
		switch {
		case c.Fallback && (err != nil || value == ""):
			config.Gate.Notice(fmt.Sprintf("going without credential %s: the variable is unset, and its file or command gave nothing", c.Env))
		case err != nil:
			return nil, fmt.Errorf("credential %s: %w", c.Env, err)
		case value == "" && c.File == "" && c.Command == nil: // presets list several variables, of which one is set
		case value == "" || len(value) > maxCredential || !httpguts.ValidHeaderFieldValue(value):
			return nil, hint.Errorf("it must be one line, of at most 16 KiB", "credential %s: its value cannot go in an HTTP header", c.Env)
		case len(value) < minCredential:
			config.Gate.Notice(fmt.Sprintf("credential %s is left out: it is too short to be a secret, so pass it with env.pass", c.Env))
		default:
			// The same in every session, because agents remember which keys the user has accepted.
			loaded = append(loaded, credential{c, value, standIn(value, sha256.Sum256([]byte(c.Env)))})
		}
	}
	return loaded, nil
}

func readCredential(ctx context.Context, c policy.Credential, config Config) (string, error) {
	if secret := c.Secret(); secret != "" {
		return secret, nil
	}
	if value := config.getenv(c.Env); c.Fallback && value != "" {
		return value, nil
	}
	if c.File != "" {
		data, err := config.readHostFile(c.File)
		return string(data), err
	}
	if c.Command == nil {
		return config.getenv(c.Env), nil
	}
	ctx, cancel := context.WithTimeout(ctx, credentialCommandTimeout)
	defer cancel()
	cmd, err := config.Writable.Command(ctx, c.Command[0], c.Command[1:]...)
	if err != nil {
		return "", err
	}
	var out limitedBuffer
	cmd.Stdout, cmd.WaitDelay = &out, time.Second
	// Its output is not quoted, since that may hold the secret. It may leave an agent running with its stdout.
	if err := cmd.Run(); err != nil && (cmd.ProcessState == nil || !cmd.ProcessState.Success()) {
		return "", hint.Errorf("run it yourself to see why", "%s: %w", text.Command(c.Command), err)
	}
	return out.data.String(), nil
}

type limitedBuffer struct{ data bytes.Buffer }

func (b *limitedBuffer) Write(p []byte) (int, error) {
	if b.data.Len() > maxCredential {
		return 0, errors.New("too much output")
	}
	return b.data.Write(p)
}

func randomSeed() (seed [32]byte) {
	_, _ = rand.Read(seed[:])
	return seed
}

// standIn makes up a value that passes a client's checks on real. It tells only real's length, its
// well-known prefix, where its separators are, and whether it is hexadecimal or in capitals.
func standIn(real string, seed [32]byte) string {
	const (
		separators = "-_.:"
		digits     = "0123456789"
		capitals   = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	)
	prefix := knownPrefix(real)
	rest := real[len(prefix):]
	alphabet := digits + capitals + strings.ToLower(capitals)
	for _, narrower := range []string{digits + capitals, digits + "abcdef"} {
		if strings.Trim(rest, narrower+separators) == "" {
			alphabet = narrower
		}
	}
	keepSeparators := strings.Trim(rest, separators) != ""
	for random := mathrand.New(mathrand.NewChaCha8(seed)); ; {
		made := []byte(rest)
		for i, b := range made {
			if !keepSeparators || strings.IndexByte(separators, b) < 0 {
				made[i] = alphabet[random.IntN(len(alphabet))]
			}
		}
		if string(made) != rest { // they are equal if belay runs inside belay
			return prefix + string(made)
		}
	}
}

// knownPrefix returns the part of a key that says what kind it is. Guessing could give away part of a secret.
func knownPrefix(key string) (longest string) {
	const known = "sk- sk-ant- sk-ant-api03- sk-ant-oat01- sk-ant-admin01- sk-proj- sk-svcacct- sk-admin- sk-or-v1- " +
		"ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- npm_ pypi- hf_ gsk_ xai- AIza ya29. xoxb- xoxp- " +
		"sk_live_ sk_test_ rk_live_ rk_test_ key_ eyJ"
	for prefix := range strings.FieldsSeq(known) {
		if strings.HasPrefix(key, prefix) && len(prefix) > len(longest) && len(key) >= len(prefix)+minCredential {
			longest = prefix
		}
	}
	return longest
}

func (p *Proxy) credentialsFor(t target) (covering []credential) {
	for _, c := range p.credentials {
		if c.Covers(t.host, t.port) {
			covering = append(covering, c)
		}
	}
	return covering
}

// holdsSecret finds a credential that env.pass would let in under another name.
func (p *Proxy) holdsSecret(value string) bool {
	return slices.ContainsFunc(p.credentials, func(c credential) bool { return strings.Contains(value, c.real) })
}
