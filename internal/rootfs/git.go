package rootfs

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/internal/gitconfig"
)

// carried are the user's git settings that decide what a commit is. The rest may hold tokens, or name programs and
// keys that are not there.
var carried = [...]string{
	"user.name", "user.email", "init.defaultbranch", "core.autocrlf", "core.eol", "pull.rebase", "pull.ff",
	"push.default", "push.autosetupremote", "merge.conflictstyle",
	"filter.lfs.clean", "filter.lfs.smudge", "filter.lfs.process", "filter.lfs.required",
}

// git gives git the user's identity and ignore list. They go in at the system level, which leaves
// `git config --global` to the private home.
func (p *Plan) git() error {
	xdg := cmp.Or(os.Getenv("XDG_CONFIG_HOME"), p.hostHome+"/.config") + "/git"
	ignore := xdg + "/ignore"
	var config strings.Builder
	config.WriteString("[include]\n\tpath = /etc/gitconfig\n")
	set := func(key, value string) {
		section, name := key[:strings.LastIndex(key, ".")], key[strings.LastIndex(key, ".")+1:]
		fmt.Fprintf(&config, "[%s]\n\t%s = \"%s\"\n", section, name, strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`).Replace(value))
	}
	for _, e := range p.gitSettings(xdg) {
		if slices.Contains(carried[:], e.Key) {
			set(e.Key, e.Value)
		} else if e.Key == "core.excludesfile" {
			ignore = e.Value
		}
	}
	if rest, ok := strings.CutPrefix(ignore, "~/"); ok {
		ignore = filepath.Join(p.hostHome, rest)
	}
	if data := p.readHostFile(ignore); len(data) > 0 {
		path, err := p.File("gitignore", data)
		if err != nil {
			return err
		}
		set("core.excludesfile", path)
	}
	path, err := p.File("gitconfig", []byte(config.String()))
	p.Env = append(p.Env, "GIT_CONFIG_SYSTEM="+path)
	return err
}

// readHostFile refuses a file that a sandbox could have replaced by a link to a secret.
func (p *Plan) readHostFile(path string) []byte {
	real, ok := p.config.Writable.Resolve(path)
	if !ok {
		return nil
	}
	data, _ := os.ReadFile(real)
	return data
}

// gitSettings reads the user's own configuration. Starting git costs more than the rest of the plan, so that is left
// for files that include others.
func (p *Plan) gitSettings(xdg string) (all []gitconfig.Entry) {
	files := []string{xdg + "/config", p.hostHome + "/.gitconfig"}
	if only := os.Getenv("GIT_CONFIG_GLOBAL"); only != "" {
		files = []string{only}
	}
	for _, file := range files {
		data, _ := os.ReadFile(file)
		entries, _ := gitconfig.Parse(data) // git itself will complain of a broken file, on the host
		if slices.ContainsFunc(entries, func(e gitconfig.Entry) bool { return strings.HasPrefix(e.Key, "include") }) {
			entries = append(entries, p.askGit(file)...)
		}
		all = append(all, entries...)
	}
	return all
}

// askGit lists one file with its includes. Naming the git folder lets includeIf choose an identity by repository.
func (p *Plan) askGit(file string) (entries []gitconfig.Entry) {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	cmd, err := p.config.Writable.Command(ctx, "git", "--git-dir="+p.config.Workspace+"/.git", "config", "--file", file, "--includes", "--list", "-z")
	if err != nil {
		return nil
	}
	out, _ := cmd.Output()
	for entry := range strings.SplitSeq(string(out), "\x00") {
		if key, value, ok := strings.Cut(entry, "\n"); ok {
			entries = append(entries, gitconfig.Entry{Key: key, Value: value})
		}
	}
	return entries
}
