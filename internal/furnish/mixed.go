package furnish

import (
	"bytes"
	"encoding/json"
	"maps"
	"regexp"
	"strings"
)

// A format tells the login in a file from the settings beside it, which could make an agent run a program and so
// must not reach another workspace. It returns the login in file, and the file with another login in its place.
// Either is empty if it holds nothing. ok is false for a file that cannot be understood.
type format func(file, other []byte) (login, merged []byte, ok bool)

func formatOf(name string) format {
	switch name {
	case ".aider/oauth-keys.env": // aider loads all of it into its environment
		return keyLines
	case ".copilot/config.json": // also trusted folders and plugins
		return members(func(key string, _ json.RawMessage) bool {
			key = strings.ToLower(strings.ReplaceAll(key, "_", ""))
			return strings.Contains(key, "token") || strings.Contains(key, "loggedin")
		})
	case ".local/share/opencode/auth.json": // the type wellknown sets a variable, and fetches settings from a URL
		return members(func(_ string, value json.RawMessage) bool {
			var entry map[string]any // a struct would take "Type" too
			return json.Unmarshal(value, &entry) == nil && (entry["type"] == "api" || entry["type"] == "oauth")
		})
	}
	return func(file, other []byte) ([]byte, []byte, bool) { return file, other, true }
}

func keyLines(file, other []byte) (login, merged []byte, ok bool) {
	isKey := regexp.MustCompile(`^[A-Z]+_API_KEY=(?:[\w.-]+|"[\w.-]+")$`)
	for line := range bytes.Lines(file) {
		if line = bytes.TrimSuffix(line, []byte("\n")); isKey.Match(line) {
			login = append(append(login, line...), '\n')
		} else {
			merged = append(append(merged, line...), '\n')
		}
	}
	return login, append(merged, other...), true
}

// members is the format of a JSON object, which may follow lines of comment.
func members(isLogin func(key string, value json.RawMessage) bool) format {
	type object = map[string]json.RawMessage
	encode := func(o object) (data []byte) {
		if len(o) > 0 {
			data, _ = json.MarshalIndent(o, "", "  ") // it was decoded from JSON
		}
		return data
	}
	return func(file, other []byte) ([]byte, []byte, bool) {
		for file = bytes.TrimSpace(file); bytes.HasPrefix(file, []byte("//")); file = bytes.TrimSpace(file) {
			_, file, _ = bytes.Cut(file, []byte("\n"))
		}
		var all, theirs object
		if len(file) > 0 && json.Unmarshal(file, &all) != nil {
			return nil, nil, false
		}
		_ = json.Unmarshal(other, &theirs) // empty after a logout
		login, merged := object{}, object{}
		for key, value := range all {
			if isLogin(key, value) {
				login[key] = value
			} else {
				merged[key] = value
			}
		}
		maps.Copy(merged, theirs)
		return encode(login), encode(merged), true
	}
}
