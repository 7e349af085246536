package policy

import (
	"cmp"
	"errors"
	"net/url"
	"path"
	"path/filepath"
	"strings"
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
		e := Entry{Path: path.Clean("./" + target), Dir: strings.HasSuffix(target, "/")}
		return func(p *Policy) Decision { return p.File(e, perm) },
			need(filepath.IsLocal(e.Path) && !strings.HasPrefix(target, "~/"), "write a path from the workspace root")
	}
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
