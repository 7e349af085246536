package policy

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/hostexec"
)

// danger says how a grant could cost more than it seems to. path is the host path in it, if any.
func (p *Policy) danger(key string, value any, path string) string {
	switch x := value.(type) {
	case Mount:
		if danger := pathDanger(path); x.Access != AccessTmpfs && danger != "" {
			return danger
		} else if x.Access == AccessRW {
			return "files of the host can be changed, with no undo"
		}
	case Credential:
		if x.Command != nil {
			return "runs this command on the host, outside the sandbox"
		}
		return "sends a secret of yours to these hosts"
	case HostRule:
		if x.Private || x.CIDR.IsValid() {
			return "can reach your own machine or network"
		} else if acceptsUploads(x) {
			return "anyone can receive data there"
		}
	}
	name, _ := value.(string)
	secret := func(word string) bool { return strings.Contains(strings.ToUpper(name), word) }
	switch {
	case key == "filesystem.sockets":
		return cmp.Or(pathDanger(path), "whatever listens there acts outside the sandbox")
	case oneOf(key, "audit.path", "filesystem.soft_delete.trash_path") && !hostexec.Within(path, p.workspace):
		return "belay writes there, outside the workspace"
	case value == ModeOpen:
		return "data can be sent anywhere"
	case key == "env.pass" && slices.ContainsFunc([]string{"*", "?", "[", "{", "KEY", "TOKEN", "SECRET", "PASS", "CRED", "AUTH"}, secret):
		return "may hand secrets of yours to the sandbox"
	}
	return keyDanger(key)
}

// keyDanger is the danger of a key whatever its value.
func keyDanger(key string) string {
	switch key {
	case "filesystem.home":
		return "shares a home, and the logins in it, with other workspaces"
	case "filesystem.home_copy":
		return "files from your home can be read"
	case "filesystem.home_logins":
		return "can read and replace a login that other workspaces use"
	case "filesystem.devices":
		return "direct access to hardware or a driver"
	case "filesystem.guards.secrets.enabled", "filesystem.guards.secrets.except":
		return "secrets in the workspace can be read"
	case "filesystem.guards.host_executed.enabled", "filesystem.guards.host_executed.except", "filesystem.unprotected":
		return "code can be planted that the host runs later"
	case "filesystem.soft_delete.enabled":
		return "nothing can be undone"
	case "network.host_ports":
		return "reaches a service on your own machine"
	case "network.upstream_proxy", "network.ca_file", "network.dns.servers", "network.dns.hosts":
		return "can redirect allowed traffic, and the credentials in it"
	case "network.dns.left_to_proxy":
		return "lets allowed names reach private addresses through your upstream proxy"
	case "syscalls.allow", "syscalls.nested_sandboxes":
		return "opens more of the kernel to attack"
	}
	return ""
}

func pathDanger(path string) string {
	for _, name := range []string{"docker", "podman", "containerd", "crio", "buildkit", "lxd", "incus", "libvirt"} {
		if strings.Contains(path, name) && (strings.Contains(path, "sock") || strings.Contains(path, "/run/")) {
			return "a container socket gives full control of the host"
		}
	}
	if overlapping(path, "/run") || overlapping(path, "/var/run") {
		return "sockets there can give full control of the host"
	}
	if os.Geteuid() == 0 && overlapping(path, "/etc") {
		return "exposes what only root may read there, such as passwords and host keys"
	}
	home, _ := filepath.EvalSymlinks(os.Getenv("HOME"))
	for _, name := range strings.Fields(".ssh .gnupg .aws .azure .kube .docker .netrc .npmrc .pypirc .git-credentials .config .local/share/keyrings .mozilla .claude .codex .gemini") {
		if overlapping(path, filepath.Join(home, name)) {
			return "exposes your keys and logins"
		}
	}
	return ""
}

// acceptsUploads reports whether an entry lets data go to a service where any stranger can have an account.
func acceptsUploads(r HostRule) bool {
	const services = `github.com api.github.com gist.github.com uploads.github.com gitlab.com bitbucket.org codeberg.org
		huggingface.co npmjs.org *.npmjs.org upload.pypi.org rubygems.org crates.io ghcr.io registry-1.docker.io
		pastebin.com transfer.sh 0x0.st file.io webhook.site discord.com hooks.slack.com api.telegram.org
		docs.google.com script.google.com storage.googleapis.com www.googleapis.com *.dropboxapi.com
		s3.amazonaws.com *.s3.amazonaws.com *.blob.core.windows.net *.azurewebsites.net *.cloudfront.net *.workers.dev
		*.pages.dev *.vercel.app *.netlify.app *.herokuapp.com *.fly.dev *.run.app *.appspot.com *.ngrok.io
		*.ngrok-free.app *.trycloudflare.com *.pipedream.net`
	if r.Methods != nil && subset(r.Methods, []string{"GET", "HEAD", "OPTIONS"}) || r.Paths != nil {
		return false
	}
	domain := strings.TrimPrefix(r.Domain, "registry.") // a service's package registry counts as the service
	return slices.ContainsFunc(strings.Fields(services), func(service string) bool { return domainCovers(domain, service) })
}
