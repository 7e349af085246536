package policy

import (
	"reflect"
	"slices"
)

// flatten takes layers from the lowest to the highest, and returns them and all that they extend, highest
// first. A layer that is named twice counts at its higher place, which comes to the same as applying it twice.
func flatten(layers ...*layer) []*layer {
	var flat []*layer
	seen := map[*layer]bool{nil: true}
	var add func([]*layer)
	add = func(layers []*layer) {
		for _, y := range slices.Backward(layers) {
			if !seen[y] {
				seen[y], flat = true, append(flat, y)
				add(y.extends)
			}
		}
	}
	add(layers)
	return flat
}

// merge lays layers, given highest first, over the defaults.
func (l *loader) merge(layers []*layer) (Settings, *decoder) {
	s := defaults()
	d := &decoder{workspace: l.workspace, origins: map[setting]Origin{}, keys: map[string][]key{}, problems: l.problems}
	for _, d.layer = range slices.Backward(layers) {
		if d.layer.root == nil {
			continue
		}
		before := s.ruleCount()
		d.value(d.layer.root, reflect.ValueOf(&s).Elem(), key{})
		if before <= maxRules && s.ruleCount() > maxRules {
			d.fail(d.layer.root, "use patterns and wildcards that cover more", "the policy has more than %d rules", maxRules)
		}
	}
	s.tidy()
	return s, d
}

func (s *Settings) ruleCount() int {
	return len(s.Filesystem.Rules) + len(s.Network.Allowed) + len(s.Network.Blocked) + len(s.Commands.Rules)
}

// tidy removes what two layers both said and can only be done once. The upper layer's stays.
func (s *Settings) tidy() {
	f := &s.Filesystem
	f.Mounts = unique(f.Mounts, func(m Mount) string { return m.Path })
	s.Credentials = unique(s.Credentials, func(c Credential) string { return c.Env })
	for _, list := range []*[]string{&f.Unprotected, &f.Sockets, &f.Devices, &f.HomeCopy, &f.HomeLogins, &s.LLM.Hosts, &s.LLM.DLP.Detect} {
		*list = unique(*list, itself)
	}
	for _, list := range []*[]uint16{&s.Network.HostPorts, &s.Network.Publish, &s.Network.LoginPorts} {
		*list = unique(*list, itself)
	}
	if s.LLM.DLP.Detect == nil {
		detect, _ := reflect.TypeFor[DLP]().FieldByName("Detect")
		s.LLM.DLP.Detect = key{tag: detect.Tag}.enum()
	}
}

func itself[T any](v T) T { return v }

func unique[T any, K comparable](list []T, id func(T) K) []T {
	seen := map[K]bool{}
	return slices.DeleteFunc(list, func(v T) bool {
		again := seen[id(v)]
		seen[id(v)] = true
		return again
	})
}
