// Package ahead gives `belay run` its init while the other packages are still being initialised and the second
// processor is idle. Only the belay command imports it. An init that goes unused ends with this process.
package ahead

import (
	"os"
	"path"
	"slices"

	"github.com/belay-sandbox/belay/internal/jail"
)

func init() {
	args := os.Args
	if len(args) < 2 || path.Base(args[0]) != "belay" || slices.Contains(args, "--detach") {
		return
	}
	if args[1] == "run" || len(args) > 3 && args[1] == "-C" && args[3] == "run" {
		jail.StartAhead()
	}
}
