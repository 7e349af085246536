# The common model providers, for agents that can use any. Each key that is set on the host gets a stand-in.
network:
  allowed: &hosts [api.anthropic.com, api.openai.com, generativelanguage.googleapis.com, openrouter.ai,
    api.deepseek.com, api.groq.com, api.mistral.ai, api.x.ai]

credentials:
  - {env: ANTHROPIC_API_KEY, hosts: [api.anthropic.com]}
  - {env: OPENAI_API_KEY, hosts: [api.openai.com]}
  - {env: GEMINI_API_KEY, hosts: [generativelanguage.googleapis.com]}
  - {env: GOOGLE_API_KEY, hosts: [generativelanguage.googleapis.com]}
  - {env: GOOGLE_GENERATIVE_AI_API_KEY, hosts: [generativelanguage.googleapis.com]}
  - {env: OPENROUTER_API_KEY, hosts: [openrouter.ai]}
  - {env: DEEPSEEK_API_KEY, hosts: [api.deepseek.com]}
  - {env: GROQ_API_KEY, hosts: [api.groq.com]}
  - {env: MISTRAL_API_KEY, hosts: [api.mistral.ai]}
  - {env: XAI_API_KEY, hosts: [api.x.ai]}

llm:
  hosts: *hosts

tests:
  - {connect: "POST https://openrouter.ai/api/v1/chat/completions", expect: allow}
  - {connect: storage.googleapis.com, expect: deny}
