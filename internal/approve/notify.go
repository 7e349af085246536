package approve

import (
	"context"
	"html"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/belay-sandbox/belay/internal/hostexec"
	"github.com/belay-sandbox/belay/internal/text"
)

// quietTime is the least time between two alerts, so that a burst of questions rings once.
const quietTime = 3 * time.Second

// Notifier gets the user's attention. It does so at best effort: the question waits either way.
type Notifier struct {
	Terminal io.Writer // the user's own; nil if there is none
	Host     hostexec.Writable

	mu   sync.Mutex
	last time.Time
}

// Alert raises a notification in the terminal, and on the desktop if there is one.
func (n *Notifier) Alert(what, how string) {
	n.mu.Lock()
	quiet := time.Since(n.last) < quietTime
	if !quiet {
		n.last = time.Now()
	}
	n.mu.Unlock()
	if quiet {
		return
	}
	const title, longest = "belay needs an answer", 200
	if runes := []rune(text.Safe(what)); len(runes) > longest {
		what = string(runes[:longest]) + "…"
	}
	body := text.Safe(what + " (" + how + ")")
	if n.Terminal != nil {
		_, _ = io.WriteString(n.Terminal, terminalAlert(title, body))
	}
	if os.Getenv("DBUS_SESSION_BUS_ADDRESS")+os.Getenv("DISPLAY")+os.Getenv("WAYLAND_DISPLAY") == "" {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	// notify-send expands backslash escapes in the body, and the desktop may take it for markup.
	body = html.EscapeString(strings.ReplaceAll(body, `\`, `\\`))
	if cmd, err := n.Host.Command(ctx, "notify-send", "--app-name=belay", "--", title, body); err == nil {
		_ = cmd.Run()
	}
}

// terminalAlert rings the bell, which every terminal has and tmux passes on, after the escape sequence for a
// notification. There are two of those, and some terminals would show both.
func terminalAlert(title, body string) string {
	if os.Getenv("VTE_VERSION") != "" || strings.HasPrefix(os.Getenv("TERM"), "rxvt") {
		return "\x1b]777;notify;" + title + ";" + strings.ReplaceAll(body, ";", ",") + "\x1b\\\a"
	}
	return "\x1b]9;" + title + ": " + body + "\x1b\\\a"
}
