package policy

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
)

// Warnings returns what is valid but cannot be what was meant.
func (p *Policy) Warnings() []Problem {
	var warnings []Problem
	for _, s := range p.shadowed() {
		if s.rule.File == s.by.File {
			warnings = append(warnings, problemf(s.rule, "move it up, since the first match wins", "this rule never matches, because the one on line %d comes first", s.by.Line))
		} else if !isPreset(s.rule) {
			warnings = append(warnings, problemf(s.rule, "change or remove one of the two", "this rule never matches, because the one at %s comes first", s.by))
		}
	}
	if other := filepath.Join(p.workspace, "belay.yml"); p.workspace != "" && p.without == nil && p.options.File == "" && exists(other) {
		warnings = append(warnings, problemf(Origin{File: "belay.yml"}, "rename it to belay.yaml", "this file is not read"))
	}
	for _, r := range p.Filesystem.Rules {
		for _, root := range []string{"/workspace", p.workspace, p.Filesystem.MountAt} {
			if rest, ok := strings.CutPrefix(r.Pattern, root+"/"); ok && root != "" && !exists(filepath.Join(p.workspace, root)) {
				warnings = append(warnings, problemf(r.Origin, "write /"+rest, "a leading slash is the workspace root, which holds no %s", root[1:]))
				break
			}
		}
	}
	for _, r := range p.Network.Allowed {
		for _, b := range p.Network.Blocked {
			inRange := r.CIDR.IsValid() && b.CIDR.Bits() > 0 && b.CIDR.Bits() <= r.CIDR.Bits() && b.CIDR.Contains(r.CIDR.Addr())
			if (inRange || r.Domain != "" && domainCovers(b.Domain, r.Domain)) && b.Ports == nil && !b.judgesRequests() && !isPreset(r.Origin) {
				warnings = append(warnings, problemf(r.Origin, "narrow the blocked entry, or remove this one", "this entry allows nothing, because %s blocks it", b.Origin))
				break
			}
		}
	}
	if p.Commands.Gate == GateOff && (len(p.Commands.Rules) > 0 || p.Commands.Default != Allow) {
		warnings = append(warnings, problemf(p.origins[setting{path: "commands.gate"}], "set it to exec", "no command is judged, because commands.gate is off"))
	}
	return append(warnings, p.idleModelKeys()...)
}

// idleModelKeys warns about the keys under llm that have nothing to act on.
func (p *Policy) idleModelKeys() (warnings []Problem) {
	// A preset such as strict prepares for an agent that this command need not be.
	warn := func(at Origin, fix, cause string) {
		if !isPreset(at) {
			warnings = append(warnings, problemf(at, fix, "%s", cause))
		}
	}
	const nameHosts = "list the model's hosts in llm.hosts, or add the agent's preset, as in extends: [claude-code]"
	mode, hasMode := p.origins[setting{path: "llm.dlp.mode"}]
	if p.LLM.Hosts == nil && p.LLM.DLP.Mode != DLPOff {
		warn(mode, nameHosts, "llm.dlp scans nothing, because llm.hosts is empty")
	}
	if p.LLM.Hosts == nil && p.LLM.MaxTokens > 0 {
		warn(p.origins[setting{path: "llm.max_tokens"}], nameHosts, "llm.max_tokens counts nothing, because llm.hosts is empty")
	}
	at, detects := p.origins[setting{"llm.dlp.detect", p.LLM.DLP.Detect[0]}]
	if own := p.LLM.DLP.Patterns; own != nil {
		at, detects = p.origins[setting{"llm.dlp.patterns", itemName(reflect.ValueOf(own[0]))}]
	}
	if detects && !hasMode {
		warn(at, "set llm.dlp.mode to redact, tokenize or block", "llm.dlp scans nothing, because its mode is off by default")
	}
	return warnings
}

// isPreset reports whether something comes from a preset, which the layers above are meant to override.
func isPreset(o Origin) bool { return strings.HasPrefix(o.File, "preset ") }

// Uploads returns a warning for each allowed entry through which data can go to a stranger's account.
func (p *Policy) Uploads() []Problem {
	var warnings []Problem
	for _, r := range p.Network.Allowed {
		if _, barred := p.barred(Host{Name: r.Domain}, 443); !barred && acceptsUploads(r) {
			warnings = append(warnings, problemf(r.Origin, "if downloads are enough, add methods: [GET, HEAD]; or limit it with paths",
				"anyone can upload to %s, so data can leave through it", r.Domain))
		}
	}
	return warnings
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
