package dlp

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"slices"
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

	maxWatched = 256 // values
)

// Vault swaps values for tokens and back. It holds the values in memory only, and is safe for concurrent use.
type Vault struct {
	key    []byte
	mu     sync.RWMutex
	values map[string]string
	size   int
	full   bool

	watching sync.Mutex
	watched  []watched // oldest first; replaced, never changed
	letters  byteSet   // of all that were ever watched, so that most text is skipped unread
	shortest int
}

// A watched value is looked for as it is, because the text around it may no longer give it away.
type watched struct{ kind, value string }

// Find is sc.Find, but also finds values that it once knew only by their surroundings, as in API_KEY=... A model can
// put the token of one anywhere, and once that is restored the value comes back there in the next request.
func (v *Vault) Find(sc *Scanner, s string) []Match {
	v.watching.Lock()
	list, letters, shortest := v.watched, v.letters, v.shortest
	v.watching.Unlock()
	var found []Match
	for start, end := 0, 0; len(list) > 0 && end < len(s); {
		start, end = letters.nextRun(s, end, shortest)
		for _, w := range list {
			found = findLiteral(found, s[:end], start, w.kind, w.value)
		}
	}
	found = sc.find(found, s)
	for _, m := range found {
		value := s[m.Start:m.End]
		if len(value) < minSecret || len(value) > maxVault/maxWatched {
			continue
		}
		if alone := sc.Find(value); len(alone) == 0 || alone[0].End-alone[0].Start < len(value) {
			v.watch(m.Kind, value)
		}
	}
	return found
}

func (v *Vault) watch(kind, value string) {
	v.watching.Lock()
	defer v.watching.Unlock()
	if !slices.Contains(v.watched, watched{kind, value}) {
		v.watched = slices.Concat(v.watched[max(0, len(v.watched)+1-maxWatched):], []watched{{kind, strings.Clone(value)}})
		v.shortest = min(cmp.Or(v.shortest, len(value)), len(value))
		for _, c := range []byte(value) {
			v.letters.add(c)
		}
	}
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
	if kind == credentialKind {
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
