package policy

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// A key is a field of Settings, or of something in it, that a policy file can set.
type key struct {
	name     string
	path     string // such as "network.allowed.ports"
	index    int
	required bool
	typ      reflect.Type
	tag      reflect.StructTag
}

// keysOf returns the keys of a struct type that is found at path.
func keysOf(t reflect.Type, path string) []key {
	if path != "" {
		path += "."
	}
	keys := make([]key, 0, t.NumField())
	for i := range t.NumField() {
		f := t.Field(i)
		if tag, ok := f.Tag.Lookup("key"); ok {
			name, required := strings.CutSuffix(tag, ",required")
			keys = append(keys, key{name, path + name, i, required, f.Type, f.Tag})
		}
	}
	return keys
}

func (k key) enum() []string {
	if words := k.tag.Get("enum"); words != "" {
		return strings.Split(words, ",")
	}
	return nil
}

// isMapping reports whether a type is written as a mapping with fixed keys.
func isMapping(t reflect.Type) bool {
	return t.Kind() == reflect.Struct && t.Field(0).Tag.Get("key") != ""
}

// originOf returns the field in which an entry of a list notes where it was written, or nil if it has none.
func originOf(entry reflect.Value) *Origin {
	if isMapping(entry.Type()) {
		if field := entry.FieldByName("Origin"); field.IsValid() {
			at, _ := reflect.TypeAssert[*Origin](field.Addr())
			return at
		}
	}
	return nil
}

// A setting names a value outside any list, or with item one item of a list or one name in a map.
type setting struct{ path, item string }

// A decoder lays YAML over Settings, lowest layer first. It walks the nodes itself, because the library
// drops nulls and tagged values without a word, and stops at the first mistake.
type decoder struct {
	layer     *layer
	workspace string
	origins   map[setting]Origin
	keys      map[string][]key // by the path of their mapping
	problems  Problems
	values    int // counted, because aliases multiply them
}

func (d *decoder) at(n *yaml.Node) Origin { return Origin{d.layer.name, n.Line, n.Column} }

func (d *decoder) fail(n *yaml.Node, fix, format string, args ...any) {
	d.problems = append(d.problems, problemf(d.at(n), fix, format, args...))
}

// open returns the node that n stands for, or nil after reporting that it holds no value.
func (d *decoder) open(n *yaml.Node, k key) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	if d.values++; d.values == maxValues {
		d.fail(n, "use fewer aliases", "the policy expands to more than %d values", maxValues)
	}
	switch {
	case d.values >= maxValues || len(d.problems) > maxProblems:
	case n.Tag == "!!binary":
		data, err := base64.StdEncoding.DecodeString(n.Value)
		if err == nil {
			return &yaml.Node{Kind: yaml.ScalarNode, Value: string(data), Line: n.Line, Column: n.Column}
		}
		d.fail(n, "write it as text", "the value is not base64")
	case n.Style&yaml.TaggedStyle != 0 && n.Tag != "!!str":
		d.fail(n, `there is no negation: put a rule for the exception first, as the first match wins. Quote a "!" that is meant as text`,
			"YAML reads an unquoted %s as a tag", n.Tag)
	case n.Tag == "!!null" && n.Value != "":
		d.fail(n, fmt.Sprintf("give a value, or write %q in quotes", n.Value), "%s: YAML reads an unquoted %s as no value", k.path, n.Value)
	case n.Tag == "!!null":
		d.fail(n, `give a value (what belongs to a key is indented under it; "#" starts a comment; [] is an empty list), or remove the line`, "%s has no value here", k.path)
	default:
		return n
	}
	return nil
}

// value decodes n over v, and reports whether all of it was in order.
func (d *decoder) value(n *yaml.Node, v reflect.Value, k key) bool {
	before := len(d.problems)
	if n = d.open(n, k); n == nil {
		return false
	}
	switch t := v.Type(); {
	case t == reflect.TypeFor[Perm]():
		d.permissions(n, v, k)
	case t == reflect.TypeFor[Argv]() && n.Kind == yaml.ScalarNode:
		d.scalar(n, v, k)
	case isMapping(t):
		d.mapping(n, v, k)
	case t.Kind() == reflect.Slice:
		d.list(n, v, k)
	case t.Kind() == reflect.Map:
		d.table(n, v, k)
	default:
		d.scalar(n, v, k)
		d.origins[setting{path: k.path}] = d.at(n)
	}
	return len(d.problems) == before
}

// items takes one value for a list of one.
func items(n *yaml.Node) []*yaml.Node {
	if n.Kind == yaml.SequenceNode {
		return n.Content
	}
	return []*yaml.Node{n}
}

// list puts the items of n in front of those of the lower layers.
func (d *decoder) list(n *yaml.Node, v reflect.Value, k key) {
	nodes := items(n)
	if len(nodes) == 0 && (k.required || v.Type() == reflect.TypeFor[Argv]() || oneOf(k.name, "subcommand", "ports", "methods", "paths", "detect")) {
		d.fail(n, "name at least one, or remove the entry", "%s is an empty list", k.path)
	}
	if n.Kind == yaml.ScalarNode && oneOf(k.name, "args", "subcommand") && strings.ContainsAny(strings.TrimSpace(n.Value), " \t") {
		fix := "write a list, such as [push, origin]"
		if k.name == "subcommand" { // its list is of alternatives, so [stash, push] would match every push
			fix = "keep the first word here, and put the rest in args"
		}
		d.fail(n, fix, "%s holds several words, and would match only one argument that has them all", k.path)
	}
	list := reflect.MakeSlice(v.Type(), len(nodes), len(nodes)+v.Len())
	for i, item := range nodes {
		e := list.Index(i)
		ok := d.value(item, e, k)
		if at := originOf(e); at != nil {
			*at = d.at(cmp.Or(item.Alias, item))
		} else if ok {
			d.origins[setting{k.path, itemName(e)}] = d.at(item)
		}
	}
	if len(nodes) > 0 {
		v.Set(reflect.AppendSlice(list, v))
	}
}

func (d *decoder) permissions(n *yaml.Node, v reflect.Value, k key) {
	var all Perm
	for _, item := range items(n) {
		var words string
		if !d.value(item, reflect.ValueOf(&words).Elem(), k) {
			continue
		}
		for word := range strings.SplitSeq(words, ",") {
			word = strings.TrimSpace(word)
			perm, err := ParsePerm(strings.ToLower(word))
			if err != nil || word == "" {
				d.fail(item, choose(word, "permissions", permNames()), "unknown permission %q", word)
			}
			all |= perm
		}
	}
	v.Set(reflect.ValueOf(all))
}

func (d *decoder) isMap(n *yaml.Node, k key, example string) bool {
	if n.Kind == yaml.MappingNode {
		return true
	}
	fix := fmt.Sprintf(`write keys such as "%s: ...", with a space after the colon and no dash before`, example)
	if strings.Contains(n.Value, "\u00a0") {
		fix = noBreakFix
	}
	d.fail(n, fix, "%s must be a mapping", cmp.Or(k.path, "a policy"))
	return false
}

// table decodes a mapping whose keys the user chooses.
func (d *decoder) table(n *yaml.Node, v reflect.Value, k key) {
	if !d.isMap(n, k, "NAME") {
		return
	}
	if v.IsNil() && len(n.Content) > 0 {
		v.Set(reflect.MakeMap(v.Type()))
	}
	seen := map[string]*yaml.Node{}
	for pair := range slices.Chunk(n.Content, 2) {
		name, value := reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem()
		if d.value(pair[0], name, k) && d.once(seen, name.String(), pair[0]) && d.value(pair[1], value, key{path: k.path}) {
			v.SetMapIndex(name, value)
			d.origins[setting{k.path, name.String()}] = d.at(pair[0])
		}
	}
}

func (d *decoder) once(seen map[string]*yaml.Node, name string, n *yaml.Node) bool {
	if first := seen[name]; first != nil {
		d.fail(n, `join the two, or start a new list entry with "- "`, "%q is already set on line %d", name, first.Line)
		return false
	}
	seen[name] = n
	return true
}

// keyName forgives case, and a hyphen for an underscore.
func keyName(n *yaml.Node) string {
	return strings.ReplaceAll(strings.ToLower(strings.TrimSpace(n.Value)), "-", "_")
}

func (d *decoder) mapping(n *yaml.Node, v reflect.Value, k key) {
	keys := d.keys[k.path]
	if keys == nil {
		keys = keysOf(v.Type(), k.path)
		d.keys[k.path] = keys
	}
	content := n.Content
	if _, short := keys[0].tag.Lookup("short"); short && n.Kind == yaml.ScalarNode {
		content = []*yaml.Node{{Kind: yaml.ScalarNode, Value: keys[0].name, Line: n.Line, Column: n.Column}, n}
	} else if !d.isMap(n, k, keys[0].name) {
		return
	}
	before, misspelt, seen := len(d.problems), false, map[string]*yaml.Node{}
	for pair := range slices.Chunk(content, 2) {
		name := keyName(pair[0])
		i := slices.IndexFunc(keys, func(k key) bool { return k.name == name })
		switch {
		case len(d.problems) > maxProblems:
			return
		case i < 0 || pair[0].Kind != yaml.ScalarNode:
			misspelt = true
			d.fail(pair[0], fixKey(pair[0].Value, keys), "unknown key %q%s", pair[0].Value, strings.TrimSuffix(" in "+k.path, " in "))
		case d.once(seen, name, pair[0]):
			d.value(pair[1], v.Field(keys[i].index), keys[i])
		}
	}
	for _, sub := range keys {
		if sub.required && seen[sub.name] == nil && !misspelt {
			d.fail(n, "add "+sub.name+": "+sub.tag.Get("doc"), "this entry of %s lacks %q", k.path, sub.name)
		}
	}
	if len(d.problems) == before {
		d.entry(n, v.Addr().Interface(), k, seen)
	}
}

// fixKey suggests a key of this mapping, or else says where a key of that name belongs.
func fixKey(name string, keys []key) string {
	var names, elsewhere []string
	for _, k := range keys {
		names = append(names, k.name)
	}
	var search func(t reflect.Type, path string)
	search = func(t reflect.Type, path string) {
		for _, k := range keysOf(t, path) {
			if k.name == name || k.path == name {
				elsewhere = append(elsewhere, k.path)
			}
			if k.typ.Kind() == reflect.Slice {
				k.typ = k.typ.Elem()
			}
			if isMapping(k.typ) {
				search(k.typ, k.path)
			}
		}
	}
	search(reflect.TypeFor[Settings](), "")
	if nearest(name, names) == "" && len(elsewhere) > 0 {
		return "check the indentation: did you mean " + strings.Join(elsewhere, " or ") + "?"
	}
	return choose(name, "keys here", names)
}
