extends: [providers]

filesystem:
  home_copy: [.config/opencode/AGENTS.md, .config/opencode/opencode.json, .config/opencode/opencode.jsonc, .config/opencode/tui.json,
    .config/opencode/agent, .config/opencode/agents, .config/opencode/command, .config/opencode/commands,
    .config/opencode/skills, .config/opencode/themes, .agents/skills]
  home_logins: [.local/share/opencode/auth.json]

network:
  allowed: [opencode.ai, api.opencode.ai, models.opencode.ai, models.dev, auth.openai.com, chatgpt.com]
  login_ports: [1455]

commands:
  agents: [opencode, .opencode, opencode.exe]

env:
  set: {OPENCODE_DISABLE_AUTOUPDATE: "true"}

credentials:
  - {env: OPENCODE_API_KEY, hosts: [opencode.ai, api.opencode.ai]}

llm:
  hosts: [opencode.ai, chatgpt.com]

tests:
  - {connect: models.opencode.ai, expect: allow}
  - {connect: api.anthropic.com, expect: allow}
  - {connect: github.com, expect: deny}
  - {write: opencode.json, expect: deny}
