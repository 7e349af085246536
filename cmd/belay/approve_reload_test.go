package main

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// edit saves belay.yaml, and waits for the session to say what came of it.
func (s *attended) edit(policy, says string) {
	s.t.Helper()
	before := len(s.said())
	testenv.Write(s.t, s.dir, map[string]string{"saving": policy})
	testenv.Must(s.t, os.Rename(filepath.Join(s.dir, "saving"), filepath.Join(s.dir, "belay.yaml")))
	s.saysSince(before, says)
}

const (
	reloaded = "the policy was reloaded"
	keptLast = "the last good policy stays"
	denyNote = "filesystem: {rules: [{pattern: note, permissions: []}]}\n"
)

func TestAnEditChangesFileAndCommandRules(t *testing.T) {
	s := attend(t, attendedWorkspace(t, "", map[string]string{"note": "text", "d/secret": "x"}))
	s.start("cat note; ls -R; stat d/secret; uname").gives("0 text") // the kernel caches all this
	fmt.Fprintln(s.stdin, "exec 8< note 9>> note")
	s.start("echo opened").gives("0")
	s.edit("filesystem: {rules: [{pattern: note, permissions: []}, {pattern: secret, permissions: [], hidden: true}]}\n"+
		"commands: {rules: [{command: uname, decision: deny}]}", reloaded)
	s.start("cat note").gives("1 .*Permission denied")
	s.start("cat <&8").gives("1 .*Permission denied")
	s.start("echo more >&9").gives("1 ")
	s.start("ls d; stat d/secret").gives("1 stat: .*No such file")
	s.start("uname").gives("126 ")
	s.edit("", reloaded)
	s.start("cat note; ls d; uname").gives("0 textsecret Linux$")
}

func TestAnEditCutsOpenConnectionsAndSettlesQuestions(t *testing.T) {
	port, network := attendedServer(t)
	allowed := fmt.Sprintf("%s  - a.test:%d\n  mode: ask\n", network, port)
	s := attend(t, attendedWorkspace(t, allowed, nil))
	stream := s.start(fmt.Sprintf("curl -NsS a.test:%d/stream > /tmp/got", port))
	s.start("until test -s /tmp/got; do sleep 0.02; done").gives("0")
	waiting := s.start(fmt.Sprint("curl -fsS b.test:", port))
	s.asks(fmt.Sprint("connect b.test:", port), 1)
	s.edit(allowed+"  blocked: ['*.test']", reloaded)
	stream.gives("(18|56) ")
	waiting.gives("[1-9]")
}

func TestABadEditKeepsTheLastGoodPolicy(t *testing.T) {
	port, network := attendedServer(t)
	s := attend(t, attendedWorkspace(t, denyNote+network, map[string]string{"note": "text"}))
	fetch := fmt.Sprint("curl -fsS a.test:", port)
	unchanged := func() {
		t.Helper()
		s.start("cat note").gives("1 ")
		s.start(fetch).gives("22 ")
	}
	s.edit("filesystem: {rulez: []}", "belay.yaml:1:14")
	s.says(keptLast, 1)
	unchanged()

	testenv.Must(t, os.Remove(filepath.Join(s.dir, "belay.yaml")))
	s.says("belay.yaml is gone", 1)
	unchanged()

	s.edit(fmt.Sprintf("%s  - a.test:%d", network, port), "belay trust")
	unchanged()
	before := len(s.said())
	mustRun(t, s.dir, "belay", "trust", "--yes")
	s.saysSince(before, reloaded)
	s.start("cat note && " + fetch).gives("0 texthello")
	s.user(0, keptLast, "log")
}

func TestAKeyThatNeedsARestartSaysSoAndTheRestApplies(t *testing.T) {
	s := attend(t, attendedWorkspace(t, "", map[string]string{"note": "text"}))
	s.edit(denyNote+"limits: {timeout: 1h}", "limits.timeout")
	s.says("restart", 1)
	s.start("cat note").gives("1 ")
}

func TestEveryFileOfThePolicyIsFollowed(t *testing.T) {
	dir := attendedWorkspace(t, "", map[string]string{"note": "text", "team.yaml": ""})
	testenv.Must(t, os.Remove(filepath.Join(dir, "belay.yaml")))
	s := attend(t, dir)
	s.edit("extends: [./team.yaml]", reloaded)
	for i, file := range []string{filepath.Join(dir, "team.yaml"), filepath.Join(os.Getenv("HOME"), ".config/belay/policy.yaml")} {
		s.start("cat note").gives("0 text")
		testenv.Write(t, filepath.Dir(file), map[string]string{"new": denyNote})
		testenv.Must(t, os.Rename(filepath.Join(filepath.Dir(file), "new"), file)) // as editors save
		s.says(reloaded, 2+2*i)
		s.start("cat note").gives("1 ")
		testenv.Must(t, os.WriteFile(file, nil, 0o600))
		s.says(reloaded, 3+2*i)
	}
}

func TestASandboxThatCanWriteItsPolicyCannotLoosenIt(t *testing.T) {
	s := attend(t, attendedWorkspace(t, "commands: {rules: [{command: uname, decision: deny}]}", nil), "--isolation", "minimal")
	s.start(": > belay.yaml").gives("0")
	s.says("belay.yaml needs a restart", 1)
	s.start("uname").gives("126 ")
	s.user(1, "keeps its last good policy", "allow", "a.test")
	s.start("uname").gives("126 ")
}
