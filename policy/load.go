package policy

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/belay-sandbox/belay/internal/preset"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/unit"
)

const (
	maxFileSize = 1 << 20
	maxRules    = 10_000
	maxDepth    = 16
	maxValues   = 1_000_000
	maxProblems = 100
)

// Options says where the layers of a policy come from. All of it is optional.
type Options struct {
	Workspace string        // default: the current folder
	File      string        // read in place of the workspace's belay.yaml, and trusted
	Command   []string      // what will run, for picking an agent's preset
	Presets   []string      // --preset
	Allow     []string      // --allow: hosts, in the short form of network.allowed
	Publish   []uint16      // --publish
	Timeout   time.Duration // --timeout
	Overrides []byte        // YAML, above all of those
	Saved     string        // the file of saved approvals: the top layer
}

// loaded is what a Policy knows about where it came from.
type loaded struct {
	workspace string // absolute, with symlinks resolved; empty after Parse
	options   Options
	files     []string
	picked    []string
	origins   map[setting]Origin
	without   func() Settings // the same policy without the workspace's belay.yaml; nil if that is not in use
}

// A layer is one parsed file, preset or flag.
type layer struct {
	name    string // for people
	dir     string // where its relative paths start
	root    *yaml.Node
	extends []*layer
	loading bool
	secrets map[string]string // the values of its credentials, by variable
}

// A loader reads layers, each once.
type loader struct {
	workspace string
	layers    map[string]*layer // by absolute path or preset name
	files     []string
	problems  Problems
}

// Parse returns the policy in one YAML document, over the defaults and whatever it extends.
// Relative paths start at the current folder. The error is a Problems.
func Parse(data []byte) (*Policy, error) {
	l := &loader{layers: map[string]*layer{}}
	return l.policy(loaded{}, flatten(l.parse(&layer{name: "policy"}, data, 0)))
}

// Load reads and merges every layer of a workspace's policy. It does not ask whether the workspace's
// belay.yaml is trusted: see Grants. The error of a policy with mistakes is a Problems.
func Load(o Options) (*Policy, error) {
	workspace, err := state.Resolve(o.Workspace)
	if err != nil {
		return nil, err
	}
	l := &loader{workspace: workspace, layers: map[string]*layer{}}
	var user, file *layer
	if dir := configDir(); dir != "" {
		user = l.optional(filepath.Join(dir, "belay/policy.yaml"))
	}
	switch o.File {
	case "":
		file = l.optional(filepath.Join(workspace, policyFileName))
	case os.DevNull:
		file = &layer{}
	default:
		file = l.file(o.File, Origin{File: "--policy"}, 0)
	}
	from := loaded{workspace: workspace, options: o}
	if file == nil {
		from.picked = preset.Pick(o.Command, preset.Projects(workspace)...)
	} else {
		from.picked = preset.Pick(o.Command)
	}
	picked := l.presets(from.picked)
	above := append(l.presets(o.Presets), l.flags(o)...)
	if o.Saved != "" {
		above = append(above, l.optional(o.Saved))
	}
	layers := flatten(slices.Concat(picked, []*layer{user, file}, above)...)
	if o.File == "" && file != nil {
		from.without = func() Settings {
			// The toolchains would have been picked. Only those that the file takes whole count, or it could
			// copy a preset's hosts and leave out its refusals.
			var would []*layer
			for _, name := range preset.Pick(o.Command, preset.Projects(workspace)...) {
				if slices.Contains(layers, l.layers[name]) {
					would = append(would, l.layers[name])
				}
			}
			s, _ := l.merge(flatten(slices.Concat(would, []*layer{user}, above)...))
			return s
		}
	}
	return l.policy(from, layers)
}

func configDir() string {
	if dir := os.Getenv("XDG_CONFIG_HOME"); filepath.IsAbs(dir) {
		return dir
	}
	if home := os.Getenv("HOME"); filepath.IsAbs(home) {
		return filepath.Join(home, ".config")
	}
	return ""
}

func (l *loader) fail(at Origin, fix, format string, args ...any) *layer {
	l.problems = append(l.problems, problemf(at, fix, format, args...))
	return nil
}

func (l *loader) flags(o Options) []*layer {
	var layers []*layer
	add := func(flag, section, name, value string) {
		root := mappingNode(textNode(section), mappingNode(textNode(name), textNode(value)))
		layers = append(layers, &layer{name: flag, root: root})
	}
	for _, host := range slices.Backward(o.Allow) {
		add("--allow", "network", "allowed", host)
	}
	for _, port := range slices.Backward(o.Publish) {
		add("--publish", "network", "publish", strconv.Itoa(int(port)))
	}
	if o.Timeout != 0 {
		add("--timeout", "limits", "timeout", unit.FormatDuration(o.Timeout))
	}
	if len(o.Overrides) > 0 {
		layers = append(layers, l.parse(&layer{name: "overrides", dir: l.workspace}, o.Overrides, 0))
	}
	return layers
}

func textNode(s string) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Value: s} }

func mappingNode(pairs ...*yaml.Node) *yaml.Node {
	return &yaml.Node{Kind: yaml.MappingNode, Content: pairs}
}

// optional returns nil for a file that does not exist. A link to nowhere is a mistake.
func (l *loader) optional(path string) *layer {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		l.files = append(l.files, path)
		return nil
	}
	return l.file(path, Origin{File: path}, 0)
}

func (l *loader) file(path string, from Origin, depth int) *layer {
	if abs, err := filepath.Abs(path); err == nil {
		path = abs
	}
	name := path
	if rel := pathsIn(l.workspace, path); rel != nil {
		name = rel[0]
	}
	return l.once(path, &layer{name: name, dir: filepath.Dir(path)}, from, depth, func() ([]byte, bool) {
		l.files = append(l.files, linksTo(path)...)
		data, err := readRegular(path)
		if err != nil {
			l.fail(from, "name a YAML file that you can read", "cannot read the policy: %v", err)
		}
		return data, err == nil
	})
}

func (l *loader) preset(name string, from Origin, depth int) *layer {
	name = strings.ToLower(name)
	fresh := &layer{name: "preset " + name, dir: l.workspace}
	return l.once(name, fresh, from, depth, func() ([]byte, bool) {
		data, _, found := preset.Read(name)
		if !found {
			l.fail(from, choose(name, "presets", preset.Names())+" (in extends, a file is written ./NAME)", "unknown preset %q", name)
		}
		fresh.extends = []*layer{l.registries(name)}
		return data, found
	})
}

func (l *loader) presets(names []string) (layers []*layer) {
	for _, name := range names {
		layers = append(layers, l.preset(name, Origin{File: "--preset"}, 0))
	}
	return layers
}

func (l *loader) once(id string, fresh *layer, from Origin, depth int, read func() ([]byte, bool)) *layer {
	known := l.layers[id]
	switch {
	case known != nil && known.loading:
		return l.fail(from, "remove this entry", "extends goes round in a circle through %s", known.name)
	case known != nil:
		return known
	case depth > maxDepth:
		return l.fail(from, "list the files side by side in one extends", "extends is more than %d deep", maxDepth)
	}
	data, ok := read()
	if !ok {
		return nil
	}
	l.layers[id] = fresh
	return l.parse(fresh, data, depth)
}

// parse fills in a layer, and loads what it extends.
func (l *loader) parse(y *layer, data []byte, depth int) *layer {
	root, problems := parseYAML(y.name, data)
	y.root, l.problems = root, append(l.problems, problems...)
	if root == nil || root.Kind != yaml.MappingNode {
		return y
	}
	y.loading = true
	d := &decoder{layer: y} // its problems are found again when the layer is merged
	for pair := range slices.Chunk(root.Content, 2) {
		if keyName(pair[0]) == "extends" && d.open(pair[1], key{}) != nil {
			for _, n := range items(d.open(pair[1], key{})) {
				y.extends = append(y.extends, l.extended(d, d.open(n, key{}), depth+1))
			}
		}
	}
	y.loading = false
	return y
}

// extended returns the layer that an item of extends names, or nil.
func (l *loader) extended(d *decoder, n *yaml.Node, depth int) *layer {
	if n == nil || strings.TrimSpace(n.Value) == "" {
		return nil
	}
	name := strings.TrimSpace(n.Value)
	if !strings.ContainsAny(name, "./") {
		return l.preset(name, d.at(n), depth)
	}
	path, err := d.hostPath(name)
	if err != nil {
		return l.fail(d.at(n), err.Error(), "extends cannot be %q", name)
	}
	return l.file(path, d.at(n), depth)
}

// readRegular neither waits on a pipe nor reads a device for ever: belay.yaml may be a link to anything.
func readRegular(path string) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, cmp.Or(err, errors.New(path+" is not a regular file"))
	}
	return io.ReadAll(io.LimitReader(f, maxFileSize+1))
}

// linksTo returns every symlink on the way to a file, and then the file: a change to any of them changes
// what is read.
func linksTo(path string) []string {
	var found []string
	at, rest := "/", path
	for rest != "" && len(found) < 40 {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		next := filepath.Join(at, name)
		target, err := os.Readlink(next)
		if err != nil {
			at = next
			continue
		}
		if found, rest = append(found, next), target+"/"+rest; filepath.IsAbs(target) {
			at = "/"
		}
	}
	return append(found, at)
}

func (l *loader) policy(from loaded, layers []*layer) (*Policy, error) {
	s, d := l.merge(layers)
	if len(d.problems) > maxProblems {
		d.problems = append(d.problems[:maxProblems], problemf(Origin{File: d.problems[maxProblems].Origin.File}, "fix those above first", "there are more mistakes"))
	}
	if len(d.problems) > 0 {
		return nil, d.problems
	}
	from.origins, from.files = d.origins, unique(l.files, itself)
	return compile(s, from)
}

// Files returns the absolute paths of the files that the policy was read from, of the symlinks that led to
// them, and of those that would be read if they existed.
func (p *Policy) Files() []string { return slices.Clone(p.files) }

// Options returns what Load was given.
func (p *Policy) Options() Options { return p.options }

// Picked returns the presets that Load chose by itself.
func (p *Policy) Picked() []string { return slices.Clone(p.picked) }
