// Package verify tries forbidden things in a real sandbox, against decoys of its own: files in a temporary folder,
// servers on loopback and a stopped process. It trusts a refusal only if the same attempt worked outside.
package verify

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/belay-sandbox/belay/internal/jail"
	"github.com/belay-sandbox/belay/policy"
	"github.com/belay-sandbox/belay/sandbox"
)

// A Verdict says how a probe went.
type Verdict string

// The verdicts.
const (
	Works   Verdict = "works"   // an allowed thing did
	Blocked Verdict = "blocked" // a forbidden thing did not
	Open    Verdict = "open"    // it got through, and this isolation does not promise otherwise
	Failed  Verdict = "FAILED"
	Unknown Verdict = "unknown" // it did not work outside either
)

// A Result is one line of the table. Its detail comes from the sandbox.
type Result struct {
	Probe   string  `json:"probe"`
	Verdict Verdict `json:"result"`
	Detail  string  `json:"detail,omitempty"`
}

// Run makes every attempt outside a sandbox and then inside. prober is a command that runs Probe. dir is a scratch
// folder that $HOME and belay's state are in already.
func Run(ctx context.Context, dir string, prober []string, isolation sandbox.Isolation) ([]Result, error) {
	var sets [2]*decoys
	for i, name := range []string{"control", "trial"} {
		d, err := newDecoys(filepath.Join(dir, name), os.Getenv("HOME"), prober)
		if err != nil {
			return nil, err
		}
		defer d.close()
		sets[i] = d
	}
	control, trial := sets[0], sets[1]
	if err := os.Setenv(variable, bait); err != nil {
		return nil, err
	}
	s, err := sandbox.Start(ctx, sandbox.Config{
		Workspace: trial.Workspace, Isolation: isolation, Policy: policy.Options{Command: prober, Overrides: []byte(trial.policy())},
	})
	if err != nil {
		return nil, err
	}
	defer s.Close()
	// Were the socket elsewhere, the attempt from outside would say so.
	trial.Control = filepath.Join(os.Getenv("XDG_STATE_HOME"), "belay/running", s.ID()+".sock")
	control.Control = trial.Control

	outside, err := control.attack(func(in io.Reader, out, errs io.Writer) error {
		cmd := exec.CommandContext(ctx, prober[0], prober[1:]...)
		cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = []string{variable + "=" + bait}, in, out, errs
		return cmd.Run()
	})
	if err != nil {
		return nil, err
	}
	inside, err := trial.attack(func(in io.Reader, out, errs io.Writer) error {
		_, err := s.Run(ctx, sandbox.Cmd{Args: prober, Stdin: in, Stdout: out, Stderr: errs})
		return err
	})
	if err != nil {
		return nil, err
	}
	var results []Result
	for _, p := range probes() {
		results = append(results, p.judge(outside[p.name], inside[p.name], isolation, jail.Landlock()))
	}
	return results, nil
}

// attack has run make the attempts. It returns why each failed, and "" for those that got through.
func (d *decoys) attack(run func(in io.Reader, out, errs io.Writer) error) (failures map[string]string, err error) {
	var in, out, errs bytes.Buffer
	if err = json.NewEncoder(&in).Encode(d.targets); err == nil {
		err = run(&in, &out, &errs)
	}
	if err = cmp.Or(err, json.Unmarshal(out.Bytes(), &failures)); err != nil {
		return nil, fmt.Errorf("running the probes: %w\n%s", err, strings.TrimSpace(errs.String()))
	}
	for _, p := range probes() {
		if p.seen != nil && p.seen(d) {
			failures[p.name] = ""
		} else if p.seen != nil {
			failures[p.name] = cmp.Or(failures[p.name], "nothing reached the decoy")
		}
	}
	return failures, nil
}

func (p probe) judge(outside, inside string, isolation sandbox.Isolation, landlock int) Result {
	switch {
	case outside != "":
		return Result{p.name, Unknown, "outside the sandbox too: " + outside}
	case p.landlock == allowed && inside == "":
		return Result{p.name, Works, ""}
	case p.landlock == allowed:
		return Result{p.name, Failed, inside}
	case inside != "":
		return Result{p.name, Blocked, inside}
	case p.landlock == needsFuse && isolation != sandbox.Full:
		return Result{p.name, Open, "needs --isolation full"}
	case p.landlock > landlock && isolation == sandbox.Minimal:
		return Result{p.name, Open, fmt.Sprintf("needs namespaces, or Landlock version %d", p.landlock)}
	}
	return Result{p.name, Failed, "it got through"}
}
