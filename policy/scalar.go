package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/belay-sandbox/belay/internal/seccomp"
	"github.com/belay-sandbox/belay/internal/unit"
)

// scalar decodes the text as it was typed, whatever type YAML would give it: "no" is a word and "010" is ten.
// The errors of the parsers that it calls are fixes.
func (d *decoder) scalar(n *yaml.Node, v reflect.Value, k key) {
	if n.Kind != yaml.ScalarNode {
		d.fail(n, `write one value, in quotes if it holds any of : { [`, "%s must be a single value, not a list or a mapping", k.path)
		return
	}
	var err error
	s := strings.TrimSpace(n.Value)
	switch p := v.Addr().Interface().(type) {
	case *bool:
		if *p = oneOf(strings.ToLower(s), "true", "yes", "on"); !*p && !oneOf(strings.ToLower(s), "false", "no", "off") {
			err = errors.New("write true or false")
		}
	case *int, *int64:
		count, e := strconv.ParseUint(strings.ReplaceAll(s, "_", ""), 10, 63)
		if v.SetInt(int64(count)); e != nil {
			err = errors.New("write a whole number")
		} else if k.path == "version" && count != 1 {
			err = errors.New("this belay reads version 1: write that, or upgrade belay")
		}
	case *float64:
		if *p, err = strconv.ParseFloat(s, 64); err != nil || *p != 0 && !(*p >= 0.01 && *p <= 1e6) {
			err = errors.New("write a number of cores, such as 2 or 0.5")
		}
	case *uint16:
		*p, err = parsePort(s)
	case *Size:
		*(*int64)(p), err = unit.ParseSize(strings.TrimSuffix(s, "/s"))
	case *Rate:
		*p, err = parseRate(s)
	case *time.Duration:
		if *p, err = unit.ParseDuration(s); err == nil && *p == 0 && k.tag.Get("check") == "positive" {
			err = errors.New("write a duration above zero, such as 2m")
		}
	case *Home:
		*p, err = parseHome(s)
	case *Argv:
		*p, err = splitWords(s)
	case *netip.Prefix:
		*p, err = parseRange(s)
	case *netip.Addr:
		if *p, err = netip.ParseAddr(s); err != nil {
			err = errors.New("write an IP address")
		}
		*p = p.Unmap()
	case *netip.AddrPort:
		if addr, e := netip.ParseAddr(s); e == nil {
			*p = netip.AddrPortFrom(addr, 53)
		} else if *p, e = netip.ParseAddrPort(s); e != nil || p.Port() == 0 {
			err = errors.New("write an IP address, with a port if that is not 53")
		}
	default:
		if words := k.enum(); words != nil {
			if s = strings.ToLower(s); !slices.Contains(words, s) {
				err = errors.New(choose(s, "choices", words))
			}
		} else {
			s, err = d.checkText(k.tag.Get("check"), n.Value)
		}
		v.SetString(s)
	}
	if err != nil {
		d.fail(n, err.Error(), "%s cannot be %.200q", k.path, n.Value)
	}
}

const (
	capitals  = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	wordChars = capitals + "abcdefghijklmnopqrstuvwxyz0123456789_"
)

func madeOf(s, chars string) bool { return s != "" && strings.Trim(s, chars) == "" }

func need(ok bool, fix string) error {
	if ok {
		return nil
	}
	return errors.New(fix)
}

// checkText returns the clean form of a string of the kind that a check tag names.
func (d *decoder) checkText(kind, raw string) (string, error) {
	s := strings.TrimSpace(raw)
	switch {
	case strings.Contains(raw, "\x00"):
		return "", errors.New("remove the NUL character")
	case kind == "":
		return raw, nil
	case kind == "literal":
		s = path.Clean("/" + raw)[1:]
		return s, need(s != "", "write a path from the workspace root")
	case s == "":
		return "", errors.New("give a value, or remove the key")
	case strings.ContainsAny(s, "\r\n"):
		return "", errors.New(`write each value on one line, and start each entry of a list with "- "`)
	case kind == "regex":
		s = strings.TrimSuffix(raw, "\n") // its spaces count
	case strings.ContainsAny(s, "\u200b\u200e\u200f\u2060\ufeff"):
		return "", errors.New("remove the invisible character")
	case strings.TrimLeft(s, "“”„‘’") != s:
		return "", errors.New(`use straight quotes: "`)
	case strings.Contains(s, ", ") && kind != "glob":
		return "", errors.New("write one value here, or a list in square brackets where a list is allowed")
	}
	switch kind {
	case "text":
		return s, nil
	case "pattern":
		if strings.HasPrefix(s, "~/") {
			return "", errors.New("patterns start at the workspace; the rest of the host is absent unless filesystem.mounts names it")
		}
		if strings.HasSuffix(s, `\`) {
			s = raw // it ends with an escaped space
		}
		_, err := compilePattern(s)
		return s, err
	case "urlpath":
		if !strings.HasPrefix(s, "/") || strings.ContainsAny(s, " #") {
			return "", errors.New(`write a path that starts with a slash, such as "/repos/acme/**"`)
		}
		_, err := compileURLPath(s)
		return s, err
	case "glob", "program", "flag", "variables":
		return s, checkWord(kind, s)
	case "absolute":
		return path.Clean(s), need(path.IsAbs(s) && path.Clean(s) != "/", "write an absolute path other than /, such as /workspace")
	case "folder":
		s = path.Clean(strings.TrimLeft(s, "/"))
		return s, need(s != "." && filepath.IsLocal(s) && !strings.ContainsAny(s, "*?") && !slices.Contains(strings.Split(strings.ToLower(s), "/"), ".git"),
			"name one folder below the workspace root, not a pattern and never .git")
	case "homepath":
		s = path.Clean(strings.TrimPrefix(s, "~/"))
		return s, need(s != "." && s != "~" && filepath.IsLocal(s) && !strings.ContainsAny(s, "*?"), "name one file or folder below the home, such as ~/.claude/skills")
	case "trashpath":
		if rest, ok := strings.CutPrefix(s+"/", "/workspace/"); ok {
			return filepath.Join(cmp.Or(d.workspace, "/workspace"), rest), need(filepath.IsLocal(rest) && path.Clean(rest) != ".", "name a folder of its own, such as /workspace/.trash")
		}
		return d.hostPath(s)
	case "hostpath":
		return d.hostPath(s)
	case "proxy":
		if !strings.Contains(s, "://") {
			s = "http://" + s
		}
		u, err := url.Parse(s)
		return strings.TrimSuffix(s, "/"), need(err == nil && u.Hostname() != "" && oneOf(u.Scheme, "http", "https"), "write an http or https URL, such as http://proxy.corp.example:8080")
	case "host", "hostname":
		return checkHost(kind, s)
	case "method":
		s = strings.ToUpper(s)
		return s, need(madeOf(s, capitals+"-"), "write one HTTP method, such as GET")
	case "variable":
		return s, need(madeOf(s, wordChars), "write a variable's name: letters, digits and _")
	case "name":
		return s, need(madeOf(s, wordChars+"-"), "use only letters, digits, - and _")
	case "syscall":
		return strings.ToLower(s), need(seccomp.Known(strings.ToLower(s)), "write the name of one system call, such as ptrace")
	case "regex":
		re, err := regexp.Compile(s)
		if err != nil {
			return "", fmt.Errorf("write it in RE2 syntax (%w)", err)
		}
		return s, need(!re.MatchString(""), "write an expression that does not match the empty string")
	}
	panic("policy: unknown check " + kind)
}

func checkWord(kind, s string) error {
	switch {
	case kind == "program" && strings.ContainsAny(s, "/ \t"):
		return errors.New("write one program's base name, such as git; its arguments go in args and flags")
	case kind == "flag" && (s[0] != '-' || strings.ContainsAny(s, " \t")):
		return errors.New("write each flag with its dashes, such as [--force, -f]")
	case kind == "glob" && s[0] == '-' && s != "-":
		return errors.New("args never match a flag: move it to flags")
	case kind == "variables" && strings.ContainsAny(s, "=$ \t"):
		return errors.New(`write a list of names or globs, such as [CI, "NODE_*"]; values go in env.set`)
	}
	_, err := compileGlobs(s)
	return err
}

// hostPath makes a path absolute: a relative one starts at the file that names it.
func (d *decoder) hostPath(s string) (string, error) {
	for _, prefix := range []string{"~/", "$HOME/", "${HOME}/"} {
		if rest, ok := strings.CutPrefix(s+"/", prefix); ok {
			home := os.Getenv("HOME")
			return filepath.Join(home, rest), need(filepath.IsAbs(home), "set HOME, or write the whole path")
		}
	}
	if s[0] == '~' || s[0] == '$' {
		return "", errors.New("write the whole path: only ~/ is expanded")
	}
	if !filepath.IsAbs(s) {
		s = filepath.Join(d.layer.dir, s)
	}
	return filepath.Abs(s)
}

func parseHome(s string) (Home, error) {
	kind, name, _ := strings.Cut(s, ":")
	kind, name = strings.ToLower(kind), strings.TrimSpace(name)
	if kind == "shared" && madeOf(name, wordChars+"-.") && name[0] != '.' && len(name) <= 64 {
		return Home("shared:" + name), nil
	}
	return Home(kind), need(name == "" && oneOf(kind, "session", "workspace"), choose(s, "choices", []string{"session", "workspace", "shared:NAME"}))
}

// splitWords splits a simple command as a shell would, and refuses what only a shell could do.
func splitWords(s string) (Argv, error) {
	var argv Argv
	var word []byte
	var quote byte
	started := false
	for i := 0; i <= len(s); i++ {
		switch {
		case i == len(s) || quote == 0 && strings.IndexByte(" \t\r\n", s[i]) >= 0:
			if started {
				argv = append(argv, string(word))
			}
			word, started = nil, false
			continue
		case s[i] == 0:
			return nil, errors.New("remove the NUL character")
		case s[i] == quote:
			quote = 0
		case quote == 0 && (s[i] == '"' || s[i] == '\''):
			quote = s[i]
		case s[i] == '\\' && i+1 < len(s) && (quote == 0 || quote == '"' && strings.IndexByte("\"\\$`", s[i+1]) >= 0):
			i++
			word = append(word, s[i])
		case quote == 0 && strings.IndexByte("|&;<>`$", s[i]) >= 0:
			return nil, fmt.Errorf("write one command: no shell reads it, so quote the %c or use sh -c '...'", s[i])
		default:
			word = append(word, s[i])
		}
		started = true
	}
	return argv, need(quote == 0 && len(argv) > 0, "write a command, and close its quotes")
}
