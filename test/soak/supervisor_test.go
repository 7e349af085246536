package soak

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/rpc"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/policy"
	"github.com/belay-sandbox/belay/sandbox"
)

// A Supervisor is a program that embeds belay. The test drives it by RPC, one call at a time.
type Supervisor struct {
	sandbox *sandbox.Sandbox
	reports *os.File
}

type pipes struct {
	io.Reader
	io.WriteCloser
}

func supervise() {
	server := rpc.NewServer()
	if err := server.Register(&Supervisor{reports: os.Stderr}); err != nil {
		panic(err)
	}
	time.Sleep(time.Millisecond) // a timer makes Go open its poller, which it never closes
	server.ServeConn(pipes{os.Stdin, os.Stdout})
}

// Place says where a sandbox works.
type Place struct{ Workspace, Policy string }

func (s *Supervisor) Start(p Place, id *string) (err error) {
	s.sandbox, err = sandbox.Start(context.Background(), sandbox.Config{
		Workspace: p.Workspace, Policy: policy.Options{File: p.Policy},
		Approve: func(context.Context, sandbox.Event) bool {
			time.Sleep(20 * time.Millisecond) // so that faults also meet an open question
			return false
		},
		Notice: func(line string) { tell(s.reports, noticed, line) },
	})
	if err == nil {
		*id = s.sandbox.ID()
	}
	return err
}

// An Outcome is how a job ended.
type Outcome struct {
	Status int
	Err    string
	Ended  bool // the sandbox has
}

func (s *Supervisor) Run(j Job, o *Outcome) error {
	arg, err := json.Marshal(j)
	if err != nil {
		return err
	}
	var stderr strings.Builder
	o.Status, err = s.sandbox.Run(context.Background(), sandbox.Cmd{
		Args: []string{j.Agent, string(arg)}, Stdout: s.reports, Stderr: &stderr, Agent: j.Round%2 == 0,
	})
	o.Ended, o.Err = s.sandbox.Err() != nil, fmt.Sprintf("error %v, stderr %.2000q", err, &stderr)
	return nil
}

func (s *Supervisor) Undo(path string, _ *bool) error {
	return s.sandbox.Undo(sandbox.Selection{Paths: []string{path}}, true)
}

func (s *Supervisor) Close(_ bool, _ *bool) error {
	defer func() { s.sandbox = nil }()
	return s.sandbox.Close()
}

// Usage is what a supervisor holds.
type Usage struct {
	Descriptors, Goroutines int
	Heap, Resident          int64 // the latter includes init's
	Detail                  string
}

func (s *Supervisor) Usage(_ bool, u *Usage) error {
	runtime.GC() // a sync.Pool lasts for two
	debug.FreeOSMemory()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	u.Goroutines, u.Heap = runtime.NumGoroutine(), int64(memory.HeapAlloc)
	var detail strings.Builder
	for _, pid := range append(children(os.Getpid()), os.Getpid()) {
		u.Resident += int64(statusField(pid, "RssAnon")) << 10
		for _, target := range descriptors(pid) {
			// The folders that the workspace keeps open are a cache, with a bound of its own.
			if info, err := os.Stat(target); err != nil || !info.IsDir() || s.sandbox == nil {
				u.Descriptors++
				fmt.Fprintln(&detail, pid, target)
			}
		}
	}
	err := pprof.Lookup("goroutine").WriteTo(&detail, 1)
	u.Detail = detail.String()
	return err
}
