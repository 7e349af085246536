package policy

import (
	"bytes"
	"embed"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed presets/*.yaml
var presetFiles embed.FS

// presetNames returns the names of the built-in presets.
func presetNames() []string {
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
	fresh := &layer{name: "preset " + name, dir: l.workspace}
	return l.once(name, fresh, from, depth, func() ([]byte, bool) {
		data, err := presetFiles.ReadFile("presets/" + name + ".yaml")
		if err != nil {
			l.fail(from, choose(name, "presets", presetNames())+" (in extends, a file is written ./NAME)", "unknown preset %q", name)
		}
		fresh.extends = []*layer{l.registries(name)}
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

// pick chooses presets by their first lines. "# picked by command: a b" names an agent's programs and packages,
// and "# picked by file: a b" the manifests at the workspace root, which count only with manifests.
func pick(workspace string, command []string, manifests bool) []string {
	program, fetcher := launched(command)
	present := func(name string) bool { return exists(filepath.Join(workspace, name)) }
	var agents, toolchains []string
	for _, name := range presetNames() {
		data, _ := presetFiles.ReadFile("presets/" + name + ".yaml")
		first := string(data[:max(0, bytes.IndexByte(data, '\n'))])
		if names, ok := strings.CutPrefix(first, "# picked by command:"); ok && slices.Contains(strings.Fields(names), program) {
			agents = append(agents, name)
		} else if names, ok := strings.CutPrefix(first, "# picked by file:"); ok && manifests && slices.ContainsFunc(strings.Fields(names), present) {
			toolchains = append(toolchains, name)
		}
	}
	if agents != nil && fetcher != "" && !slices.Contains(toolchains, fetcher) {
		toolchains = append(toolchains, fetcher)
	}
	return append(agents, toolchains...)
}

// Toolchains returns the presets that the manifests in a folder call for.
func Toolchains(dir string) []string { return pick(dir, nil, true) }

// launched returns the program or package that a command runs, looking through env, npx and their like, and the
// preset that such a launcher needs to download it.
func launched(command []string) (program, fetcher string) {
	for i, word := range command {
		switch base := filepath.Base(word); {
		case oneOf(base, "npx", "bunx", "pnpx"),
			oneOf(base, "npm", "pnpm", "yarn", "bun") && i+1 < len(command) && oneOf(command[i+1], "exec", "dlx", "x"):
			fetcher = "node"
		case oneOf(base, "uvx", "pipx"):
			fetcher = "python"
		case base == "env", fetcher != "" && oneOf(word, "exec", "dlx", "x", "run"):
		case i > 0 && oneOf(command[i-1], "-u", "--unset", "-C", "--chdir", "--python", "--with"): // a flag's value
		case i > 0 && (strings.HasPrefix(word, "-") || fetcher == "" && strings.Contains(word, "=")):
		case word == "agent": // Cursor's, but too common a name to go by
			path, _ := exec.LookPath(word)
			path, _ = filepath.EvalSymlinks(path)
			return filepath.Base(path), ""
		default:
			if strings.HasPrefix(word, "@") {
				base = word
			}
			if at := strings.LastIndexByte(base, '@'); at > 0 {
				base = base[:at]
			}
			return base, fetcher
		}
	}
	return "", ""
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
