package convert

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/draft"
	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/policy"
)

const (
	allPerms    = policy.Read | policy.Write | policy.Create | policy.Delete
	wildcards   = `*?[{\`
	everything  = "**"
	maxPatterns = 300
)

// A fileRule decides some permissions on one glob of absolute paths. For each permission the first match wins, and
// with none only reading is allowed.
type fileRule struct {
	rule
	glob  string // a final /** stands for the folder too
	perms policy.Perm

	pattern string // from the workspace root, or everything; empty if the glob is outside
	subtree bool   // like a belay pattern, the glob covers what is in the folders that it matches
}

// fixed returns the folders of a glob before its first wildcard.
func fixed(glob string) string {
	if i := strings.IndexAny(glob, wildcards); i >= 0 {
		return path.Clean("/" + glob[:strings.LastIndexByte(glob[:i], '/')+1])
	}
	return path.Clean("/" + glob)
}

func overlap(a, b string) bool {
	return hostexec.Within(fixed(a), fixed(b)) || hostexec.Within(fixed(b), fixed(a))
}

// contains reports whether a pattern names one folder, and the other lies in it.
func contains(folder, pattern string) bool {
	return strings.HasPrefix(pattern, folder+"/") && !strings.ContainsAny(folder, wildcards)
}

// locate finds the part of a rule that is about the workspace.
func (c *converter) locate(r *fileRule) {
	glob := r.glob
	if strings.HasPrefix(glob, "**") {
		glob = "/" + glob
	}
	glob, r.subtree = strings.CutSuffix(glob, "/**")
	inner, inside := strings.CutPrefix(glob, c.Workspace+"/")
	above := hostexec.Within(c.Workspace, fixed(glob))
	below := strings.TrimPrefix(strings.TrimPrefix(glob, fixed(glob)), "/")
	switch {
	case glob == c.Workspace || !inside && above && below == "":
		if r.subtree {
			r.pattern = everything
		}
		return
	case inside:
		r.pattern = "/" + inner
	case above && (strings.HasPrefix(below, "**/") || strings.HasPrefix(below, "**.")):
		r.pattern = "/" + below
	case above:
		c.note(r.restricts(), r.source, "%s is left out: it has wildcards above the workspace", r.glob)
		return
	default:
		return
	}
	// In belay, ** crosses folders only as a whole name.
	r.pattern = strings.ReplaceAll(strings.ReplaceAll(r.pattern, "/**.", "/**/*."), "/**/**", "/**")
	if strings.HasPrefix(r.pattern, "/**/") {
		r.pattern = r.pattern[1:]
	}
	partial := func(name string) bool { return name != "**" && strings.Contains(name, "**") }
	if _, err := new(draft.Draft).Add("filesystem.rules", draft.FileRule(r.pattern, 0, 0), ""); err != nil {
		c.note(r.restricts(), r.source, "%s is left out: it is not a pattern that belay can read", r.glob)
		r.pattern = ""
	} else if slices.ContainsFunc(strings.Split(r.pattern, "/"), partial) {
		c.note(r.restricts(), r.source, "in %s, ** now stays within one name", r.glob)
	}
}

// A verdict is what a belay rule gives.
type verdict struct {
	allow, ask policy.Perm
	by         rule // the first that restricts
}

// judge returns what is sure to be permitted on a path that matches pattern, and may match any of the rivals.
func judge(rules []fileRule, pattern string, rivals map[string]bool) (v verdict) {
	for perm := policy.Read; perm <= policy.Delete; perm <<= 1 {
		effect, decided := policy.Allow, false
		for _, r := range rules {
			decided = r.perms&perm != 0 && (r.pattern == pattern || r.pattern == everything || r.subtree && contains(r.pattern, pattern))
			if (decided || r.perms&perm != 0 && rivals[r.pattern]) && stricter(r.effect, effect) {
				if effect = r.effect; v.by.source == "" {
					v.by = r.rule
				}
			}
			if decided {
				break
			}
		}
		if !decided && perm != policy.Read {
			continue
		}
		switch effect {
		case policy.Allow:
			v.allow |= perm
		case policy.Ask:
			v.ask |= perm
		}
	}
	return v
}

func (v verdict) same(w verdict) bool { return v.allow == w.allow && v.ask == w.ask }

func (v verdict) exceeds(w verdict) bool { return v.allow&^w.allow != 0 || v.ask&^(w.allow|w.ask) != 0 }

// files converts the rules. In belay the first match decides all four permissions at once, so a pattern gives only
// what is safe whichever later pattern a path also matches, and those that lose nothing by this go first.
func (c *converter) files(all []fileRule) error {
	var rules []fileRule
	var patterns []string
	open := allPerms // what no rule for everything has decided yet
	for i, r := range all {
		c.locate(&r)
		switch {
		case r.pattern == "":
			c.outside(r, all[:i])
		case r.pattern == everything:
			rules, open = append(rules, r), open&^r.perms
			if r.glob != c.Workspace+"/**" {
				c.outside(r, all[:i])
			}
		case r.perms&open == 0:
			c.dropped(r.source, "it never applied in the workspace, as an earlier rule covers all of that")
		default:
			if rules = append(rules, r); !slices.Contains(patterns, r.pattern) {
				patterns = append(patterns, r.pattern)
			}
		}
	}
	if len(rules) > maxPatterns {
		return fmt.Errorf("it has more than %d patterns for the workspace", maxPatterns)
	}
	base := judge(rules, everything, nil)
	if base.allow != allPerms {
		c.set("", true, "filesystem.workspace", "ro")
	}
	for len(patterns) > 0 {
		safe := func(pattern string) verdict {
			rivals := map[string]bool{}
			for _, other := range patterns {
				rivals[other] = overlap(pattern, other)
			}
			return judge(rules, pattern, rivals)
		}
		deepest := slices.DeleteFunc(slices.Clone(patterns), func(folder string) bool {
			return slices.ContainsFunc(patterns, func(other string) bool { return contains(folder, other) })
		})
		i := slices.IndexFunc(deepest, func(pattern string) bool { return safe(pattern).same(judge(rules, pattern, nil)) })
		pattern := deepest[max(i, 0)]
		v, own := safe(pattern), rules[slices.IndexFunc(rules, func(r fileRule) bool { return r.pattern == pattern })]
		if i < 0 {
			c.dropped(own.source, "%s also gets the limits of the patterns that it may overlap", pattern)
		}
		// What lies in a folder that the glob matched got its verdict from the other rules.
		others := slices.DeleteFunc(slices.Clone(rules), func(r fileRule) bool { return r.pattern == pattern && !r.subtree })
		if rivals := setOf(patterns); v.exceeds(judge(others, pattern, rivals)) && len(others) < len(rules) {
			c.wider(own.source, "%s now also covers all that is in a folder of that name, and **/ may stand for no folder", pattern)
		}
		c.add(own.source, true, "filesystem.rules", draft.FileRule(pattern, v.allow, v.ask, "reason", v.by.reasonYAML()), own.name)
		patterns = slices.DeleteFunc(patterns, func(p string) bool { return p == pattern })
	}
	if base.allow != allPerms && !base.same(verdict{allow: policy.Read}) {
		c.add("", true, "filesystem.rules", draft.FileRule("*", base.allow, base.ask, "reason", base.by.reasonYAML()), "all else")
	}
	c.wider("the rules for the host's files", "the system folders and the tools on PATH can be read, and a private /tmp and home can be written")
	c.dropped("the rules for the host's files", "nothing else outside the workspace can be read unless filesystem.mounts names it")
	c.dropped("the workspace", "belay's guards for secrets and for files that the host would run are on, whatever the rules say")
	return nil
}

func setOf(list []string) map[string]bool {
	set := map[string]bool{}
	for _, s := range list {
		set[s] = true
	}
	return set
}

func under(name string, dirs ...string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool { return hostexec.Within(name, dir) })
}

// outside converts a rule for the rest of the host, where belay has mounts and no rules.
func (c *converter) outside(r fileRule, earlier []fileRule) {
	name := strings.TrimSuffix(r.glob, "/**")
	system := under(fixed(name), "/usr", "/lib", "/lib32", "/lib64", "/bin", "/sbin", "/opt", "/etc", "/dev", "/proc", "/sys")
	perms := r.perms
	for _, e := range earlier {
		if e.restricts() && overlap(e.glob, r.glob) {
			perms &^= e.perms
		}
	}
	switch {
	case under(name, c.Workspace) || name == "/tmp" || name == "/var/tmp" || under(name, "/private"): // the last is macOS's
	case system && r.restricts() && r.perms&policy.Read != 0:
		c.wider(r.source, "belay has no rules for the system folders; it hides only the host's own secrets there")
	case system || r.effect == policy.Deny:
	case r.effect == policy.Ask:
		c.dropped(r.source, "paths outside the workspace are absent, and cannot be asked for")
	case strings.HasPrefix(name, c.Home+"/.") || strings.HasPrefix(name, "/root/."):
		c.dropped(r.source, "the sandbox has a home of its own, so the host's caches and settings are not mounted")
	case strings.ContainsAny(name, wildcards) || under(c.Workspace, fixed(name)) || under(c.Home, name) || !exists(name):
		c.dropped(r.source, "%s is not mounted: it does not exist, has wildcards, or holds the workspace or the home", r.glob)
	case perms&policy.Read == 0 || !r.subtree && isDir(name):
		c.dropped(r.source, "%s is not mounted: a mount would show more of it than the rules did", r.glob)
	default:
		access := draft.YAML("rw")
		if perms != allPerms {
			if access = "ro"; r.perms != policy.Read {
				c.dropped(r.source, "%s is mounted read-only: a mount cannot be partly writable", r.glob)
			}
		}
		c.add(r.source, false, "filesystem.mounts", draft.Map("path", draft.Text(name), "access", access), r.name)
	}
}

func exists(name string) bool {
	_, err := os.Stat(name)
	return err == nil
}

func isDir(name string) bool { return exists(name + "/.") }
