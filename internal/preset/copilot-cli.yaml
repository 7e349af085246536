filesystem:
  home_copy: [.copilot/copilot-instructions.md, .copilot/instructions, .copilot/settings.json, .copilot/agents, .copilot/skills, .agents/skills]
  home_logins: [.copilot/config.json]

network:
  allowed:
    - "*.githubcopilot.com"
    - {domain: github.com, methods: [POST], paths: [/login/device/code, /login/oauth/access_token], reason: &github the rest of GitHub needs the github preset}
    - {domain: api.github.com, methods: [GET], paths: [/user, "/copilot_internal/**"], reason: *github}

commands:
  agents: [copilot]

env:
  pass: [COPILOT_MODEL]
  set: {COPILOT_AUTO_UPDATE: "false"}

credentials:
  - {env: COPILOT_GITHUB_TOKEN, hosts: [api.github.com, "*.githubcopilot.com"]}

llm:
  hosts: ["*.githubcopilot.com"]

tests:
  - {connect: api.business.githubcopilot.com, expect: allow}
  - {connect: "POST https://github.com/login/device/code", expect: allow}
  - {connect: "POST https://api.github.com/gists", expect: deny}
  - {connect: "POST https://github.com/acme/shop.git/git-receive-pack", expect: deny}
