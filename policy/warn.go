package policy

import (
	"slices"
	"strings"
)

// Warnings returns what is valid but cannot be what was meant.
func (p *Policy) Warnings() []Problem {
	warnings := p.shadowed()
	return warnings
}

// acceptsUploads reports whether an entry lets data go to a service where any stranger can have an account.
func acceptsUploads(r HostRule) bool {
	const services = `github.com api.github.com gist.github.com uploads.github.com gitlab.com bitbucket.org codeberg.org
		huggingface.co packages.acme.test upload.pypi.org rubygems.org crates.io ghcr.io registry-1.docker.io
		pastebin.com transfer.sh 0x0.st file.io webhook.site discord.com hooks.slack.com api.telegram.org
		docs.google.com script.google.com storage.googleapis.com www.googleapis.com *.dropboxapi.com
		s3.amazonaws.com *.s3.amazonaws.com *.blob.core.windows.net *.azurewebsites.net *.cloudfront.net *.workers.dev
		*.pages.dev *.vercel.app *.netlify.app *.herokuapp.com *.fly.dev *.run.app *.appspot.com *.ngrok.io
		*.ngrok-free.app *.trycloudflare.com *.pipedream.net`
	if r.Methods != nil && subset(r.Methods, []string{"GET", "HEAD", "OPTIONS"}) || r.Paths != nil {
		return false
	}
	return slices.ContainsFunc(strings.Fields(services), func(service string) bool { return domainCovers(r.Domain, service) })
}
