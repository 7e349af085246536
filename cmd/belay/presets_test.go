package main

import (
	"archive/zip"
	"fmt"
	"net/http"
	"net/http/cgi"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// withoutToolchainSettings hides the mirrors that the machine's environment may name.
func withoutToolchainSettings(t *testing.T) {
	for _, name := range []string{"GOPROXY", "GOSUMDB", "GOENV", "GOPRIVATE", "GONOPROXY", "NETRC", "npm_config_registry", "NPM_CONFIG_REGISTRY", "npm_config_userconfig", "NPM_CONFIG_USERCONFIG"} {
		t.Setenv(name, "")
	}
}

// requests remembers what a server was asked.
type requests struct {
	mu   sync.Mutex
	seen []string
}

func (r *requests) note(req *http.Request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.seen = append(r.seen, req.Method+" "+req.Host+req.URL.Path+" "+req.Header.Get("Authorization"))
}

func (r *requests) String() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return strings.Join(r.seen, "\n")
}

func TestNPMInstallsFromTheUsersMirrorAndCannotPublish(t *testing.T) {
	const token = "mirror-token-0123456789"
	withoutToolchainSettings(t)
	n := newNetRig(t, "npm", "tar")
	testenv.Write(t, n.outside, map[string]string{"package/package.json": `{"name": "tiny", "version": "1.0.0"}`, "package/index.js": "console.log('tiny works')"})
	tarball := mustRun(t, n.outside, "tar", "cz", "package")
	var mirror requests
	n.impersonate(func(w http.ResponseWriter, req *http.Request) {
		if mirror.note(req); strings.HasSuffix(req.URL.Path, ".tgz") {
			fmt.Fprint(w, tarball)
			return
		} else if req.Method != http.MethodGet {
			fmt.Fprint(w, "{}")
			return
		}
		fmt.Fprint(w, `{"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
			{"name": "tiny", "version": "1.0.0", "dist": {"tarball": "https://mirror.example/npm/tiny.tgz"}}}}`)
	}, "mirror.example")
	n.write("../home/.npmrc", "registry=https://mirror.example/npm/\n//mirror.example/npm/:_authToken="+token+"\n")
	n.write("package.json", `{"name": "shop", "version": "2.0.0"}`)

	o := runIn(t, n.dir, "belay", "run", "--", "sh", "-c", "npm install --no-update-notifier tiny && node node_modules/tiny && cat ~/.npmrc && env && npm publish")
	n.contains(o.stdout, "tiny works", "_authToken=")
	n.contains(o.stderr, "using presets: node", "the node preset allows downloads only")
	n.contains(mirror.String(), "GET mirror.example/npm/tiny.tgz Bearer "+token, "POST mirror.example/npm/-/npm/v1/security/")
	if o.status == 0 || strings.Contains(mirror.String(), "PUT") || strings.Contains(o.stdout, token) {
		t.Errorf("it published, or saw the token: %+v\n%s", o, &mirror)
	}
}

func TestGoDownloadsFromTheUsersMirror(t *testing.T) {
	const password = "mirror-password"
	withoutToolchainSettings(t)
	n := newNetRig(t, "go")
	n.impersonate(func(w http.ResponseWriter, req *http.Request) {
		_, got, _ := req.BasicAuth()
		switch ext := req.URL.Path[strings.LastIndexByte(req.URL.Path, '.'):]; {
		case got != password:
			w.WriteHeader(http.StatusUnauthorized)
		case ext == ".info":
			fmt.Fprint(w, `{"Version": "v1.0.0"}`)
		case ext == ".mod":
			fmt.Fprint(w, "module corp.example/tiny\n")
		case ext == ".zip":
			archive := zip.NewWriter(w)
			_, _ = archive.Create("corp.example/tiny@v1.0.0/tiny.go")
			_ = archive.Close()
		}
	}, "mirror.example")
	n.write("../home/.config/go/env", "GOPROXY=https://ada:"+password+"@mirror.example/go\nGOSUMDB=off\n")
	n.write("go.mod", "module shop\n")
	out := mustRun(t, n.dir, "belay", "run", "--", "sh", "-c", "go mod download corp.example/tiny@v1.0.0 && ls ~/go/pkg/mod/corp.example/* && cat ~/.netrc && env")
	if n.contains(out, "tiny.go", "login ada"); strings.Contains(out, password) {
		t.Errorf("the password is inside:\n%s", out)
	}
}

func TestGitHubPresetPushesToAnSSHRemoteWithAStandIn(t *testing.T) {
	const token = "gho_realTokenOfTheUser0123456789abcdefghi"
	n := newNetRig(t, "git", "curl")
	remote := n.bareRepository()
	git := &cgi.Handler{Path: testenv.Need(t, "git"), Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + n.outside, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=ada"}}
	n.impersonate(func(w http.ResponseWriter, req *http.Request) {
		if _, password, _ := req.BasicAuth(); password == token {
			git.ServeHTTP(w, req)
		} else if req.Header.Get("Authorization") == "token "+token {
			fmt.Fprintln(w, "hello ada")
		} else {
			w.Header().Set("WWW-Authenticate", "Basic")
			w.WriteHeader(http.StatusUnauthorized)
		}
	}, "github.com", "api.github.com")
	mustRun(t, n.dir, "sh", "-c", "git init -q && git commit -q --allow-empty -m start && git remote add origin git@github.com:remote.git")
	testenv.Must(t, os.Mkdir(n.outside+"/bin", 0o755))
	t.Setenv("PATH", n.outside+"/bin:"+os.Getenv("PATH"))
	t.Setenv("GITHUB_TOKEN", "")

	run := func(gh, variable, branch string, flags ...string) outcome {
		testenv.Must(t, os.WriteFile(n.outside+"/bin/gh", []byte("#!/bin/sh\n"+gh+"\n"), 0o755))
		t.Setenv("GH_TOKEN", variable)
		return runIn(t, n.dir, "belay", slices.Concat([]string{"run"}, flags, []string{"--", "sh", "-c",
			`env; curl -sS -H "Authorization: token $GH_TOKEN" https://api.github.com/user; git ls-remote ssh://git@github.com/remote.git && git push -q origin HEAD:` + branch})...)
	}
	for _, o := range []outcome{run("echo "+token, "", "gh", "--preset", "github"), run("exit 1", token, "variable", "--preset", "github")} {
		if n.contains(o.stdout, "hello ada", "GH_TOKEN=gho_"); o.status != 0 || strings.Contains(o.stdout, token) {
			t.Errorf("%+v", o)
		}
	}
	n.contains(mustRun(t, remote, "git", "branch"), "gh", "variable")
	n.contains(run("exit 1", "", "none", "--preset", "github").stderr, "going without credential GH_TOKEN", "Authentication failed")
	t.Setenv("GH_TOKEN", token)
	if o := runIn(t, n.dir, "belay", "run", "--", "sh", "-c", "env; curl -sS https://api.github.com/"); o.status == 0 || strings.Contains(o.stdout, "GH_TOKEN") {
		t.Errorf("without the preset: %+v", o)
	}
}
