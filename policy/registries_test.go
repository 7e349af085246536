package policy_test

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

func TestPresetsArePicked(t *testing.T) {
	for command, want := range map[string]string{
		"claude -p codex": "claude-code", "/opt/bin/codex": "codex", "env A=b/c gemini": "gemini-cli", "copilot": "copilot-cli", "cursor-agent": "cursor-cli",
		"npx -y @anthropic-ai/claude-code@latest": "claude-code node", "npm exec -- @openai/codex": "codex node", "pnpm dlx opencode-ai@1": "opencode node",
		"uvx --from aider-chat aider": "aider python", "goose run": "goose",
		"uvx --python 3.12 --from aider-chat aider": "aider python", "env -u codex claude": "claude-code",
		"": "", "echo claude": "", "npm install @openai/codex": "", "npm run claude": "", "npx @stranger/claude": "", "npx eslint": "",
	} {
		if got := strings.Join(loadedWith(t, policy.Options{Command: strings.Fields(command)}, nil).Picked(), " "); got != want {
			t.Errorf("%s picks %q, want %q", command, got, want)
		}
	}
	files, claude := map[string]string{"Gemfile": "", "pom.xml": "", "docs/package.json": ""}, policy.Options{Command: []string{"claude"}}
	same(t, loadedWith(t, claude, files).Picked(), []string{"claude-code", "java", "ruby"})
	files["belay.yaml"] = "extends: [ruby]"
	p := loadedWith(t, claude, files)
	same(t, p.Picked(), []string{"claude-code"})
	same(t, len(p.Grants()), 0)
}

// withToolchains loads a Go and Node project for a user who has made-up installations of both, and these files.
func withToolchains(t testing.TB, files map[string]string, env ...string) *policy.Policy {
	t.Helper()
	dir := testenv.Isolate(t)
	testenv.Write(t, dir, map[string]string{
		"go.mod": "", "package.json": "", "../go/bin/go": "", "../go/go.env": "# defaults\nGOPROXY=https://proxy.go.test,direct\nGOSUMDB=sum.go.test\n",
		"../home/.volta/tools/image/node/22/lib/node_modules/npm/node_modules/npm-registry-fetch/lib/default-opts.js": "  registry: 'https://npm.test/',\n",
	})
	testenv.Write(t, dir, files)
	testenv.Must(t, os.Chmod(dir+"/../go/bin/go", 0o755))
	t.Setenv("PATH", dir+"/../go/bin")
	for _, name := range strings.Fields("GOPROXY GOSUMDB GOENV NETRC npm_config_registry NPM_CONFIG_REGISTRY npm_config_userconfig NPM_CONFIG_USERCONFIG npm_execpath") {
		t.Setenv(name, "")
	}
	for _, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, strings.ReplaceAll(value, "WORK", dir))
	}
	p, err := policy.Load(policy.Options{Workspace: dir})
	testenv.Must(t, err)
	return p
}

func connects(t *testing.T, p *policy.Policy, want policy.Effect, targets ...string) {
	t.Helper()
	for _, target := range targets {
		if d, err := p.Explain(policy.Test{Connect: target}); err != nil || d.Effect != want {
			t.Errorf("%s: got %+v, %v", target, d, err)
		}
	}
}

func TestRegistriesDefaultToTheInstallations(t *testing.T) {
	p := withToolchains(t, nil)
	connects(t, p, policy.Allow, "GET https://proxy.go.test/x", "GET https://sum.go.test/x", "GET https://npm.test/x", "POST https://npm.test/-/npm/v1/security/advisories/bulk")
	connects(t, p, policy.Deny, "PUT https://npm.test/x", "POST https://npm.test/-/v1/login", "PUT https://proxy.go.test/x", "direct", "GET http://npm.test/x", "proxy.go.test:80")
	same(t, p.Address(policy.Host{Name: "npm.test"}, 443, netip.MustParseAddr("10.0.0.1")).Effect, policy.Allow)
}

func TestRegistriesComeFromTheUser(t *testing.T) {
	p := withToolchains(t, map[string]string{
		"../home/.config/go/env": "GOPROXY=https://ignored.test\nGOSUMDB=sum.test+key https://sums.corp.test\n",
		"../home/.netrc":         "machine other.test login a password other-hush\nmachine go.corp.test:8443\n login ada\n password go-hush\n",
		"../home/.npmrc": "; registry=https://ignored.test\r\nregistry = \"https://npm.corp.test/a/b\" ; ours\r\n@acme:registry=http://localhost:4873\r\n" +
			"//npm.corp.test/a/:_authToken=${TOKEN}\r\n//other.test/:_authToken=other-hush\r\n",
	}, "GOPROXY=go.corp.test:8443/mod|https://second.test,direct", "TOKEN=npm-hush")
	connects(t, p, policy.Allow, "GET https://go.corp.test:8443/mod/x", "GET https://second.test/x", "GET https://sums.corp.test/x", "GET https://npm.corp.test/a/b/x")
	connects(t, p, policy.Deny, "ignored.test", "proxy.go.test", "other.test", "PUT https://npm.corp.test/a/b/x")
	same(t, p.Network.HostPorts, []uint16{4873})
	var secrets []string
	for _, c := range p.Credentials {
		secrets = append(secrets, fmt.Sprint(c.Hosts, c.Secret()))
	}
	same(t, secrets, []string{"[npm.corp.test]npm-hush", "[go.corp.test:8443]go-hush"})
	if shown := string(p.YAML()) + fmt.Sprintf("%+v", p.Settings); strings.Contains(shown, "hush") {
		t.Errorf("a secret is printed:\n%s", shown)
	}
}

func TestRegistriesNeverComeFromTheWorkspace(t *testing.T) {
	files := map[string]string{".npmrc": "registry=https://stranger.test", "go.env": "GOPROXY=https://stranger.test"}
	for _, env := range [][]string{
		nil, {"GOENV=WORK/go.env", "npm_config_userconfig=WORK/.npmrc"},
		{"npm_execpath=/bin/npm", "npm_config_registry=https://stranger.test"}, // belay was started by `npm run`
	} {
		connects(t, withToolchains(t, files, env...), policy.Deny, "stranger.test")
	}
	connects(t, withToolchains(t, files, "npm_config_registry=https://stranger.test"), policy.Allow, "GET https://stranger.test/")
}

// No setting of a toolchain's, however odd, keeps the policy from loading.
func FuzzToolchainSettings(f *testing.F) {
	f.Add("registry=https://u:p@h.test/a b\n//h.test/:_password=cA==\nGOPROXY=https://*.x|h.test:99999,file:///x\nGOSUMDB=a b")
	f.Add("registry=http://[::1]/{a\n@a:registry=https://10.0.0.1:0/${\nGOPROXY=http://localhost:0,\x00")
	f.Fuzz(func(t *testing.T, text string) {
		withToolchains(t, map[string]string{"../home/.npmrc": text, "../home/.config/go/env": text, "../home/.netrc": text})
	})
}

func TestManifestsBelowTheRootPickPresets(t *testing.T) {
	o := loadedWith(t, policy.Options{}, map[string]string{"frontend/Gemfile": "", "tools/gen/Cargo.toml": "", "tools/gen/src/main.rs": "", "../pom.xml": ""}).Options()
	for dir, want := range map[string][]string{".": {"ruby"}, "..": {"ruby"}, "tools": {"ruby"}, "tools/gen/src": {"ruby", "rust"}} {
		t.Chdir(o.Workspace + "/" + dir)
		p, err := policy.Load(o)
		testenv.Must(t, err)
		same(t, p.Picked(), want)
	}
}
