package policy

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// A Policy is a set of settings that is ready to decide. It never changes, and its decisions do no I/O, so any
// number of goroutines can share one.
type Policy struct {
	Settings
	loaded

	fileRules     []fileRule // the last is the default
	filePatterns  pattern
	hides         bool
	approvedFiles map[string]Perm

	trash, ownFiles, unprotected, excluded pattern

	secretsExcept, hostExecutedExcept pattern
	hostExecuted                      pattern // the built-in list, and what this repository's config points to
	gitFolder                         string  // the host path of what is called .git
	guardsHusky                       bool

	llmHosts []HostRule
	agents   globs
}

// A fileRule is a FileRule with its answers made in advance.
type fileRule struct {
	allow, ask Perm
	hidden     bool
	refusal    Decision
	question   string
}

func compile(s Settings, l loaded) (*Policy, error) {
	p := &Policy{Settings: s, loaded: l}
	p.compileFileRules()
	if err := errors.Join(p.compilePaths(), p.compileHosts(), p.compileCommands()); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *Policy) compileFileRules() {
	for _, r := range p.Filesystem.Rules {
		if r.Hidden {
			r.Permissions, r.Ask, p.hides = 0, 0, true
		}
		allow := r.Permissions &^ r.Ask
		reason := "the rule for " + r.Pattern + " allows " + cmp.Or(allow.String(), "nothing")
		if allow != 0 {
			reason += " only"
		}
		p.fileRules = append(p.fileRules, fileRule{
			allow: allow, ask: r.Ask, hidden: r.Hidden, question: cmp.Or(r.Reason, "the rule for "+r.Pattern+" asks first"),
			refusal: Decision{Deny, ruleAt(r.Origin, "filesystem.rules"), cmp.Or(r.Reason, reason), "change that rule, or put one ahead of it"},
		})
	}
	last := fileRule{allow: Read, refusal: Decision{Deny, "filesystem.workspace", "the workspace is read-only", "add a rule to filesystem.rules"}}
	if p.Filesystem.Workspace == AccessRW {
		last.allow = allPerms
	}
	p.fileRules = append(p.fileRules, last)
	p.approvedFiles = map[string]Perm{}
	for _, a := range p.Approvals.Files {
		p.approvedFiles[a.Path] |= a.Permissions
	}
}

func (p *Policy) compilePaths() (errs error) {
	keep := func(compiled pattern, err error) pattern {
		errs = errors.Join(errs, err)
		return compiled
	}
	inWorkspace := func(path string) []string {
		if rel, ok := beneath(p.workspace, path); ok && rel != "." {
			return []string{rel}
		}
		return nil
	}
	f := &p.Filesystem
	texts := make([]string, len(f.Rules))
	for i, r := range f.Rules {
		texts[i] = r.Pattern
	}
	p.filePatterns = keep(compilePatterns(texts))
	p.excluded = keep(compilePatterns(f.SoftDelete.Exclude))
	p.secretsExcept = keep(compilePatterns(f.Guards.Secrets.Except))
	p.hostExecutedExcept = keep(compilePatterns(f.Guards.HostExecuted.Except))
	p.unprotected = keep(literalPaths(f.Unprotected, false))
	p.trash = keep(literalPaths(inWorkspace(f.SoftDelete.TrashPath), true))
	p.ownFiles = keep(literalPaths(append(inWorkspace(p.Audit.Path), p.protected...), true))
	p.hides = p.hides || len(p.trash) > 0
	if f.Guards.HostExecuted.Enabled {
		repo := scanRepository(p.workspace)
		errs = errors.Join(errs, repo.err)
		hooks := subjectOf(".husky/_", true)
		p.gitFolder, p.guardsHusky = repo.folder, repo.husky && p.guardsHost(&hooks)
		p.hostExecuted = slices.Concat(guardLists().hostExecuted, keep(literalPaths(slices.Compact(repo.obeyed), true)))
	}
	return errs
}

func (p *Policy) compileHosts() (errs error) {
	for _, list := range []*[]HostRule{&p.Network.Allowed, &p.Network.Blocked} {
		*list = slices.Clone(*list) // the caller's settings may be in another Policy
		for i := range *list {
			r := &(*list)[i]
			r.paths, errs = nil, errors.Join(errs, r.normalise())
			for _, text := range r.Paths {
				compiled, err := compileURLPath(text)
				r.paths, errs = append(r.paths, compiled), errors.Join(errs, err)
			}
		}
	}
	for _, text := range p.LLM.Hosts {
		r, err := hostEntry(text)
		p.llmHosts, errs = append(p.llmHosts, r), errors.Join(errs, err)
	}
	return errs
}

func (p *Policy) compileCommands() (errs error) {
	keep := func(texts ...string) globs {
		compiled, err := compileGlobs(texts)
		errs = errors.Join(errs, err)
		return compiled
	}
	p.Commands.Rules = slices.Clone(p.Commands.Rules)
	for i := range p.Commands.Rules {
		r := &p.Commands.Rules[i]
		r.command, r.flags, r.args = keep(r.Command...), keep(r.Flags...), nil
		for _, arg := range r.Args {
			r.args = append(r.args, keep(arg))
		}
	}
	p.agents = keep(p.Commands.Agents...)
	return errs
}

// A shadow is a rule that can never match, because one ahead of it always does.
type shadow struct{ rule, by Origin }

func (s shadow) String() string {
	return fmt.Sprintf("%s: this rule never matches, because the one at %s comes first", s.rule, s.by)
}

// shadowed finds such rules. It misses those that only several others cover together.
func (p *Policy) shadowed() (found []shadow) {
	files := p.Filesystem.Rules
	for rest := p.filePatterns; len(rest) > 0; {
		n, earlier, by := rest[0].rule, p.filePatterns[:len(p.filePatterns)-len(rest)], 0
		for ; len(rest) > 0 && rest[0].rule == n; rest = rest[1:] {
			if by >= 0 {
				by = earlier.covering(&rest[0])
			}
		}
		if by >= 0 {
			found = append(found, shadow{files[n].Origin, files[by].Origin})
		}
	}
	commands := p.Commands.Rules
	for i := range commands {
		for j := range i {
			if commands[j].covers(&commands[i]) {
				found = append(found, shadow{commands[i].Origin, commands[j].Origin})
				break
			}
		}
	}
	return found
}

// covering returns the number of a joined pattern that matches all that c does, or -1. It tries the shortest
// path that c matches, and one with every wildcard stretched.
func (p pattern) covering(c *choice) int {
	short, long := c.example(0), c.example(8)
	hasSet := func(c *choice) bool {
		return slices.ContainsFunc(c.parts, func(part string) bool { return strings.ContainsAny(part, `[\`) })
	}
	for i := range p {
		o := &p[i]
		if o.needs.within(&c.needs) && (c.dirOnly || !o.dirOnly) && slices.Equal(o.parts, c.parts) ||
			o.needs.within(&short.has) && o.matches(&short) && o.matches(&long) && !hasSet(o) && !hasSet(c) {
			return o.rule
		}
	}
	return -1
}

// example returns a path that c matches, in which each wildcard stands for size bytes or folders that no
// pattern spells out.
func (c *choice) example(size int) subject {
	const unspelt = "\x01"
	var names []string
	for _, part := range c.parts {
		if part == anyFolders {
			names = append(names, slices.Repeat([]string{strings.Repeat(unspelt, size)}, size)...)
		} else {
			part = strings.ReplaceAll(part, "*", strings.Repeat(unspelt, size))
			names = append(names, cmp.Or(strings.ReplaceAll(part, "?", unspelt), unspelt))
		}
	}
	return subjectOf(strings.Join(names, "/"), c.dirOnly)
}

// covers reports whether r matches every command that other does.
func (r *CommandRule) covers(other *CommandRule) bool {
	if !r.command.covers(other.command) || len(r.flags) > 0 && (len(other.flags) == 0 || !r.flags.covers(other.flags)) {
		return false
	}
	wanted := r.args
	for _, arg := range other.args {
		if len(wanted) > 0 && wanted[0].covers(arg) {
			wanted = wanted[1:]
		}
	}
	return len(wanted) == 0
}

func (g globs) covers(other globs) bool {
	return !slices.ContainsFunc(other, func(glob string) bool {
		return !slices.Contains(g, glob) && !slices.Contains(g, "*") && (strings.ContainsAny(glob, `*?[\`) || !g.match(glob))
	})
}
