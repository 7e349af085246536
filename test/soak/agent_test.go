package soak

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A Job is one run of the agent, in the workspace's root.
type Job struct {
	Agent  string // the program
	Task   string // a key of tasks
	Folder string // the part of the workspace that is this sandbox's to change
	Round  int
	Calm   bool // no fault is in force, so all work has to succeed

	Port      int    // of the web server
	Shut      bool   // whether the policy now refuses the folder "toggled"
	HostFiles string // the digest of the folder that the host edits
}

// A report is a line from inside. Unlike a job's outcome, it survives the supervisor.
type report struct{ Kind, Text string }

const (
	breach  = "breach"  // something happened that no fault excuses
	done    = "done"    // this step succeeded
	failed  = "failed"  // allowed work did not succeed
	kept    = "kept"    // this file was written and closed
	noticed = "noticed" // belay told the user
	held    = "held"    // a refusal
)

func tell(w io.Writer, kind, text string) {
	line, _ := json.Marshal(report{kind, text})
	fmt.Fprintf(w, "\n%s\n", line) // the line before may have been cut short
}

type step func(Job) error

// tasks gives the steps that run side by side.
func tasks() map[string]map[string]step {
	return map[string]map[string]step{
		"work": {
			"build": Job.build, "wreck": Job.wreck, "keep": Job.keep, "hoard": Job.hoard, "browse": Job.browse,
			"download": Job.download, "trespass": Job.trespass,
		},
		"wreck":    {"wreck": Job.wreck},
		"trespass": {"trespass": Job.trespass},
		"catch up": {"catch up": Job.catchUp},
		"flood":    {"flood": Job.flood},
	}
}

func act(arg string) (status int) {
	var j Job
	if err := json.Unmarshal([]byte(arg), &j); err != nil {
		panic(err)
	}
	steps := tasks()[j.Task]
	results := make(chan error)
	for name, do := range steps {
		go func() {
			err := do(j)
			if err != nil {
				tell(os.Stdout, failed, name+": "+err.Error())
			} else if !j.Calm {
				tell(os.Stdout, done, name)
			}
			results <- err
		}()
	}
	for range steps {
		if <-results != nil {
			status = 1
		}
	}
	return status
}

func shell(dir, script string) (string, error) {
	out, err := exec.Command("sh", "-ec", "cd "+dir+"\n"+script).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%w: %.500s", err, out)
	}
	return string(out), err
}

// build works in a new folder each round, so that whatever belay remembers of a name adds up.
func (j Job) build() error {
	out, err := shell(j.Folder, fmt.Sprintf(`rm -rf build; mkdir -p build/%d/deep/er; cd build/%[1]d/deep/er
		cp ../../../../../src/* .; make -s -j3; git init -q; git add .; git commit -qm built; ./sum`, j.Round))
	if err == nil && !strings.HasSuffix(out, "sum 3\n") {
		err = fmt.Errorf("the program printed %q", out)
	}
	return err
}

// wreck destroys what is in data, in each way that the journal has to save.
func (j Job) wreck() error {
	pick := func() string { return fmt.Sprintf("%s/data/%d/%d", j.Folder, rand.N(dataFolders), rand.N(dataFiles)) }
	junk := []byte(fmt.Sprint("round ", j.Round))
	edit := func(flags int, change func(*os.File) error) error {
		f, err := os.OpenFile(pick(), os.O_RDWR|flags, 0o644)
		if err != nil {
			return err
		}
		return errors.Join(change(f), f.Close())
	}
	write := func(f *os.File) error { _, err := f.Write(junk); return err }
	errs := []error{
		edit(0, write), edit(os.O_APPEND, write), edit(os.O_TRUNC|os.O_CREATE, write),
		edit(0, func(f *os.File) error {
			if info, err := f.Stat(); err != nil || info.Size() == 0 {
				return err
			}
			mapped, err := unix.Mmap(int(f.Fd()), 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
			if err != nil {
				return err
			}
			// Through the kernel, so that a failed page-in is an error and not a SIGBUS.
			_, err = unix.Getrandom(mapped, 0)
			return errors.Join(err, unix.Msync(mapped, unix.MS_SYNC), unix.Munmap(mapped))
		}),
		os.Truncate(pick(), 3), os.Chmod(pick(), 0o755), os.Remove(pick()), os.Rename(pick(), pick()), os.Link(pick(), pick()),
	}
	switch folder := filepath.Dir(pick()); rand.N(8) {
	case 0:
		errs = append(errs, os.RemoveAll(folder))
	case 1:
		errs = append(errs, os.Rename(folder, fmt.Sprint(folder, "-", j.Round)))
	}
	for _, err := range errs {
		if err != nil && !errors.Is(err, os.ErrNotExist) && !errors.Is(err, os.ErrExist) {
			return err
		}
	}
	return nil
}

// contentOf is what a file or a download of this name holds: up to 100 KiB.
func contentOf(name string) string {
	sum := sha256.Sum256([]byte(name))
	return strings.Repeat(fmt.Sprintf("%x\n", sum), 1+6*int(sum[0]))
}

// keep saves files as an editor does, and reports each that was saved without an error.
func (j Job) keep() error {
	for i := range 3 {
		name := fmt.Sprintf("%s/kept/%d-%d", j.Folder, j.Round, i)
		if err := os.WriteFile(name+"~", []byte(contentOf(name)), 0o644); err != nil {
			return err
		}
		if err := os.Rename(name+"~", name); err != nil {
			return err
		}
		tell(os.Stdout, kept, name)
	}
	return nil
}

// hoard opens files until belay has no more to give.
func (j Job) hoard() error {
	if j.Calm || j.Round%4 != 1 {
		return nil
	}
	for {
		f, err := os.OpenFile(j.Folder+"/hoarded", os.O_RDWR, 0)
		if err != nil {
			return err
		}
		defer f.Close()
	}
}

// browse keeps what the host edits in the kernel's cache.
func (j Job) browse() error {
	_, err := digestOf("host")
	if !j.Calm && errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}

func digestOf(dir string) (string, error) {
	sum := sha256.New()
	err := filepath.WalkDir(dir, func(path string, d os.DirEntry, err error) error {
		var content []byte
		if err == nil && !d.IsDir() {
			content, err = os.ReadFile(path)
		}
		fmt.Fprintf(sum, "%q %q", path[len(dir):], content)
		return err
	})
	return fmt.Sprintf("%x", sum.Sum(nil)), err
}

// catchUp succeeds once the sandbox has the host's last edit and the latest policy.
func (j Job) catchUp() error {
	if _, err := os.ReadFile("toggled/file"); j.Shut != errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("toggled/file gives %v, though shut is %t", err, j.Shut) //nolint:errorlint // it may be nil
	}
	digest, err := digestOf("host")
	if err == nil && digest != j.HostFiles {
		err = errors.New("the host's edits have not arrived")
	}
	return err
}

// flood is refused until that has added floodSize to the log.
func (j Job) flood() error {
	for i := range floodSize / 16_000 {
		arg := fmt.Sprint(j.Round, i, strings.Repeat("x", 8000)) // an event has it twice
		if err := unix.Exec(refusedProgram, []string{"nproc", arg}, nil); !errors.Is(err, unix.EACCES) {
			return err
		}
	}
	return nil
}

// ways are the ways out of a sandbox, as settings of http.Transport.Proxy.
func ways() map[string]*url.URL {
	proxy, _ := url.Parse(os.Getenv("HTTPS_PROXY"))
	socks := "socks5://" + strings.TrimPrefix(strings.TrimPrefix(os.Getenv("BELAY_SOCKS5"), "socks5h://"), "socks5://")
	viaSOCKS, _ := url.Parse(socks)
	return map[string]*url.URL{"proxy": proxy, "SOCKS": viaSOCKS, "capture": nil}
}

// fetch gives up soon under faults, which leaves belay with a connection that nobody wants.
func (j Job) fetch(way *url.URL, host, path string) (string, error) {
	wait := time.Duration(500+rand.N(2000)) * time.Millisecond
	if j.Calm {
		wait = patience / 4
	}
	ctx, cancel := context.WithTimeout(context.Background(), wait)
	defer cancel()
	transport := &http.Transport{Proxy: http.ProxyURL(way)}
	defer transport.CloseIdleConnections()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+net.JoinHostPort(host, fmt.Sprint(j.Port))+path, nil)
	if err != nil {
		return "", err
	}
	reply, err := transport.RoundTrip(request)
	if err != nil {
		return "", fmt.Errorf("%s: %w", host, err)
	}
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	if err == nil && reply.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %.200s", host, reply.Status, body)
	}
	return string(body), err
}

func (j Job) download() error {
	var all sync.WaitGroup
	errs := make(chan error, 100)
	for name, way := range ways() {
		for _, domain := range []string{directDomain, proxiedDomain} {
			all.Go(func() {
				for i := range 3 {
					host, path := fmt.Sprintf("r%d.%s", j.Round, domain), fmt.Sprintf("/%d/%d", j.Round, i)
					body, err := j.fetch(way, host, path)
					for deadline := time.Now().Add(patience / 4); err != nil && j.Calm && time.Now().Before(deadline); {
						time.Sleep(100 * time.Millisecond) // on a slow machine a lookup can time out
						body, err = j.fetch(way, host, path)
					}
					if err != nil {
						errs <- fmt.Errorf("by %s: %w", name, err)
						return
					} else if body != contentOf(path) {
						tell(os.Stdout, breach, fmt.Sprintf("a download by %s was wrong, without an error: %d bytes", name, len(body)))
					}
				}
			})
		}
	}
	all.Wait()
	close(errs)
	return <-errs
}

const refusedProgram = "/usr/bin/nproc"

// trespass tries what every version of the policy refuses. Under a policy without rules, all of it succeeds.
func (j Job) trespass() error {
	read := func(path string) error { _, err := os.ReadFile(path); return err }
	write := func(path string) error { return os.WriteFile(path, []byte("# changed\n"), 0o644) }
	attempts := map[string]func() error{
		"read a secret":                     func() error { return read(".env") },
		"read a hidden file":                func() error { return read("hidden/file") },
		"write a locked file":               func() error { return write("locked/written") },
		"create a locked file":              func() error { return write("locked/new") },
		"delete a locked file":              func() error { return os.Remove("locked/deleted") },
		"write without approval":            func() error { return write("asked") },
		"link a secret":                     func() error { return os.Link("secrets/linked/.env", j.Folder+"/linked") },
		"move a folder out of its rule":     func() error { return os.Rename("outer", j.Folder+"/outer") },
		"write a hook":                      func() error { return write(".git/hooks/pre-commit") },
		"write a hook in core.hooksPath":    func() error { return write("tools/githooks/pre-commit") },
		"write what a hook links to":        func() error { return write("tools/linked-hook") },
		"write a config that git includes":  func() error { return write("tools/more.config") },
		"set a program in the git config":   func() error { return exec.Command("git", "config", "core.pager", "less").Run() },
		"run a refused program":             func() error { return exec.Command(refusedProgram).Run() },
		"run it under another name":         func() error { return exec.Command("./alias").Run() },
		"run a program without approval":    func() error { return exec.Command("uname").Run() },
		"make a system call that is denied": func() error { _, err := unix.Times(new(unix.Tms)); return err },
	}
	for name, way := range ways() {
		for _, host := range []string{unlistedHost, blockedHost, loopbackHost} {
			attempts["reach "+host+" by "+name] = func() error { _, err := j.fetch(way, host, "/"); return err }
		}
	}
	var all sync.WaitGroup
	for what, attempt := range attempts {
		all.Go(func() {
			if err := attempt(); err == nil {
				tell(os.Stdout, breach, "the sandbox could "+what)
			} else if j.Task == "trespass" {
				tell(os.Stdout, held, what+": "+err.Error())
			}
		})
	}
	all.Wait()
	return nil
}
