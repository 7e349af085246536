package policy

import (
	"fmt"
	"strings"
)

// A Perm is a set of permissions on a file.
type Perm uint8

// The permissions.
const (
	Read Perm = 1 << iota
	Write
	Create
	Delete

	allPerms = Read | Write | Create | Delete
)

func permNames() []string { return []string{"read", "write", "create", "delete"} }

// ParsePerm reads the name of one permission, in any case.
func ParsePerm(name string) (Perm, error) {
	for i, known := range permNames() {
		if strings.EqualFold(name, known) {
			return 1 << i, nil
		}
	}
	return 0, fmt.Errorf("unknown permission %q", name)
}

// String lists the permissions, as in "read, create".
func (p Perm) String() string {
	var names []string
	for i, name := range permNames() {
		if p&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	return strings.Join(names, ", ")
}
