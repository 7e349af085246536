network:
  allowed:
    - repo.maven.apache.org
    - repo1.maven.org
    - services.gradle.org
    - plugins-artifacts.gradle.org
    - maven.google.com
    - dl.google.com
    - {domain: plugins.gradle.org, methods: [GET, HEAD], reason: the java preset allows downloads only}

tests:
  - {connect: repo.maven.apache.org, expect: allow}
  - {connect: "GET https://plugins.gradle.org/m2/", expect: allow}
  - {connect: "POST https://plugins.gradle.org/api/v1/publish/versions/new", expect: deny}
  - {connect: central.sonatype.com, expect: deny}
