package policy

import (
	"encoding/base64"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/internal/unit"
)

// A leaf is a key that is no section: a single value, a list or a map.
type leaf struct {
	key
	field []int // from Settings
	live  bool
}

func (l leaf) of(s *Settings) reflect.Value { return reflect.ValueOf(s).Elem().FieldByIndex(l.field) }

var leaves = sync.OnceValue(func() []leaf {
	var all []leaf
	var walk func(parent leaf)
	walk = func(parent leaf) {
		for _, k := range keysOf(parent.typ, parent.path) {
			_, live := k.tag.Lookup("live")
			if l := (leaf{k, append(slices.Clip(parent.field), k.index), live || parent.live}); isMapping(k.typ) {
				walk(l)
			} else {
				all = append(all, l)
			}
		}
	}
	walk(leaf{key: key{typ: reflect.TypeFor[Settings]()}})
	return all
})

// flow returns a value as one line of YAML that decodes to the same value and is safe to print.
func flow(v reflect.Value) string {
	var parts []string
	switch x := v.Interface().(type) {
	case Perm:
		return "[" + x.String() + "]"
	case time.Duration:
		return unit.FormatDuration(x)
	case Size, Rate:
		return fmt.Sprint(x)
	}
	switch {
	case isMapping(v.Type()):
		for _, k := range keysOf(v.Type(), "") {
			if field := v.Field(k.index); !field.IsZero() || k.name == "permissions" {
				parts = append(parts, k.name+": "+flow(field))
			}
		}
		return "{" + strings.Join(parts, ", ") + "}"
	case v.Kind() == reflect.Slice:
		for i := range v.Len() {
			parts = append(parts, flow(v.Index(i)))
		}
		return "[" + strings.Join(parts, ", ") + "]"
	case v.Kind() == reflect.String || v.Kind() == reflect.Struct:
		return quote(fmt.Sprint(v.Interface()))
	}
	return fmt.Sprint(v.Interface())
}

func quote(s string) string {
	switch {
	case !utf8.ValidString(s):
		return "!!binary " + base64.StdEncoding.EncodeToString([]byte(s))
	case madeOf(s, wordChars+"-./") && strings.IndexByte("0123456789-.", s[0]) < 0 && !oneOf(strings.ToLower(s), "null", "true", "false"):
		return s
	}
	return strconv.Quote(s)
}

// A line is a single value, an item of a list, or a pair of a map.
type line struct {
	text   string
	value  reflect.Value
	origin Origin
}

func (l leaf) lines(s *Settings, origins map[setting]Origin) []line {
	var lines []line
	switch v := l.of(s); v.Kind() {
	case reflect.Slice:
		for i := range v.Len() {
			item := v.Index(i)
			lines = append(lines, line{text: flow(item), value: item})
			if at := originOf(item); at != nil {
				lines[i].origin = *at
			} else {
				lines[i].origin = origins[setting{l.path, itemName(item)}]
			}
		}
	case reflect.Map:
		for name, value := range v.Seq2() {
			lines = append(lines, line{flow(name) + ": " + flow(value), value, origins[setting{l.path, name.String()}]})
		}
		slices.SortFunc(lines, func(a, b line) int { return strings.Compare(a.text, b.text) })
	default:
		lines = []line{{flow(v), v, origins[setting{path: l.path}]}}
	}
	return lines
}

// itemName tells the items of a list apart.
func itemName(v reflect.Value) string {
	if v.Kind() == reflect.String {
		return v.String()
	}
	return flow(v)
}

// YAML returns the merged policy as one file that means the same. A comment says where each value came from.
func (p *Policy) YAML() []byte {
	var out []byte
	var open []string
	for _, l := range leaves() {
		v := l.of(&p.Settings)
		if _, set := p.origins[setting{path: l.path}]; l.path == "extends" || v.IsZero() && !set {
			continue
		}
		names := strings.Split(l.path, ".")
		indent := ""
		for i, name := range names[:len(names)-1] {
			if i >= len(open) || !slices.Equal(open[:i+1], names[:i+1]) {
				out = fmt.Appendf(out, "%s%s:\n", indent, name)
			}
			indent += "  "
		}
		open = names
		prefix := indent + l.name + ": "
		if v.Kind() == reflect.Slice || v.Kind() == reflect.Map {
			out = fmt.Appendf(out, "%s%s:\n", indent, l.name)
			if prefix = indent + "  "; v.Kind() == reflect.Slice {
				prefix += "- "
			}
		}
		for _, line := range l.lines(&p.Settings, p.origins) {
			out = fmt.Appendf(out, "%-48s # %s\n", prefix+line.text, text.Safe(line.origin.String()))
		}
	}
	return out
}
