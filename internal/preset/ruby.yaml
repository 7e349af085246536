network:
  allowed:
    - {domain: rubygems.org, methods: &read [GET, HEAD], reason: &why the ruby preset allows downloads only}
    - {domain: index.rubygems.org, methods: *read, reason: *why}

tests:
  - {connect: "GET https://rubygems.org/gems/rake-13.2.1.gem", expect: allow}
  - {connect: "GET https://index.rubygems.org/versions", expect: allow}
  - {connect: "POST https://rubygems.org/api/v1/gems", expect: deny}
