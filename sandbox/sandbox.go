// Package sandbox runs commands in a belay sandbox. It is the Go API, and all that the belay command runs on.
//
// A program that uses it must call [Init] first thing in main. [Start] then makes a sandbox from a policy,
// [Sandbox.Run] runs commands in it, and [Sandbox.Close] ends it. The sandbox dies with the program.
//
// This is the only package that wires the others together, each in the file named for it. It trusts its caller
// and the host's environment, and nothing that a command says or leaves behind.
package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/belay-sandbox/belay/internal/audit"
	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/gate"
	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/jail"
	_ "github.com/belay-sandbox/belay/internal/jail/early" // becomes a sandbox's init before most packages are initialised
	"github.com/belay-sandbox/belay/internal/limits"
	"github.com/belay-sandbox/belay/internal/rootfs"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/stdio"
	"github.com/belay-sandbox/belay/internal/text"
	"github.com/belay-sandbox/belay/internal/trust"
	"github.com/belay-sandbox/belay/netproxy"
	"github.com/belay-sandbox/belay/policy"
	"github.com/belay-sandbox/belay/shim"
)

// Init must be called first in main, and in TestMain. A sandbox runs the calling program again as its own
// helpers, and in those Init does not return.
func Init() { shim.Main() }

// Event is one line of the audit log. Its fields are described in docs/log.md.
type Event = audit.Event

// Config describes a sandbox. The zero value is what `belay run` gives in the current folder.
type Config struct {
	// Workspace is the folder to work in. The default is the nearest one upward that holds belay.yaml or .git.
	Workspace string
	// Policy chooses the policy file and the layers above it. Its Workspace and Saved are filled in.
	Policy policy.Options
	// Name is what `belay exec`, `ps` and `stop` know the sandbox by, besides its ID.
	Name string
	// Isolation is Full unless less is asked for.
	Isolation Isolation

	// OnEvent receives every event, from many goroutines. The sandbox waits for it.
	OnEvent func(Event)
	// Approve answers the policy's questions, which `belay approve` can also do. ctx ends once one is settled.
	Approve func(ctx context.Context, e Event) bool
	// NoAsk answers every question with no, at once.
	NoAsk bool
	// Notice receives lines meant for the user, such as which presets were picked. They are safe to print.
	Notice func(line string)
	// Terminal, if set, is where the user is asked to trust a policy and is alerted to questions.
	Terminal *os.File
}

// A Sandbox is a running sandbox. Its methods are safe for concurrent use.
type Sandbox struct {
	config    Config
	id        string
	began     time.Time
	stateDir  string
	workspace *state.Workspace
	writable  hostexec.Writable // the host folders that commands can change
	mountAt   string            // the workspace's path inside
	home      string            // the private home, on the host
	env       []string

	gate     *gate.Gate
	log      *audit.Log
	control  *control.Server
	limits   *limits.Group
	hits     hits
	jail     *jail.Jail
	commands *shim.Commands
	proxy    *netproxy.Proxy
	files    files
	approvals

	live        livePolicy
	screen      atomic.Pointer[stdio.Streams] // of the agent
	life        life
	agentStatus atomic.Pointer[int] // of the last agent to end
	cleanups    []func() error
	closing     sync.Once
	closeErr    error
}

// Start makes a sandbox. If any protection that the policy asks for cannot be had, it fails and nothing has run.
// ctx bounds only the set-up.
func Start(ctx context.Context, config Config) (*Sandbox, error) {
	s := &Sandbox{config: config, id: state.NewSession(), began: time.Now()}
	s.life.ctx, s.life.end = context.WithCancelCause(context.Background())
	if err := s.start(ctx); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Sandbox) start(ctx context.Context) error {
	if err := errors.Join(s.config.Isolation.check(), control.CheckName(s.config.Name)); err != nil {
		return err
	}
	// Init takes a few milliseconds to come up, and the rest is prepared meanwhile.
	if err := s.startJail(nil); err != nil {
		return err
	}
	p, err := s.loadFirstPolicy()
	if err != nil {
		return err
	}
	s.live.follow(p, s.began)
	s.gate = gate.New(p, gate.Hooks{Record: s.record, Ask: s.ask, Explain: s.explain, Notice: s.notice})
	s.writable = rootfs.Writable(p.Filesystem, s.workspace.Root, s.stateDir)
	s.tellWhatIsLost(p)
	if err := s.limitJail(p); err != nil {
		return err
	}
	if err := s.openLog(p); err != nil {
		return err
	}
	s.openApprovals()
	spec, err := s.plan(ctx, p)
	if err != nil {
		return err
	}
	if err := s.build(spec); err != nil {
		return err
	}
	s.record(Event{Kind: audit.Session, Op: audit.OpStart, Target: text.Command(s.config.Policy.Command), Args: s.config.Policy.Command, Dir: s.workspace.Root})
	s.life.started = true
	s.life.watchers.Go(s.watchLife)
	s.life.watchers.Go(s.watchLimits)
	s.life.watchers.Go(s.watchPolicy)
	s.serveControl()
	return context.Cause(ctx)
}

func (s *Sandbox) startJail(cgroup *os.File) (err error) {
	s.jail, err = jail.Start(jail.Options{Shared: s.config.Isolation == Minimal, Cgroup: cgroup})
	return err
}

func (s *Sandbox) closeJail() {
	if s.jail != nil {
		s.jail.Close()
		s.jail = nil
	}
}

// limitJail opens the limits. Init is started anew if it has to be born in a cgroup, or would be in the way of
// this process's move to another.
func (s *Sandbox) limitJail(p *policy.Policy) error {
	if l := p.Limits; l.Memory+l.IORead+l.IOWrite > 0 || l.CPU > 0 || l.Pids > 0 {
		s.closeJail()
	}
	if err := s.openLimits(p); err != nil || s.jail != nil && s.limits.Cgroup() == nil {
		return err
	}
	s.closeJail()
	return s.startJail(s.limits.Cgroup())
}

func (s *Sandbox) loadFirstPolicy() (p *policy.Policy, err error) {
	if s.stateDir, err = state.Dir(); err != nil {
		return nil, err
	}
	root, err := findWorkspace(s.config.Workspace, s.stateDir)
	if err != nil {
		return nil, err
	}
	if s.workspace, err = state.Open(root); err != nil {
		return nil, err
	}
	s.config.Policy.Workspace, s.config.Policy.Saved = root, s.workspace.Saved()
	if p, err = policy.Load(s.config.Policy); err != nil {
		return nil, err
	}
	if tty := s.config.Terminal; tty != nil {
		err = trust.Confirm(s.workspace, p, tty, tty)
	} else {
		err = trust.Check(s.workspace, p)
	}
	if err == nil {
		s.announce(p)
	}
	return p, err
}

// plan works out everything that init is to build, and the environment that goes with it.
func (s *Sandbox) plan(ctx context.Context, p *policy.Policy) (jail.Spec, error) {
	var spec jail.Spec
	planNetwork, err := s.openNetwork(ctx)
	if err != nil {
		return spec, err
	}
	plan, err := s.planHost(p)
	if err != nil {
		return spec, err
	}
	if err := s.planCommands(&spec); err != nil {
		return spec, err
	}
	workspace, err := s.planWorkspace(p)
	if err != nil {
		return spec, err
	}
	if err := planNetwork(&spec, plan); err != nil {
		return spec, err
	}
	if err := plan.Grant(p.Filesystem, s.closed(p), s.kept(p)); err != nil {
		return spec, err
	}
	covers := rootfs.Hide(plan.Mounts, s.closed(p)...)
	if len(covers) > 0 && s.config.Isolation == Minimal {
		return spec, errNeedsNamespaces("hiding " + covers[0].Source)
	}
	spec.Mounts = slices.Concat(plan.Mounts, covers, workspace, spec.Mounts)
	s.planLimits(&spec)
	s.env = s.proxy.Environ(environment(p, plan.Env, s.id))
	s.furnishHome(p)
	return spec, nil
}

func (s *Sandbox) build(spec jail.Spec) error {
	meanwhile := make(chan error, 1)
	go func() { meanwhile <- cmp.Or(s.register(), s.startNetwork()) }()
	err := s.jail.Build(spec)
	if err = cmp.Or(err, <-meanwhile); err != nil {
		return err
	}
	s.files.ready(s)
	return s.commands.Attach(s.jail)
}

// ID returns the session's ID, as in `belay log --session`.
func (s *Sandbox) ID() string { return s.id }

// Workspace returns the host folder that the sandbox works in.
func (s *Sandbox) Workspace() string { return s.workspace.Root }

// Close kills whatever still runs, finishes the log and the journal, and releases everything.
func (s *Sandbox) Close() error {
	s.closing.Do(func() { s.closeErr = s.close() })
	return s.closeErr
}

// close copes with a sandbox that was only partly started.
func (s *Sandbox) close() error {
	s.life.end(ErrClosed)
	s.life.watchers.Wait()
	s.closeApprovals() // a process that waits for an answer in the workspace cannot be killed
	if s.jail != nil {
		s.jail.Halt()
	}
	s.life.wait()
	if s.commands != nil {
		s.commands.Close()
	}
	if s.jail != nil {
		s.jail.Kill() // the kernel takes the namespaces apart while the rest is closed
	}
	if s.proxy != nil {
		s.proxy.Close()
	}
	errs := []error{s.files.close()}
	if s.life.started {
		s.recordEnd()
	}
	if s.jail != nil {
		s.jail.Close()
	}
	for _, cleanup := range slices.Backward(s.cleanups) {
		errs = append(errs, cleanup())
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("closing the sandbox: %w", err)
	}
	return nil
}

// later has Close call cleanup, once nothing runs inside and before whatever was opened earlier is closed.
func (s *Sandbox) later(cleanup func() error) { s.cleanups = append(s.cleanups, cleanup) }
