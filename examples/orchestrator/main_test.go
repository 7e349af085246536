package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/sandbox"
)

func TestMain(m *testing.M) {
	sandbox.Init()
	m.Run()
}

func TestOnlyTheWorkOfAgentsThatSucceedStays(t *testing.T) {
	testenv.SkipInside(t)
	dir := testenv.Isolate(t)
	testenv.Must(t, runAll(dir))
	for name, want := range map[string]bool{"docs/guide.md": true, "api/api.go": true, "web": false, "README.md": false} {
		if _, err := os.Stat(filepath.Join(dir, name)); (err == nil) != want {
			t.Errorf("%s: %v", name, err)
		}
	}
}
