// Package convert turns the policies of other sandboxes, agentsh and srt, into belay's. The input is not trusted.
// Where the two differ it takes the stricter reading, and where it cannot, it says so in a Note.
package convert

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/belay-sandbox/belay/internal/draft"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/policy"
)

// MaxSize is the size of the largest input.
const MaxSize = 1 << 20

// Places are the absolute folders that the original's paths are read against.
type Places struct{ Workspace, Home string }

// A Note is a difference between the original and the result.
type Note struct {
	Wider   bool // the result permits something that the original did not
	Text    string
	Sources []string // the places in the original that it is about
}

// A Result is a policy that loads, with its notes in comments at the top.
type Result struct {
	YAML  string
	Notes []Note
}

type converter struct {
	Places
	out   draft.Draft
	notes []Note
}

// Convert tells the format from the keys.
func Convert(data []byte, places Places) (Result, error) {
	if len(data) > MaxSize {
		return Result{}, errors.New("it is larger than 1 MiB")
	}
	data, err := plainYAML(data)
	var keys map[string]any
	if err == nil {
		err = yaml.Unmarshal(data, &keys)
	}
	c, format := &converter{Places: places}, "an agentsh policy"
	_ = c.out.Set("version", "1", "")
	switch {
	case err != nil:
	case keys["version"] != nil && keys["name"] != nil:
		err = c.agentsh(data)
	case hasAny(keys["network"], "allowedDomains", "deniedDomains") || hasAny(keys["filesystem"], "denyRead", "allowWrite", "denyWrite"):
		format, err = "srt settings", c.srt(data)
	default:
		err = hint.Errorf("an agentsh policy has version and name, and srt settings have network.allowedDomains", "it is neither an agentsh policy nor srt settings")
	}
	if err != nil {
		return Result{}, err
	}
	head := draft.Comment("Converted from " + format + ". An agent's preset and your own policy.yaml add to it.")
	head += c.listNotes(true, "WIDER than the original:") + c.listNotes(false, "Not carried over, or stricter than the original:")
	result := Result{head + "\n" + c.out.String(), c.notes}
	if _, err := policy.Parse([]byte(result.YAML)); err != nil {
		return Result{}, fmt.Errorf("the result would not load: %w", err)
	}
	return result, nil
}

func (c *converter) listNotes(wider bool, title string) string {
	list := "#\n" + draft.Comment(title)
	for _, n := range c.notes {
		if n.Wider == wider {
			list += draft.Comment("- "+n.Text) + draft.Comment("    in "+strings.Join(n.Sources, ", "))
		}
	}
	return list
}

func hasAny(section any, keys ...string) bool {
	members, _ := section.(map[string]any)
	return slices.ContainsFunc(keys, func(key string) bool { return members[key] != nil })
}

const maxNotes = 200 // and sources of each

func (c *converter) note(wider bool, source, format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	if text = text[:min(len(text), 500)]; len(c.notes) >= maxNotes {
		text = "there are more differences than can be listed"
	}
	i := slices.IndexFunc(c.notes, func(n Note) bool { return n.Wider == wider && n.Text == text })
	if i < 0 {
		i, c.notes = len(c.notes), append(c.notes, Note{Wider: wider, Text: text})
	}
	if n := &c.notes[i]; len(n.Sources) == maxNotes {
		n.Sources[maxNotes-1] = "and more"
	} else if !slices.Contains(n.Sources, source) {
		n.Sources = append(n.Sources, source)
	}
}

func (c *converter) wider(source, format string, args ...any) { c.note(true, source, format, args...) }

func (c *converter) dropped(source, format string, args ...any) {
	c.note(false, source, format, args...)
}

// add appends an item to a list, and notes it if belay cannot take it. To lose what restricts makes the result wider.
func (c *converter) add(source string, restricts bool, key string, item draft.YAML, comment string) bool {
	_, err := c.out.Add(key, item, comment)
	if err != nil {
		c.note(restricts, source, "%s cannot have %s", key, item)
	}
	return err == nil
}

func (c *converter) set(source string, restricts bool, key string, value draft.YAML) {
	if c.out.Set(key, value, "") != nil {
		c.note(restricts, source, "%s cannot be %s", key, value)
	}
}

// rest holds the keys of a mapping that were not converted.
type rest map[string]any

// leftOver notes such keys. Any of them may have restricted something, unless it is named as one that only grants.
func (c *converter) leftOver(source string, keys rest, grants ...string) {
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		if value := fmt.Sprint(keys[key]); keys[key] != nil && value != "false" && value != "[]" && value != "map[]" {
			c.note(!slices.Contains(grants, key), strings.TrimPrefix(source+"."+key, "."), "belay has no such setting")
		}
	}
}

// A rule is what the rules for files, hosts and commands share.
type rule struct {
	source string // its place in the original
	name   string
	effect policy.Effect
	reason string
}

func (r rule) restricts() bool { return r.effect != policy.Allow }

func (r rule) reasonYAML() draft.YAML {
	if r.reason == "" || !r.restricts() {
		return ""
	}
	return draft.Text(r.reason)
}

func stricter(a, b policy.Effect) bool {
	return a == policy.Deny && b != policy.Deny || a == policy.Ask && b == policy.Allow
}
