// Package draft writes a policy for a person to read over. Its values and comments come from a sandbox or from a
// stranger's file, and are not trusted: whatever they hold, each stays one value or one comment.
package draft

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

// YAML is a value on one line. Build it from constants, numbers and this package's functions.
type YAML string

// Text returns a string.
func Text(s string) YAML {
	const letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	if !utf8.ValidString(s) { // YAML reads \xff as a character, not a byte
		return YAML("!!binary " + base64.StdEncoding.EncodeToString([]byte(s)))
	}
	if s != "" && strings.IndexByte(letters, s[0]) >= 0 && strings.Trim(s, letters+"0123456789_-./") == "" &&
		!slices.Contains([]string{"null", "true", "false"}, strings.ToLower(s)) {
		return YAML(s)
	}
	return YAML(strconv.Quote(s)) // YAML has all of Go's escapes
}

// List returns a list of strings or ports, or nothing for an empty one.
func List[T string | uint16](items []T) YAML {
	if len(items) == 0 {
		return ""
	}
	parts := make([]string, len(items))
	for i, item := range items {
		if parts[i] = fmt.Sprint(item); any(item) == any(parts[i]) {
			parts[i] = string(Text(parts[i]))
		}
	}
	return YAML("[" + strings.Join(parts, ", ") + "]")
}

// Map returns a mapping of keys and values in turn, without those whose value is nothing.
func Map(pairs ...YAML) YAML {
	var parts []string
	for pair := range slices.Chunk(pairs, 2) {
		if pair[1] != "" {
			parts = append(parts, string(pair[0]+": "+pair[1]))
		}
	}
	return YAML("{" + strings.Join(parts, ", ") + "}")
}

// Host returns an entry of network.allowed or network.blocked for a name or a range, in its shortest form.
func Host(host string, ports []uint16, more ...YAML) YAML {
	key := YAML("domain")
	if strings.Contains(host, "/") {
		key = "cidr"
	}
	entry := Map(append([]YAML{key, Text(host), "ports", List(ports)}, more...)...)
	if entry == Map("domain", Text(host)) {
		return Text(host)
	}
	return entry
}

// FileRule returns an entry of filesystem.rules.
func FileRule(pattern string, allow, ask policy.Perm, more ...YAML) YAML {
	pairs := []YAML{"pattern", Text(pattern), "permissions", YAML("[" + allow.String() + "]")}
	if ask != 0 {
		pairs = append(pairs, "ask", YAML("["+ask.String()+"]"))
	}
	return Map(append(pairs, more...)...)
}

// Literal returns the pattern that matches s and nothing else. A policy drops white space around it.
func Literal(s string) string {
	var out []byte
	for _, c := range []byte(s) {
		if strings.IndexByte(`\*?[]{}`, c) >= 0 {
			out = append(out, '\\')
		}
		out = append(out, c)
	}
	return string(out)
}

// Comment returns s as a line of comment.
func Comment(s string) string { return "# " + text.Safe(s) + "\n" }

// A Draft is a policy that is being written, with its keys in the order of their first use.
type Draft struct{ root section }

type section struct {
	name     string
	value    string // what follows the name on its line
	items    []string
	sections []*section
}

// Add appends an item to the list at a key such as "network.allowed", unless it is there already. It returns the
// policy that has only that item, or else why a policy cannot have it.
func (d *Draft) Add(key string, item YAML, comment string) (*policy.Policy, error) {
	alone, err := parse(key, "["+item+"]")
	if err == nil {
		s, line := d.root.at(key), "- "+string(item)
		if !slices.ContainsFunc(s.items, func(have string) bool { return have == line || strings.HasPrefix(have, line+"  # ") }) {
			s.items = append(s.items, line+trailing(comment))
		}
	}
	return alone, err
}

// Set gives a key its value, or says why it cannot have it.
func (d *Draft) Set(key string, value YAML, comment string) error {
	_, err := parse(key, value)
	if err == nil {
		d.root.at(key).value = " " + string(value) + trailing(comment)
	}
	return err
}

func trailing(comment string) string {
	if comment == "" {
		return ""
	}
	return "  # " + text.Safe(comment)
}

func parse(key string, value YAML) (*policy.Policy, error) {
	for _, name := range slices.Backward(strings.Split(key, ".")) {
		value = Map(YAML(name), value)
	}
	return policy.Parse([]byte(value))
}

func (s *section) at(key string) *section {
	for name := range strings.SplitSeq(key, ".") {
		i := slices.IndexFunc(s.sections, func(child *section) bool { return child.name == name })
		if i < 0 {
			i, s.sections = len(s.sections), append(s.sections, &section{name: name})
		}
		s = s.sections[i]
	}
	return s
}

func (d *Draft) String() string {
	var out strings.Builder
	d.root.write(&out, "")
	return out.String()
}

func (s *section) write(out *strings.Builder, indent string) {
	for _, item := range s.items {
		out.WriteString(indent + item + "\n")
	}
	for _, child := range s.sections {
		out.WriteString(indent + child.name + ":" + child.value + "\n")
		child.write(out, indent+"  ")
	}
}
