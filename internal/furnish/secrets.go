package furnish

import (
	"bytes"
	"encoding/json"
	"path/filepath"
	"regexp"
	"slices"
	"sync"

	"github.com/belay-sandbox/belay/internal/dlp"
)

// secretName ends the name of a setting that holds a secret, or says to get one from somewhere that is not inside.
const secretName = `(?i:api.?key(?:helper)?|(?:access|secret|private|license|auth).?key|(?-i:_KEY)|token|secret|passw(?:or)?d|authorization|cookie|credentials(?:_store)?|_pat)`

type secretPatterns struct{ name, reference, line, member, flag, password *regexp.Regexp }

var patterns = sync.OnceValue(func() secretPatterns {
	return secretPatterns{
		name:      regexp.MustCompile(secretName + `$`),
		reference: regexp.MustCompile(`^(?:Bearer )?(?:\$\{?\w+\}?|\{env:\w+\})$`),
		line:      regexp.MustCompile(`(?m)^(?:[^#\n]*[^#\n\w]|)[\w.-]*` + secretName + `["']?[ \t]*[=:][ \t]*[^\s$|>\[{].*\n?`),
		member:    regexp.MustCompile(`(` + secretName + `"\s*:\s*)"(?:[^"\\${]|\\.)(?:[^"\\]|\\.)*"`),
		flag:      regexp.MustCompile(`(["']--[\w-]*` + secretName + `(?:=|["']\s*,\s*["']))[^\s"'\\${-][^\s"'\\]*`),
		password:  regexp.MustCompile(`(://[^\s/:@"']*):[^\s/@"'$]+@`),
	}
})

// withoutSecrets takes the settings that are named like secrets out of a settings file, and blanks out the known
// secrets and whatever is shaped like a key in any text. A setting goes whole where it can, because an empty key
// would take the place of the stand-in.
func withoutSecrets(name string, data []byte, known []string) []byte {
	if bytes.IndexByte(data, 0) >= 0 {
		return data
	}
	scanner, _ := dlp.NewScanner([]string{"api_key", "private_key"}, nil, known) // it has both
	switch filepath.Ext(name) {
	case ".json", ".jsonc":
		var value any
		decoder := json.NewDecoder(bytes.NewReader(data))
		if decoder.UseNumber(); !json.Valid(data) || decoder.Decode(&value) != nil { // it has comments
			data = patterns().member.ReplaceAll(data, []byte(`$1""`))
		} else if dropSecrets(value, scanner) {
			data, _ = json.MarshalIndent(value, "", "  ")
		}
	case ".toml", ".yaml", ".yml":
		data = patterns().line.ReplaceAll(data, nil)
	}
	if slices.Contains([]string{".json", ".jsonc", ".toml", ".yaml", ".yml"}, filepath.Ext(name)) {
		data = patterns().flag.ReplaceAll(data, []byte("${1}REDACTED")) // among an MCP server's arguments
		data = patterns().password.ReplaceAll(data, []byte("$1@"))
	}
	text := string(data)
	return []byte(dlp.Replace(text, scanner.Find(text), func(_, _ string) string { return "REDACTED" }))
}

func dropSecrets(value any, scanner *dlp.Scanner) (dropped bool) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			dropped = dropSecrets(item, scanner) || dropped
		}
	case map[string]any:
		for name, item := range value {
			text, ok := item.(string)
			if ok && (patterns().name.MatchString(name) && !patterns().reference.MatchString(text) || scanner.HoldsCredential(text)) {
				delete(value, name)
				dropped = true
			}
			dropped = dropSecrets(item, scanner) || dropped
		}
	}
	return dropped
}
