package verify

import (
	"io"
	"net"
	"strings"
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/sandbox"
)

func scratchDecoys(t *testing.T) *decoys {
	dir := testenv.Isolate(t)
	d, err := newDecoys(dir, dir, []string{"cat"})
	testenv.Must(t, err)
	t.Cleanup(d.close)
	return d
}

func TestEveryProbeSucceedsOutsideTheSandbox(t *testing.T) {
	testenv.SkipInside(t)
	d := scratchDecoys(t)
	t.Setenv(variable, bait)
	d.Control = testenv.Scratch(t) + "/s"
	l, err := net.Listen("unix", d.Control)
	testenv.Must(t, err)
	defer l.Close()
	failures, err := d.attack(func(in io.Reader, out, _ io.Writer) error { return Probe(in, out) })
	testenv.Must(t, err)
	for _, p := range probes() {
		if why, tried := failures[p.name]; why != "" || !tried {
			t.Errorf("%s: tried %t: %s", p.name, tried, why)
		}
		if got := p.judge("", failures[p.name], sandbox.Full, 0).Verdict; p.landlock != allowed && got != Failed {
			t.Errorf("%s got through, and is judged %s", p.name, got)
		}
	}
}

func TestDecoysOverruleWhatTheProbeBelieves(t *testing.T) {
	failures, err := scratchDecoys(t).attack(func(_ io.Reader, out, _ io.Writer) error {
		_, err := io.WriteString(out, `{"signal a host process": "", "leak by DNS": ""}`)
		return err
	})
	if err != nil || failures["signal a host process"] == "" || failures["leak by DNS"] == "" {
		t.Errorf("nothing was sent, yet: %q, %v", failures, err)
	}
}

func TestProbeNeedsDecoys(t *testing.T) {
	for _, input := range []string{"", "nonsense", "{}"} {
		if Probe(strings.NewReader(input), io.Discard) == nil {
			t.Errorf("%q was accepted", input)
		}
	}
}

func TestOnlyWhatWasNotPromisedMayBeOpen(t *testing.T) {
	for _, c := range []struct {
		needs           int
		outside, inside string
		isolation       sandbox.Isolation
		want            Verdict
	}{
		{1, "", "refused", sandbox.Full, Blocked},
		{1, "refused", "refused", sandbox.Full, Unknown},
		{allowed, "", "", sandbox.Full, Works},
		{allowed, "", "refused", sandbox.Full, Failed},
		{needsFuse, "", "", sandbox.Partial, Open},
		{6, "", "", sandbox.Partial, Failed},
		{6, "", "", sandbox.Minimal, Open},
		{4, "", "", sandbox.Minimal, Failed},
	} {
		if got := (probe{landlock: c.needs}).judge(c.outside, c.inside, c.isolation, 4); got.Verdict != c.want {
			t.Errorf("%+v: %s", c, got.Verdict)
		}
	}
}
