package fusefs

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Some filesystems, such as a Windows drive under WSL, find .env when asked for .ENV, which no rule names. There a
// file answers only to the spelling that its folder lists.

// folds reports whether the root's filesystem ignores case. It finds that out once.
func (f *fileSystem) folds() (bool, error) {
	if known := f.folding.Load(); known != nil {
		return *known, nil
	}
	root := f.rootFD()
	entries, err := readFolder(root, ".")
	if shortage(err) { // otherwise, what cannot be listed gives nothing to go by
		return false, err
	}
	folds := probeFolding(root, entries)
	f.folding.Store(&folds)
	return folds, nil
}

// probeFolding goes by a folder's first name with a letter.
func probeFolding(dir int, entries []listed) bool {
	for _, e := range entries {
		for _, other := range []string{strings.ToUpper(e.base), strings.ToLower(e.base)} {
			if other != e.base && !lists(entries, other) {
				_, err := stat(dir, other)
				return err == nil
			}
		}
	}
	return false
}

func lists(entries []listed, base string) bool {
	return slices.ContainsFunc(entries, func(e listed) bool { return e.base == base })
}

// checkSpelling fails for a name that leads to a file only because the filesystem is lenient.
func (f *fileSystem) checkSpelling(dir int, base string) error {
	if base == "" {
		return nil
	}
	if folds, err := f.folds(); !folds {
		return err
	}
	before, err := stat(dir, base)
	if err != nil {
		return nil //nolint:nilerr // nothing is there, under any spelling
	}
	entries, err := readFolder(dir, ".")
	if err != nil || lists(entries, base) {
		return err
	}
	if after, err := stat(dir, base); err != nil || inodeOf(&after) != inodeOf(&before) {
		return unix.ESTALE // it was being replaced
	}
	return errMisspelt
}

// errMisspelt is what making the name would give as well.
const errMisspelt = unix.EEXIST
