filesystem:
  home_copy: [.cursor/cli-config.json, .cursor/rules, .cursor/commands, .cursor/skills, .cursor/agents, .agents/skills]
  home_logins: [.config/cursor/auth.json]

network:
  allowed: ["*.cursor.sh", "*.cursorapi.com", cursor.com]

commands:
  agents: [cursor-agent]

env:
  set: {NO_OPEN_BROWSER: "1"}

# Its protocol is not one that belay reads, so there are no llm.hosts.
credentials:
  - {env: CURSOR_API_KEY, hosts: ["*.cursor.sh"]}
  - {env: CURSOR_AUTH_TOKEN, hosts: ["*.cursor.sh"]}

tests:
  - {connect: api2.cursor.sh, expect: allow}
  - {connect: downloads.cursor.com, expect: deny}
  - {write: .cursor/hooks.json, expect: deny}
