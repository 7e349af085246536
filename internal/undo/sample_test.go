package undo

import (
	"errors"
	"os"
	"testing"
	"time"
)

// The sample was written by the first release, and is never made again: every later one has to read it.
func TestStoredSampleOfFormat1(t *testing.T) {
	w := newWorld(t, map[string]string{"notes.txt": "rewritten\n", "new name": "moved\n", "made.txt": "made\n", "run.sh": "true\n"})
	w.must(errors.Join(os.CopyFS(w.ws.Dir, os.DirFS("testdata/format1")), os.Chmod(w.abs("run.sh"), 0o755)))
	w.must(os.WriteFile(w.ws.Dir+"/step", []byte("9\n"), 0o600))
	if trash := w.openTrash(); len(trash.Damage) > 0 || len(trash.Entries) != 2 {
		t.Fatal(trash.Damage, trash.Entries)
	}
	// chmod records no checksum, so the file is known by its time.
	w.must(os.Chtimes(w.abs("run.sh"), sampleTime, sampleTime))
	w.must(os.Chtimes(w.abs("new name"), sampleTime, sampleTime))
	w.mustUndo(Selection{Session: "a1b2c3d4"})
	for name, want := range map[string]string{"notes.txt": "original\n", "old\tname": "moved\n", "src/main.c": "int main;\n", "src/link": "int main;\n"} {
		w.has(name, want)
	}
	if tree := w.snap(); len(tree) != 6 || tree["run.sh"].Mode != 0o644 || tree["notes.txt"].Mtime != sampleTime.UnixNano() {
		t.Error(tree)
	}
}

// The second sample holds the operations that the first lacks, and a copy by ranges.
func TestStoredSampleOfTheRestOfFormat1(t *testing.T) {
	w := newWorld(t, map[string]string{"a": "a\n", "b": "new\n", "c": "d\n", "d": "c\n", "e": "e\n", "full/x": "x\n", "big": "STA\nt\n"})
	w.must(errors.Join(os.CopyFS(w.ws.Dir, os.DirFS("testdata/format1-more")), os.Link(w.abs("a"), w.abs("a2")), os.Truncate(w.abs("big"), 65<<20)))
	w.must(os.WriteFile(w.ws.Dir+"/step", []byte("9\n"), 0o600))
	if trash := w.openTrash(); len(trash.Damage) > 0 || len(trash.Entries) != 2 {
		t.Fatal(trash.Damage, trash.Entries)
	}
	// These files do not have the sample's times.
	_, err := w.undo(Selection{Since: 1}, true)
	w.must(err)
	for _, name := range []string{"a", "b", "c", "d", "e"} {
		w.has(name, name+"\n")
	}
	if tree, big := w.snap(), w.read("big"); len(tree) != 8 || len(big) != 65<<20 || big[:7] != "start\n\x00" {
		t.Errorf("%v %.7q", tree, big)
	}
}

var sampleTime = time.Unix(1_750_000_000, 0)
