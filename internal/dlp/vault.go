package dlp

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"sync"
)

// A token is BELAY_, the kind in capitals, an underscore and hex digits. It needs no escaping in JSON, a URL
// or a shell, and a model copies it as it would a name.
const (
	tokenPrefix = "BELAY_"
	maxKind     = 24
	tokenDigits = 16
	maxToken    = len(tokenPrefix) + maxKind + 1 + tokenDigits

	maxVault  = 16 << 20 // bytes
	entryCost = 128      // what a token and its place in the map take
)

// Vault swaps values for tokens and back. It holds the values in memory only, and is safe for concurrent use.
type Vault struct {
	key    []byte
	mu     sync.RWMutex
	values map[string]string
	size   int
	full   bool
}

// NewVault returns an empty vault. Vaults with the same key give a value the same token. Without the key, a
// token does not let anyone test a guess at its value.
func NewVault(key []byte) *Vault {
	return &Vault{key: key, values: map[string]string{}}
}

// Tokenize returns the token for a value. The value of a credential is not kept, so nothing can restore it.
func (v *Vault) Tokenize(kind, value string) string {
	mac := hmac.New(sha256.New, v.key)
	mac.Write([]byte(value))
	label := []byte(strings.ToUpper(kind))
	for i, c := range label {
		if !isAlnum(c) {
			label[i] = '_'
		}
	}
	token := tokenPrefix + string(label[:min(len(label), maxKind)]) + "_" + hex.EncodeToString(mac.Sum(nil))[:tokenDigits]
	if kind == Credential {
		return token
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if _, known := v.values[token]; !known {
		if v.size+len(value)+entryCost > maxVault {
			v.full = true
			return Redact(kind, value)
		}
		v.values[token] = strings.Clone(value) // not the whole request that it is a part of
		v.size += len(value) + entryCost
	}
	return token
}

// Full reports whether a value had to be redacted for lack of room.
func (v *Vault) Full() bool {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.full
}

// Restore swaps the known tokens in s for their values, each passed through escape if that is not nil.
// The last open bytes of the result may be the start of a token that goes on in the next piece of a stream.
func (v *Vault) Restore(s string, escape func(string) string) (restored string, open int) {
	v.mu.RLock()
	defer v.mu.RUnlock()
	if len(v.values) == 0 {
		return s, 0
	}
	var out strings.Builder
	done := 0
	for i := index(s, tokenPrefix, 0); i >= 0; i = index(s, tokenPrefix, max(done, i+1)) {
		for end := i + len(tokenPrefix) + tokenDigits; end <= min(len(s), i+maxToken); end++ {
			if s[end-tokenDigits-1] != '_' {
				continue
			}
			if value, known := v.values[s[i:end]]; known {
				if escape != nil {
					value = escape(value)
				}
				out.WriteString(s[done:i])
				out.WriteString(value)
				done = end
				break
			}
		}
	}
	for i := max(done, len(s)-maxToken+1); i < len(s) && open == 0; i++ {
		if tail := s[i:]; strings.HasPrefix(tokenPrefix, tail) || strings.HasPrefix(tail, tokenPrefix) && span(tail, 0, isWord) == len(tail) {
			open = len(tail)
		}
	}
	if done == 0 {
		return s, open
	}
	return out.String() + s[done:], open
}
