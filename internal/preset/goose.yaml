extends: [providers]

filesystem:
  home_copy: [.config/goose/config.yaml, .config/goose/permission.yaml, .config/goose/.goosehints, .config/goose/AGENTS.md,
    .config/goose/prompts, .config/goose/recipes, .config/goose/skills, .agents/skills]
  home_logins: [.config/goose/secrets.yaml]

commands:
  agents: [goose]

env:
  pass: [GOOSE_PROVIDER, GOOSE_MODEL, GOOSE_MODE]
  set: {GOOSE_DISABLE_KEYRING: "1"}

tests:
  - {connect: api.openai.com, expect: allow}
  - {connect: github.com, expect: deny}
