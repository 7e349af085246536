package dlp

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/belay-sandbox/belay/internal/testenv"
)

// The keys are put together here, so that no secret scanner takes this file for a leak.
const (
	random  = "Zq8Xw3Lm9Tb2Vc7Nd4Kf6Hg1Js5Pr0Ya8Ue3Io9W"
	pemLine = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC" + "Zq8Xw3Lm9Tb2Vc7Nd4Kf6Hg1Js5Pr0Ya"
	begin   = "-----BEGIN " + "PRIVATE KEY-----"
	end     = "-----END " + "PRIVATE KEY-----"
	secret  = "correct horse battery"
)

func scanner(t testing.TB) *Scanner {
	sc, err := NewScanner([]string{"api_key", "private_key", "email", "phone", "credit_card", "ssn"},
		[]Pattern{{"customer_id", regexp.MustCompile(`CUST-[0-9]{8}`)}},
		[]string{secret, "short"})
	if err != nil {
		t.Fatal(err)
	}
	return sc
}

func TestFindsExactlyTheValue(t *testing.T) {
	values := map[string][]string{
		"api_key": {
			"sk-ant-api03-" + random + "-" + random, "sk-proj-" + random, "ghp_" + random[:36], "github_pat_11AB_" + random,
			"AKIA" + "IOSFODNN7EXAMPLE", "AIza" + random[:35], "xoxb-1234-5678-" + random[:24], "sk_live_" + random[:24],
			"npm_" + random[:36], "ya29." + random + random, "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0." + random,
		},
		"private_key": {
			begin + "\n" + pemLine + "\n" + pemLine + "\nAb==\n" + end,
			begin + `\n` + pemLine + `\nAb==\n` + end,
			begin + "\r\nProc-Type: 4,ENCRYPTED\r\n\r\n" + pemLine + "\r\n" + end,
			begin + "\n" + pemLine + "\n" + pemLine,
		},
		"email":        {"ada@example.com", "a.b+tag@mail.example.co.uk", "josé@example.es", "x_y@163.com"},
		"phone":        {"(415) 555-0132", "415-555-0132", "415.555.0132", "+1 415 555 0132", "+1 (415) 555-0132", "+14155550132", "+44 20 7946 0958", "+442079460958", "1-800-555-0199"},
		"credit_card":  {"4111111111111111", "4111 1111 1111 1111", "5555-5555-5555-4444", "3782 822463 10005", "6011111111111117"},
		"ssn":          {"078-05-1120"},
		"customer_id":  {"CUST-12345678"},
		credentialKind: {secret},
	}
	sc := scanner(t)
	for kind, list := range values {
		for _, value := range list {
			for _, around := range []string{"%s", "it is %s.", `{"x":"%s",`, `first\n%s\nlast`, "X=%s; y", "请用%s联系", "(%s)"} {
				text := fmt.Sprintf(around, value)
				want := fmt.Sprintf(around, Redact(kind, ""))
				if got := Replace(text, sc.Find(text), Redact); got != want {
					t.Errorf("%q became %q", text, got)
				}
			}
		}
	}
}

func TestFindsKeysByTheirName(t *testing.T) {
	sc := scanner(t)
	for _, around := range []string{"AWS_SECRET_ACCESS_KEY=%s\n", `"client_secret": "%s"`, `apiKey := "%s"`, "Authorization: Bearer %s", `{\"token\":\"%s\"}`} {
		text := fmt.Sprintf(around, random[:20]+"/"+random[21:])
		if got := Replace(text, sc.Find(text), Redact); got != fmt.Sprintf(around, "[REDACTED:api_key]") {
			t.Errorf("%q became %q", text, got)
		}
	}
}

func TestLeavesLookalikes(t *testing.T) {
	sc := scanner(t)
	for _, text := range []string{
		"git@github.com:a/b.git", "golang.org/x/net@v0.1.0.zip", "icon@2x.png", "@scope/pkg@latest", "@app.route", "a@b.run()",
		"4111111111111112", "0.4111111111111111", "x4111111111111111", "1700000000000004", "41111111-1111-1111-1111-111111111111",
		"000-12-3456", "2024-01-15", "+2024-01-15 10:30", "1.415.555.0132.7", "+1000000000", "x+14155550132", "+3.14159265358",
		"sk-learn-is-a-python-library-for-you", "task-" + random, "npm_config_registry_with_a_long_name_here",
		"token = readTokenFromTheEnvironment2", "secret: ${{ secrets.DEPLOY_TOKEN_FOR_PRODUCTION }}", "commit " + strings.Repeat("a1", 20),
		`if strings.HasPrefix(s, "` + begin + `") && strings.HasSuffix(s, "` + end + `") {`,
		"-----BEGIN CERTIFICATE-----\n" + pemLine + "\n-----END CERTIFICATE-----", "short",
	} {
		if found := sc.Find(text); len(found) > 0 {
			t.Errorf("%q: %v", text, found)
		}
	}
}

func TestOnlyNamedDetectorsRun(t *testing.T) {
	sc, _ := NewScanner([]string{"ssn"}, []Pattern{{"empty", regexp.MustCompile(`z*`)}}, nil)
	if found := sc.Find("ada@example.com 415-555-0132 4111111111111111 078-05-1120"); len(found) != 1 || found[0].Kind != "ssn" {
		t.Errorf("found %v", found)
	}
	if _, err := NewScanner([]string{"emial"}, nil, nil); err == nil {
		t.Error("an unknown detector was accepted")
	}
}

func TestLineNumbersStayOutOfAKey(t *testing.T) {
	text := "     1\t" + begin + "\n     2\t" + pemLine + "\n     3\tAb==\n     4\t" + end + "\n"
	want := strings.ReplaceAll("     1\tK\n     2\tK\n     3\tK\n     4\tK\n", "K", Redact("private_key", ""))
	if got := Replace(text, scanner(t).Find(text), Redact); got != want {
		t.Errorf("got %q", got)
	}
}

func TestCredentialIsNeverRestored(t *testing.T) {
	for _, secrets := range [][]string{{secret}, nil} {
		sc, _ := NewScanner(nil, []Pattern{{"quoted", regexp.MustCompile(`<<.*>>`)}}, secrets)
		v := NewVault([]byte("key"))
		text := "<<" + secret + ">>" // inside a longer match, which would be restored
		sent := Replace(text, sc.Find(text), v.Tokenize)
		back, _ := v.Restore(sent, nil)
		if strings.Contains(sent, secret) || strings.Contains(back, secret) != (secrets == nil) {
			t.Errorf("with secrets %q: sent %q, restored %q", secrets, sent, back)
		}
	}
}

func TestTokensDependOnValueAndKey(t *testing.T) {
	token := func(key, value string) string { return NewVault([]byte(key)).Tokenize("customer-id", value) }
	a, again := token("k", "a"), token("k", "a")
	if a != again || a == token("k", "b") || a == token("other", "a") || !strings.HasPrefix(a, "BELAY_CUSTOMER_ID_") {
		t.Errorf("token %q", a)
	}
}

func TestFullVaultRedacts(t *testing.T) {
	v := NewVault(nil)
	first := v.Tokenize("email", "a")
	if got := v.Tokenize("email", strings.Repeat("b", maxVault)); got != "[REDACTED:email]" || !v.Full() {
		t.Errorf("got %.40q", got)
	}
	if back, _ := v.Restore(first, nil); back != "a" {
		t.Errorf("an earlier token gave %q", back)
	}
}

func TestRestoringInPiecesEqualsRestoringWhole(t *testing.T) {
	v := NewVault(nil)
	a, b := v.Tokenize("email", "ada@example.com"), v.Tokenize(strings.Repeat("long_", 9), "BELAY_")
	testenv.Seed(t)
	rapid.Check(t, func(t *rapid.T) {
		text := strings.Join(rapid.SliceOf(rapid.SampledFrom([]string{a, b, a[:9], "B", "BELAY_", "_", " ", "é", "0"})).Draw(t, "text"), "")
		want := strings.NewReplacer(a, "ada@example.com", b, "BELAY_").Replace(text)
		got, held := "", ""
		for text != "" {
			n := rapid.IntRange(1, min(len(text), 40)).Draw(t, "piece")
			out, open := v.Restore(held+text[:n], nil)
			got, held, text = got+out[:len(out)-open], out[len(out)-open:], text[n:]
		}
		if got+held != want {
			t.Fatalf("got %q, want %q", got+held, want)
		}
	})
}

// A detector that read such text again from each position would not finish within the test's timeout.
func TestRepetitiveTextIsScannedInLinearTime(t *testing.T) {
	sc := scanner(t)
	for _, unit := range []string{"sk-", "eyJ-", "a@", "a", "1", "+1 ", "token= ", " ", begin, begin[:11], "AKIA_", "=", `\`} {
		for _, m := range sc.Find(strings.Repeat(unit, 2<<20/len(unit))) {
			t.Fatalf("%q repeated: found %v", unit, m)
		}
	}
}

func FuzzTokenizeAndRestore(f *testing.F) {
	f.Add("ada@example.com +44 20 7946 0958 4111 1111 1111 1111 token=" + random)
	f.Add("1\t" + begin + "\n2\t" + pemLine + "\n3\t" + end + " eyJa.eyJb.c sk-" + random)
	sc := scanner(f)
	f.Fuzz(func(t *testing.T, text string) {
		if strings.Contains(text, secret) || strings.Contains(text, tokenPrefix) {
			return
		}
		v := NewVault(nil)
		if back, _ := v.Restore(Replace(text, sc.Find(text), v.Tokenize), nil); back != text {
			t.Fatalf("%q came back as %q", text, back)
		}
	})
}
