package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"time"

	"github.com/spf13/cobra"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/text"
)

// logView is `belay log` with its flags.
type logView struct {
	session                    string
	denied, follow, json, full bool

	reader *audit.Reader
	out    *bufio.Writer
}

func logCommand(g *globals) *cobra.Command {
	var v logView
	cmd := &cobra.Command{
		Use:   "log",
		Short: "Show what was run in this workspace, what it changed and reached, and what was refused",
		Example: `  belay log --session last   # the latest session, step by step
  belay log --denied         # what was refused, why, and how to allow it
  belay log -f --json        # every event, as it happens`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ws, err := g.workspace()
			if err == nil && v.session != "" {
				v.session, err = audit.FindSession(ws, v.session)
			}
			if err != nil {
				return err
			}
			v.reader, v.out = audit.NewReader(ws, v.session), bufio.NewWriterSize(os.Stdout, 64<<10)
			return v.show(cmd.Context())
		},
	}
	cmd.Flags().StringVar(&v.session, "session", "", "only session `S`: an id, a running session's name, or last")
	cmd.Flags().BoolVar(&v.denied, "denied", false, "only what was refused")
	cmd.Flags().BoolVarP(&v.follow, "follow", "f", false, "go on to print each event as it happens")
	cmd.Flags().BoolVar(&v.json, "json", false, "print the events as JSON Lines")
	cmd.Flags().BoolVar(&v.full, "full", false, "name every file and host, and shorten nothing")
	return cmd
}

func (v *logView) show(ctx context.Context) error {
	debug.SetGCPercent(800) // the heap is small, and nearly every line becomes garbage at once
	printer := audit.Printer{Colour: useColour(os.Stdout), Full: v.full, Hints: v.denied}
	past := v.timelines
	if v.json {
		past = v.events
	}
	if err := past(printer); err != nil {
		return err
	}
	if v.reader.Damaged > 0 {
		fmt.Fprintf(os.Stderr, "belay: skipped %s of the log: damaged, or written by a newer belay\n", text.Count(v.reader.Damaged, "line"))
	}
	for v.follow && ctx.Err() == nil {
		time.Sleep(100 * time.Millisecond)
		if err := v.events(printer); err != nil {
			return err
		}
	}
	return nil
}

// events prints what is new, a line for each event. A failed write shows when the buffer is flushed.
func (v *logView) events(printer audit.Printer) error {
	err := v.reader.Read(func(e *audit.Event, line []byte) {
		switch {
		case v.denied && !e.Refusal():
		case v.json:
			_, _ = v.out.Write(line)
		default:
			_ = printer.Event(v.out, e)
		}
	})
	if err != nil {
		return err
	}
	return v.out.Flush()
}

// timelines prints the sessions so far, holding one at a time.
func (v *logView) timelines(printer audit.Printer) error {
	var timeline audit.Timeline
	var shown int
	finish := func() {
		if v.denied {
			timeline.KeepDenials()
		}
		if timeline.Session != "" && (!v.denied || len(timeline.Steps()) > 0) {
			if shown++; shown > 1 {
				_, _ = io.WriteString(v.out, "\n")
			}
			_ = printer.Timeline(v.out, &timeline)
		}
		timeline = audit.Timeline{}
	}
	err := v.reader.Read(func(e *audit.Event, _ []byte) {
		if e.Session != timeline.Session {
			finish()
		}
		if !v.denied || e.Refusal() || e.Titles() || e.Kind == audit.Session && e.Op == audit.OpStart {
			timeline.Add(e)
		}
	})
	if err != nil {
		return err
	}
	switch finish(); {
	case shown > 0 || v.follow:
	case v.denied:
		fmt.Fprintln(os.Stderr, "belay: nothing was refused")
	default:
		fmt.Fprintln(os.Stderr, "belay: nothing has been run in this workspace yet")
	}
	return v.out.Flush()
}
