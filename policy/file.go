package policy

import (
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/hostexec"
)

// An Entry is a name in the workspace, which need not exist.
type Entry struct {
	Path string // clean and from the workspace root, which is "."
	Dir  bool
	Link string // the target, if this is a symlink that is being made or moved
	Own  bool   // this session made it, and the host has not changed it since
}

// File decides whether one permission is held on an entry.
func (p *Policy) File(e Entry, perm Perm) Decision {
	s := subjectOf(e.Path, e.Dir)
	d, final := p.byRules(&s, e, perm)
	if !final {
		if g, refused := p.byGuards(&s, e, perm); refused {
			return g
		}
	}
	return d
}

// byRules is File without the guards. If the decision is final, they have nothing to add.
func (p *Policy) byRules(s *subject, e Entry, perm Perm) (d Decision, final bool) {
	switch f := &p.Filesystem; {
	case f.Workspace == AccessNone:
		return Decision{Deny, "filesystem.workspace", "the workspace is not mounted", "set filesystem.workspace to ro or rw"}, true
	case p.trash.hold(s.path) || e.Link != "" && p.trash.reach(e.Path):
		return Decision{Deny, "filesystem.soft_delete", "the trash is out of the sandbox's reach", "use belay trash, outside the sandbox"}, true
	case perm == Read:
	case f.ReadOnly:
		return Decision{Deny, "filesystem.read_only", "the workspace is read-only", "run without filesystem.read_only"}, true
	case p.ownFiles.hold(s.path) || !e.Dir && p.ownFiles.reach(e.Path): // a file on the way could be a symlink
		return policyFileRefusal(s, perm), true
	}
	if p.isUnprotected(s.path) {
		return Decision{Effect: Allow, Rule: "filesystem.unprotected"}, true
	}
	n := p.ruleFor(s)
	r := &p.fileRules[n]
	switch {
	case r.ask&perm != 0 && p.approvedFiles[e.Path]&perm != 0:
		return Decision{Effect: Allow, Rule: "approvals.files"}, false
	case r.allow&perm != 0, perm == Create && e.Dir && !r.hidden && p.mayCreateBeneath(e.Path, n):
		return Decision{Effect: Allow, Rule: r.refusal.Rule}, false
	case r.ask&perm != 0:
		return Decision{Effect: Ask, Rule: r.refusal.Rule, Reason: r.question}, false
	}
	return r.refusal, true
}

// policyFileRefusal says how to get on with git, which is what usually runs into a belay.yaml.
func policyFileRefusal(s *subject, perm Perm) Decision {
	const reason = "no belay.yaml can be made or changed inside the sandbox, not even by git"
	switch {
	case isPolicyFile(s) && perm == Create:
		return Decision{Deny, "policy", reason, "do it outside, or leave it out of a clone or worktree: make that with --no-checkout, then run in it " +
			"`git sparse-checkout set --no-cone '/*' '!belay.yaml' && git checkout`"}
	case isPolicyFile(s):
		return Decision{Deny, "policy", reason, "do it outside, or give git the paths `. ':!belay.yaml'`; " +
			"a failed stash has your changes, which `git restore --source=stash -- :/ ':!*belay.yaml'` brings back"}
	}
	return Decision{Deny, "policy", "belay's policy and log cannot be changed from inside the sandbox", "change it outside the sandbox"}
}

func (p *Policy) isUnprotected(path string) bool {
	return slices.ContainsFunc(p.Filesystem.Unprotected, func(dir string) bool { return hostexec.Within(path, dir) })
}

// ruleFor returns an index into fileRules, of which the last is the default.
func (p *Policy) ruleFor(s *subject) int {
	if n := p.filePatterns.first(s); n >= 0 {
		return n
	}
	return len(p.fileRules) - 1
}

// mayCreateBeneath reports whether a rule ahead of the nth could allow making something in a folder.
func (p *Policy) mayCreateBeneath(dir string, n int) bool {
	return slices.ContainsFunc(p.filePatterns, func(c choice) bool {
		r := &p.fileRules[c.rule]
		return c.rule < n && (r.allow|r.ask)&Create != 0 && c.progress(dir) != 0
	})
}

// Hidden reports whether an entry must seem absent.
func (p *Policy) Hidden(e Entry) bool {
	if !p.hides {
		return false
	}
	s := subjectOf(e.Path, e.Dir)
	return p.trash.hold(s.path) || p.fileRules[p.ruleFor(&s)].hidden && !p.isUnprotected(s.path)
}

// Keeps reports whether the trash should keep what is lost at a path: whether soft_delete.exclude leaves it in.
func (p *Policy) Keeps(path string, dir bool) bool {
	s := subjectOf(path, dir)
	return !p.excluded.matches(&s)
}

// Move decides whether content may get a new name by a rename or a link. The permissions to delete the one
// name and to create the other are for File to judge.
func (p *Policy) Move(from, to Entry) Decision {
	if s := subjectOf(from.Path, from.Dir); p.isSecret(&s, from) && p.File(from, Read).Effect != Allow {
		return secretRefusal()
	}
	return p.gain(from, to)
}

// gain refuses a new name under which content could be read or written more freely.
func (p *Policy) gain(from, to Entry) Decision {
	worst := Decision{Effect: Allow}
	if from.Dir {
		return worst // what is in it is judged by Carry
	}
	for _, perm := range [...]Perm{Read, Write} {
		if d := p.File(from, perm); d.Effect != Allow && p.File(to, perm).Effect.laxer(d.Effect) {
			d.Reason += ", and the new name would let it be " + map[Perm]string{Read: "read", Write: "written"}[perm]
			worst = stricter(worst, d)
		}
	}
	return worst
}

// Carry decides whether an entry may go along when a folder above it is renamed.
func (p *Policy) Carry(from, to Entry) Decision {
	a, b := subjectOf(from.Path, from.Dir), subjectOf(to.Path, to.Dir)
	leave, arrive := p.File(from, Delete), p.File(to, Create)
	if p.staysGuarded(&a, &b) {
		leave, _ = p.byRules(&a, from, Delete)
		arrive, _ = p.byRules(&b, to, Create)
	}
	return stricter(stricter(leave, arrive), p.gain(from, to))
}

// SameBeneath reports that a folder can be renamed without looking into it: Carry would allow whatever it holds.
func (p *Policy) SameBeneath(from, to string) bool {
	movable := func(r *fileRule) bool { return r.allow&(Create|Delete) == Create|Delete }
	if !movable(&p.fileRules[len(p.fileRules)-1]) || p.Filesystem.ReadOnly || p.unmoors(from, to) {
		return false
	}
	for _, dir := range [...]string{from, to} {
		if p.trash.reach(dir) || p.ownFiles.reach(dir) || paths(p.Filesystem.Unprotected).reach(dir) ||
			p.Filesystem.Guards.HostExecuted.Enabled && (inGitFolder(dir) || p.reachesHostExecuted(dir)) ||
			slices.ContainsFunc(p.filePatterns, func(c choice) bool { return !movable(&p.fileRules[c.rule]) && c.progress(dir) != 0 }) {
			return false
		}
	}
	for _, list := range [...]pattern{p.filePatterns, p.secretsExcept, p.hostExecutedExcept, secrets.pattern(), notSecrets.pattern(), thirdParty.pattern()} {
		if !list.sameBeneath(from, to) {
			return false
		}
	}
	return true
}

func baseName(path string) string { return path[strings.LastIndexByte(path, '/')+1:] }
