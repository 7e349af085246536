package policy

import (
	"cmp"
	"fmt"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
)

// Request decides an HTTP request, whose path is given escaped. An empty method stands for traffic that cannot
// be read, which every entry with methods or paths refuses.
func (p *Policy) Request(h Host, port uint16, method, escaped string) Decision {
	d := p.Connect(h, port)
	if d.Effect == Deny {
		return d
	}
	// Servers differ on whether an escaped slash parts names, so both readings count against the request.
	clean := CleanPath(escaped)
	joined, _ := url.PathUnescape(strings.ReplaceAll(clean, "%2F", "%252F"))
	parted, err := url.PathUnescape(clean)
	unclear := err != nil || slices.Contains(strings.FieldsFunc(parted, func(r rune) bool { return strings.ContainsRune("/\\;\x00", r) }), "..")
	for i := range p.Network.Blocked {
		r := &p.Network.Blocked[i]
		if r.blocks(h) && r.hasPort(port) &&
			(method == "" || r.hasMethod(strings.ToUpper(method)) && (unclear || r.hasPath(joined) || r.hasPath(path.Clean(parted)))) {
			return r.blockage()
		}
	}
	limits := slices.DeleteFunc(p.allowing(h, port), func(r *HostRule) bool { return !r.judgesRequests() })
	for _, r := range limits {
		if method != "" && r.hasMethod(method) && (len(r.paths) == 0 || !unclear && r.hasPath(joined)) {
			return Decision{Effect: Allow, Rule: ruleAt(r.Origin, "network.allowed")}
		}
	}
	if len(limits) == 0 {
		return d
	}
	r := limits[0]
	only := fmt.Sprintf("only %s to %s is allowed on this host",
		cmp.Or(strings.Join(r.Methods, " or "), "a request"), cmp.Or(strings.Join(r.Paths, " or "), "any path"))
	return Decision{Deny, ruleAt(r.Origin, "network.allowed"), cmp.Or(r.Reason, only), "widen the methods or paths of that entry in network.allowed"}
}

func (r *HostRule) hasMethod(method string) bool {
	return len(r.Methods) == 0 || slices.Contains(r.Methods, method)
}

func (r *HostRule) hasPath(path string) bool {
	s := subjectOf(strings.Trim(path, "/"), true)
	return len(r.paths) == 0 || r.paths.matches(&s)
}

// compileURLPath compiles an item of paths. Unlike a file pattern it must match the whole path, and a final
// "/**" also matches the path before it.
func compileURLPath(text string) (p pattern, _ error) {
	if plain, err := url.PathUnescape(strings.NewReplacer("%2f", "%252F", "%2F", "%252F").Replace(text)); err == nil {
		text = plain
	}
	texts, err := expandBraces(text)
	if err != nil {
		return nil, err
	}
	for _, text := range texts {
		c, err := newChoice(strings.FieldsFunc(text, func(r rune) bool { return r == '/' }))
		if err != nil {
			return nil, err
		}
		c.exact = true
		p = append(p, c)
	}
	return p, nil
}

// CleanPath returns the form of an escaped URL path that Request judges, and that the server must get: with no
// needless escapes, no doubled slashes and no "." or "..".
func CleanPath(escaped string) string {
	const unreserved = wordChars + "-.~"
	plain := []byte{'/'}
	for i := 0; i < len(escaped); i++ {
		if escaped[i] != '%' {
			plain = append(plain, escaped[i])
		} else if c, err := strconv.ParseUint(escaped[i+1:min(i+3, len(escaped))], 16, 8); err != nil || i+3 > len(escaped) {
			plain = append(plain, "%25"...)
		} else if i += 2; strings.IndexByte(unreserved, byte(c)) >= 0 {
			plain = append(plain, byte(c))
		} else {
			plain = fmt.Appendf(plain, "%%%02X", c)
		}
	}
	clean := path.Clean(string(plain))
	if last := baseName(string(plain)); clean != "/" && (last == "" || last == "." || last == "..") {
		clean += "/"
	}
	return clean
}
