package policy

import (
	"cmp"
	"slices"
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

	trash, ownFiles                             paths
	excluded, secretsExcept, hostExecutedExcept pattern
	repo                                        repository // empty while host_executed is off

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
	f := &s.Filesystem
	p := &Policy{
		Settings:           s,
		loaded:             l,
		trash:              pathsIn(l.workspace, f.SoftDelete.TrashPath),
		ownFiles:           pathsIn(l.workspace, append(slices.Clip(l.files), s.Audit.Path)...),
		excluded:           patternOf(f.SoftDelete.Exclude...),
		secretsExcept:      patternOf(f.Guards.Secrets.Except...),
		hostExecutedExcept: patternOf(f.Guards.HostExecuted.Except...),
		agents:             globsOf(s.Commands.Agents...),
	}
	p.compileFileRules()
	for _, text := range s.LLM.Hosts {
		p.llmHosts = append(p.llmHosts, checked(parseDestination(text)))
	}
	if f.Guards.HostExecuted.Enabled && l.workspace != "" {
		if p.repo.scan(l.workspace); p.repo.err != nil {
			return nil, p.repo.err
		}
	}
	return p, nil
}

// checked is for compiling a constant, or a text that the decoder has accepted.
func checked[T any](compiled T, err error) T {
	if err != nil {
		panic("policy: a checked text does not compile: " + err.Error())
	}
	return compiled
}

func (p *Policy) compileFileRules() {
	var texts []string
	p.hides = p.trash != nil
	for _, r := range p.Filesystem.Rules {
		texts = append(texts, r.Pattern)
		p.hides = p.hides || r.Hidden
		reason := "the rule for " + r.Pattern + " allows " + cmp.Or(r.Permissions.String(), "nothing")
		if r.Permissions != 0 {
			reason += " only"
		}
		p.fileRules = append(p.fileRules, fileRule{
			allow: r.Permissions, ask: r.Ask, hidden: r.Hidden, question: cmp.Or(r.Reason, "the rule for "+r.Pattern+" asks first"),
			refusal: Decision{Deny, ruleAt(r.Origin, "filesystem.rules"), cmp.Or(r.Reason, reason), "change that rule, or put one ahead of it"},
		})
	}
	last := fileRule{allow: Read, refusal: Decision{Deny, "filesystem.workspace", "the workspace is read-only", "add a rule to filesystem.rules"}}
	if p.Filesystem.Workspace == AccessRW {
		last.allow = allPerms
	}
	p.fileRules, p.filePatterns = append(p.fileRules, last), patternOf(texts...)
	p.approvedFiles = map[string]Perm{}
	for _, a := range p.Approvals.Files {
		p.approvedFiles[a.Path] |= a.Permissions
	}
}
