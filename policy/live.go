package policy

import "slices"

// Live returns the policy with which a session under p can go on: next, but with p's values for the keys that need a
// restart, so that none takes effect by half. It names those of them that differ.
func (p *Policy) Live(next *Policy) (_ *Policy, restart []string, err error) {
	s := next.Settings
	for _, l := range leaves() {
		scratch := l.path == "filesystem.workspace" && (p.Filesystem.Workspace == AccessNone || next.Filesystem.Workspace == AccessNone)
		same := func(a, b line) bool { return a.text == b.text }
		if (!l.live || scratch) && !slices.EqualFunc(l.lines(&p.Settings, nil), l.lines(&s, nil), same) {
			restart = append(restart, l.path)
			l.of(&s).Set(l.of(&p.Settings))
		}
	}
	if restart != nil {
		next, err = compile(s, next.loaded)
	}
	return next, restart, err
}
