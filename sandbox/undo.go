package sandbox

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/internal/undo"
)

// A Selection names changes to the workspace. The zero value is all that this sandbox has done.
type Selection struct {
	// Step is one step, as in [Event]. Since is a step and all later ones, also those of other sandboxes
	// on the workspace. At most one of them may be set.
	Step, Since uint64
	// Paths, relative to the workspace, limit the selection to what is at or beneath them.
	Paths []string
}

// A ConflictError says that [Sandbox.Undo] changed nothing, because files have changed since. Each of its
// Conflicts has a Path and a Reason.
type ConflictError = undo.ConflictError

// Diff writes the selected changes as a patch that `git apply` takes. Whatever is left out goes to
// [Config.Notice]. It also works after Close.
func (s *Sandbox) Diff(w io.Writer, sel Selection) error {
	return s.selecting(sel, func(steps undo.Selection, paths []string) error {
		patch, err := undo.Diff(s.workspace, steps, paths)
		if err != nil {
			return err
		}
		s.noticeAll(patch.Warnings)
		return patch.Write(w, undo.ForGit)
	})
}

// Undo takes the selected changes back, while the sandbox runs or after Close. If a file has changed since,
// it returns a *[ConflictError], unless force is set: then the newer version goes to the trash.
func (s *Sandbox) Undo(sel Selection, force bool) error {
	return s.selecting(sel, func(steps undo.Selection, paths []string) error {
		plan, err := undo.NewPlan(s.workspace, steps, paths)
		if err != nil {
			return err
		}
		result, err := plan.Apply(force)
		s.noticeAll(append(plan.Warnings, result.Warnings...))
		if s.Err() == nil {
			s.files.reload() // the next command must not have to wait for the watcher
		}
		return err
	})
}

// selecting calls do with sel in the journal's terms. That nothing was changed is no error.
func (s *Sandbox) selecting(sel Selection, do func(undo.Selection, []string) error) error {
	steps := undo.Selection{Step: sel.Step, Since: sel.Since}
	switch {
	case s.files.journal == nil:
		return hint.Errorf("it needs full isolation and filesystem.soft_delete", "this sandbox keeps no history")
	case sel.Step != 0 && sel.Since != 0:
		return errors.New("a Selection takes Step or Since, not both")
	case steps == undo.Selection{}:
		steps.Session = s.id
	}
	var paths []string
	for _, p := range sel.Paths {
		if paths = append(paths, filepath.Clean(p)); !filepath.IsLocal(p) {
			return fmt.Errorf("%q is not a relative path within the workspace", p)
		}
	}
	if err := do(steps, paths); !errors.Is(err, undo.ErrNothing) {
		return err
	}
	return nil
}

// finishUndo keeps the command from starting in a workspace that a killed undo left half-way.
func (s *Sandbox) finishUndo() {
	if line, _ := undo.Finish(s.workspace); line != "" {
		s.notice(line)
	}
}

// pruneTrash applies soft_delete.keep. Nothing waits for it: the next sandbox goes on where this one ended.
func (s *Sandbox) pruneTrash() {
	if err := s.files.journal.Prune(); err != nil {
		s.notice("cannot prune the trash: " + text.Safe(err.Error()))
	}
}

func (s *Sandbox) noticeAll(lines []string) {
	for _, line := range lines {
		s.notice(line)
	}
}
