# For code that you do not trust: nothing is pushed, published or kept in the home, and reads are logged.
filesystem:
  guards: {secrets: true, host_executed: true}
  soft_delete: {enabled: true}
  home: session

network:
  mode: allowlist

commands:
  gate: exec
  rules:
    - {command: git, subcommand: [push, send-pack, http-push], decision: deny, reason: &stay the strict preset publishes nothing}
    - {command: git, subcommand: [lfs, subtree], args: [push], decision: deny, reason: *stay}
    - {command: [git-push, git-send-pack, git-http-push], decision: deny, reason: *stay}
    - {command: [npm, pnpm, yarn, bun, cargo, poetry, uv], args: [publish], decision: deny, reason: *stay}
    - {command: [gem, docker, podman], args: [push], decision: deny, reason: *stay}
    - {command: twine, args: [upload], decision: deny, reason: *stay}

llm:
  dlp: {mode: tokenize}

syscalls:
  nested_sandboxes: false

audit:
  reads: true

tests:
  - {read: .env, expect: deny}
  - {write: .git/hooks/pre-commit, expect: deny}
  - {connect: "unlisted.example:443", expect: deny}
  - {run: git push, expect: deny}
  - {run: git -C stash push, expect: deny}
  - {run: git --git-dir stash --no-pager push, expect: deny}
  - {run: git push stash push, expect: deny}
  - {run: git lfs push origin main, expect: deny}
  - {run: git stash push -m wip, expect: allow}
  - {run: git -C sub stash push, expect: allow}
  - {run: git log --grep push, expect: allow}
  - {run: npm publish, expect: deny}
  - {run: git commit -m wip, expect: allow}
