package hostexec

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func TestNoProgramIsFoundThroughAWritablePlace(t *testing.T) {
	dir := testenv.Scratch(t)
	at := func(name string) string { return filepath.Join(dir, name) }
	for _, name := range []string{"work/bin", "other", "good"} {
		testenv.Must(t, os.MkdirAll(at(name), 0o755))
		testenv.Must(t, os.WriteFile(at(name+"/tool"), []byte("#!/bin/sh\necho "+name+" $PWD\n"), 0o755))
	}
	testenv.Must(t, os.Symlink(at("work/bin"), at("into")))
	testenv.Must(t, os.Symlink("../other", at("work/out")))
	testenv.Must(t, os.Symlink("work/out", at("through")))
	t.Chdir(at("work/bin"))
	t.Setenv("PATH", strings.Join([]string{".", "", at("work/bin"), at("into"), at("through"), at("good")}, ":"))
	for want, writable := range map[string]Writable{"good /\n": {at("work")}, "work/bin /\n": nil} {
		cmd, err := writable.Command(t.Context(), "tool")
		testenv.Must(t, err)
		if out, err := cmd.Output(); err != nil || string(out) != want {
			t.Errorf("with %v writable: ran %q, %v; want %q", writable, out, err, want)
		}
	}
}

func TestTheShortWayAgreesWithEvalSymlinks(t *testing.T) {
	dir := testenv.Scratch(t)
	testenv.Write(t, dir, map[string]string{"a/b/file": "", "work/file": ""})
	testenv.Must(t, os.Symlink("a/b", dir+"/link"))
	testenv.Must(t, os.Symlink("gone", dir+"/dangling"))
	for name := range strings.FieldsSeq("a a/ a/b/file a//b a/b/../b link link/file link/../b dangling gone a/gone/b a/b/file/c work work/file") {
		path := dir + "/" + name
		want, wantErr := filepath.EvalSymlinks(path)
		if got, err := Real(path); got != want || (err == nil) != (wantErr == nil) {
			t.Errorf("Real(%s) = %q, %v; want %q, %v", name, got, err, want, wantErr)
		}
		if strings.HasPrefix(name, "work") {
			want = ""
		}
		if got, ok := (Writable{dir + "/work"}).Resolve(path); got != want || ok != (want != "") {
			t.Errorf("Resolve(%s) = %q, %v; want %q", name, got, ok, want)
		}
	}
}
