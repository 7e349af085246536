filesystem:
  home_copy: [.gemini/GEMINI.md, .gemini/settings.json, .gemini/commands, .gemini/skills, .gemini/agents, .gemini/policies, .agents/skills]
  home_logins: [.gemini/oauth_creds.json, .gemini/gemini-credentials.json]

network:
  allowed:
    - generativelanguage.googleapis.com
    - cloudcode-pa.googleapis.com
    - aiplatform.googleapis.com
    - oauth2.googleapis.com
    - {domain: www.googleapis.com, methods: [GET], paths: ["/oauth2/**"]}   # the rest includes Drive

commands:
  agents: [gemini, gemini.js]

env:
  pass: [GEMINI_MODEL, GOOGLE_GEMINI_BASE_URL, GOOGLE_CLOUD_PROJECT, GOOGLE_CLOUD_LOCATION, "GOOGLE_GENAI_USE_*"]
  set: {GEMINI_FORCE_FILE_STORAGE: "true"}   # there is no keyring

credentials:
  - {env: GEMINI_API_KEY, hosts: [generativelanguage.googleapis.com]}
  - {env: GOOGLE_API_KEY, hosts: [generativelanguage.googleapis.com, aiplatform.googleapis.com]}

llm:
  hosts: [generativelanguage.googleapis.com, cloudcode-pa.googleapis.com, aiplatform.googleapis.com]

tests:
  - {connect: generativelanguage.googleapis.com, expect: allow}
  - {connect: "POST https://oauth2.googleapis.com/token", expect: allow}
  - {connect: "GET https://www.googleapis.com/oauth2/v2/userinfo", expect: allow}
  - {connect: "POST https://www.googleapis.com/upload/drive/v3/files", expect: deny}
  - {write: .gemini/settings.json, expect: deny}
