package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// manual returns the README and the docs by their paths.
func manual(t *testing.T) map[string]string {
	files, err := filepath.Glob(testenv.Repo(t) + "/docs/*.md")
	testenv.Must(t, err)
	pages := map[string]string{}
	for _, file := range append(files, testenv.Repo(t)+"/README.md") {
		data, err := os.ReadFile(file)
		testenv.Must(t, err)
		pages[file] = string(data)
	}
	return pages
}

// captures returns the first group of each match.
func captures(pattern, page string) (all []string) {
	for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(page, -1) {
		all = append(all, m[1])
	}
	return all
}

func TestManualsPoliciesLoad(t *testing.T) {
	pages, dir := manual(t), testenv.Isolate(t)
	for file, page := range pages {
		for _, block := range captures("(?s)```yaml\n(.*?)```", page) {
			if strings.HasPrefix(block, "on:") { // a CI workflow
				continue
			}
			testenv.Write(t, dir, map[string]string{"belay.yaml": block, "team.yaml": ""})
			if o := runIn(t, dir, "belay", "policy", "test"); o.status != 0 {
				t.Errorf("%s:\n%s\n%s%s", filepath.Base(file), block, o.stdout, o.stderr)
			}
		}
	}
}

// Scripts play the programs that the manual has belay run.
func TestManualsShellSessionsRun(t *testing.T) {
	testenv.Need(t, "git")
	pages, repo, ran := manual(t), testenv.Repo(t), 0
	for _, name := range []string{"README.md", "docs/running.md", "docs/platforms.md"} {
		for _, block := range captures("(?s)```sh\n(belay .*?)```", pages[repo+"/"+name]) {
			if strings.Contains(block, "sudo") {
				continue
			}
			dir, bin := testenv.Isolate(t), testenv.Scratch(t)
			for _, program := range []string{"claude", "make"} {
				testenv.Must(t, os.WriteFile(bin+"/"+program, []byte("#!/bin/sh\necho work >>notes.txt\n"), 0o755))
			}
			mustRun(t, dir, "sh", "-ec", "git init -q; PATH="+bin+":$PATH\n"+block)
			ran++
		}
	}
	if ran < 4 {
		t.Errorf("found only %d sessions", ran)
	}
}

func TestManualNamesOnlyRealCommandsAndFlags(t *testing.T) {
	for file, page := range manual(t) {
		for _, line := range captures("`belay ([a-z][^`\n|]*)`", page) {
			line, _, _ = strings.Cut(line, " -- ")
			cmd, rest, err := rootCommand().Find(strings.Fields(line))
			if err != nil && !strings.HasPrefix(line, "completion") && line != "journal 1" { // cobra's own; a file's header
				t.Errorf("%s: belay %s: %v", filepath.Base(file), line, err)
			}
			for _, flag := range captures(`--([a-z-]+)`, strings.Join(rest, " ")) {
				if cmd.Flag(flag) == nil && flag != "help" {
					t.Errorf("%s: belay %s: no flag --%s", filepath.Base(file), line, flag)
				}
			}
		}
	}
}

func TestManualsLinksLeadSomewhere(t *testing.T) {
	pages := manual(t)
	for file, page := range pages {
		for _, link := range captures(`\]\(([^):]+)\)`, page) {
			path, anchor, _ := strings.Cut(link, "#")
			target := file
			if path != "" {
				target = filepath.Join(filepath.Dir(file), path)
			}
			_, err := os.Stat(target)
			found := anchor == ""
			for _, heading := range captures(`(?m)^#+ (.*)`, pages[target]) {
				slug := regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading), "")
				found = found || strings.ReplaceAll(slug, " ", "-") == anchor
			}
			if err != nil || !found {
				t.Errorf("%s: %s", filepath.Base(file), link)
			}
		}
	}
}

func TestEveryPromiseNamesATestThatExists(t *testing.T) {
	repo, tests := testenv.Repo(t), map[string]bool{}
	testenv.Must(t, filepath.WalkDir(repo, func(path string, d fs.DirEntry, err error) error {
		switch {
		case err != nil || d.Name() == "node_modules" || path != repo && d.IsDir() && d.Name()[0] == '.':
			return filepath.SkipDir
		case strings.HasSuffix(path, ".txtar"):
			tests[strings.TrimSuffix(d.Name(), ".txtar")] = true
		case strings.HasSuffix(path, "_test.go"):
			data, err := os.ReadFile(path)
			for _, name := range captures(`(?m)^func ((?:Test|Fuzz)\w+)`, string(data)) {
				tests[name] = true
			}
			return err
		}
		return nil
	}))
	for _, cell := range captures(`(?m)^\|.*\. \|(.*)\|$`, manual(t)[repo+"/docs/security.md"]) {
		names := captures("`(\\w+)`", cell)
		for _, name := range names {
			if !tests[name] {
				t.Errorf("there is no %s", name)
			}
		}
		if len(names) == 0 {
			t.Errorf("a promise has no test: %q", cell)
		}
	}
}
