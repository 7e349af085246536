// Package early turns the process into a sandbox's init during package initialisation. Go initialises a package as
// soon as its imports are ready, and jail has few, so init never pays for the HTTP, TLS and terminal libraries.
package early

import "github.com/belay-sandbox/belay/internal/jail"

func init() { jail.Init() }
