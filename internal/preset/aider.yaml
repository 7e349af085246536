extends: [providers]

filesystem:
  home_copy: [.aider.conf.yml, .aider.model.settings.yml, .aider.model.metadata.json]
  home_logins: [.aider/oauth-keys.env]

network:
  allowed:
    - {domain: raw.githubusercontent.com, methods: [GET], paths: ["/BerriAI/litellm/**"]}   # the models' prices
  login_ports: [8484]

commands:
  agents: [aider]

env:
  pass: [AIDER_MODEL]
  set: {AIDER_CHECK_UPDATE: "false", AIDER_ANALYTICS: "false"}

tests:
  - {connect: api.deepseek.com, expect: allow}
  - {connect: "GET https://raw.githubusercontent.com/BerriAI/litellm/main/model_prices_and_context_window.json", expect: allow}
  - {connect: us.i.posthog.com, expect: deny}
  - {write: .aider.conf.yml, expect: deny}
