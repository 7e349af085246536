package rootfs

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/jail"
)

// A manager is a tool under $HOME whose programs need more than their own prefix.
type manager struct {
	dir      string   // a program in here brings the whole folder, unless only is set
	only     []string // what it brings instead
	variable string   // moves dir, and is then passed in
}

var managers = [...]manager{
	{dir: ".pyenv", variable: "PYENV_ROOT"},
	{dir: ".rbenv", variable: "RBENV_ROOT"},
	{dir: ".nodenv", variable: "NODENV_ROOT"},
	{dir: ".goenv", variable: "GOENV_ROOT"},
	{dir: ".jenv", variable: "JENV_ROOT"},
	{dir: ".volta", variable: "VOLTA_HOME"},
	{dir: ".rvm"},
	{dir: ".sdkman/candidates"},
	{dir: ".asdf", variable: "ASDF_DATA_DIR", only: []string{".asdf", ".tool-versions"}},
	{dir: ".local/share/mise", variable: "MISE_DATA_DIR", only: []string{".local/share/mise", ".tool-versions"}},
	{dir: ".local/share/pnpm", only: []string{".local/share/pnpm/global", ".local/share/pnpm/.tools", ".local/share/pnpm/nodejs"}},
	{dir: ".local/share/uv", only: []string{".local/share/uv/tools", ".local/share/uv/python"}},
	{dir: ".local/share/cursor-agent"},
	{dir: ".codex/packages/standalone"}, // Codex unpacks its daemon beside this
	{dir: ".claude/local"},
	{dir: ".linuxbrew"},
}

// toolchains shows the programs on the user's PATH, read-only, with what they need to run. It names what to show
// rather than what to leave out, because ~/.cargo, ~/.local/share and their like keep credentials too.
func (p *Plan) toolchains() {
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if len(dir) > 6 && strings.HasPrefix(dir, "/mnt/") && dir[6] == '/' {
			continue // WSL appends the Windows PATH, which is slow to read and cannot run inside
		}
		real, ok := p.config.Writable.Resolve(dir)
		if !ok {
			continue
		}
		if !p.isSystem(real) && p.show(real) {
			p.installation(real + "/program")
			p.linkedPrograms(real)
		}
		p.alias(dir, real)
	}
	p.linkedPrograms("/usr/local/bin")
	for _, program := range []string{Shell(), p.config.Program} {
		if abs, err := filepath.Abs(program); err == nil && strings.Contains(program, "/") {
			p.program(abs)
		}
	}
	for _, variable := range []string{"JAVA_HOME", "GOROOT"} {
		if real, ok := p.config.Writable.Resolve(os.Getenv(variable)); ok && (p.shows(real) || selfContained(real) && p.show(real)) {
			p.Env = append(p.Env, variable+"="+real)
		}
	}
}

func (p *Plan) isSystem(real string) bool {
	return slices.ContainsFunc(p.Mounts, func(m jail.Mount) bool { return m.Kind == jail.System && hostexec.Within(real, m.Source) })
}

// show mounts a host path at its own place, and reports whether it is visible now.
func (p *Plan) show(path string) bool {
	real, ok := p.config.Writable.Resolve(path)
	// Never the home itself, nor a folder of the kind that holds everyone's files and sockets.
	if !ok || hostexec.Within(p.hostHome, real) || slices.Contains([]string{"/tmp", "/var", "/var/tmp", "/run", "/home", "/mnt"}, real) {
		return false
	}
	if !p.shows(real) {
		// What it contains needs no mount of its own any more.
		p.Mounts = slices.DeleteFunc(p.Mounts, func(m jail.Mount) bool {
			return m.Kind == jail.ReadOnly && hostexec.Within(m.Target, real)
		})
		p.add(jail.Mount{Kind: jail.ReadOnly, Source: real, Target: real})
	}
	p.alias(path, real)
	return true
}

// linkedPrograms follows the symlinks in a folder of programs, as from ~/.local/bin to where each is installed.
func (p *Plan) linkedPrograms(dir string) {
	f, err := os.Open(dir)
	if err != nil {
		return
	}
	defer f.Close()
	entries, _ := f.ReadDir(-1)
	for _, e := range entries {
		if e.Type() != fs.ModeSymlink {
			continue
		}
		if to, err := os.Readlink(dir + "/" + e.Name()); err == nil && strings.Contains(to, "/") {
			if !filepath.IsAbs(to) {
				to = filepath.Join(dir, to)
			}
			if !p.isSystem(to) {
				p.program(to)
			}
		}
	}
}

// program shows an executable and its installation.
func (p *Plan) program(path string) {
	real, ok := p.config.Writable.Resolve(path)
	if info, err := os.Stat(real); !ok || err != nil || !info.Mode().IsRegular() || info.Mode()&0o111 == 0 {
		return
	}
	if dir, ok := p.config.Writable.Resolve(filepath.Dir(path)); ok && dir+"/"+filepath.Base(path) != real {
		p.installation(dir + "/" + filepath.Base(path)) // a virtualenv's python is a link to another
	}
	p.installation(real)
	p.show(path)
}

// installation shows what the program at a real path is likely to load.
func (p *Plan) installation(program string) {
	if p.isSystem(program) {
		return
	}
	dir := filepath.Dir(program)
	prefix := filepath.Dir(dir)
	p.managed(program)
	before, _, inPackage := strings.Cut(program, "/node_modules/")
	switch {
	case inPackage:
		p.show(before + "/node_modules")
	case strings.Contains(program, "/.linuxbrew/"):
		p.show(program[:strings.Index(program, "/.linuxbrew/")] + "/.linuxbrew")
	case filepath.Base(dir) != "bin" && filepath.Base(dir) != "condabin" || p.shows(prefix):
	case prefix == p.hostHome+"/.local":
		p.show(prefix + "/lib")
	case prefix == p.hostHome:
	case selfContained(prefix):
		if p.show(prefix) {
			p.hideFiles(prefix+"/.condarc", prefix+"/pip.conf", prefix+"/etc/npmrc")
			p.linkedPrograms(dir)
		}
	default:
		for _, name := range []string{"lib", "lib64", "libexec", "include", "share"} {
			p.show(prefix + "/" + name)
		}
	}
	if _, err := os.Lstat(dir + "/rustup"); err == nil {
		root := p.root(manager{dir: ".rustup", variable: "RUSTUP_HOME"})
		if p.show(root) {
			p.Env = append(p.Env, "RUSTUP_HOME="+root)
		}
	}
}

// selfContained recognises a Go or Java distribution, a virtualenv or a conda environment.
func selfContained(prefix string) bool {
	return slices.ContainsFunc([]string{"pkg/tool", "lib/modules", "lib/tools.jar", "pyvenv.cfg", "conda-meta"}, func(mark string) bool {
		_, err := os.Lstat(prefix + "/" + mark)
		return err == nil
	})
}

func (p *Plan) root(m manager) string {
	if moved := os.Getenv(m.variable); filepath.IsAbs(moved) {
		return filepath.Clean(moved)
	}
	return p.hostHome + "/" + m.dir
}

func (p *Plan) managed(program string) {
	for _, m := range managers {
		root := p.root(m)
		if !hostexec.Within(program, root) || p.shows(root) {
			continue
		}
		if m.only == nil || root != p.hostHome+"/"+m.dir {
			p.show(root)
		}
		for _, name := range m.only {
			p.show(p.hostHome + "/" + name)
		}
		if m.variable != "" {
			p.Env = append(p.Env, m.variable+"="+root)
		}
		// pnpm's programs sit beside its store, which has to be writable and the sandbox's own.
		if store := root + "/store"; strings.HasSuffix(root, "/pnpm") && p.shows(store) {
			p.add(jail.Mount{Kind: jail.Tmpfs, Target: store, Optional: true})
		}
	}
}

// hideFiles empties the files in an installation that may hold a registry's password.
func (p *Plan) hideFiles(paths ...string) {
	for _, path := range paths {
		if _, err := os.Lstat(path); err == nil {
			p.add(jail.Mount{Kind: jail.File, Target: path})
		}
	}
}
