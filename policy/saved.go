package policy

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"syscall"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
)

// An Approval is an "always", kept for a workspace. Exactly one of Host, Argv and Path is set.
type Approval struct {
	Host string   // in the short form of network.allowed
	Argv []string // exactly this command line
	Path string   // exactly this path from the workspace root
	Perm Perm     // what may be done to Path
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

func (a Approval) clean() (Approval, error) {
	switch {
	case a.Host != "":
		r, err := parseDestination(a.Host)
		if err != nil {
			return a, hint.Errorf(err.Error(), "%q is not a host", a.Host)
		}
		return Approval{Host: shortForm(r)}, nil
	case len(a.Argv) > 0:
		return Approval{Argv: a.Argv}, nil
	case a.Path != "" && a.Perm != 0:
		return Approval{Path: path.Clean("/" + a.Path)[1:], Perm: a.Perm}, nil
	}
	return a, errors.New("the approval names no host, command or file operation")
}

// shortForm is the reverse of parseDestination.
func shortForm(r HostRule) string {
	host := r.Domain
	if r.CIDR.IsSingleIP() {
		host = r.CIDR.Addr().String()
	} else if r.CIDR.IsValid() {
		return r.CIDR.String()
	}
	if len(r.Ports) > 0 {
		return net.JoinHostPort(host, strconv.Itoa(int(r.Ports[0])))
	}
	return host
}

// Saved returns the approvals in a file that Save wrote. A file that does not exist holds none.
func Saved(file string) ([]Approval, error) {
	l := &loader{layers: map[string]*layer{}}
	return l.approvals(l.optional(file))
}

func (l *loader) approvals(y *layer) ([]Approval, error) {
	s, d := l.merge(flatten(y))
	if len(d.problems) > 0 {
		return nil, d.problems
	}
	var all []Approval
	for _, r := range s.Network.Allowed {
		all = append(all, Approval{Host: shortForm(r)})
	}
	for _, argv := range s.Approvals.Commands {
		all = append(all, Approval{Argv: argv})
	}
	for _, f := range s.Approvals.Files {
		all = append(all, Approval{Path: f.Path, Perm: f.Permissions})
	}
	return all, nil
}

// Save adds an approval to the file that Options.Saved names, unless it is there.
func Save(file string, a Approval) error {
	_, err := change(file, a, true)
	return err
}

// Unsave removes an approval that Save added.
func Unsave(file string, a Approval) (found bool, err error) { return change(file, a, false) }

func change(file string, a Approval, keep bool) (found bool, err error) {
	if a, err = a.clean(); err != nil {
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
	all, err := Saved(file)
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
	data, l := formatApprovals(all), &loader{}
	if _, err := l.approvals(l.parse(&layer{name: file}, data, 0)); err != nil {
		return found, fmt.Errorf("the approval cannot be saved: %w", err)
	}
	return found, state.WriteFile(file, data)
}

func formatApprovals(all []Approval) []byte {
	var hosts, commands, files []byte
	for _, a := range all {
		switch {
		case a.Host != "":
			hosts = fmt.Appendf(hosts, "    %s,\n", quote(a.Host))
		case len(a.Argv) > 0:
			commands = fmt.Appendf(commands, "    %s,\n", flow(reflect.ValueOf(a.Argv)))
		default:
			files = fmt.Appendf(files, "    %s,\n", flow(reflect.ValueOf(ApprovedFile{a.Path, a.Perm})))
		}
	}
	return fmt.Appendf(nil, "# Saved approvals. belay rewrites this file: delete lines, but add none.\n"+
		"network:\n  allowed: [\n%s  ]\napprovals:\n  commands: [\n%s  ]\n  files: [\n%s  ]\n", hosts, commands, files)
}
