package policy

import (
	"maps"
	"slices"
	"strings"
)

// harmless reports whether a variable passes with no policy. None of these holds a secret or names a socket.
func harmless(name string) bool {
	return strings.HasPrefix(name, "LC_") || oneOf(name,
		"PATH", "TERM", "COLORTERM", "TERM_PROGRAM", "TERM_PROGRAM_VERSION", "NO_COLOR", "FORCE_COLOR", "CLICOLOR",
		"CLICOLOR_FORCE", "COLUMNS", "LINES", "LANG", "LANGUAGE", "TZ", "USER", "LOGNAME", "SHELL", "EDITOR", "VISUAL", "PAGER")
}

// Environ returns what the sandbox gets of the host's environment, and env.set, as sorted NAME=value pairs.
// The variable of a credential is left out whatever env.pass says, since it holds the real value.
func (p *Policy) Environ(host []string) []string {
	pass, deny := globsOf(p.Env.Pass...), globsOf(p.Env.Deny...)
	vars := map[string]string{}
	for _, pair := range slices.Backward(host) { // the first of two wins, as in getenv
		if name, value, ok := strings.Cut(pair, "="); ok && (harmless(name) || pass.match(name)) && !deny.match(name) {
			vars[name] = value
		}
	}
	for _, c := range p.Credentials {
		delete(vars, c.Env)
	}
	if hooks := subjectOf(".husky/_", true); p.repo.husky && p.guardsHost(&hooks) {
		vars["HUSKY"] = "0" // or npm install fails when husky rewrites its hooks
	}
	maps.Copy(vars, p.Env.Set)
	env := make([]string, 0, len(vars))
	for _, name := range slices.Sorted(maps.Keys(vars)) {
		env = append(env, name+"="+vars[name])
	}
	return env
}
