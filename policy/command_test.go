package policy

import (
	"strings"
	"testing"
)

func TestCommandRules(t *testing.T) {
	p := policyOf(t, `commands:
  rules:
    - {command: git, args: [push], flags: ["--force*", -f], decision: deny}
    - {command: git, args: [push, "+*"], decision: deny}
    - {command: git, args: [stash, drop], decision: deny}
    - {command: find, flags: [-delete], decision: deny}
    - {command: rm, flags: [-r], decision: deny}
    - {command: [npm, pnpm], args: [publish], decision: ask}
approvals: {commands: [[npm, publish, --dry-run], [git, push, -f]]}`)
	for line, want := range map[string]Effect{
		"git push": Allow, "git push -u origin main": Allow, "git fetch -f": Allow, "git push --follow-tags": Allow, "hg push -f": Allow,
		"git push -f": Deny, "/usr/bin/git -C x push origin -uf": Deny, "git push --force-with-lease=main": Deny,
		"git push origin +refs/heads/main": Deny, "git stash -q drop": Deny, "git drop stash": Allow,
		"git commit -m push_--force": Allow, "git push -o -f_is_bad": Allow, "git push -o=f": Allow, "git push --repo=-f": Allow,
		"find . -delete": Deny, "find . -depth": Allow, "rm -fr x": Deny, "rm -- -r": Allow,
		"pnpm publish": Ask, "npm publish --dry-run": Allow, "npm publish --dry-run x": Ask,
	} {
		argv := strings.Fields(line)
		for i := range argv {
			argv[i] = strings.ReplaceAll(argv[i], "_", " ")
		}
		if d := p.Command(Exec{Argv: argv}); d.Effect != want || d.Rule == "" || (d.Reason == "") != (want == Allow) {
			t.Errorf("%s: got %+v, want %s", line, d, want)
		}
	}
}

func TestSubcommandIsNeverHiddenByAFlagsValue(t *testing.T) {
	p := policyOf(t, `commands: {default: ask, rules: [{command: git, subcommand: push, decision: deny}, {command: git, subcommand: [status, stash], decision: allow}]}`)
	for line, want := range map[string]Effect{
		"git push": Deny, "git -C stash push": Deny, "git -p -C a -c b=c push": Deny, "git -C -- -C status push": Deny, "git -C - push": Deny,
		"git --git-dir=a push": Deny, "git push stash": Deny, "git stash push": Allow, "git --git-dir=a status push": Allow,
		"git -C a stash push": Ask, "git -C status gc": Ask, "git log push": Ask, "git": Ask,
	} {
		if d := p.Command(Exec{Argv: strings.Fields(line)}); d.Effect != want {
			t.Errorf("%s: got %+v, want %s", line, d, want)
		}
	}
}

func TestProgramIsKnownByItsFileNotItsClaim(t *testing.T) {
	p := policyOf(t, `commands: {default: ask, agents: [claude], rules: [{command: rm, decision: deny},
		{command: git, args: [push], decision: deny}, {command: [ls, python3], decision: allow}]}`)
	for _, c := range []struct {
		x    Exec
		want Effect
	}{
		{Exec{[]string{"python3"}, "/bin/python3", "/bin/python3.13"}, Allow},
		{Exec{[]string{"ls"}, "/bin/curl", "/bin/curl"}, Ask},
		{Exec{[]string{"x"}, "./x", "/bin/rm"}, Deny},
		{Exec{[]string{"rm"}, "/bin/busybox", "/bin/busybox"}, Deny},
		{Exec{[]string{"git-push"}, "/lib/git-core/git-push", "/bin/git"}, Deny},
		{Exec{}, Ask},
	} {
		if d := p.Command(c.x); d.Effect != c.want {
			t.Errorf("%v: got %+v, want %s", c.x, d, c.want)
		}
	}
	if !p.IsAgent(Exec{Path: "/bin/claude"}) || p.IsAgent(Exec{Argv: []string{"echo", "claude"}}) {
		t.Error("the wrong program is the agent")
	}
}

func TestShadowedCommandRulesAreFound(t *testing.T) {
	const broad, narrow = "{command: [git, hg], args: [push], decision: allow}", "{command: git, args: [push, main], flags: [-f], decision: deny}"
	for rules, want := range map[string]int{broad + "," + narrow: 1, narrow + "," + broad: 0, "{command: git, subcommand: push, decision: deny}," + narrow: 0} {
		if got := policyOf(t, "commands: {rules: ["+rules+"]}").shadowed(); len(got) != want {
			t.Errorf("%s: %v", rules, got)
		}
	}
}
