// Package testenv is what belay's tests share: finding tools, and keeping away from the real home.
package testenv

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"
)

// Must stops the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Lacks skips a test for want of something, or fails it in CI, which is meant to have everything.
func Lacks(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf("needs %s", what)
	}
	t.Skipf("needs %s", what)
}

// Need returns the path of a tool on PATH, or calls Lacks.
func Need(t testing.TB, tool string) string {
	t.Helper()
	path, err := exec.LookPath(tool)
	if err != nil {
		Lacks(t, tool+" on PATH")
	}
	return path
}

// Long skips a slow test, except under `make test-all`.
func Long(t testing.TB) {
	t.Helper()
	if os.Getenv("BELAY_TEST_LONG") == "" {
		t.Skip("slow: run by make test-all")
	}
}

const whyNotInside = "inside belay, whose sandbox allows no namespaces, mounts or debugging: run it outside"

func inside() bool { return os.Getenv("BELAY_SESSION") != "" && os.Getenv("CI") != "true" }

// SkipInside skips a test that cannot run under `belay run`. As with Lacks, CI skips nothing.
func SkipInside(t testing.TB) {
	t.Helper()
	if inside() {
		t.Skip(whyNotInside)
	}
}

// SkipAllInside is SkipInside for a whole package, from its TestMain.
func SkipAllInside() {
	if inside() {
		fmt.Println("--- SKIP: every test:", whyNotInside)
		os.Exit(0)
	}
}

// Repo returns the root of belay's own checkout.
func Repo(t testing.TB) string {
	t.Helper()
	if repo := os.Getenv("BELAY_TEST_REPO"); repo != "" {
		return repo
	}
	dir, err := os.Getwd()
	Must(t, err)
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "internal/testenv")); err == nil {
			return dir
		}
	}
	t.Fatal("not inside belay's checkout")
	return ""
}

// NPM returns the node_modules folder of test/npm/SET, or calls Lacks.
func NPM(t testing.TB, set string) string {
	t.Helper()
	Need(t, "node")
	dir := filepath.Join(Repo(t), "test/npm", set, "node_modules")
	if _, err := os.Stat(dir); err != nil {
		Lacks(t, "`npm install` in test/npm/"+set)
	}
	return dir
}

// Isolate points HOME and the XDG folders at scratch, drops proxy settings, and returns an empty folder
// beside them to use as a workspace.
func Isolate(t testing.TB) string {
	t.Helper()
	dir := Scratch(t)
	for _, name := range []string{
		"XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR",
		"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy",
		"DISPLAY", "WAYLAND_DISPLAY", "DBUS_SESSION_BUS_ADDRESS",
	} {
		t.Setenv(name, "") // registers the clean-up
		Must(t, os.Unsetenv(name))
	}
	t.Setenv("HOME", filepath.Join(dir, "home"))
	Write(t, dir, map[string]string{"home/.gitconfig": GitConfig})
	Must(t, os.Mkdir(filepath.Join(dir, "work"), 0o755))
	return filepath.Join(dir, "work")
}

// GitConfig is the git configuration of a scratch home.
const GitConfig = "[user]\n\tname = Test\n\temail = test@example.com\n[init]\n\tdefaultBranch = main\n"

// Scratch is t.TempDir with a short path, for unix sockets, and a clean-up that copes with read-only folders.
func Scratch(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "belay-")
	Must(t, err)
	t.Cleanup(func() {
		if os.RemoveAll(dir) != nil {
			_ = exec.Command("chmod", "-R", "u+rwx", dir).Run()
			_ = os.RemoveAll(dir)
		}
	})
	real, err := filepath.EvalSymlinks(dir)
	Must(t, err)
	return real
}

// Write makes files, and the folders above them, under dir.
func Write(t testing.TB, dir string, files map[string]string) {
	t.Helper()
	for name, content := range files {
		path := filepath.Join(dir, name)
		Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		Must(t, os.WriteFile(path, []byte(content), 0o644))
	}
}

// Eventually waits for something to become true. The deadline is only there to end a failing test.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(60 * time.Second); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// Seed fixes the seed of the test's rapid checks, unless one was given with -rapid.seed.
func Seed(t testing.TB) {
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" {
		Must(t, seed.Set("1"))
	}
}
