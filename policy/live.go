package policy

import "slices"

// NeedsRestart returns the keys in which next differs from p and that a running session cannot follow.
func (p *Policy) NeedsRestart(next *Policy) []string {
	var keys []string
	for _, l := range leaves() {
		scratch := l.path == "filesystem.workspace" && (p.Filesystem.Workspace == AccessNone || next.Filesystem.Workspace == AccessNone)
		same := func(a, b line) bool { return a.text == b.text }
		if (!l.live || scratch) && !slices.EqualFunc(l.lines(&p.Settings, nil), l.lines(&next.Settings, nil), same) {
			keys = append(keys, l.path)
		}
	}
	return keys
}

// Live returns next with p's values for the keys that need a restart, so that none takes effect by half.
func (p *Policy) Live(next *Policy) (*Policy, error) {
	s, keys := next.Settings, p.NeedsRestart(next)
	if keys == nil {
		return next, nil
	}
	for _, l := range leaves() {
		if slices.Contains(keys, l.path) {
			l.of(&s).Set(l.of(&p.Settings))
		}
	}
	return compile(s, next.loaded)
}
