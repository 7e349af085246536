# A reviewer that reads the code and one repository's pull requests, and writes only its report.
#   belay run --policy examples/review.yaml -- claude
filesystem:
  workspace: ro
  rules:
    - {pattern: "/review/", permissions: [read, write, create, delete]}

network:
  allowed:
    - {domain: api.github.com, methods: [GET], paths: ["/repos/acme/shop/**"]}

credentials:
  - {env: GITHUB_TOKEN, hosts: [api.github.com]}

tests:
  - {read: src/main.go, expect: allow}
  - {write: src/main.go, expect: deny}
  - {create: review/report.md, expect: allow}
  - {connect: "https://api.github.com/repos/acme/shop/pulls/7", expect: allow}
  - {connect: "POST https://api.github.com/repos/acme/shop/issues", expect: deny}
  - {connect: "https://api.github.com/gists", expect: deny}
