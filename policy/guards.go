package policy

import (
	"slices"
	"strings"
	"sync"
)

// The guards' lists, which docs/guards.md publishes. Case is ignored, as some file systems do.
const (
	// secretNames match files only: a virtualenv is often called .env.
	secretNames = `.env .env.* .dev.vars
		id_{rsa,dsa,ecdsa,ed25519}{,_sk} *{key,private}*.pem *.{key,p12,pfx,ppk,kdbx}
		.netrc .git-credentials .pypirc .pgpass .vault-token .credentials.json
		client_secret*.json *service{-,_,}account*.json application_default_credentials.json
		*.tfstate{,.backup} kubeconfig
		**/.aws/credentials **/.kube/config **/.docker/config.json **/.cargo/credentials{,.toml} **/.gem/credentials
		**/.ssh/id_* **/.gnupg/private-keys-v1.d/*`

	notSecretNames = `*.{example,sample,template,tmpl,dist,defaults,schema,pub} .env.{example,sample,template}.*
		.env.{js,mjs,cjs,ts,d.ts} {,*[._-]}{pub,public,pubkey,publickey,public?key}.{pem,key}
		**/{test,tests,fixtures}/**/*.{key,pem,p12,pfx}`

	thirdPartyFolders = `node_modules/ vendor/ site-packages/ testdata/`

	// hostExecutedNames start at the workspace root. Each has a dot in its first name, so most paths skip the list.
	hostExecutedNames = `.envrc .direnv {,.}mise{,.local}.toml .mise .config/mise{,.toml}
		.husky .githooks .pre-commit-config.yaml {,.}lefthook*.{yml,yaml,toml,json} .lintstagedrc*
		.vscode/{tasks,settings,launch,mcp}.json *.code-workspace .idea .run/*.xml .zed .devcontainer{,.json}
		.nvim.lua .nvimrc .exrc .dir-locals.el
		.mcp.json .claude/{settings.json,settings.local.json,hooks,commands,agents,skills} .codex/* .gemini
		opencode.json{,c} .opencode .cursor/{cli,mcp,hooks}.json .aider.conf.yml
		.github/{hooks,mcp.json,copilot/settings*.json}
		.bashrc .bash_{profile,login,logout} .profile .z{shrc,shenv,profile,login} .gitconfig .ripgreprc .ssh
		.config/{autostart,systemd,git,fish} .local/bin`

	policyFileName = "belay.yaml"

	secretsRule      = "guards.secrets"
	hostExecutedRule = "guards.host_executed"
	outsideHint      = "do it outside the sandbox"
	hostExecutedHint = outsideHint + ", or add the path to filesystem.guards.host_executed.except"
)

// A guardList is compiled when it is first needed, which is after the sandbox has started.
type guardList struct {
	prefix, names string
	exact         bool

	once     sync.Once
	compiled pattern
}

var (
	secrets      = guardList{names: secretNames, exact: true}
	notSecrets   = guardList{names: notSecretNames, exact: true}
	thirdParty   = guardList{names: thirdPartyFolders}
	hostExecuted = guardList{names: hostExecutedNames, prefix: "/"}
)

func (l *guardList) pattern() pattern {
	l.once.Do(func() {
		for name := range strings.FieldsSeq(l.names) {
			for _, c := range patternOf(l.prefix + name) {
				c.fold, c.exact = true, l.exact
				l.compiled = append(l.compiled, c)
			}
		}
	})
	return l.compiled
}

// byGuards says whether a guard takes away a permission that the rules give.
func (p *Policy) byGuards(s *subject, e Entry, perm Perm) (_ Decision, refused bool) {
	switch {
	case perm != Read && isPolicyFile(s):
		return policyFileRefusal(s, perm), true
	case perm&(Read|Write) != 0 && p.isSecret(s, e):
		return secretRefusal(), true
	case perm == Read || !p.guardsHost(s):
		return Decision{}, false
	case p.isHostExecuted(s) || e.Link != "" && p.reachesHostExecuted(e.Path):
		return hostExecutedRefusal("programs on the host run or obey what is here, so not even a git checkout may change it"), true
	}
	reason, hint := gitRefusal(e, perm)
	return Decision{Deny, hostExecutedRule, reason, hint}, reason != ""
}

func (p *Policy) isHostExecuted(s *subject) bool {
	first, _, _ := strings.Cut(s.path, "/")
	return strings.Contains(first, ".") && hostExecuted.pattern().matches(s) || p.repo.obeyed.hold(s.path)
}

func (p *Policy) reachesHostExecuted(dir string) bool {
	return hostExecuted.pattern().reaches(dir) || p.repo.obeyed.reach(dir)
}

func isPolicyFile(s *subject) bool {
	return !s.dir && strings.EqualFold(baseName(s.path), policyFileName)
}

func (p *Policy) isSecret(s *subject, e Entry) bool {
	return p.Filesystem.Guards.Secrets.Enabled && !e.Own && !e.Dir &&
		hasSecretName(s) && !thirdParty.pattern().matches(s) && !p.secretsExcept.matches(s)
}

func hasSecretName(s *subject) bool {
	return secrets.pattern().matches(s) && !notSecrets.pattern().matches(s)
}

// SecretName reports whether the secrets guard's list has a file of this name, whatever any policy says.
func SecretName(path string) bool {
	s := subjectOf(strings.TrimPrefix(path, "/"), false)
	return hasSecretName(&s)
}

func secretRefusal() Decision {
	return Decision{
		Deny, secretsRule, "its name is that of a secret",
		"if it holds no secret, or git tracks it, add it to filesystem.guards.secrets.except",
	}
}

func (p *Policy) guardsHost(s *subject) bool {
	return p.Filesystem.Guards.HostExecuted.Enabled && !p.hostExecutedExcept.matches(s)
}

func hostExecutedRefusal(reason string) Decision {
	return Decision{Deny, hostExecutedRule, reason, hostExecutedHint}
}

// staysGuarded reports whether an entry that moves with its folder keeps its part in a nested repository or
// project, and is guarded there as before. Such a move neither makes nor changes what the guards are there for.
func (p *Policy) staysGuarded(from, to *subject) bool {
	return p.guardsHost(from) == p.guardsHost(to) && gitTail(from.path) == gitTail(to.path) &&
		!slices.ContainsFunc([]*subject{from, to}, func(s *subject) bool {
			return p.isUnprotected(s.path) || p.guardsHost(s) && (inRootRepository(s.path) || p.reachesHostExecuted(s.path))
		})
}
