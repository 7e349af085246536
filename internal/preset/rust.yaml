network:
  allowed:
    - index.crates.io
    - static.crates.io
    - {domain: crates.io, methods: [GET, HEAD], reason: the rust preset allows downloads only}

tests:
  - {connect: index.crates.io, expect: allow}
  - {connect: "GET https://crates.io/api/v1/crates/serde", expect: allow}
  - {connect: "PUT https://crates.io/api/v1/crates/new", expect: deny}
