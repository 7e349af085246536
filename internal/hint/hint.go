// Package hint attaches to an error the line that tells the user what to do about it.
package hint

import (
	"errors"
	"fmt"
)

type hinted struct {
	error
	hint string
}

func (h hinted) Hint() string  { return h.hint }
func (h hinted) Unwrap() error { return h.error }

// Errorf is fmt.Errorf with a hint.
func Errorf(hint, format string, args ...any) error {
	return hinted{fmt.Errorf(format, args...), hint}
}

// Of returns the hint of the outermost error in err's chain that has a Hint method, or "".
func Of(err error) string {
	var h interface{ Hint() string }
	if errors.As(err, &h) {
		return h.Hint()
	}
	return ""
}
