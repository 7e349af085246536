package policy

import (
	"cmp"
	"slices"
	"strings"
)

// A shadow is a rule that can never match, because one ahead of it always does.
type shadow struct{ rule, by Origin }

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
	if r.subcommand != nil && (other.subcommand == nil || !r.subcommand.covers(other.subcommand) || r.Decision == Allow && other.Decision != Allow) {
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
