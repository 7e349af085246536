# A Node service with a local database. Copy it to belay.yaml, then run `belay trust`.
extends: [node, git-safe]

filesystem:
  rules:
    - pattern: "migrations/"
      permissions: [read, create]
      reason: applied migrations never change
    - pattern: "/package.json"
      permissions: [read]
      ask: [write]
    - pattern: "/customer-exports/"
      permissions: []
      hidden: true
  guards:
    secrets: {except: [".env.test"]}
  soft_delete:
    exclude: ["/dist/", "*.log"]

network:
  allowed:
    - {domain: api.example.com, methods: [GET, HEAD]}
    - developer.mozilla.org
  host_ports: [5432]
  publish: [3000]

commands:
  rules:
    - {command: [npm, pnpm], args: [publish], decision: ask}

env:
  pass: ["NODE_*"]

tests:
  - {create: migrations/0042_orders.sql, expect: allow}
  - {write: migrations/0001_init.sql, expect: deny}
  - {write: package.json, expect: ask}
  - {read: customer-exports/march.csv, expect: deny}
  - {read: .env, expect: deny}
  - {read: .env.test, expect: allow}
  - {connect: "GET https://api.example.com/orders", expect: allow}
  - {connect: "PUT https://api.example.com/orders", expect: deny}
  - {run: npm publish, expect: ask}
