package policy

import (
	"cmp"
	"slices"
	"strings"
)

// An Exec is a program that is about to run.
type Exec struct {
	Argv     []string
	Path     string // the file as it was called, if known
	Resolved string // the same after symlinks, if known
}

// named reports whether the program has one of the names. A caller can put anything in argv[0], so that counts
// only if claimed is set or nothing better is known.
func (x Exec) named(names globs, claimed bool) bool {
	return x.Path != "" && names.match(baseName(x.Path)) || x.Resolved != "" && names.match(baseName(x.Resolved)) ||
		len(x.Argv) > 0 && (claimed || x.Path == "") && names.match(baseName(x.Argv[0]))
}

// IsAgent reports whether the program is one of commands.agents.
func (p *Policy) IsAgent(x Exec) bool { return x.named(p.agents, true) }

// Command decides whether a program may run.
func (p *Policy) Command(x Exec) Decision {
	d := Decision{p.Commands.Default, "commands.default", "no rule in commands.rules allows it", "add a rule to commands.rules"}
	for i := range p.Commands.Rules {
		if r := &p.Commands.Rules[i]; x.named(r.command, r.Decision != Allow) && r.matchesArguments(x.Argv) {
			d = Decision{r.Decision, ruleAt(r.Origin, "commands.rules"), cmp.Or(r.Reason, "it matches a rule in commands.rules"), "change that rule, or put one ahead of it"}
			break
		}
	}
	if d.Effect == Ask && slices.ContainsFunc(p.Approvals.Commands, func(argv Argv) bool { return slices.Equal([]string(argv), x.Argv) }) {
		d.Effect, d.Rule = Allow, "approvals.commands"
	}
	if d.Effect == Allow {
		d.Reason, d.Hint = "", ""
	}
	return d
}

func (r *CommandRule) matchesArguments(argv []string) bool {
	args := argv[min(1, len(argv)):]
	if len(argv) > 0 && r.command.match("git") {
		if name, dashed := strings.CutPrefix(baseName(argv[0]), "git-"); dashed { // git-push, in git's own folder, is git push
			args = append([]string{name}, args...)
		}
	}
	wanted, flagged, flagsEnded := r.args, len(r.flags) == 0, false
	for _, arg := range args {
		switch {
		case arg == "--" && !flagsEnded:
			flagsEnded = true
		case len(arg) > 1 && arg[0] == '-' && !flagsEnded:
			flagged = flagged || hasFlag(r.flags, arg)
		case len(wanted) > 0 && wanted[0].match(arg):
			wanted = wanted[1:]
		}
	}
	return len(wanted) == 0 && flagged && (r.subcommand == nil || r.matchesSubcommand(args))
}

// matchesSubcommand does not know which flags take a value, so a word after a flag may be the subcommand or not. A
// rule that restricts tries both readings, and one that allows matches neither.
func (r *CommandRule) matchesSubcommand(args []string) bool {
	mayBeValue := false
	for _, arg := range args {
		switch {
		case strings.HasPrefix(arg, "-"):
			mayBeValue = !strings.HasPrefix(arg, "--") || !strings.Contains(arg, "=")
		case !mayBeValue:
			return r.subcommand.match(arg)
		case r.Decision == Allow:
			return false
		case r.subcommand.match(arg):
			return true
		default:
			mayBeValue = false
		}
	}
	return false
}

// hasFlag reports whether arg is one of flags: alone, with a value, or in a bundle such as -fu.
func hasFlag(flags globs, arg string) bool {
	name, _, _ := strings.Cut(arg, "=")
	if strings.ContainsAny(name, " \t\n") {
		return false // text, such as a commit message
	}
	if flags.match(arg) || flags.match(name) {
		return true
	}
	for i := 1; i < len(name) && matchGlob("[[:alnum:]]", name[i:i+1], false); i++ {
		if flags.match("-" + name[i:i+1]) {
			return true
		}
	}
	return false
}
