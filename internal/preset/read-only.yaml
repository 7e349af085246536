# Nothing in the workspace can be changed, whatever any rule says. /tmp and the private home stay writable.
filesystem:
  read_only: true

tests:
  - {write: README.md, expect: deny}
  - {create: new.txt, expect: deny}
  - {delete: README.md, expect: deny}
