package approve

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
)

const factorsVersion = 1

// factors is what the user has enrolled, for all workspaces.
type factors struct {
	V        int       `json:"v"`
	Secret   string    `json:"totp_secret,omitempty"`
	LastUsed int64     `json:"totp_last_used,omitempty"` // the period of the latest code that was accepted
	Wrong    int       `json:"totp_wrong,omitempty"`     // wrong codes in a row
	Locked   time.Time `json:"totp_locked_until,omitzero"`
	Passkey  *passkey  `json:"passkey,omitempty"`
}

func factorsPath() (string, error) {
	dir, err := state.Dir()
	return filepath.Join(dir, "second-factor.json"), err
}

func loadFactors() (factors, error) {
	f := factors{V: factorsVersion}
	path, err := factorsPath()
	if err != nil {
		return f, err
	}
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return f, nil
	} else if err != nil {
		return f, err
	}
	if json.Unmarshal(data, &f) != nil || f.V != factorsVersion {
		return f, hint.Errorf("delete it and enrol again", "%s is damaged, or from a newer belay", path)
	}
	return f, nil
}

// updateFactors lets change see and alter the factors while no other process can. The result is saved even
// if change fails, which is how wrong guesses are counted; and nothing succeeds that could not be saved.
func updateFactors(change func(*factors) error) error {
	path, err := factorsPath()
	if err != nil {
		return err
	}
	lock, err := os.OpenFile(path+".lock", os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := state.Flock(lock, unix.LOCK_EX); err != nil {
		return fmt.Errorf("locking %s: %w", lock.Name(), err)
	}
	f, err := loadFactors()
	if err != nil {
		return err
	}
	verdict := change(&f)
	data, err := json.Marshal(f)
	if err == nil {
		err = state.WriteFile(path, data)
	}
	if err != nil {
		return err // and not the verdict, which would be a guess that was never counted
	}
	return verdict
}

// Enrolment says which second factors the user has set up.
type Enrolment struct {
	TOTP      bool   `json:"totp"`
	PasskeyID []byte `json:"passkey_id"` // nil if there is none
}

// Enrolled returns the user's second factors.
func Enrolled() (Enrolment, error) {
	f, err := loadFactors()
	e := Enrolment{TOTP: f.Secret != ""}
	if f.Passkey != nil {
		e.PasskeyID = f.Passkey.ID
	}
	return e, err
}

// errEnrolled refuses to replace a factor: whoever could do that would not need the old one.
func errEnrolled(what string) error {
	path, _ := factorsPath()
	return hint.Errorf("to start again, delete "+path, "%s is already enrolled", what)
}
