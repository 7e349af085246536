package policy

import (
	"cmp"
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/belay-sandbox/belay/internal/hostexec"
)

// Words returns the operation of a test and its target, as in "read" and ".env".
func (t Test) Words() (operation, target string) {
	for _, pair := range [][2]string{{"read", t.Read}, {"write", t.Write}, {"create", t.Create}, {"delete", t.Delete}, {"connect", t.Connect}, {"run", t.Run}} {
		if pair[1] != "" {
			return pair[0], pair[1]
		}
	}
	return "", ""
}

// Explain decides the operation of a test. It looks at no file and resolves no name, so a file is taken to be
// the host's, a symlink is not followed, and an allowed name may yet resolve to an address that is refused.
// The error says how to write the target.
func (p *Policy) Explain(t Test) (Decision, error) {
	ask, err := t.question()
	if err != nil {
		return Decision{}, err
	}
	return ask(p), nil
}

func (t Test) question() (func(*Policy) Decision, error) {
	switch operation, target := t.Words(); operation {
	case "":
		return nil, errors.New("name a path, a host or a command")
	case "connect":
		return connectQuestion(target)
	case "run":
		argv, err := splitWords(target)
		return func(p *Policy) Decision {
			if p.Commands.Gate == GateOff {
				return Decision{Effect: Allow, Rule: "commands.gate"}
			}
			return p.Command(Exec{Argv: argv})
		}, err
	default:
		perm, _ := ParsePerm(operation)
		return func(p *Policy) Decision { return p.explainPath(target, perm) }, nil
	}
}

func (p *Policy) explainPath(target string, perm Perm) Decision {
	path, root := filepath.Clean(target), cmp.Or(p.workspace, "/workspace")
	if rest, ok := strings.CutPrefix(path+"/", "~/"); ok {
		path = filepath.Join("/", os.Getenv("HOME"), rest)
	} else if !filepath.IsAbs(path) {
		path = filepath.Join(root, path)
	}
	for _, dir := range []string{root, cmp.Or(p.Filesystem.MountAt, root)} {
		if rel, ok := beneath(dir, path); ok {
			return p.File(Entry{Path: rel, Dir: rel == "." || strings.HasSuffix(target, "/")}, perm)
		}
	}
	var mount Mount
	for _, m := range p.Filesystem.Mounts {
		if hostexec.Within(path, m.Path) && len(m.Path) > len(mount.Path) {
			mount = m
		}
	}
	top, _, _ := strings.Cut(path[1:], "/")
	system := mount.Path == "" && oneOf(top, "usr", "etc", "opt", "bin", "sbin", "lib", "lib32", "lib64")
	d := Decision{Deny, ruleAt(mount.Origin, "filesystem.mounts"), "", "name it in filesystem.mounts, with the access that it needs"}
	switch {
	case mount.Access == AccessRW || perm == Read && (system || mount.Access == AccessRO || mount.Access == AccessOverlay):
		return Decision{Effect: Allow, Rule: d.Rule}
	case system || mount.Access == AccessRO:
		d.Reason = "it is mounted read-only"
	case mount.Access == AccessOverlay:
		d.Reason = "changes there stay inside the sandbox"
	default:
		d.Reason = "the host's file is absent inside, unless it belongs to a tool on your PATH"
	}
	return d
}

func connectQuestion(target string) (func(*Policy) Decision, error) {
	const fix = `write host:port, a URL, or a method and a URL, as in "POST https://example.com/a"`
	method, words := "", strings.Fields(target)
	if len(words) == 2 && madeOf(strings.ToUpper(words[0]), capitals) {
		method, words = strings.ToUpper(words[0]), words[1:]
	}
	if len(words) != 1 {
		return nil, errors.New(fix)
	}
	address := words[0]
	if host, err := ParseHost(address); err == nil && host.Addr.Is6() {
		address = "[" + host.String() + "]"
	}
	if !strings.Contains(address, "://") {
		address = "https://" + address
	}
	u, err := url.Parse(address)
	if err != nil {
		return nil, errors.New(fix)
	}
	host, err := ParseHost(u.Hostname())
	port, portErr := parsePort(cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443", "ssh": "22"}[u.Scheme]))
	return func(p *Policy) Decision {
		if method == "" && u.Path == "" {
			return p.Connect(host, port)
		}
		return p.Request(host, port, cmp.Or(method, "GET"), u.EscapedPath())
	}, need(err == nil && portErr == nil, fix)
}
