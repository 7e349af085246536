filesystem:
  home_copy: [.codex/AGENTS.md, .codex/AGENTS.override.md, .codex/config.toml, .codex/prompts, .codex/rules, .codex/skills, .agents/skills]
  home_logins: [.codex/auth.json]

network:
  allowed: [api.openai.com, chatgpt.com, auth.openai.com]
  login_ports: [1455]

commands:
  agents: [codex, codex.js]

env:
  pass: [OPENAI_BASE_URL]

credentials:
  - {env: OPENAI_API_KEY, hosts: [api.openai.com]}
  - {env: CODEX_API_KEY, hosts: [api.openai.com]}
  - {env: CODEX_ACCESS_TOKEN, hosts: [api.openai.com, chatgpt.com, auth.openai.com]}

llm:
  hosts: [api.openai.com, chatgpt.com]

syscalls:
  nested_sandboxes: true   # it runs each command in bubblewrap

tests:
  - {connect: "POST https://api.openai.com/v1/responses", expect: allow}
  - {connect: "POST https://auth.openai.com/oauth/token", expect: allow}
  - {connect: ab.chatgpt.com, expect: deny}
  - {write: .codex/config.toml, expect: deny}
