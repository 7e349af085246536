network:
  allowed:
    - {domain: pypi.org, methods: [GET, HEAD], reason: the python preset allows downloads only}
    - files.pythonhosted.org
    - releases.astral.sh   # uv's interpreters

env:
  set: {UV_LINK_MODE: copy}   # its cache is on another mount

tests:
  - {connect: "GET https://pypi.org/simple/requests/", expect: allow}
  - {connect: files.pythonhosted.org, expect: allow}
  - {connect: "POST https://pypi.org/legacy/", expect: deny}
  - {connect: upload.pypi.org, expect: deny}
