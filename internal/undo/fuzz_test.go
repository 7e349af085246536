package undo

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"testing"
)

// FuzzJournal gives every line a good checksum, so that the damage reaches whatever reads the records.
func FuzzJournal(f *testing.F) {
	const log = "/journal/00000001.ws.a1b2c3d4.log"
	sample, err := os.ReadFile("testdata/format1" + log)
	if err != nil {
		f.Fatal(err)
	}
	f.Add(sample)
	for _, op := range []string{"swap", "link", "restore", "replace", "range", "undo", "void", "write"} {
		f.Add(bytes.ReplaceAll(sample, []byte("\trename\t"), []byte("\t"+op+"\t")))
		f.Add(bytes.ReplaceAll(sample, []byte("\tremove\t"), []byte("\t"+op+"\t")))
	}
	for _, path := range []string{"", ".", "src", "src/link/x", "../home"} {
		f.Add(bytes.ReplaceAll(sample, []byte("new name"), []byte(path)))
		f.Add(bytes.ReplaceAll(sample, []byte(`"old\tname"`), []byte(path)))
		f.Add(bytes.ReplaceAll(sample, []byte("\tsrc\t"), []byte("\t"+path+"\t")))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		w := newWorld(t, map[string]string{"notes.txt": "rewritten\n", "new name": "moved\n", "made.txt": "made\n"})
		w.must(os.CopyFS(w.ws.Dir, os.DirFS("testdata/format1")))
		var summed []byte
		for line := range bytes.Lines(data) {
			if end := bytes.LastIndexByte(line, '\t'); end >= 0 {
				line = fmt.Appendf(nil, "%s\t%x\n", line[:end], crc32.ChecksumIEEE(line[:end]))
			}
			summed = append(summed, line...)
		}
		w.must(os.WriteFile(w.ws.Dir+log, summed, 0o600))
		before := w.snap()
		if trash, err := OpenTrash(w.ws); err == nil {
			trash.Beneath("src")
		}
		if patch, err := Diff(w.ws, Selection{Since: 1}, nil); err == nil {
			w.must(patch.Write(io.Discard, ForGit))
		}
		if plan, err := NewPlan(w.ws, Selection{}, nil); err == nil {
			plan.Lines(true)
		}
		w.expect(before, "after only reading")
	})
}
