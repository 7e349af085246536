// Package saved keeps the approvals that were given for always, as a policy file that is the top layer of a
// workspace's policy. Their hosts, paths and arguments come from a sandbox.
package saved

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"syscall"

	"github.com/belay-sandbox/belay/internal/draft"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/policy"
)

// An Approval is an "always", kept for a workspace. Exactly one of Host, Argv and Path is set.
type Approval struct {
	Host string      // in the short form of network.allowed
	Argv []string    // exactly this command line
	Path string      // exactly this path from the workspace root
	Perm policy.Perm // what may be done to Path
}

// String returns the approval in the words of belay policy explain, safe to print.
func (a Approval) String() string {
	switch {
	case a.Host != "":
		return "connect " + text.Safe(a.Host)
	case len(a.Argv) > 0:
		return "run " + text.Command(a.Argv)
	}
	return a.Perm.String() + " " + text.Quote(a.Path)
}

// clean returns a as it reads once it is saved.
func (a Approval) clean(file string) (Approval, error) {
	if a.Host == "" && len(a.Argv) == 0 && (a.Path == "" || a.Perm == 0) {
		return a, errors.New("the approval names no host, command or file operation")
	}
	alone, err := parse(file, format([]Approval{a}))
	if err == nil {
		return alone[0], nil
	} else if a.Host != "" {
		return a, hint.Errorf(hint.Of(err), "%q is not a host", a.Host)
	}
	return a, fmt.Errorf("the approval cannot be saved: %w", err)
}

// List returns the approvals in a file. One that does not exist holds none.
func List(file string) ([]Approval, error) {
	data, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("reading the saved approvals: %w", err)
	}
	return parse(file, data)
}

func parse(file string, data []byte) (all []Approval, _ error) {
	p, err := policy.Parse(data)
	if err != nil {
		problems, _ := errors.AsType[policy.Problems](err)
		for i := range problems {
			problems[i].Origin.File = file
		}
		return nil, err
	}
	for _, r := range p.Network.Allowed {
		all = append(all, Approval{Host: r.String()})
	}
	for _, argv := range p.Approvals.Commands {
		all = append(all, Approval{Argv: argv})
	}
	for _, f := range p.Approvals.Files {
		all = append(all, Approval{Path: f.Path, Perm: f.Permissions})
	}
	return all, nil
}

// Add saves an approval, unless it is there.
func Add(file string, a Approval) error {
	_, err := change(file, a, true)
	return err
}

// Remove takes back an approval.
func Remove(file string, a Approval) (found bool, err error) { return change(file, a, false) }

func change(file string, a Approval, keep bool) (found bool, err error) {
	if a, err = a.clean(file); err != nil {
		return false, err
	}
	// The folder is locked, because the file is replaced.
	dir, err := os.Open(filepath.Dir(file))
	if err != nil {
		return false, fmt.Errorf("saving approvals: %w", err)
	}
	defer dir.Close()
	if err := syscall.Flock(int(dir.Fd()), syscall.LOCK_EX); err != nil {
		return false, fmt.Errorf("locking %s: %w", dir.Name(), err)
	}
	// A child that is between fork and exec shares the descriptor, and would keep the lock past Close.
	defer syscall.Flock(int(dir.Fd()), syscall.LOCK_UN) //nolint:errcheck // Close releases it otherwise
	all, err := List(file)
	if err != nil {
		return false, err
	}
	i := slices.IndexFunc(all, func(b Approval) bool { return reflect.DeepEqual(a, b) })
	switch found = i >= 0; {
	case found == keep:
		return found, nil
	case keep:
		all = append(all, a)
	default:
		all = slices.Delete(all, i, i+1)
	}
	// What would not load, such as a file that has grown too large, would stop every later session.
	data := format(all)
	if _, err := parse(file, data); err != nil {
		return found, fmt.Errorf("the approval cannot be saved: %w", err)
	}
	return found, state.WriteFile(file, data)
}

func format(all []Approval) []byte {
	var hosts, commands, files []byte
	for _, a := range all {
		switch {
		case a.Host != "":
			hosts = fmt.Appendf(hosts, "    %s,\n", draft.Text(a.Host))
		case len(a.Argv) > 0:
			commands = fmt.Appendf(commands, "    %s,\n", draft.List(a.Argv))
		default:
			files = fmt.Appendf(files, "    {path: %s, permissions: [%s]},\n", draft.Text(a.Path), a.Perm)
		}
	}
	return fmt.Appendf(nil, "# Saved approvals. belay rewrites this file: delete lines, but add none.\n"+
		"network:\n  allowed: [\n%s  ]\napprovals:\n  commands: [\n%s  ]\n  files: [\n%s  ]\n", hosts, commands, files)
}
