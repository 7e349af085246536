package doctor

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

// fake returns a healthy machine, with some files replaced. An empty content removes one.
func fake(files map[string]string) machine {
	root := fstest.MapFS{
		"proc/sys/kernel/osrelease":         {Data: []byte("6.8.0-45-generic\n")},
		"proc/sys/user/max_user_namespaces": {Data: []byte("63000\n")},
		"dev/fuse":                          {Mode: 0o666},
	}
	for name, content := range files {
		if root[name] = (&fstest.MapFile{Data: []byte(content), Mode: 0o600}); content == "" {
			delete(root, name)
		}
	}
	return machine{root, "/opt/my tools/belay", 4}
}

// upTo is a trial on a machine where nothing stronger than the given isolation starts.
func upTo(best string) Trial {
	return func(isolation, _ string) ([]string, error) {
		levels := []string{"", "minimal", "partial", "full"}
		if slices.Index(levels, isolation) > slices.Index(levels, best) {
			return nil, errors.New("refused")
		}
		return nil, nil
	}
}

func named(t *testing.T, checks []Check, name string) Check {
	t.Helper()
	i := slices.IndexFunc(checks, func(c Check) bool { return c.Name == name })
	if i < 0 {
		t.Fatalf("no check named %s", name)
	}
	return checks[i]
}

func TestHealthyMachineNeedsNoFix(t *testing.T) {
	// The restriction is on, but the trial works, as it does once the profile is loaded.
	checks, isolation := fake(map[string]string{"proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1"}).protections(upTo("full"))
	for _, c := range checks {
		if !c.OK || c.Fix != nil || isolation != "full" {
			t.Errorf("%s isolation: %+v", isolation, c)
		}
	}
}

func TestEachMissingProtectionGetsItsFix(t *testing.T) {
	const release, apparmor = "proc/sys/kernel/osrelease", "proc/sys/kernel/apparmor_restrict_unprivileged_userns"
	for _, c := range []struct {
		name             string
		files            map[string]string
		best, check, fix string
	}{
		{"Ubuntu 24.04", map[string]string{apparmor: "1\n"}, "minimal", "namespaces", "'/opt/my tools/belay' doctor --apparmor-profile | sudo tee"},
		{"Docker", map[string]string{".dockerenv": "x"}, "minimal", "namespaces", "--security-opt systempaths=unconfined"},
		{"Docker on Ubuntu", map[string]string{".dockerenv": "x", apparmor: "1"}, "minimal", "namespaces", "on its host"},
		{"Docker without the device", map[string]string{".dockerenv": "x", "dev/fuse": ""}, "partial", "FUSE", "--device /dev/fuse"},
		{"old Debian", map[string]string{"proc/sys/kernel/unprivileged_userns_clone": "0"}, "minimal", "namespaces", "unprivileged_userns_clone=1"},
		{"hardened", map[string]string{"proc/sys/user/max_net_namespaces": "0"}, "minimal", "namespaces", "user.max_net_namespaces=15000"},
		{"no module", map[string]string{"dev/fuse": ""}, "partial", "FUSE", "modprobe fuse"},
		{"root's device", map[string]string{"dev/fuse": "x"}, "partial", "FUSE", "chmod 666 /dev/fuse"},
		{"WSL1", map[string]string{release: "4.4.0-19041-Microsoft"}, "", "kernel", "wsl --set-version"},
		{"old WSL2", map[string]string{release: "5.10.102.1-microsoft-standard-WSL2"}, "", "kernel", "wsl --update"},
		{"old kernel", map[string]string{release: "5.4.0-generic"}, "", "kernel", "5.15"},
	} {
		checks, isolation := fake(c.files).protections(upTo(c.best))
		if got := named(t, checks, c.check); got.OK || !strings.Contains(strings.Join(got.Fix, "\n"), c.fix) || isolation != c.best {
			t.Errorf("%s: isolation %q and %+v; want %q and the fix %q", c.name, isolation, got, c.best, c.fix)
		}
	}
}

func TestMissingExtrasLeaveTheFullSandbox(t *testing.T) {
	m := fake(map[string]string{"proc/sys/kernel/osrelease": "5.15.1-microsoft-standard-WSL2", "sys/kernel/security/lsm": "yama"})
	m.landlock = 0
	checks, isolation := m.protections(func(_, policy string) ([]string, error) {
		if policy != "" {
			return nil, errors.New("no listener")
		}
		return []string{"nftables is not available"}, nil
	})
	for name, fix := range map[string]string{"exec gate": "networkingMode=NAT", "nftables": "modprobe", "Landlock": "lsm=landlock,yama"} {
		if c := named(t, checks, name); c.OK || c.Essential || !strings.Contains(c.Fix[0], fix) || isolation != "full" {
			t.Errorf("%s isolation: %+v", isolation, c)
		}
	}
}

func TestAppArmorProfileNamesOnlyThisBinary(t *testing.T) {
	for exe, want := range map[string]string{
		"/usr/bin/belay":  packagedPaths,
		"/a b/belay":      `"/a b/belay"`,
		"/*\"\n{}/@{x}/b": `"/\052\042\012\173\175/\100\173x\175/b"`,
	} {
		if got := AppArmorProfile(exe); !strings.Contains(got, "\nprofile belay "+want+" flags") || !strings.Contains(got, "userns,") {
			t.Errorf("for %q:\n%s", exe, got)
		}
	}
}

func TestMissingLimitDoesNotBlameAPolicy(t *testing.T) {
	missing := slices.DeleteFunc(limitChecks(), func(c Check) bool { return c.OK })
	if len(missing) == 0 {
		t.Skip("this user can have every limit")
	}
	for _, c := range missing {
		if c.Detail == "" || strings.Contains(c.Detail, "cannot enforce") || strings.Contains(strings.Join(c.Fix, " "), "policy") {
			t.Errorf("%+v", c)
		}
	}
}
