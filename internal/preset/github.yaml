# gh and git act as you on GitHub, with all your token's rights. This preset is never picked for you.
network:
  allowed:
    # With methods, so that another preset's narrower entry for these hosts does not win the tie.
    - {domain: github.com, methods: &all [GET, HEAD, POST, PUT, PATCH, DELETE]}
    - {domain: api.github.com, methods: *all}
    - {domain: raw.githubusercontent.com, methods: [GET, HEAD]}
    - uploads.github.com
    - codeload.github.com
    - lfs.github.com
    - "*.githubusercontent.com"

env:
  set:
    GIT_CONFIG_COUNT: "3"
    GIT_CONFIG_KEY_0: url.https://github.com/.insteadOf
    GIT_CONFIG_VALUE_0: "git@github.com:"
    GIT_CONFIG_KEY_1: url.https://github.com/.insteadOf
    GIT_CONFIG_VALUE_1: ssh://git@github.com/
    GIT_CONFIG_KEY_2: credential.https://github.com.helper
    GIT_CONFIG_VALUE_2: '!f() { echo username=x-access-token; echo "password=${GH_TOKEN:-$GITHUB_TOKEN}"; }; f'
    GH_NO_UPDATE_NOTIFIER: "1"

credentials:
  # Copilot CLI signs in with these too. Only its own preset allows its hosts.
  - env: GH_TOKEN
    hosts: &hosts [github.com, api.github.com, uploads.github.com, raw.githubusercontent.com, "*.githubcopilot.com"]
    command: gh auth token --hostname github.com
    fallback: true
  - {env: GITHUB_TOKEN, hosts: *hosts}

tests:
  - {connect: "POST https://api.github.com/graphql", expect: allow}
  - {connect: "POST https://github.com/acme/shop.git/git-receive-pack", expect: allow}
  - {connect: release-assets.githubusercontent.com, expect: allow}
  - {connect: "github.com:22", expect: deny}
  - {connect: gist.github.com, expect: deny}
