// Command dlp measures how fast DLP scans, and what it finds in the Go distribution's source, which holds no real
// secret. With -v it lists the findings.
package main

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/belay-sandbox/belay/bench/internal/measure"
	"github.com/belay-sandbox/belay/internal/dlp"
	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/internal/llm"
	"github.com/belay-sandbox/belay/policy"
)

const requestSize = 800_000 // about a full context of 200,000 tokens

type file struct{ name, text string }

func main() {
	verbose := flag.Bool("v", false, "list the findings")
	flag.Parse()
	files, size := source()
	p, err := policy.Parse([]byte("llm: {dlp: {mode: tokenize}}"))
	measure.Check(err)
	secrets := []string{"one-credential-of-the-session", "and-another-credential"}
	scanner, err := dlp.NewScanner(p.LLM.DLP.Detect, nil, secrets)
	measure.Check(err)
	proxy := llm.New(llm.Config{Gate: gate.New(p, gate.Hooks{}), Secrets: secrets})
	bodies := requests(files)

	times := measure.SideBySide(3, func() time.Duration {
		return measure.Time(func() {
			for _, f := range files {
				scanner.Find(f.text)
			}
		})
	}, func() time.Duration {
		return measure.Time(func() {
			for _, body := range bodies {
				send(proxy, body)
			}
		})
	})
	version := strings.TrimSpace(measure.Run(".", "go", "env", "GOVERSION"))
	measure.Table(fmt.Sprintf("DLP on the %d MB of text in %s/src, one core (target: scanning at 100 MB/s)", size/1e6, version), "work", "MB/s")
	for i, name := range []string{"scanning, all detectors", "whole requests: parse, decode, scan, tokenize, encode"} {
		measure.Row(name, fmt.Sprintf("%.0f", float64(size)/1e6/times[i].Seconds()))
	}

	// Tests hold made-up keys and addresses on purpose, so they are counted apart.
	counts := map[string][2]int{}
	for _, f := range files {
		for _, m := range scanner.Find(f.text) {
			n, column := counts[m.Kind], 0
			if strings.HasSuffix(f.name, "_test.go") || strings.Contains(f.name, "testdata/") {
				column = 1
			}
			n[column]++
			counts[m.Kind] = n
			if *verbose {
				fmt.Fprintf(os.Stderr, "%s\t%d\t%s\t%.80q\n", m.Kind, column, f.name, f.text[m.Start:m.End])
			}
		}
	}
	measure.Table(fmt.Sprintf("Findings in those %d files", len(files)), "detector", "outside tests", "in tests and test data")
	for _, kind := range p.LLM.DLP.Detect {
		measure.Row(kind, fmt.Sprint(counts[kind][0]), fmt.Sprint(counts[kind][1]))
	}
}

func source() (files []file, size int) {
	root := os.DirFS(filepath.Join(strings.TrimSpace(measure.Run(".", "go", "env", "GOROOT")), "src"))
	measure.Check(fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		data, err := fs.ReadFile(root, name)
		if utf8.Valid(data) && bytes.IndexByte(data, 0) < 0 {
			files, size = append(files, file{name, string(data)}), size+len(data)
		}
		return err
	}))
	return files, size
}

// requests puts the files into conversations, as the results of tool calls.
func requests(files []file) (bodies [][]byte) {
	var messages []any
	size := 0
	for i, f := range files {
		result := map[string]string{"type": "tool_result", "tool_use_id": "toolu_1", "content": f.text}
		messages = append(messages, map[string]any{"role": "user", "content": []any{result}})
		if size += len(f.text); size >= requestSize || i == len(files)-1 {
			body, err := json.Marshal(map[string]any{"model": "m", "messages": messages})
			measure.Check(err)
			bodies, messages, size = append(bodies, body), nil, 0
		}
	}
	return bodies
}

type provider struct{}

func (provider) RoundTrip(req *http.Request) (*http.Response, error) {
	_, err := io.Copy(io.Discard, req.Body)
	return &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: http.NoBody}, err
}

func send(proxy *llm.Proxy, body []byte) {
	req, err := http.NewRequest(http.MethodPost, "https://model.test/v1/messages", bytes.NewReader(body))
	measure.Check(err)
	reply, err := proxy.RoundTrip(req, 1, provider{})
	measure.Check(err)
	measure.Check(reply.Body.Close())
	if reply.StatusCode != http.StatusOK {
		panic("a request was refused")
	}
}
