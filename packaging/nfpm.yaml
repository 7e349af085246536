# Read by packaging/dist, in a folder that packaging/stage has filled.
name: belay
version: ${VERSION}
arch: ${ARCH}
section: devel
maintainer: The belay project
description: |-
  Sandbox for coding agents, with file rules, an allowlist and undo
  belay lets a coding agent work unattended in a real repository. The agent
  cannot read secrets, reach unlisted hosts or touch the rest of the machine,
  and what it does to the workspace can be taken back.
suggests: [git]
contents:
  - {src: bin/belay, dst: /usr/bin/belay}
  - {src: share/man/man1/*, dst: /usr/share/man/man1/}
  - {src: share/bash-completion/completions/belay, dst: /usr/share/bash-completion/completions/belay}
  - {src: share/fish/vendor_completions.d/belay.fish, dst: /usr/share/fish/vendor_completions.d/belay.fish}
  - {src: share/zsh/site-functions/_belay, dst: /usr/share/zsh/vendor-completions/_belay, packager: deb}
  - {src: share/zsh/site-functions/_belay, dst: /usr/share/zsh/site-functions/_belay, packager: rpm}
  - {src: share/belay, dst: /usr/share/belay, type: tree}
  - {src: share/doc/belay, dst: /usr/share/doc/belay, type: tree}
overrides:
  deb:
    scripts: {postinstall: postinstall, preremove: preremove}
