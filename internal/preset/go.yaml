# The module proxy and the checksum database are added from the user's own go settings: see internal/registry.
network:
  allowed:
    # The public proxy redirects here for large modules. Anyone can have a bucket on this host.
    - {domain: storage.googleapis.com, methods: [GET, HEAD], paths: ["/proxy-golang-org-prod/**"]}
    - vuln.go.dev

tests:
  - {connect: "GET https://storage.googleapis.com/proxy-golang-org-prod/module.zip", expect: allow}
  - {connect: "GET https://storage.googleapis.com/a-strangers-bucket/x", expect: deny}
  - {connect: "PUT https://storage.googleapis.com/proxy-golang-org-prod/x", expect: deny}
  - {connect: github.com, expect: deny}
