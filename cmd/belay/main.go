// Command belay runs a program in a sandbox, and shows and takes back what it did.
package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/belay-sandbox/belay/internal/hint"
	_ "github.com/belay-sandbox/belay/internal/jail/ahead" // starts init for `belay run`
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/sandbox"
)

// Exit statuses of belay's own. `run` and `exec` otherwise exit as their command did.
const (
	statusNo     = 1 // a negative answer: denied, a conflict, a failed test
	statusMisuse = 2
	statusFailed = 125 // `run` or `exec` could not start the command

	statusNotFound = 127
)

// exitError ends belay with a status, after printing err if there is one.
type exitError struct {
	status int
	err    error
}

func (e exitError) Error() string { return fmt.Sprintf("status %d: %v", e.status, e.err) }

// exitWith is what a command returns to exit with a status other than statusMisuse.
func exitWith(status int, err error) error { return exitError{status, err} }

func main() {
	sandbox.Init()
	err := rootCommand().Execute()
	if err == nil {
		return
	}
	exit := exitError{statusMisuse, err}
	errors.As(err, &exit)
	if exit.err != nil {
		printError(os.Stderr, exit.err)
	}
	os.Exit(exit.status)
}

// printError prints each error of a list (anything with Unwrap() []error) on its own, with its hint.
func printError(w io.Writer, err error) {
	// fmt.Errorf with two %w unwraps to a list too, but says more than its parts.
	if list, ok := err.(interface{ Unwrap() []error }); ok && errors.Join(list.Unwrap()...).Error() == err.Error() {
		for _, e := range list.Unwrap() {
			printError(w, e)
		}
		return
	}
	lead := "belay: "
	for line := range strings.SplitSeq(strings.TrimRight(err.Error(), "\n"), "\n") {
		fmt.Fprintln(w, lead+text.Safe(strings.ReplaceAll(line, "\t", "  ")))
		lead = "  "
	}
	if h := hint.Of(err); h != "" {
		fmt.Fprintln(w, "  hint: "+text.Safe(h))
	}
}
