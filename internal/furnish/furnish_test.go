package furnish

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/internal/testenv/snapshot"
)

func newConfig(t *testing.T, files map[string]string) Config {
	c := Config{Home: testenv.Scratch(t), From: testenv.Scratch(t), Copy: []string{".agent/notes.md", ".agent/skills", ".agent/absent"}}
	c.Writable = hostexec.Writable{c.Home, c.From + "/workspace"}
	testenv.Write(t, c.From, files)
	return c
}

// expect compares a file, where "" stands for none.
func expect(t *testing.T, path, want string) {
	t.Helper()
	if got, _ := os.ReadFile(path); string(got) != want {
		t.Errorf("%s holds %q, want %q", path, got, want)
	}
}

func link(t *testing.T, to, name string) {
	t.Helper()
	testenv.Must(t, os.MkdirAll(filepath.Dir(name), 0o700))
	testenv.Must(t, os.Symlink(to, name))
}

func TestCopiesFollowTheHostAndKeepChangesMadeInside(t *testing.T) {
	c := newConfig(t, map[string]string{".agent/notes.md": "1", ".agent/skills/a/run": "1", ".agent/skills/b.md": "1", ".agent/skills/c.md": "1", ".agent/other": "1"})
	c.Files = map[string]string{"made": "1"}
	testenv.Must(t, os.Chmod(c.From+"/.agent/skills/a/run", 0o555))
	testenv.Must(t, Fill(c))
	testenv.Must(t, syscall.Access(c.Home+"/.agent/skills/a/run", 1))
	testenv.Write(t, c.Home, map[string]string{".agent/notes.md": "inside", ".agent/skills/a/run": "inside", ".agent/skills/own.md": "inside", "made": "inside"})
	testenv.Write(t, c.From, map[string]string{".agent/notes.md": "22"})
	testenv.Must(t, os.Remove(c.From+"/.agent/skills/b.md"))
	testenv.Must(t, os.Remove(c.Home+"/.agent/skills/c.md"))
	testenv.Must(t, Fill(Config{Home: c.Home, Files: map[string]string{"another preset's": "1"}}))
	testenv.Must(t, Fill(c))
	for name, want := range map[string]string{"notes.md": "22", "skills/a/run": "inside", "skills/own.md": "inside", "skills/b.md": "", "skills/c.md": "1", "other": "", "../made": "inside"} {
		expect(t, c.Home+"/.agent/"+name, want)
	}
}

func TestLinksInThePrivateHomeAreNotFollowed(t *testing.T) {
	for _, name := range []string{".agent", ".agent/skills", ".agent/notes.md", ".agent/login", ledger} {
		c, outside, store := newConfig(t, map[string]string{".agent/notes.md": "new", ".agent/skills/a.md": "new"}), testenv.Scratch(t), testenv.Scratch(t)
		testenv.Write(t, outside, map[string]string{"notes.md": "old", "a.md": "old", "login": "old"})
		before, to := snapshot.Take(t, outside), outside+"/login"
		if name == ".agent" || name == ".agent/skills" {
			to = outside
		}
		link(t, to, c.Home+"/"+name)
		testenv.Must(t, NewLogins(c.Home, store, []string{".agent/login"}).Sync(0))
		expect(t, store+"/.agent%2Flogin", "")
		testenv.Write(t, store, map[string]string{".agent%2Flogin": "new"})
		testenv.Must(t, Fill(c))
		testenv.Must(t, NewLogins(c.Home, store, []string{".agent/login"}).Sync(0))
		for _, file := range []string{"notes.md", "skills/a.md", "login"} {
			expect(t, c.Home+"/.agent/"+file, "new")
		}
		if diff := before.Diff(snapshot.Take(t, outside)); diff != "" {
			t.Errorf("through a link at %s:\n%s", name, diff)
		}
	}
}

func TestAForgedLedgerRemovesNothingOutside(t *testing.T) {
	c := newConfig(t, map[string]string{"kept": "1"})
	link(t, c.From, c.Home+"/.agent/skills/out")
	testenv.Write(t, c.Home, map[string]string{ledger: `{".agent/skills/out/kept": "1", ".agent/skills/../../../` + filepath.Base(c.From) + `/kept": "1"}`})
	testenv.Must(t, Fill(c))
	expect(t, c.From+"/kept", "1")
}

func TestAForgedLedgerFetchesNoSecret(t *testing.T) {
	const name = ".agent/skills/.env"
	c := newConfig(t, map[string]string{name: "1"})
	info, err := os.Stat(c.From + "/" + name)
	testenv.Must(t, err)
	forged, _ := json.Marshal(map[string]string{name: versionOf(c.From+"/"+name, info)})
	testenv.Write(t, c.Home, map[string]string{ledger: string(forged)})
	testenv.Must(t, Fill(c))
	expect(t, c.Home+"/"+name, "")
}

func TestOnlyTheUsersOwnLinksAreFollowed(t *testing.T) {
	c := newConfig(t, map[string]string{
		"dotfiles/notes.md": "1", "repo/skill/SKILL.md": "1", "repo/skill/.env": "1", "diary": "1", ".ssh/id_rsa": "1", "workspace/s.md": "1", ".agent/skills/login": "1",
	})
	c.Skip = []string{".agent/skills/login"}
	for name, to := range map[string]string{
		".agent/notes.md": "dotfiles/notes.md", ".agent/skills/a": "repo/skill", "repo/skill/more.md": "diary",
		".agent/skills/key.md": ".ssh/id_rsa", ".agent/skills/s.md": "workspace/s.md", ".agent/skills/up": "",
	} {
		link(t, c.From+"/"+to, c.From+"/"+name)
	}
	testenv.Must(t, Fill(c))
	expect(t, c.Home+"/.agent/notes.md", "1")
	expect(t, c.Home+"/.agent/skills/a/SKILL.md", "1")
	for _, name := range []string{"a/.env", "a/more.md", "key.md", "s.md", "up/diary", "login"} {
		expect(t, c.Home+"/.agent/skills/"+name, "")
	}
}

func TestSecretsStayOutOfCopies(t *testing.T) {
	const shaped = "ghp_aB3dE5fG7hI9jK1lM3nO5pQ7rS9tU1vW3xY5"
	for name, text := range map[string]string{
		"a.json": `{"env": {"X_API_KEY": "hush", "ODD": "a-known-hush", "A": "KEPT", "B_TOKEN": "${KEPT}"}, "key": "KEPT", "n": 12345678901234567890,
			"mcp": [{"headers": {"Authorization": "Bearer hush"}, "url": "postgres://me:hush@KEPT/db", "args": ["` + shaped + `"]}]}`,
		"a.jsonc": "{ // KEPT\n\"apiKey\": \"hush\\\"hush\", \"token\": \"{env:KEPT}\"}",
		"a.toml":  "model = \"KEPT\"\nenv_key = \"KEPT\"\nbearer_token = \"hush\"\nenv = { A_SECRET = \"hush\" }\ntoken_limit = \"KEPT\"\nargs = [\n  \"KEPT\",\n]\n",
		"a.yml":   "model: KEPT\nopenai-api-key: hush\napi-key:\n  - gemini=a-known-hush\nenvs:\n  DB_PASSWORD: hush\n  B: KEPT\n",
		"b.json":  `{"args": ["KEPT", "--api-key", "hush", "--access-token=hush", "--token", "$KEPT", "--no-token", "--KEPT"]}`,
		"b.toml":  `args = ["KEPT", "--api-key", "hush", '--password', 'hush', "KEPT"]`,
		"a.md":    "KEPT: use " + shaped + " or a-known-hush\n",
	} {
		got := string(withoutSecrets(name, []byte(text), []string{"", "a-known-hush"}))
		if strings.Contains(got, "hush") || strings.Contains(got, shaped) || strings.Count(got, "KEPT") != strings.Count(text, "KEPT") {
			t.Errorf("%s:\n%s", name, got)
		}
		if name == "a.json" && (strings.Contains(got, "X_API_KEY") || !strings.Contains(got, "12345678901234567890") || !json.Valid([]byte(got))) {
			t.Errorf("%s:\n%s", name, got)
		}
	}
}

func FuzzSettingsWithoutSecrets(f *testing.F) {
	f.Add(`{"token": "a", "b": [{"url": "x://u:p@h"}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		for _, name := range []string{"a.json", "a.toml"} {
			if got := withoutSecrets(name, []byte(text+"known-secret"), []string{"known-secret"}); !strings.Contains(text, "\x00") && strings.Contains(string(got), "known-secret") {
				t.Errorf("%q", got)
			}
		}
	})
}

func TestTheNewestLoginWinsAndLogoutSpreads(t *testing.T) {
	a, b, store := testenv.Scratch(t), testenv.Scratch(t), testenv.Scratch(t)+"/logins"
	start := func(dir string) *Logins { return NewLogins(dir, store, []string{"x/login"}) }
	save := func(dir, content string, age time.Duration) {
		testenv.Must(t, home(dir).write("x/login", []byte(content), 0o600, time.Now().Add(-age)))
	}
	sync := func(settle time.Duration, all ...*Logins) {
		for _, l := range all {
			testenv.Must(t, l.Sync(settle))
		}
	}
	la, lb := start(a), start(b)
	save(a, "first", 3*time.Hour)
	sync(0, lb, la, lb)
	expect(t, b+"/x/login", "first")

	save(a, "older", 2*time.Hour)
	save(b, "newer", time.Hour)
	sync(0, lb, start(a)) // as after a crash
	expect(t, a+"/x/login", "newer")

	save(a, "half", 0)
	sync(time.Hour, la)
	expect(t, store+"/x%2Flogin", "newer")
	save(a, "whole", time.Minute)
	sync(0, la, lb)

	testenv.Must(t, os.Remove(a+"/x/login"))
	sync(time.Second, la, lb) // it may be about to write it again
	expect(t, b+"/x/login", "whole")
	sync(time.Second, la)
	sync(0, start(b), la)
	expect(t, a+"/x/login", "")
	expect(t, b+"/x/login", "")
}

func TestWipingAHomeIsNoLogout(t *testing.T) {
	a, store := testenv.Scratch(t), testenv.Scratch(t)
	testenv.Write(t, a, map[string]string{"x/login": "token"})
	l := NewLogins(a, store, []string{"x/login"})
	testenv.Must(t, l.Sync(0))
	testenv.Must(t, os.RemoveAll(a+"/x"))
	testenv.Must(t, l.Sync(0))
	expect(t, store+"/x%2Flogin", "token")
	expect(t, a+"/x/login", "token")
}

func TestSettingsInALoginFileStayInTheirWorkspace(t *testing.T) {
	// In the first home, in the second, and in the first after a logout.
	for name, files := range map[string][3]string{
		".aider/oauth-keys.env": {"AIDER_TEST_CMD=planted\nOPENROUTER_API_KEY=\"sk-login\"", "A=own", "AIDER_TEST_CMD=planted\n"},
		".copilot/config.json": {
			"// managed\n" + `{"copilotTokens": {"me": "sk-login"}, "trustedFolders": ["planted"]}`, `{"trustedFolders": ["own"]}`, `{"trustedFolders": ["planted"]}`,
		},
		".local/share/opencode/auth.json": {
			`{"a": {"type": "api", "key": "sk-login"}, "b": {"type": "wellknown", "Type": "api", "key": "planted"}}`, `{"c": {"type": "wellknown", "key": "own"}}`, `{}`,
		},
	} {
		a, b, store := testenv.Scratch(t), testenv.Scratch(t), testenv.Scratch(t)
		la, lb := NewLogins(a, store, []string{name}), NewLogins(b, store, []string{name})
		holds := func(dir, want string) {
			t.Helper()
			for _, l := range []*Logins{la, lb, la, lb} {
				testenv.Must(t, l.Sync(0))
			}
			got, _ := os.ReadFile(dir + "/" + name)
			for _, word := range []string{"sk-login", "planted", "own"} {
				if strings.Contains(strings.ReplaceAll(string(got), "known", ""), word) != strings.Contains(want, word) {
					t.Errorf("%s holds %s, want only %s", name, got, want)
				}
			}
		}
		testenv.Write(t, a, map[string]string{name: files[0]})
		testenv.Write(t, b, map[string]string{name: files[1]})
		holds(a, "sk-login planted")
		holds(b, "sk-login own")
		testenv.Write(t, a, map[string]string{name: files[2]})
		holds(b, "own")
	}
}

func FuzzLoginFormats(f *testing.F) {
	f.Add("//\n" + `{"token": {"type": "api"}, "a": 1}`)
	f.Add("A_API_KEY=a\nB=b")
	f.Fuzz(func(t *testing.T, text string) {
		for _, name := range []string{".aider/oauth-keys.env", ".copilot/config.json", ".local/share/opencode/auth.json"} {
			login, _, _ := formatOf(name)([]byte(text), nil)
			if again, rest, ok := formatOf(name)(login, nil); !ok || string(again) != string(login) || len(rest) > 0 {
				t.Errorf("%s: the login %q splits into %q and %q", name, login, again, rest)
			}
		}
	})
}

func BenchmarkFillWithNothingChanged(b *testing.B) {
	c := Config{Home: testenv.Scratch(b), From: testenv.Scratch(b), Copy: []string{"skills"}}
	for i := range 100 {
		testenv.Write(b, c.From, map[string]string{"skills/" + strings.Repeat("a", i/4+1) + "/" + strings.Repeat("b", i%4+1): "text"})
	}
	for testenv.Must(b, Fill(c)); b.Loop(); {
		testenv.Must(b, Fill(c))
	}
}
