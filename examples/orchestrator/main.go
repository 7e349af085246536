// Command orchestrator runs several agents at once on one repository, each in a sandbox of its own: a base policy
// plus its task's overrides. The work of an agent that fails is taken back. Shell scripts play the agents.
//
//	go run ./examples/orchestrator DIR
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"sync"

	"github.com/belay-sandbox/belay/policy"
	"github.com/belay-sandbox/belay/sandbox"
)

const base = `
extends: [git-safe]
limits: {timeout: 10m}
`

type task struct {
	name    string
	folder  string // the only one that it may change
	command string
}

var tasks = []task{
	{"docs", "docs", `mkdir -p docs && echo "# Guide" >docs/guide.md`},
	{"api", "api", `mkdir -p api && echo "package api" >api/api.go`},
	{"stray", "web", `mkdir -p web && echo half >web/page.html && echo oops >README.md`},
}

func main() {
	sandbox.Init()
	if len(os.Args) != 2 {
		log.Fatal("usage: orchestrator DIR")
	}
	if err := runAll(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func runAll(workspace string) error {
	errs := make([]error, len(tasks))
	var running sync.WaitGroup
	for i, t := range tasks {
		running.Go(func() { errs[i] = t.run(context.Background(), workspace) })
	}
	running.Wait()
	return errors.Join(errs...)
}

func (t task) run(ctx context.Context, workspace string) error {
	overrides := fmt.Sprintf(`
filesystem:
  workspace: ro
  home: session
  rules: [{pattern: %q, permissions: [read, write, create, delete]}]
`, "/"+t.folder+"/")
	s, err := sandbox.Start(ctx, sandbox.Config{
		Workspace: workspace,
		Name:      t.name,
		Policy:    policy.Options{Overrides: []byte(base + overrides)},
		NoAsk:     true,
		OnEvent: func(e sandbox.Event) {
			if e.Decision == "deny" {
				fmt.Printf("%s: was refused: %s %q\n", t.name, e.Op, e.Target)
			}
		},
	})
	if err != nil {
		return err
	}
	defer s.Close()

	status, err := s.Run(ctx, sandbox.Cmd{Args: []string{"sh", "-c", t.command}})
	if status == 0 {
		fmt.Printf("%s: done\n", t.name)
		return s.Close()
	}
	fmt.Printf("%s: failed with status %d (%v), undoing its work\n", t.name, status, err)
	return s.Undo(sandbox.Selection{}, false)
}
