// Package preset holds the built-in policies, and picks those that a command and a workspace call for. The names of
// a workspace's files are all that it reads of it.
package preset

import (
	"bytes"
	"embed"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/belay-sandbox/belay/internal/hostexec"
)

//go:embed *.yaml
var files embed.FS

// Names returns the names of the presets.
func Names() []string {
	entries, _ := files.ReadDir(".") // embedded, so it is there
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = strings.TrimSuffix(e.Name(), ".yaml")
	}
	return names
}

// Read returns the two halves of a preset's YAML. The tests describe the preset alone, and so are no part of a
// policy that uses it.
func Read(name string) (settings, tests []byte, found bool) {
	data, err := files.ReadFile(strings.ToLower(name) + ".yaml")
	settings, _, _ = bytes.Cut(data, []byte("\ntests:"))
	return settings, data[len(settings):], err == nil
}

type signs struct {
	preset string
	names  []string
}

// agents are known by their programs and packages.
var agents = [...]signs{
	{"aider", []string{"aider", "aider-chat"}},
	{"claude-code", []string{"claude", "@anthropic-ai/claude-code"}},
	{"codex", []string{"codex", "@openai/codex"}},
	{"copilot-cli", []string{"copilot", "@github/copilot"}},
	{"cursor-cli", []string{"cursor-agent"}},
	{"gemini-cli", []string{"gemini", "@google/gemini-cli"}},
	{"goose", []string{"goose"}},
	{"opencode", []string{"opencode", "opencode-ai"}},
}

// toolchains are known by their manifests.
var toolchains = [...]signs{
	{"go", []string{"go.mod", "go.work"}},
	{"java", []string{"pom.xml", "build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts"}},
	{"node", []string{"package.json"}},
	{"python", []string{"pyproject.toml", "requirements.txt", "setup.py", "Pipfile"}},
	{"ruby", []string{"Gemfile", "gems.rb"}},
	{"rust", []string{"Cargo.toml"}},
}

// Pick returns the preset of the agent that a command runs, and those of the toolchains with a manifest in one of
// the folders or that must download the agent.
func Pick(command []string, folders ...string) (picked []string) {
	program, fetcher := launched(command)
	for _, agent := range agents {
		if slices.Contains(agent.names, program) {
			picked = append(picked, agent.preset)
		}
	}
	if picked == nil {
		fetcher = ""
	}
	present := func(name string) bool {
		return slices.ContainsFunc(folders, func(folder string) bool { return exists(folder + "/" + name) })
	}
	for _, toolchain := range toolchains {
		if toolchain.preset == fetcher || slices.ContainsFunc(toolchain.names, present) {
			picked = append(picked, toolchain.preset)
		}
	}
	return picked
}

// Projects returns the folders of a workspace whose manifests count. A start cannot wait for a walk, so they are the
// root, the folders on the way from there to the current one, and those with the usual names for a project's parts.
func Projects(workspace string) []string {
	folders := []string{workspace}
	for dir, _ := syscall.Getwd(); dir != workspace && hostexec.Within(dir, workspace); dir = filepath.Dir(dir) {
		folders = append(folders, dir)
	}
	for _, name := range [...]string{"api", "app", "backend", "client", "frontend", "server", "ui", "web"} {
		if exists(workspace + "/" + name) {
			folders = append(folders, workspace+"/"+name)
		}
	}
	return folders
}

func exists(path string) bool { return syscall.Lstat(path, new(syscall.Stat_t)) == nil }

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

func oneOf(s string, words ...string) bool { return slices.Contains(words, s) }
