package policy

import (
	"path/filepath"
	"testing"

	"github.com/belay-sandbox/belay/internal/preset"
	"github.com/belay-sandbox/belay/internal/testenv"
)

// passesItsTests also demands that a policy has tests, and no warnings.
func passesItsTests(t *testing.T, o Options) {
	t.Helper()
	o.Workspace = testenv.Isolate(t)
	p, err := Load(o)
	testenv.Must(t, err)
	tests := p.Tests
	for _, name := range o.Presets {
		_, own, _ := preset.Read(name)
		tests = policyOf(t, string(own)).Tests
	}
	if len(tests) == 0 {
		t.Error("it has no tests")
	}
	for _, test := range tests {
		if d, err := p.Explain(test); err != nil || d.Effect != test.Expect {
			t.Errorf("%s: want %s, got %+v, %v", test.Origin, test.Expect, d, err)
		}
	}
	for _, w := range p.Warnings() {
		t.Error(w)
	}
}

func TestPresetsPassTheirTests(t *testing.T) {
	for _, name := range preset.Names() {
		t.Run(name, func(t *testing.T) { passesItsTests(t, Options{Presets: []string{name}}) })
	}
}

func TestExamplesPassTheirTests(t *testing.T) {
	files, _ := filepath.Glob(filepath.Join(testenv.Repo(t), "examples/*.yaml"))
	if len(files) == 0 {
		t.Fatal("no examples")
	}
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) { passesItsTests(t, Options{File: file}) })
	}
}
