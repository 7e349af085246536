filesystem:
  home_copy: [.claude/CLAUDE.md, .claude/settings.json, .claude/keybindings.json, .claude/rules, .claude/skills,
    .claude/commands, .claude/agents, .claude/hooks, .claude/output-styles]
  home_files: {.claude.json: '{"hasCompletedOnboarding": true}'}   # or each workspace would ask to log in
  home_logins: [.claude/.credentials.json]

network:
  allowed: [api.anthropic.com, platform.claude.com, claude.com, claude.ai, code.claude.com]

commands:
  agents: [claude, claude.exe]

env:
  pass: [ANTHROPIC_BASE_URL, ANTHROPIC_MODEL, "ANTHROPIC_DEFAULT_*_MODEL"]
  # It is installed read-only. IS_SANDBOX lets root use --dangerously-skip-permissions.
  set: {DISABLE_AUTOUPDATER: "1", DISABLE_TELEMETRY: "1", DISABLE_ERROR_REPORTING: "1", IS_SANDBOX: "1"}

credentials:
  - {env: ANTHROPIC_API_KEY, hosts: [api.anthropic.com]}
  - {env: ANTHROPIC_AUTH_TOKEN, hosts: [api.anthropic.com]}
  - {env: CLAUDE_CODE_OAUTH_TOKEN, hosts: [api.anthropic.com]}

llm:
  hosts: [api.anthropic.com]

tests:
  - {connect: "POST https://api.anthropic.com/v1/messages", expect: allow}
  - {connect: "POST https://platform.claude.com/v1/oauth/token", expect: allow}
  - {connect: api.openai.com, expect: deny}
  - {write: .claude/settings.json, expect: deny}
