package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/journal"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/internal/undo"
	"github.com/belay-sandbox/belay/internal/unit"
)

// trashOptions is `belay trash` with the flags of its commands.
type trashOptions struct {
	*globals
	from, to, olderThan               string
	json, all, workspaces, force, yes bool
}

func trashCommand(g *globals) *cobra.Command {
	o := &trashOptions{globals: g}
	list := &cobra.Command{
		Use:   "list [PATH]",
		Short: "List what was deleted or overwritten, newest first",
		Example: `  belay trash list
  belay trash list src/main.go    # every version of one file
  belay trash list --workspaces   # every trash, also of deleted workspaces`,
		Args: cobra.MaximumNArgs(1),
		RunE: o.list,
	}
	list.Flags().BoolVar(&o.json, "json", false, "print JSON Lines")
	list.Flags().BoolVarP(&o.all, "all", "a", false, "include git's lock files and the old versions of its own files")
	list.Flags().BoolVar(&o.workspaces, "workspaces", false, "list the workspaces that have a trash instead")

	show := &cobra.Command{
		Use:   "show PATH|ID",
		Short: "Print a file in the trash, or list a deleted folder",
		Example: `  belay trash show notes.txt   # its newest version there
  belay trash show 412 | diff - notes.txt`,
		Args: cobra.ExactArgs(1),
		RunE: o.show,
	}
	show.Flags().BoolVar(&o.json, "json", false, "describe the entry and all that is in it, as JSON Lines")

	restore := &cobra.Command{
		Use:   "restore PATH|ID...",
		Short: "Bring files or whole folders back from the trash",
		Example: `  belay trash restore src                  # the newest version, whole
  belay trash restore 412 --to notes.old   # an older one, under another name
  belay trash restore -C ~/deleted-project src --to ~/rescued`,
		Args: cobra.MinimumNArgs(1),
		RunE: o.restore,
	}
	restore.Flags().StringVar(&o.to, "to", "", "restore as `PATH`, or into it if it is a folder")
	restore.Flags().BoolVar(&o.force, "force", false, "first move whatever is in the way to the trash")

	purge := &cobra.Command{
		Use:   "purge",
		Short: "Empty the trash for good; those steps can then no longer be undone",
		Example: `  belay trash purge
  belay trash purge --older-than 7d`,
		Args: cobra.NoArgs,
		RunE: o.purge,
	}
	purge.Flags().StringVar(&o.olderThan, "older-than", "", "only what is older than `DURATION`, such as 12h or 7d")
	purge.Flags().BoolVarP(&o.yes, "yes", "y", false, "do not ask")

	cmd := &cobra.Command{
		Use:   "trash",
		Short: "List, show and restore what a sandbox deleted or overwrote",
		Example: `  belay trash list
  belay trash restore src`,
	}
	cmd.PersistentFlags().StringVar(&o.from, "from", "", "use the trash of the workspace `ID`, as listed by --workspaces")
	return group(cmd, list, show, restore, purge)
}

// owner returns the workspace whose trash is meant, which need not exist any more.
func (o *trashOptions) owner() (*state.Workspace, error) {
	if _, err := os.Stat(o.dir); o.from == "" && (o.dir == "" || err == nil) {
		return o.workspace()
	}
	root, _ := filepath.Abs(o.dir)
	all, err := state.All()
	if err != nil {
		return nil, err
	}
	all = slices.DeleteFunc(all, func(ws *state.Workspace) bool {
		return filepath.Base(ws.Dir) != o.from && (o.from != "" || ws.Root != root || !journal.Exists(ws))
	})
	if len(all) != 1 {
		return nil, hint.Errorf("choose one from `belay trash list --workspaces` with --from", "%s with a trash match that", text.Count(len(all), "workspace"))
	}
	return all[0], nil
}

func (o *trashOptions) open() (*state.Workspace, *undo.Trash, error) {
	debug.SetGCPercent(1000) // nearly all that is read stays in use
	ws, err := o.owner()
	if err != nil {
		return nil, nil, err
	}
	trash, err := undo.OpenTrash(ws)
	if err == nil {
		printWarnings(trash.Damage)
	}
	return ws, trash, err
}

func (o *trashOptions) list(cmd *cobra.Command, args []string) error {
	if o.workspaces {
		return o.listWorkspaces()
	}
	ws, trash, err := o.open()
	if err != nil {
		return err
	}
	entries := trash.Entries
	if len(args) > 0 {
		entries = trash.Beneath(workspacePath(ws, args[0]))
	}
	if !o.all && (len(args) == 0 || !strings.Contains(args[0], ".git")) {
		entries = slices.DeleteFunc(entries, trash.IsGitChurn)
	}
	if len(entries) == 0 && !o.json {
		fmt.Fprintln(os.Stderr, "belay: nothing in the trash")
	}
	defer mentionEarlier(ws)
	return o.table(cmd, ws, trash, entries)
}

// mentionEarlier points to the trash of a workspace that a new clone has replaced.
func mentionEarlier(ws *state.Workspace) {
	all, _ := state.All()
	for _, old := range all {
		if old.Root == ws.Root && old.Dir != ws.Dir && journal.Exists(old) {
			fmt.Fprintf(os.Stderr, "belay: another workspace at this path has a trash too: `belay trash list --from %s`\n", filepath.Base(old.Dir))
		}
	}
}

// workspaceLine is a workspace with a trash, in JSON.
type workspaceLine struct {
	ID      string `json:"id"`
	Path    string `json:"path"`
	Present bool   `json:"present"`
	Size    int64  `json:"size"`
}

func (o *trashOptions) listWorkspaces() error {
	all, err := state.All()
	if err != nil {
		return err
	}
	out := bufio.NewWriter(os.Stdout)
	for _, ws := range all {
		if !journal.Exists(ws) {
			continue
		}
		l, note := workspaceLine{filepath.Base(ws.Dir), ws.Root, ws.Present(), journal.Usage(ws)}, ""
		if !l.Present {
			note = "  (moved or deleted)"
		}
		if o.json {
			printJSONLine(out, l)
		} else {
			fmt.Fprintf(out, "%s  %10s  %s%s\n", l.ID, text.Bytes(l.Size), text.Safe(l.Path), note)
		}
	}
	return out.Flush()
}

// trashLine is an entry in JSON.
type trashLine struct {
	ID      uint64    `json:"id"`
	Time    time.Time `json:"time"`
	Session string    `json:"session"`
	Step    uint64    `json:"step"`
	What    string    `json:"what"`
	Path    string    `json:"path"`
	Dir     bool      `json:"dir,omitempty"`
	Files   int       `json:"files"`
	Size    int64     `json:"size"`
	Copy    string    `json:"copy,omitempty"`
}

func (o *trashOptions) table(cmd *cobra.Command, ws *state.Workspace, trash *undo.Trash, entries []undo.Entry) error {
	if len(entries) == 0 {
		return nil
	}
	write := func(w io.Writer) error {
		out := bufio.NewWriterSize(w, 64<<10)
		if !o.json {
			fmt.Fprintf(out, "%8s  %-16s%6s  %-11s%11s  %s\n", "ID", "WHEN", "STEP", "WHAT", "SIZE", "PATH")
		}
		var minute int64
		var when string
		var l trashLine
		for _, e := range entries {
			l = trashLine{ID: e.Seq, Session: e.Log.Session, Step: e.Step, What: "overwritten", Path: trash.Name(e.Record), Dir: e.State.IsDir()}
			if l.Files, l.Size = e.Totals(); e.Deleted() {
				l.What = "deleted"
			}
			if o.json {
				if l.Time = time.Unix(0, e.Time).UTC(); e.Saved == journal.Whole {
					l.Copy = e.Copy()
				}
				printJSONLine(out, &l)
				continue
			}
			if m := e.Time / int64(time.Minute); m != minute {
				minute, when = m, time.Unix(0, e.Time).Format("2006-01-02 15:04")
			}
			_, _ = out.Write(l.appendRow(out.AvailableBuffer(), when))
		}
		return out.Flush()
	}
	if o.json {
		return write(os.Stdout)
	}
	return paged(cmd.Context(), ws, write)
}

// appendRow does without fmt, which would take a third of the time of a long listing.
func (l *trashLine) appendRow(b []byte, when string) []byte {
	right := func(s string, width int) { b = append(append(b, "            "[:max(width-len(s), 1)]...), s...) }
	right(strconv.FormatUint(l.ID, 10), 8)
	right(when, 18)
	right(strconv.FormatUint(l.Step, 10), 6)
	right(l.What, len(l.What)+2)
	right(text.Bytes(l.Size), 22-len(l.What))
	b = append(append(b, "  "...), text.Safe(l.Path)...)
	if l.Dir {
		b = append(b, "/ ("+text.Count(l.Files, "file")+")"...)
	}
	return append(b, '\n')
}

func (o *trashOptions) show(cmd *cobra.Command, args []string) error {
	ws, trash, err := o.open()
	if err != nil {
		return err
	}
	found, err := trash.Find(args[0], workspacePath(ws, args[0]))
	if err != nil {
		return answerNo(err)
	}
	if e := found[0]; len(found) > 1 || o.json || !e.State.IsRegular() {
		for _, rec := range e.Members {
			found = append(found, undo.Entry{Record: rec})
		}
		if e.State.Target != "" && len(found) == 1 && !o.json {
			_, err := fmt.Printf("a symlink to %s\n", text.Safe(e.State.Target))
			return err
		}
		return o.table(cmd, ws, trash, found)
	}
	if !isTerminal(os.Stdout) {
		return trash.WriteContent(os.Stdout, found[0])
	}
	return paged(cmd.Context(), ws, func(w io.Writer) error { return trash.WriteContent(undo.ForTerminal(w), found[0]) })
}

func (o *trashOptions) restore(_ *cobra.Command, args []string) error {
	ws, trash, err := o.open()
	if err != nil {
		return err
	}
	// The newest version of a path may now be the one that the killed command replaced.
	if o.finished && o.force {
		return exitWith(statusNo, errors.New("nothing more was restored; run this again if you meant to go on"))
	}
	if o.to == "" && !ws.Present() {
		return hint.Errorf("choose a place with --to", "the workspace %s was moved or deleted", ws.Root)
	}
	to, err := filepath.Abs(o.to)
	if err != nil {
		return err
	}
	to = resolveAbove(ws, to)
	info, _ := os.Lstat(to)
	into := info != nil && info.IsDir()
	if o.to != "" && !into && len(args) > 1 {
		return hint.Errorf("make it first", "for several entries --to must be a folder, and %s is none", to)
	}
	var targets []undo.Target
	for _, arg := range args {
		name := workspacePath(ws, arg)
		found, err := trash.Find(arg, name)
		if err != nil {
			return answerNo(err)
		}
		for _, e := range found {
			// What was deleted within a folder keeps its place in that folder.
			place, top := filepath.Join(e.Log.Root, e.Path), filepath.Join(ws.Root, name)
			if !strings.HasPrefix(place, top+"/") {
				top = place
			}
			if into && o.to != "" {
				place = filepath.Join(to, filepath.Base(top), place[len(top):])
			} else if o.to != "" {
				place = to + place[len(top):]
			}
			targets = append(targets, undo.Target{Entry: e, To: place})
		}
	}
	result, err := trash.Restore(targets, o.force)
	if printWarnings(result.Warnings); err != nil {
		return answerNo(err)
	}
	for _, t := range targets {
		files, size := t.Totals()
		fmt.Printf("restored %s (%s, %s)\n", text.Safe(workspacePath(ws, t.To)), text.Count(files, "file"), text.Bytes(size))
	}
	return nil
}

func (o *trashOptions) purge(cmd *cobra.Command, _ []string) error {
	question := "Empty the trash"
	age, err := unit.ParseDuration(o.olderThan)
	if cmd.Flags().Changed("older-than") {
		if question += " of what is older than " + o.olderThan; err != nil {
			return fmt.Errorf("--older-than %q: %w", o.olderThan, err)
		}
	}
	ws, err := o.owner()
	if err == nil && !o.yes && journal.Exists(ws) {
		err = confirmed(question + "? Those steps can then no longer be undone.")
	}
	if err != nil {
		return err
	}
	freed, err := journal.Purge(ws, age)
	if err == nil {
		fmt.Printf("freed %s\n", text.Bytes(freed))
	}
	return err
}
