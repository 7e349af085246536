# The registries are added from the user's own npm settings: see internal/registry.
network:
  allowed:
    - {domain: registry.yarnpkg.com, methods: [GET, HEAD], reason: the node preset allows downloads only}
    - {domain: registry.yarnpkg.com, methods: [POST], paths: ["/-/npm/v1/security/**"]}
    - repo.yarnpkg.com
    - nodejs.org   # headers, for native modules

tests:
  - {connect: "GET https://registry.yarnpkg.com/left-pad", expect: allow}
  - {connect: "POST https://registry.yarnpkg.com/-/npm/v1/security/audits", expect: allow}
  - {connect: "PUT https://registry.yarnpkg.com/left-pad", expect: deny}
  - {connect: github.com, expect: deny}
