// Package doctor finds out which protections a machine gives, and how to get the others. It trusts trials over
// settings: a setting is read only to explain a trial that failed.
package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/internal/limits"
)

// A Check is one protection.
type Check struct {
	Name      string   `json:"name"`
	OK        bool     `json:"ok"`
	Essential bool     `json:"essential"` // the full sandbox does not start without it
	Detail    string   `json:"detail"`
	Fix       []string `json:"fix,omitempty"`
}

// A Trial starts a throwaway sandbox from a policy's text, runs a command in it, and returns belay's notices.
type Trial func(isolation, policy string) (notices []string, err error)

// Examine returns the checks, and the strongest isolation that works, or "". exe is belay's own path.
func Examine(exe string, try Trial) (checks []Check, isolation string) {
	checks, isolation = machine{os.DirFS("/"), exe, jail.Landlock()}.protections(try)
	return append(checks, limitChecks()...), isolation
}

func (m machine) protections(try Trial) (checks []Check, isolation string) {
	var notices []string
	failed := map[string]error{} // nothing weaker than one that works has to be tried
	for _, level := range []string{"full", "partial", "minimal"} {
		if notices, failed[level] = try(level, ""); failed[level] == nil {
			isolation = level
			break
		}
	}
	fullErr, partialErr, minimalErr := failed["full"], failed["partial"], failed["minimal"]

	namespaces := outcome("namespaces", "private files, processes and network", partialErr, m.namespaceFix)
	fuse := outcome("FUSE", "file rules, guards, the trash and undo", fullErr, m.fuseFix)
	filter := outcome("seccomp", "the system call filter", minimalErr, nil)
	capture := Check{Name: "nftables", OK: true, Detail: "programs that ignore the proxy reach allowed hosts"}
	if i := slices.IndexFunc(notices, func(n string) bool { return strings.Contains(n, "nftables") }); i >= 0 {
		capture = Check{Name: capture.Name, Detail: notices[i], Fix: m.captureFix()}
	}
	if partialErr != nil {
		fuse = Check{Name: fuse.Name, Detail: "cannot be tried without namespaces", Fix: m.fuseFix()}
		capture = Check{Name: capture.Name, Detail: fuse.Detail}
	}
	gate := Check{Name: "exec gate", Detail: "cannot be tried without a sandbox"}
	if isolation != "" {
		// Without a rule, a sandbox would fall back to the shell gate.
		_, err := try(isolation, "commands: {gate: exec, rules: [{command: belay-doctor-decoy, decision: deny}]}")
		gate = outcome(gate.Name, "command rules see every program", err, m.execGateFix)
	}
	landlock := Check{Name: "Landlock", OK: true, Detail: fmt.Sprintf("version %d: a second wall, and --isolation minimal", m.landlock)}
	if m.landlock == 0 {
		landlock = Check{Name: landlock.Name, Detail: "no second wall, and no --isolation minimal", Fix: m.landlockFix()}
		if minimalErr != nil {
			filter = Check{Name: filter.Name, Detail: gate.Detail}
		}
	}
	namespaces.Essential, fuse.Essential, filter.Essential = true, true, true
	return []Check{m.kernel(), namespaces, fuse, filter, gate, capture, landlock}, isolation
}

// outcome describes a trial. What the machine's settings suggest is more exact than the error's own hint.
func outcome(name, gives string, err error, fix func() []string) Check {
	if err == nil {
		return Check{Name: name, OK: true, Detail: gives}
	}
	c := Check{Name: name, Detail: err.Error()}
	if fix != nil {
		c.Fix = fix()
	}
	if h := hint.Of(err); len(c.Fix) == 0 && h != "" && !strings.Contains(h, "belay doctor") {
		c.Fix = []string{h}
	}
	return c
}

func limitChecks() []Check {
	var checks []Check
	for _, l := range []struct {
		key    string
		config limits.Config
	}{
		{"memory", limits.Config{Memory: 1 << 30}},
		{"cpu", limits.Config{CPU: 0.01}},
		{"pids", limits.Config{Pids: 1024}},
		{"io_read", limits.Config{IORead: 1 << 20}},
		{"io_write", limits.Config{IOWrite: 1 << 20}},
	} {
		var gives string
		g, err := limits.Open(l.config)
		if err == nil {
			gives = cmp.Or(g.Caveat(), g.Mechanism(l.key))
			err = g.Close()
		} else if cause := errors.Unwrap(errors.Unwrap(err)); cause != nil {
			err = cause // without the advice to change a policy: there is none here
		}
		checks = append(checks, outcome("limits."+l.key, gives, err, nil))
	}
	return checks
}
