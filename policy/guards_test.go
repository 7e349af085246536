package policy

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// wantGuarded also checks that the guards are what refuses.
func wantGuarded(t *testing.T, want map[string]string) {
	t.Helper()
	wantPerms(t, policyOf(t, ""), want)
	for text := range want {
		want[text] = "rwcd"
	}
	wantPerms(t, policyOf(t, guardsOff), want)
}

func TestSecretsGuard(t *testing.T) {
	want := map[string]string{}
	for _, path := range strings.Fields(`.env a/.env.local .ENV .env.secrets tests/.env id_ed25519 tls/server.key privkey.pem
		public-site.key a/.aws/credentials terraform.tfstate .netrc`) {
		want[path], want["own "+path] = "--cd", "rwcd"
	}
	for _, path := range strings.Fields(`.env.example .env.local.sample .env/ .env/bin/python .env.d.ts id_rsa.pub cert.pem public_key.pem
		.npmrc node_modules/x/.env vendor/a.key a/site-packages/b/key.pem a/testdata/id_rsa tests/tls/server.key environment.go`) {
		want[path] = "rwcd"
	}
	wantGuarded(t, want)
}

func TestHostExecutedGuard(t *testing.T) {
	wantGuarded(t, map[string]string{
		".envrc": "r---", "own .envrc": "r---", "a/.envrc": "rwcd", ".VSCode/Tasks.json": "r---", ".husky/pre-commit": "r---",
		".vscode/": "rwcd", ".vscode/extensions.json": "rwcd", ".vscode -> x": "r---", ".github/workflows/ci.yml": "rwcd",

		".git/": "rwc-", "own .git/": "rwcd", ".git": "r---", ".git/config": "rwc-", ".git/config.lock": "rwcd", ".git/index": "rwcd",
		".git/hooks/": "rwc-", ".git/hooks/pre-commit": "r---", ".GIT/Hooks/lib/x": "r---", ".git/hooks/pre-commit.sample": "rwcd",
		".git/refs/heads/hooks/pre-commit": "rwcd", ".git/rebase-merge/git-rebase-todo": "rwcd", ".github/config": "rwcd",

		"a/.git/": "rwcd", "a/.git": "rwcd", "a/.git/hooks/x": "r--d", "bare.git/hooks/update": "r--d", "src/hooks/pre-commit": "rwcd",
		".git/modules/a/b/hooks/post-checkout": "r--d", ".git/modules/a/modules/b/hooks/commit-msg": "r--d",
		".git/worktrees/w/hooks/pre-push": "r--d", ".git/modules/hooks/index": "rwcd", ".git/modules/a/config": "rwcd",

		"a/.git -> x": "r--d", "a/.git/hooks -> x": "r--d", ".git/modules -> x": "r--d", ".git/COMMIT_EDITMSG -> x": "r--d",
		".git/tAb3xYz -> testing": "rwcd",
	})
}

func TestEveryHostExecutedNameIsGuarded(t *testing.T) {
	p := policyOf(t, "")
	for _, c := range hostExecuted.pattern() {
		if path := c.example(0).path; p.File(Entry{Path: path}, Write).Effect != Deny {
			t.Errorf("%s can be written", path)
		}
	}
}

func TestExceptLiftsOnlyItsGuardAndPaths(t *testing.T) {
	p := policyOf(t, `filesystem: {rules: [{pattern: .env.ci, permissions: [read]}],
		guards: {secrets: {except: [.env.test, .env.ci, .envrc]}, host_executed: {except: [.vscode/, lab/, belay.yaml]}}}`)
	wantPerms(t, p, map[string]string{
		".env.test": "rwcd", ".env": "--cd", ".env.ci": "r---", ".envrc": "r---", ".vscode/tasks.json": "rwcd",
		"lab/.git/hooks/x": "rwcd", "belay.yaml": "r---",
	})
	if p.JudgesContent("lab/.git/config") || p.Carry(entryOf("lab/a/.git/hooks/x"), entryOf("a/.git/hooks/x")).Effect != Deny {
		t.Error("the exception does not end at its folder")
	}
	for path, key := range map[string]string{".env": "secrets.except", ".envrc": "host_executed.except"} {
		if d := p.File(entryOf(path), Write); !strings.Contains(d.Hint, key) {
			t.Errorf("%s: %+v", path, d)
		}
	}
}

func TestWhatTheRepositoryPointsToIsGuarded(t *testing.T) {
	p := workspacePolicy(t, "", map[string]string{
		".git/config": "[include]\npath = ../shared.inc\n", ".git/hooks/x": "", "scripts/check": "",
		"shared.inc": "[core]\nhooksPath = tools/hooks\n[include]\npath = shared.inc\n",
	})
	testenv.Must(t, os.Symlink("../../scripts/check", p.workspace+"/.git/hooks/pre-commit"))
	testenv.Must(t, os.Symlink("../../scripts/link", p.workspace+"/.git/hooks/pre-push"))
	testenv.Must(t, os.Symlink("missing", p.workspace+"/scripts/link"))
	p, err := Load(Options{Workspace: p.workspace})
	testenv.Must(t, err)
	wantPerms(t, p, map[string]string{
		"shared.inc": "r---", "tools/hooks/pre-push": "r---", "tools -> x": "r---", "scripts/check": "r---",
		"scripts/link": "r---", "scripts/missing": "r---", "tools/other": "rwcd", ".git/config": "rwc-", ".git/hooks/x.sample": "rwcd",
	})
}

func TestNoGuardIsLostForWantOfDescriptors(t *testing.T) {
	p := workspacePolicy(t, "", map[string]string{".git/config": "[core]\nhooksPath = tools/hooks\n"})
	var usual syscall.Rlimit
	testenv.Must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &usual))
	testenv.Must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: usual.Max}))
	_, err := compile(p.Settings, p.loaded)
	testenv.Must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &usual))
	if !errors.Is(err, syscall.EMFILE) {
		t.Errorf("a policy that could not read the git config: %v", err)
	}
}

func TestHuskyIsToldNotToRewriteGuardedHooks(t *testing.T) {
	for yaml, want := range map[string]string{"": "HUSKY=0", guardsOff: "", "filesystem: {guards: {host_executed: {except: [.husky/]}}}": ""} {
		p := workspacePolicy(t, yaml, map[string]string{".husky/pre-commit": ""})
		if got := strings.Join(p.Environ(nil), " "); got != want {
			t.Errorf("%s: got %q", yaml, got)
		}
	}
}

func TestGitFilesAreJudgedByContent(t *testing.T) {
	p, off := workspacePolicy(t, "filesystem: {unprotected: [target], mount_at: /workspace}", nil), policyOf(t, guardsOff)
	const sha = "0123456789abcdef0123456789abcdef01234567\n"
	for path, contents := range map[string]map[string]Effect{
		".git/config": {
			"": Allow, "[user]name=A\n[branch \"a.b\"]remote=origin\nmerge=refs/heads/a": Allow, "[core]fsmonitor=false": Allow,
			"[remote \"o\"]url=git@example.test:a/b.git\npushurl=ssh://[::1]/a": Allow, "[submodule \"s\"]update=rebase": Allow,
			"[filter \"lfs\"]process=git-lfs filter-process": Allow,

			"[CORE]fsMonitor=x": Deny, "[core]hooksPath=x": Deny, "[include]path=x": Deny, "[alias]st=!x": Deny, "[new]key=1": Deny,
			"[remote.o]uploadpack=x": Deny, "[remote \"o\"]url=ext::x": Deny, "[remote \"o\"]url=x://y": Deny,
			"[remote \"o\"]url=ssh://-oX/y": Deny, "[branch \"b\"]remote=--upload-pack=x": Deny, "[submodule \"s\"]update=!x": Deny,
			"[filter \"lfs\"]process=x": Deny, "[core]worktree=../a": Deny, "[user]name=\"": Deny, "[user]name=a\x00": Deny,
			"[receive]denyCurrentBranch=updateInstead": Deny, strings.Repeat("\n", MaxJudged+1): Deny,
		},
		"a/.git/worktrees/w/config.worktree": {"[core]sparseCheckout=true": Allow, "[core]pager=x": Deny},
		"bare.git/config":                    {"[core]bare=true": Allow, "[core]pager=x": Deny},
		".git/modules/s/config": {
			"[core]worktree=../../../s": Allow, "[core]worktree=../../..": Deny, "[core]worktree=../../../../s": Deny,
			"[core]worktree=../../hooks": Deny, "[core]worktree=../../../.vscode": Deny, "[core]worktree=/etc": Deny,
		},
		"a/b/.git/modules/s/config":        {"[core]worktree=../../../s": Allow, "[core]worktree=../../../../.husky": Deny},
		".git/modules/s/refs/heads/config": {sha: Allow, sha + "[core]pager=x": Deny},
		"a/.git": {
			"gitdir: ../.git/modules/a\n": Allow, "gitdir: " + p.workspace + "/.git/worktrees/a\n": Allow, "gitdir: /workspace/b.git": Allow,
			"gitdir: ../elsewhere": Deny, "gitdir: ../../.git": Deny, "gitdir: /tmp/.git": Deny, "gitdir: ../target/.git": Deny,
			"gitdir: ../.git/objects": Deny, "gitdir: link/../.git": Deny, "gitdir: x\n/.git": Deny, "../.git": Deny,
		},
		".git/commondir":                    {"../..": Deny, "../x\n": Deny},
		".git/worktrees/w/commondir":        {"../..\n": Allow, "../../../x\n": Deny},
		"plain/HEAD":                        {"a heading\n": Allow, "ref: refs/heads/main\n": Deny, sha: Deny},
		"testdata/plain/HEAD":               {sha: Allow},
		"bare.git/HEAD":                     {sha: Allow},
		".git/rebase-merge/strategy":        {"ort\n": Allow, "ours\n": Allow, "x/../../run\n": Deny, "ort\nx": Deny},
		"a/.git/worktrees/w/sequencer/opts": {"[options]signoff=true\nstrategy=resolve": Allow, "[options]Strategy=x/../../run": Deny, "[options": Deny},
		".git/rebase-merge/git-rebase-todo": {"pick 0123 exec it\n# exec x\n": Allow, "pick 0123\n exec x\n": Deny, "x\ty": Deny},
	} {
		for content, want := range contents {
			if d := p.Content(path, nil, []byte(content)); d.Effect != want || off.Content(path, nil, []byte(content)).Effect != Allow {
				t.Errorf("%s holding %.80q: %+v", path, content, d)
			}
		}
	}
}

func TestSubmoduleOfALinkedWorktreeMayPointToItsRepository(t *testing.T) {
	p := workspacePolicy(t, "", map[string]string{".git": "gitdir: ../main/.git"})
	for target, want := range map[string]Effect{"../../main/.git/modules/lib": Allow, "../../other/.git": Deny, "../main/.git": Deny} {
		if d := p.Content("lib/.git", nil, []byte("gitdir: "+target)); d.Effect != want {
			t.Errorf("%s: %+v", target, d)
		}
	}
}

func TestSubmoduleOfALinkedWorktreeKeepsItsDepth(t *testing.T) {
	p, pointer := workspacePolicy(t, "", map[string]string{".git": "gitdir: ../main/.git"}), []byte("gitdir: ../../main/.git/modules/lib\n")
	if d := p.CarriedContent("lib/.git", "a/lib/.git", pointer); d.Effect != Deny || p.SameBeneath("lib", "a/lib") {
		t.Errorf("it can be made to lead to main/.git in the workspace: %+v", d)
	}
	if p.CarriedContent("lib/.git", "other/.git", pointer).Effect != Allow || !p.SameBeneath("lib", "other") ||
		p.CarriedContent("n/lib/.git", "a/n/lib/.git", []byte("gitdir: ../.git/modules/lib\n")).Effect != Allow ||
		!workspacePolicy(t, "", nil).SameBeneath("lib", "a/lib") {
		t.Error("a move that changes nothing is refused")
	}
}

func TestGitRefusalsDoNotSuggestLiftingTheRepositorysGuard(t *testing.T) {
	p := policyOf(t, "")
	for _, d := range []Decision{p.Content(".git/config", nil, []byte("[alias]st=status")), p.File(entryOf(".git/hooks/"), Delete)} {
		if !strings.Contains(d.Hint, "outside") || strings.Contains(d.Hint, "except") {
			t.Errorf("%+v", d)
		}
	}
}

func TestOnlyNewGitSettingsAreJudged(t *testing.T) {
	p, before := policyOf(t, ""), "[core]\n\tpager = less\n"
	for after, want := range map[string]Effect{before + "[user]name=A": Allow, "[core]": Allow, "[core]pager=more": Deny, before + "editor=less": Deny} {
		if d := p.Content(".git/config", []byte(before), []byte(after)); d.Effect != want {
			t.Errorf("%q: %+v", after, d)
		}
	}
}

// wantAllCreatable checks that everything under root could have been made from inside.
func wantAllCreatable(t *testing.T, p *Policy, root, prefix string) {
	t.Helper()
	testenv.Must(t, filepath.WalkDir(root, func(path string, e os.DirEntry, err error) error {
		if err != nil || path == root+"/.git" {
			return err
		}
		rel, _ := filepath.Rel(root, path)
		rel = filepath.Join(prefix, rel)
		content, _ := os.ReadFile(path)
		if d := stricter(p.File(Entry{Path: rel, Dir: e.IsDir(), Own: true}, Create), p.Content(rel, nil, content)); d.Effect != Allow {
			t.Errorf("%s: %s\n%s", rel, d.Reason, content)
		}
		return nil
	}))
}

func TestWhatOrdinaryGitWritesIsAllowed(t *testing.T) {
	testenv.Need(t, "git")
	p := workspacePolicy(t, "", nil)
	sh := func(script string) {
		t.Helper()
		cmd := exec.Command("sh", "-ec", `git() { command git -c protocol.file.allow=always "$@"; }`+"\n"+script)
		cmd.Dir = p.workspace
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
	}
	sh(`git init -b main; git config user.name A; git config user.email a@example.test; echo 1 > f; git add f; git commit -m 1
		git init --bare -b main remote.git; git remote add origin "$PWD/remote.git"; git push -u origin main
		git clone remote.git clone; git -C clone sparse-checkout set a
		git submodule add "$PWD/remote.git" libs/config; git commit -m 2; git -C libs/config branch config
		git worktree add -b side side; git -C side submodule update --init
		GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -i --root -s ort -X theirs
		git -C side cherry-pick --strategy resolve -s main~ main || test -s .git/worktrees/side/sequencer/opts`)
	wantAllCreatable(t, p, p.workspace, "")

	linked, err := Load(Options{Workspace: p.workspace + "/side"})
	testenv.Must(t, err)
	wantAllCreatable(t, linked, linked.workspace, "")
	wantAllCreatable(t, linked, p.workspace+"/.git/worktrees", ".git/worktrees")
}

func TestGuardListsArePublished(t *testing.T) {
	doc, err := os.ReadFile(filepath.Join(testenv.Repo(t), "docs/guards.md"))
	testenv.Must(t, err)
	for _, list := range []string{secretNames, notSecretNames, thirdPartyFolders, hostExecutedNames, harmlessKeys} {
		if want := "```\n" + strings.ReplaceAll(list, "\t", "") + "\n```"; !strings.Contains(string(doc), want) {
			t.Errorf("docs/guards.md lacks\n%s", want)
		}
	}
}

func FuzzGitContent(f *testing.F) {
	f.Add(".git/modules/a/config", "[core]\nworktree = ../../../a\n[remote \"o\"]\nurl = a:b")
	f.Add("a/.git", "gitdir: ../.git/modules/a")
	p := policyOf(f, "")
	f.Fuzz(func(t *testing.T, path, content string) {
		p.File(Entry{Path: path, Link: content}, Create)
		p.Content(path, nil, []byte(content))
		if p.Content(".git/config", nil, []byte(content+"\n\n[core]\nfsmonitor = x\n")).Effect == Allow {
			t.Error("it hid the setting after it")
		}
	})
}
