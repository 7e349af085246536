package policy

import (
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/registry"
)

// registries returns the part of a toolchain's preset that comes from the user's own settings, or nil.
func (l *loader) registries(preset string) *layer {
	find := map[string]func(hostexec.Writable) registry.Settings{"go": registry.Go, "node": registry.NPM}[preset]
	if find == nil || l.workspace == "" { // Parse depends on nothing but its input
		return nil
	}
	s := find(hostexec.Writable{l.workspace})
	y := &layer{name: "preset " + preset + " (your settings)", secrets: map[string]string{}}
	allowed, ports, credentials, seen := listNode(), listNode(), listNode(), map[string]bool{}
	for _, source := range slices.Backward(s.Sources) { // the user's own come last, and count
		host := source.URL.Host
		if _, err := parseDestination(host); err != nil || strings.Contains(host, "*") {
			continue
		}
		if source.Secret != "" {
			y.secrets[source.Variable] = source.Secret
			credentials.Content = append(credentials.Content, textMapping("env", source.Variable, "hosts", host))
		}
		if name, port := source.URL.Hostname(), source.URL.Port(); oneOf(name, "localhost", "127.0.0.1", "::1") && port != "" {
			ports.Content = append(ports.Content, textNode(port))
			continue
		}
		// Private even for a default registry: some networks point its name at their own cache. With port 80 closed,
		// whatever has that address must show a certificate for the name before it gets a request.
		if source.URL.Scheme == "https" && source.URL.Port() == "" {
			host += ":443"
		}
		if seen[host] {
			continue
		}
		seen[host] = true
		allow := func(methods ...string) *yaml.Node {
			entry := textMapping("domain", host, "private", "true", "reason", "the "+preset+" preset allows downloads only")
			entry.Content = append(entry.Content, textNode("methods"), listNode(methods...))
			allowed.Content = append(allowed.Content, entry)
			return entry
		}
		if allow("GET", "HEAD"); preset == "node" {
			audit := allow("POST")
			audit.Content = append(audit.Content, textNode("paths"), textNode("/**/-/npm/v1/security/**"))
		}
	}
	table := func(values map[string]string) *yaml.Node {
		n := mappingNode()
		for _, name := range slices.Sorted(maps.Keys(values)) {
			n.Content = append(n.Content, textNode(name), textNode(values[name]))
		}
		return n
	}
	y.root = mappingNode(
		textNode("network"), mappingNode(textNode("allowed"), allowed, textNode("host_ports"), ports),
		textNode("credentials"), credentials,
		textNode("env"), mappingNode(textNode("set"), table(s.Env)),
		textNode("filesystem"), mappingNode(textNode("home_files"), table(s.Files)))
	return y
}

func listNode(texts ...string) *yaml.Node {
	n := &yaml.Node{Kind: yaml.SequenceNode}
	for _, text := range texts {
		n.Content = append(n.Content, textNode(text))
	}
	return n
}

func textMapping(pairs ...string) *yaml.Node { return mappingNode(listNode(pairs...).Content...) }

// Secret returns the value of a credential that a preset found in the user's toolchain settings, or "".
func (c Credential) Secret() string {
	if c.secret == nil {
		return ""
	}
	return *c.secret
}
