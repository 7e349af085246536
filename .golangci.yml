version: "2"
linters:
  default: standard
  enable: [errorlint, misspell, nolintlint, unconvert, unparam]
  settings:
    errcheck:
      exclude-functions:
        - golang.org/x/sys/unix.Close
        - syscall.Close
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    paths: [node_modules]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
