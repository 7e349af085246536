package sandbox_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/belay-sandbox/belay/policy"
	"github.com/belay-sandbox/belay/sandbox"
)

func project() string {
	dir, err := os.MkdirTemp("", "project")
	if err == nil {
		err = os.WriteFile(filepath.Join(dir, ".env"), []byte("KEY=hunter2\n"), 0o600)
	}
	if err != nil {
		log.Fatal(err)
	}
	return dir
}

func Example() {
	// sandbox.Init() comes first in main.
	dir := project()
	defer os.RemoveAll(dir)
	ctx := context.Background()
	s, err := sandbox.Start(ctx, sandbox.Config{
		Workspace: dir,
		OnEvent: func(e sandbox.Event) {
			if e.Decision == "deny" {
				fmt.Println("refused:", e.Op, e.Target)
			}
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()

	status, err := s.Run(ctx, sandbox.Cmd{Args: []string{"cat", ".env"}, Stdout: os.Stdout})
	fmt.Println(status, err)
	// Output:
	// refused: read .env
	// 1 <nil>
}

func ExampleConfig_approve() {
	dir := project()
	defer os.RemoveAll(dir)
	ctx := context.Background()
	s, err := sandbox.Start(ctx, sandbox.Config{
		Workspace: dir,
		Policy:    policy.Options{Overrides: []byte("commands: {rules: [{command: rm, decision: ask}]}")},
		Approve: func(_ context.Context, e sandbox.Event) bool {
			fmt.Println("asked about:", e.Target)
			return false
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()

	status, _ := s.Run(ctx, sandbox.Cmd{Args: []string{"rm", ".env"}})
	fmt.Println(status)
	// Output:
	// asked about: rm .env
	// 126
}
