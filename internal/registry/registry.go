// Package registry finds out where the user's go and npm download from. It reads the files that those programs
// would, since starting either takes longer than starting a sandbox. It trusts the host's environment and dotfiles,
// and no file or program that is reached through the workspace.
package registry

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/hostexec"
)

// A Source is a place to download from.
type Source struct {
	URL      *url.URL // without a password
	Secret   string   // the token or password that it wants, if any
	Variable string   // what Settings.Files calls the secret
}

// Settings is what a toolchain needs in a sandbox to download as it does on the host. Only Sources holds secrets.
type Settings struct {
	Sources []Source
	Env     map[string]string
	Files   map[string]string // for the private home, with ${Variable} where a secret goes
}

// add notes a source, if text is one. It returns the URL's user apart.
func (s *Settings) add(text, tool string) (*Source, *url.Userinfo) {
	u, err := url.Parse(strings.TrimSpace(text))
	if err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Hostname() == "" {
		return nil, nil
	}
	user := u.User
	u.User = nil
	s.Sources = append(s.Sources, Source{URL: u, Variable: fmt.Sprintf("BELAY_%s_SECRET_%d", tool, len(s.Sources)+1)})
	return &s.Sources[len(s.Sources)-1], user
}

type host struct{ hostexec.Writable }

func (h host) read(path string) string {
	real, _ := h.Resolve(path)
	if info, err := os.Stat(real); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	data, _ := os.ReadFile(real) // the toolchain, too, goes on without a file that it cannot read
	return strings.ReplaceAll(string(data), "\x00", "")
}

// installation returns the folder above a program's own, and the file at one of the marks from there. A version
// manager's shim leads nowhere, so then any version that it has installed will do.
func (h host) installation(program, versions string, marks ...string) (root, content string) {
	path, _ := h.Look(program)
	path, _ = h.Resolve(path)
	for _, pattern := range slices.Insert(strings.Fields(versions), 0, "") {
		roots := []string{filepath.Dir(filepath.Dir(path))}
		if pattern != "" {
			roots, _ = filepath.Glob(filepath.Join(os.Getenv("HOME"), pattern))
		}
		for _, root := range slices.Backward(roots) {
			for _, mark := range marks {
				if content := h.read(filepath.Join(root, mark)); content != "" {
					return root, content
				}
			}
		}
	}
	return "", ""
}

// assignments reads lines of name=value, as in go's env file and an npmrc.
func assignments(text string) map[string]string {
	values := map[string]string{}
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		name, value, ok := strings.Cut(strings.TrimSpace(line), "=")
		if ok && name != "" && name[0] != '#' && name[0] != ';' {
			value, _, _ = strings.Cut(strings.ReplaceAll(value, " ;", " #"), " #")
			values[strings.TrimSpace(name)] = strings.Trim(value, " \t\"'")
		}
	}
	return values
}

// Go follows GOPROXY and GOSUMDB: from the environment, else `go env -w`, else the installation's go.env.
func Go(workspace hostexec.Writable) Settings {
	h, s := host{workspace}, Settings{Env: map[string]string{}}
	config, _ := os.UserConfigDir()
	written := assignments(h.read(cmp.Or(os.Getenv("GOENV"), config+"/go/env")))
	_, shipped := h.installation("go", ".local/share/mise/installs/go/* .asdf/installs/golang/*/go .goenv/versions/*", "go.env")
	defaults := assignments(shipped)
	for _, name := range []string{"GOPROXY", "GOSUMDB", "GOPRIVATE", "GONOPROXY", "GONOSUMDB", "GOTOOLCHAIN"} {
		if value := cmp.Or(os.Getenv(name), written[name]); value != "" {
			s.Env[name] = value
		}
	}
	netrc, logins := h.read(cmp.Or(os.Getenv("NETRC"), os.Getenv("HOME")+"/.netrc")), ""
	for entry := range strings.FieldsFuncSeq(cmp.Or(s.Env["GOPROXY"], defaults["GOPROXY"]), func(r rune) bool { return r == ',' || r == '|' }) {
		text := entry
		if !strings.Contains(entry, "://") && strings.ContainsAny(entry, ".:/") { // not "direct" or "off"
			text = "https://" + strings.TrimSpace(entry)
		}
		source, user := s.add(text, "GO")
		if source == nil {
			continue
		}
		if user != nil {
			s.Env["GOPROXY"] = strings.Replace(s.Env["GOPROXY"], entry, source.URL.String(), 1)
		} else {
			user = netrcLogin(netrc, source.URL.Host)
		}
		if source.Secret, _ = user.Password(); source.Secret != "" {
			logins += fmt.Sprintf("machine %s login %s password ${%s}\n", source.URL.Host, user.Username(), source.Variable)
		}
	}
	// "name", "name+key" or "name+key URL"
	if words := strings.Fields(cmp.Or(s.Env["GOSUMDB"], defaults["GOSUMDB"])); len(words) > 1 {
		if source, user := s.add(words[1], "GO"); user != nil {
			s.Env["GOSUMDB"] = words[0] + " " + source.URL.String()
		}
	} else if len(words) == 1 && words[0] != "off" {
		name, _, _ := strings.Cut(words[0], "+")
		s.add("https://"+name, "GO")
	}
	if logins != "" {
		s.Files = map[string]string{".netrc": logins}
	}
	return s
}

func netrcLogin(netrc, machine string) *url.Userinfo {
	var at, login string
	for pair := range slices.Chunk(strings.Fields(netrc), 2) {
		switch value := pair[len(pair)-1]; pair[0] {
		case "machine":
			at, login = value, ""
		case "login":
			login = value
		case "password":
			if at == machine && login != "" {
				return url.UserPassword(login, value)
			}
		case "default":
			return nil
		}
	}
	return nil
}

// NPM follows registry and @scope:registry: from the environment, else ~/.npmrc, else the installation.
func NPM(workspace hostexec.Writable) Settings {
	h, s := host{workspace}, Settings{}
	root, shipped := h.installation("npm",
		".local/share/mise/installs/node/*/lib/node_modules/npm .asdf/installs/nodejs/*/lib/node_modules/npm "+
			".volta/tools/image/node/*/lib/node_modules/npm .nodenv/versions/*/lib/node_modules/npm",
		"node_modules/npm-registry-fetch/lib/default-opts.js", "../npm-registry-fetch/lib/default-opts.js") // the second is Debian's
	_, standard, _ := strings.Cut(shipped, "registry: '")
	standard, _, _ = strings.Cut(standard, "'")
	s.add(standard, "NPM") // lock files name it, whatever the mirror

	values := assignments(h.read(filepath.Join(root, "../../../etc/npmrc")))
	maps.Copy(values, assignments(h.read(cmp.Or(npmVariable("userconfig"), os.Getenv("HOME")+"/.npmrc"))))
	values["registry"] = cmp.Or(npmVariable("registry"), values["registry"], standard)
	npmrc := "; Made by belay from your settings on the host.\n"
	for _, name := range slices.Sorted(maps.Keys(values)) {
		if name != "registry" && (!strings.HasPrefix(name, "@") || !strings.HasSuffix(name, ":registry")) {
			continue
		}
		source, user := s.add(expand(values[name]), "NPM")
		if source == nil {
			continue
		}
		npmrc += fmt.Sprintf("%s=%s\n", name, source.URL)
		var key string
		if key, source.Secret = npmLogin(values, source.URL, user); source.Secret != "" {
			npmrc += fmt.Sprintf("%s=${%s}\n", key, source.Variable)
		}
	}
	s.Files = map[string]string{".npmrc": npmrc}
	return s
}

// npmVariable ignores what a package manager exports to its scripts, which it took from the project's .npmrc too.
func npmVariable(name string) string {
	if os.Getenv("npm_execpath") != "" {
		return ""
	}
	return cmp.Or(os.Getenv("npm_config_"+name), os.Getenv("NPM_CONFIG_"+strings.ToUpper(name)))
}

// expand replaces ${NAME}, and as in npm leaves $NAME alone.
func expand(value string) string {
	before, rest, _ := strings.Cut(value, "${")
	name, after, ok := strings.Cut(rest, "}")
	if !ok {
		return value
	}
	return before + os.Getenv(strings.TrimSuffix(name, "?")) + expand(after)
}

// npmLogin finds the login for the longest start of a registry's URL, and the npmrc key to give it under.
func npmLogin(values map[string]string, u *url.URL, user *url.Userinfo) (key, secret string) {
	basic := func(name, password string) string {
		return base64.StdEncoding.EncodeToString([]byte(name + ":" + password))
	}
	at := "//" + u.Host + strings.TrimSuffix(u.Path, "/")
	if password, ok := user.Password(); ok {
		return at + "/:_auth", basic(user.Username(), password)
	}
	for ; len(at) > 1; at = at[:strings.LastIndexByte(at, '/')] {
		get := func(name string) string { return expand(cmp.Or(values[at+"/:"+name], values[at+":"+name])) }
		for _, name := range []string{"_authToken", "_auth"} {
			if secret := get(name); secret != "" {
				return at + "/:" + name, secret
			}
		}
		if password, _ := base64.StdEncoding.DecodeString(get("_password")); len(password) > 0 {
			return at + "/:_auth", basic(get("username"), string(password))
		}
	}
	return "", ""
}
