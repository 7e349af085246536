package audit

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/belay-sandbox/belay/internal/dlp"
)

const (
	mask      = "[secret]"
	minSecret = 6       // masking a shorter value would damage ordinary text, and so give it away
	maxField  = 8 << 10 // bytes of one field, and of all the arguments together
)

// withSecrets returns a new list, longest first, so that a value that contains another is masked whole.
func withSecrets(secrets, values []string) []string {
	secrets = slices.Clone(secrets)
	for _, v := range values {
		if v = strings.TrimSpace(v); len(v) >= minSecret {
			secrets = append(secrets, v, url.QueryEscape(v))
		}
	}
	slices.SortFunc(secrets, func(a, b string) int { return cmp.Or(len(b)-len(a), cmp.Compare(a, b)) })
	return slices.Compact(secrets)
}

// scrub masks secrets, and only then shortens, so that no cut leaves the front of a secret behind.
func scrub(e *Event, secrets []string) {
	clean := func(s string, limit int) string {
		for _, secret := range secrets {
			if len(s) >= len(secret) {
				s = strings.ReplaceAll(s, secret, mask)
			}
		}
		if e.Kind != File {
			s = maskKeys(maskLabelled(s))
		}
		return clip(s, limit)
	}
	for _, field := range [...]*string{&e.Target, &e.To, &e.Reason, &e.Hint, &e.Dir, &e.Method, &e.Path, &e.Model} {
		*field = clean(*field, maxField)
	}
	if len(e.Args) == 0 {
		return
	}
	args, room := make([]string, 0, min(len(e.Args), 64)), maxField
	for i, arg := range e.Args {
		if room <= 0 {
			args = append(args, fmt.Sprintf("… %d more", len(e.Args)-i))
			break
		}
		args = append(args, clean(arg, room))
		room -= len(arg) + 3
	}
	e.Args = args
}

func clip(s string, limit int) string {
	if len(s) <= limit {
		return s
	}
	for back := 0; back < utf8.UTFMax && limit > 0 && !utf8.RuneStart(s[limit]); back++ {
		limit--
	}
	return s[:limit] + "…"
}

var keyScanner = sync.OnceValue(func() *dlp.Scanner {
	scanner, _ := dlp.NewScanner([]string{"api_key"}, nil, nil) // it fails only on an unknown name
	return scanner
})

// maskKeys masks the words that are shaped like a provider's API key.
func maskKeys(s string) string {
	if found := keyScanner().Find(s); len(found) > 0 {
		return dlp.Replace(s, found, func(string, string) string { return mask })
	}
	return s
}

// maskLabelled masks the secrets that belay was never told of, where a command line labels them as such:
// API_TOKEN=x, --password=x, "Bearer x", https://user:x@host. It masks one plain word at a time, so that
// it cannot be used to hide a command.
func maskLabelled(s string) string {
	var out strings.Builder
	done := 0
	for i := 0; i < len(s); i++ {
		if c := s[i]; c != '=' && c != ':' && c != ' ' {
			continue
		}
		before, start := s[:i], i+1
		if !labelled(before, s[i]) {
			continue
		}
		for s[i] != ' ' && start < len(s) && strings.IndexByte(` "'`, s[start]) >= 0 && (s[i] == ':' || s[start] != ' ') {
			start++
		}
		end := len(s) - len(strings.TrimLeft(s[start:], wordBytes))
		inURL := s[i] == ':' && isURLUser(before)
		if end-start < minSecret || inURL && !strings.HasPrefix(s[end:], "@") {
			continue
		}
		out.WriteString(s[done:start])
		out.WriteString(mask)
		done, i = end, end-1
	}
	if done == 0 {
		return s
	}
	return out.String() + s[done:]
}

const wordBytes = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.+/=%~"

// labelled reports whether a secret would follow this text and separator.
func labelled(before string, separator byte) bool {
	labels := []string{"token", "password", "passwd", "secret", "_key", "-key", "apikey"}
	if separator == ' ' {
		labels = []string{": bearer", ": basic", ": token", "--token", "--password", "--api-key"}
	}
	for _, label := range labels {
		if len(before) >= len(label) && strings.EqualFold(before[len(before)-len(label):], label) {
			return true
		}
	}
	return separator == ':' && isURLUser(before)
}

func isURLUser(before string) bool {
	at := strings.LastIndexAny(before, "/: ")
	return at >= 0 && strings.HasSuffix(before[:at+1], "://")
}
