# An unattended job on a Go repository: bounded, and unable to push or to edit its own pipeline.
#   belay run --policy examples/ci.yaml --no-ask --fail-on-deny -- claude -p "make the tests pass"
extends: [go, claude-code, strict]

filesystem:
  rules:
    - {pattern: "/.github/", permissions: [read], reason: a job does not change its own pipeline}

network:
  rate: 600/m

env:
  pass: [CI]

llm:
  max_tokens: 2000000

limits: {timeout: 30m, output: 10MiB}

tests:
  - {write: .github/workflows/test.yml, expect: deny}
  - {write: main.go, expect: allow}
  - {connect: "github.com:443", expect: deny}
  - {run: git push origin main, expect: deny}
