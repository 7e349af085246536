package policy

import (
	"bytes"
	"embed"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed presets/*.yaml
var presetFiles embed.FS

// Presets returns the names of the built-in presets.
func Presets() []string {
	entries, _ := presetFiles.ReadDir("presets") // embedded, so it is there
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = strings.TrimSuffix(e.Name(), ".yaml")
	}
	return names
}

// PresetTests returns the tests of a preset, which come last in its file. They describe the preset alone, and
// so are not among the Tests of a policy that uses it.
func PresetTests(name string) ([]Test, error) {
	data, err := presetFiles.ReadFile("presets/" + strings.ToLower(name) + ".yaml")
	if err != nil {
		return nil, err
	}
	l := &loader{layers: map[string]*layer{}}
	s, d := l.merge(flatten(l.parse(&layer{name: "preset " + name}, data, 0)))
	if len(d.problems) > 0 {
		return nil, d.problems
	}
	return s.Tests, nil
}

func (l *loader) preset(name string, from Origin, depth int) *layer {
	name = strings.ToLower(name)
	return l.once(name, &layer{name: "preset " + name, dir: l.workspace}, from, depth, func() ([]byte, bool) {
		data, err := presetFiles.ReadFile("presets/" + name + ".yaml")
		if err != nil {
			l.fail(from, choose(name, "presets", Presets())+" (in extends, a file is written ./NAME)", "unknown preset %q", name)
		}
		// Parsing is most of the cost of loading, and a preset's tests are often its larger half.
		data, _, _ = bytes.Cut(data, []byte("\ntests:"))
		return data, err == nil
	})
}

func (l *loader) presets(names []string) []*layer {
	var layers []*layer
	for _, name := range names {
		layers = append(layers, l.preset(name, Origin{File: "--preset"}, 0))
	}
	return layers
}

// pick chooses presets by their first lines. "# picked by command: a b" matches the command's base name,
// and with manifests "# picked by file: a b" matches a file at the workspace root.
func pick(workspace string, command []string, manifests bool) []string {
	present := func(name string) bool { return exists(filepath.Join(workspace, name)) }
	return slices.DeleteFunc(Presets(), func(name string) bool {
		data, _ := presetFiles.ReadFile("presets/" + name + ".yaml")
		first := string(data[:max(0, bytes.IndexByte(data, '\n'))])
		if names, ok := strings.CutPrefix(first, "# picked by command:"); ok && len(command) > 0 {
			return !slices.Contains(strings.Fields(names), filepath.Base(command[0]))
		}
		names, ok := strings.CutPrefix(first, "# picked by file:")
		return !ok || !manifests || !slices.ContainsFunc(strings.Fields(names), present)
	})
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
