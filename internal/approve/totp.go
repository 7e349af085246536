package approve

import (
	"crypto/subtle"
	"image/color"
	"os"
	"strings"
	"time"

	"github.com/boombuler/barcode/qr"
	"github.com/pquerna/otp/totp"

	"github.com/belay-sandbox/belay/internal/hint"
)

const (
	period      = 30 // seconds that one code lasts
	freeGuesses = 5  // wrong codes in a row before the first lock
)

// Authenticator is a TOTP secret that is being enrolled.
type Authenticator struct {
	Secret string // in base32, to type in
	URL    string // what the QR code holds
}

// NewAuthenticator makes a secret. It counts for nothing until Enrol.
func NewAuthenticator() (Authenticator, error) {
	if f, err := loadFactors(); err != nil {
		return Authenticator{}, err
	} else if f.Secret != "" {
		return Authenticator{}, errEnrolled("an authenticator app")
	}
	account, err := os.Hostname()
	if err != nil || account == "" {
		account = "approvals"
	}
	key, err := totp.Generate(totp.GenerateOpts{Issuer: "belay", AccountName: account, Period: period})
	if err != nil {
		return Authenticator{}, err
	}
	return Authenticator{key.Secret(), key.URL()}, nil
}

// Enrol saves the secret, given a code that shows that the user's app has it.
func (a Authenticator) Enrol(code string) error {
	used, ok := periodOf(code, a.Secret, time.Now())
	if !ok {
		return hint.Errorf("check that both clocks are right", "that code is wrong, so nothing was enrolled")
	}
	return updateFactors(func(f *factors) error {
		if f.Secret != "" {
			return errEnrolled("an authenticator app")
		}
		f.Secret, f.LastUsed = a.Secret, used
		return nil
	})
}

// QR draws the URL for a terminal, two rows of modules to a line. With colour it is dark on light whatever
// the terminal's theme; without, it takes the background to be dark.
func (a Authenticator) QR(colour bool) (string, error) {
	code, err := qr.Encode(a.URL, qr.L, qr.Auto)
	if err != nil {
		return "", err
	}
	const margin = 4
	size := code.Bounds().Dx()
	dark := func(x, y int) int {
		if x >= 0 && y >= 0 && x < size && y < size && code.At(x, y) == color.Black {
			return 1
		}
		return 0
	}
	blocks := [4]string{"█", "▄", "▀", " "} // the light halves are drawn
	var b strings.Builder
	for y := -margin; y < size+margin; y += 2 {
		line := ""
		for x := -margin; x < size+margin; x++ {
			line += blocks[dark(x, y)+2*dark(x, y+1)]
		}
		if colour {
			line = "\x1b[97;40m" + line + "\x1b[0m"
		}
		b.WriteString(line + "\n")
	}
	return b.String(), nil
}

// CheckCode accepts a code of the enrolled authenticator, once.
func CheckCode(code string) error { return checkCode(code, time.Now()) }

func checkCode(code string, now time.Time) error {
	return updateFactors(func(f *factors) error {
		switch {
		case f.Secret == "":
			return hint.Errorf("set one up with `belay approve --enroll`", "the policy asks for a TOTP code, and no authenticator app is enrolled")
		case code == "":
			return hint.Errorf("add --code and the six digits from your authenticator app", "the policy asks for a TOTP code")
		case now.Before(f.Locked):
			return hint.Errorf("try again in "+f.Locked.Sub(now).Round(time.Second).String(), "too many wrong codes")
		}
		used, ok := periodOf(code, f.Secret, now)
		if !ok {
			// Each further guess doubles the wait, from half a minute to about nine hours.
			if f.Wrong++; f.Wrong >= freeGuesses {
				f.Locked = now.Add(period * time.Second << min(f.Wrong-freeGuesses, 10))
			}
			return hint.Errorf("type the six digits that your authenticator app shows now", "that code is wrong")
		}
		if used <= f.LastUsed {
			return hint.Errorf("wait for the next one", "that code has been used")
		}
		f.LastUsed, f.Wrong, f.Locked = used, 0, time.Time{}
		return nil
	})
}

// periodOf returns the period that a code belongs to, allowing the clocks to be one apart.
func periodOf(code, secret string, now time.Time) (int64, bool) {
	code = strings.Join(strings.Fields(code), "") // apps show "123 456"
	current := now.Unix() / period
	for p := current + 1; p >= current-1; p-- {
		want, err := totp.GenerateCode(secret, time.Unix(p*period, 0))
		if err == nil && subtle.ConstantTimeCompare([]byte(want), []byte(code)) == 1 {
			return p, true
		}
	}
	return 0, false
}
