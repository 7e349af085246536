package shim

import (
	"strings"

	"github.com/belay-sandbox/belay/internal/text"
)

// titleOf returns what a step is called. Agents bury the model's command in kilobytes of script, which would make
// all their steps look alike. Only the title is shortened: rules judge, and the log keeps, what really ran.
func titleOf(argv []string) string {
	if n := len(argv); n >= 3 && (argv[n-2] == "-c" || argv[n-2] == "-l" || argv[n-2] == "-lc") {
		if command := unwrap(argv[n-1]); command != "" {
			return command
		}
	}
	return text.Command(argv)
}

func unwrap(script string) string {
	between := func(open, end string) string {
		_, rest, _ := strings.Cut(script, open)
		return rest[:max(0, strings.LastIndex(rest, end))]
	}
	unquote := strings.NewReplacer(`'\''`, "'", `'"'"'`, "'").Replace
	switch {
	case strings.Contains(script, " && pwd -P >| "): // Claude Code
		return unquote(between("&& eval '", "' "))
	case strings.HasPrefix(script, "__CODEX_SNAPSHOT_") && strings.HasSuffix(script, "'"):
		_, command, _ := strings.Cut(between("\nexec '", "'"), "' -c '")
		return unquote(command)
	case strings.HasPrefix(script, "shopt -u promptvars"): // Gemini CLI
		return between("' EXIT\n", "\n)\n__code=")
	}
	return ""
}
