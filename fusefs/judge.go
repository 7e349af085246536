package fusefs

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/policy"
)

// A refusal ends a call that is denied, or that must wait for a person.
type refusal struct {
	decision       policy.Decision
	op, target, to string
	errno          unix.Errno
}

func (r *refusal) Error() string { return r.op + " " + r.target + ": " + r.decision.Reason }

// An approval is a person's yes to one question.
type approval struct{ op, target, rule string }

// check turns a decision into nil or a refusal.
func (c *call) check(d policy.Decision, op, target, to string) error {
	if d.Effect == policy.Allow || d.Effect == policy.Ask && slices.Contains(c.approved, approval{op, target, d.Rule}) {
		return nil
	}
	return &refusal{d, op, target, to, unix.EACCES}
}

func denial(rule, reason, hint string) policy.Decision {
	return policy.Decision{Effect: policy.Deny, Rule: rule, Reason: reason, Hint: hint}
}

// need checks one permission on one entry.
func (c *call) need(e policy.Entry, perm policy.Perm) error {
	d := c.policy.File(e, perm)
	if c.reserved.forbids(e, perm) {
		d = c.reserved.denial(e.Path)
	} else if d.Effect == policy.Allow {
		return nil
	}
	return c.check(d, perm.String(), e.Path, "")
}

// needNode checks one permission on every known name of n, so a hard link gets the strictest verdict.
func (c *call) needNode(n *node, perm policy.Perm) (worst error) {
	for _, e := range c.entries(n) {
		worst = stricter(worst, c.need(e, perm))
	}
	return worst
}

// mayUse checks a read or write through h. Each is judged anew, since the rules, the file's name and its ownership
// can all change while it is open. The handle that made a file needs only the right to have made it.
func (c *call) mayUse(h *handle, perm policy.Perm) (worst error) {
	for _, e := range c.entries(h.node) {
		if err := c.need(e, perm); err != nil && (!h.created || !e.Own || c.need(e, policy.Create) != nil) {
			worst = stricter(worst, err)
		}
	}
	return worst
}

// entries describes n to the policy under every known name, or else its last.
func (f *fileSystem) entries(n *node) (entries []policy.Entry) {
	f.mu.Lock()
	defer f.mu.Unlock()
	e := policy.Entry{Path: n.former, Dir: n.folder != nil, Own: n.own}
	if len(n.names) == 0 {
		return []policy.Entry{e}
	}
	for _, at := range n.names {
		e.Path, _ = f.pathOf(at)
		entries = append(entries, e)
	}
	return entries
}

func (c *call) hidden(path string, dir bool) bool {
	return c.reserved.hides(path) || c.policy.Hidden(policy.Entry{Path: path, Dir: dir})
}

// mayBeHidden is hidden for a name that could not be described.
func (c *call) mayBeHidden(path string) bool { return c.hidden(path, true) || c.hidden(path, false) }

// stricter picks the error to report, so that nobody is asked about an operation that would fail anyway.
func stricter(errs ...error) (worst error) {
	for _, err := range errs {
		if isFinal(err) {
			return err
		}
		if worst == nil {
			worst = err
		}
	}
	return worst
}

// isFinal reports whether err is one that no yes can overturn.
func isFinal(err error) bool {
	r, ok := errors.AsType[*refusal](err)
	return err != nil && (!ok || r.decision.Effect != policy.Ask)
}

// journaled passes on what the journal returned, making a failure to save into a denial that is explained.
func journaled(err error, op, path string) error {
	if failure, ok := errors.AsType[*journal.SaveError](err); ok {
		return &refusal{denial("soft_delete", failure.Error(), failure.Hint), op, path, "", failure.Errno}
	}
	return err
}

// reserved holds the paths of Config.Hide, Pin and Freeze, which come before the policy.
type reserved struct{ hidden, pinned, frozen []string }

func (r *reserved) hides(path string) bool {
	return slices.ContainsFunc(r.hidden, func(dir string) bool { return hostexec.Within(path, dir) })
}

// anchors reports whether path is on the way to something reserved, and so may only ever be the folder that it is.
func (r *reserved) anchors(path string) bool {
	return leadsTo(path, r.hidden) || leadsTo(path, r.pinned) || leadsTo(path, r.frozen)
}

func leadsTo(path string, targets []string) bool {
	return slices.ContainsFunc(targets, func(target string) bool { return hostexec.Within(target, path) })
}

func (r *reserved) forbids(e policy.Entry, perm policy.Perm) bool {
	return r.hides(e.Path) || perm != policy.Read && slices.Contains(r.frozen, e.Path) ||
		(perm == policy.Delete || perm == policy.Create && !e.Dir) && r.anchors(e.Path)
}

func (r *reserved) denial(path string) policy.Decision {
	if leadsTo(path, r.frozen) {
		return denial("built-in", "it belongs to another git worktree, whose files are not in the sandbox", "")
	}
	return denial("built-in", "belay's own files or an unprotected folder are at or beneath this path", "")
}
