package convert

import (
	"path"
	"regexp/syntax"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/draft"
	"github.com/belay-sandbox/belay/policy"
)

// Marks in a spelling. No argument can hold a NUL, and the others are not worth a rule.
const (
	gap          = "\x00" // any text
	atStart      = "\x01"
	atEnd        = "\x02"
	maxSpellings = 16
)

// spell lists the texts that an expression matches, or nothing if they are too many or too loose to be words.
func spell(re *syntax.Regexp) []string {
	isSpace := func(re *syntax.Regexp) bool { return re.String() == `[\t\n\f\r ]` || re.String() == " " }
	var all []string
	switch re.Op {
	case syntax.OpEmptyMatch, syntax.OpWordBoundary:
		return []string{""}
	case syntax.OpBeginText:
		return []string{atStart}
	case syntax.OpEndText:
		return []string{atEnd}
	case syntax.OpLiteral:
		if re.Flags&syntax.FoldCase == 0 {
			return []string{string(re.Rune)}
		}
	case syntax.OpCharClass:
		if isSpace(re) {
			return []string{" "}
		}
		for span := range slices.Chunk(re.Rune, 2) {
			for r := span[0]; r <= span[1] && len(all) <= maxSpellings; r++ {
				all = append(all, string(r))
			}
		}
	case syntax.OpStar, syntax.OpPlus:
		if isSpace(re.Sub[0]) {
			return []string{" "}
		} else if op := re.Sub[0].Op; re.Op == syntax.OpStar && (op == syntax.OpAnyCharNotNL || op == syntax.OpAnyChar) {
			return []string{gap}
		}
	case syntax.OpCapture, syntax.OpQuest, syntax.OpAlternate:
		if re.Op == syntax.OpQuest {
			all = []string{""}
		}
		for _, sub := range re.Sub {
			choices := spell(sub)
			if choices == nil {
				return nil
			}
			all = append(all, choices...)
		}
	case syntax.OpConcat:
		all = []string{""}
		for _, sub := range re.Sub {
			var longer []string
			for _, tail := range spell(sub) {
				for _, head := range all {
					longer = append(longer, head+tail)
				}
			}
			if all = longer; len(all) > maxSpellings {
				return nil
			}
		}
	}
	if len(all) > maxSpellings {
		return nil
	}
	return all
}

// words turns a spelling into the args and flags of a rule. With loose, a word that the expression did not close
// off matches within an argument.
func words(spelling string, loose bool) (args, flags []string) {
	spelling = strings.NewReplacer(atStart, " ", atEnd, " ").Replace(gap + spelling + gap)
	for field := range strings.FieldsSeq(spelling) {
		pieces := strings.Split(field, gap)
		for i, word := range pieces {
			if word == "" {
				continue
			}
			isFlag := word[0] == '-'
			if word = draft.Literal(word); loose && i < len(pieces)-1 {
				word += "*"
			}
			switch {
			case isFlag:
				flags = append(flags, word)
			case loose && i > 0:
				args = append(args, "*"+word)
			default:
				args = append(args, word)
			}
		}
	}
	return args, flags
}

// command converts a rule whose patterns are regular expressions over the joined arguments.
func (c *converter) command(r rule, programs, patterns []string) {
	var names []string
	for _, program := range programs {
		if strings.Contains(program, "/") && !r.restricts() {
			c.wider(r.source, "%s is allowed by its name, in whatever folder it is", program)
		}
		name := path.Base(program)
		if name == "[" {
			name = draft.Literal(name)
		}
		if names = append(names, name); r.restricts() && name != strings.ToLower(name) {
			names = append(names, strings.ToLower(name))
		}
	}
	if names == nil {
		names = []string{"*"}
	}
	add := func(args, flags []string) {
		c.add(r.source, r.restricts(), "commands.rules", draft.Map("command", draft.List(names), "args", draft.List(args),
			"flags", draft.List(flags), "decision", draft.YAML(r.effect), "reason", r.reasonYAML()), r.name)
	}
	if len(patterns) == 0 {
		add(nil, nil)
	}
	for _, pattern := range patterns {
		var spellings []string
		if re, err := syntax.Parse(pattern, syntax.Perl); err == nil {
			spellings = spell(re.Simplify())
		}
		if spellings == nil && r.restricts() {
			// To ask about more is to permit what a later rule may have refused.
			c.note(r.effect == policy.Ask, r.source, "%s has no form in args and flags, so the rule is for all arguments", pattern)
			add(nil, nil)
		} else if spellings == nil {
			c.dropped(r.source, "%s has no form in args and flags", pattern)
		}
		for _, spelling := range spellings {
			args, flags := words(spelling, r.restricts())
			switch exact := len(args)+len(flags) == 1 && !strings.ContainsAny(spelling, " "+atStart); {
			case r.restricts():
				c.wider(r.source, "belay matches single arguments and flags, so the rule catches not quite the same lines as its expressions did")
				if len(flags) > 0 {
					flags = flags[:1] // belay's rule needs any one of its flags, and the expression needed all
					if flag := flags[0]; strings.HasSuffix(flag, "*") && !strings.HasPrefix(flag, "--") {
						flags = append(flags, "-"+flag)
					}
				}
			case len(flags) > 1 || strings.Contains(spelling, atEnd):
				c.dropped(r.source, "%s has no form in args and flags", pattern)
				continue
			case !exact || len(flags) > 0:
				c.wider(r.source, "for %s, other arguments may now come before and between the words", pattern)
			}
			add(args, flags)
		}
	}
}
