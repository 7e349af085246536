# The exec gate, its explanations and steps, and the shell gate.
cat >../policy.yaml <<'END'
commands:
  rules:
    - {command: uname, decision: deny, reason: a test says so}
END
belay run --policy ../policy.yaml -- bash -c '/bin/sh -c "echo >first"; env uname; cp first second; /bin/sh -c "exit 7"; true' >../out 2>&1
has ../out 'a test says so'
exits 1 grep Linux ../out
belay log --json >../log
has ../log '"decision":"deny"'
step() { grep -F "\"target\":\"$1\"" ../log | grep -om1 '"step":[1-9][0-9]*'; }
first=$(step first) second=$(step second)
[ "$first" != "$second" ]
belay undo last
test -e first -a ! -e second

echo '  gate: shell' >>../policy.yaml
belay run --policy ../policy.yaml -- bash -c 'bash -c uname; true' >../out 2>&1 || true
has ../out 'a test says so'
exits 1 grep Linux ../out

# The system call filter, and a detached sandbox.
exits 1 belay run -q -- unshare --user true
belay run --detach --name one
exits 3 belay exec one -- sh -c 'exit 3'
belay stop one
