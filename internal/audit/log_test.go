package audit

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/belay-sandbox/belay/internal/control"
	"github.com/belay-sandbox/belay/internal/hint"
	"github.com/belay-sandbox/belay/internal/state"
	"github.com/belay-sandbox/belay/internal/testenv"
)

func workspace(t *testing.T) *state.Workspace {
	t.Helper()
	ws, err := state.Open(testenv.Isolate(t))
	testenv.Must(t, err)
	return ws
}

func open(t *testing.T, ws *state.Workspace, session string) *Log {
	t.Helper()
	l, err := Open(ws, session, "")
	testenv.Must(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func read(t *testing.T, r *Reader) (events []Event, lines string) {
	t.Helper()
	var raw bytes.Buffer
	testenv.Must(t, r.Read(func(e *Event, line []byte) {
		events = append(events, *e)
		raw.Write(line)
	}))
	return events, raw.String()
}

func file(op, path string) Event { return Event{Step: 1, Kind: File, Op: op, Target: path} }

func TestEventsReachTheDiskWithoutClose(t *testing.T) {
	ws := workspace(t)
	l := open(t, ws, "a1")
	r := NewReader(ws, "")
	for _, name := range []string{"first", "second"} {
		l.Record(file(OpCreate, name))
		testenv.Eventually(t, name+" is on disk", func() bool {
			events, _ := read(t, r)
			return len(events) == 1 && events[0].Target == name
		})
	}
}

func TestEveryLineHasTheFieldsOfTheFormat(t *testing.T) {
	ws := workspace(t)
	l := open(t, ws, "a1")
	l.Record(Event{Time: time.Unix(0, 0), Kind: File, Op: OpWrite, Target: "a<b>.go"})
	testenv.Must(t, l.Close())
	want := `{"v":1,"time":"1970-01-01T00:00:00Z","session":"a1","step":0,"kind":"file","op":"write","target":"a<b>.go","decision":"allow"}` + "\n"
	if _, got := read(t, NewReader(ws, "")); got != want {
		t.Errorf("got %s", got)
	}
}

func TestRepeatsAreFoldedAndCounted(t *testing.T) {
	ws := workspace(t)
	l := open(t, ws, "a1")
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			for range 2500 {
				l.Record(Event{Step: 1, Kind: File, Op: OpRead, Target: ".env", Decision: Deny})
			}
		})
	}
	wg.Wait()
	for range 3 {
		l.Record(Event{Step: 1, Kind: Net, Op: "connect", Target: "a.test:443", Sent: 1})
	}
	testenv.Must(t, l.Close())
	lines, times := map[Kind]int{}, map[Kind]int{}
	events, _ := read(t, NewReader(ws, ""))
	for _, e := range events {
		lines[e.Kind]++
		times[e.Kind] += e.Times()
	}
	if lines[File] > 50 || times[File] != 10000 || l.Denials() != 10000 || lines[Net] != 3 {
		t.Errorf("lines %v, standing for %v; %d denials", lines, times, l.Denials())
	}
}

func TestFoldingKeepsCountsAndEachFilesLastEvent(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		var f folder
		var raw, folded []Event
		for i := range 60 {
			e := file([]string{OpCreate, OpWrite, OpDelete}[random.IntN(3)], fmt.Sprint(random.IntN(4)))
			e.Time = time.Unix(int64(i), 0)
			raw, folded = append(raw, e), f.add(folded, &e)
			if random.IntN(40) == 0 {
				folded = f.drain(folded)
			}
		}
		digest := func(events []Event) (map[string]int, map[string]string) {
			counts, last := map[string]int{}, map[string]string{}
			for _, e := range events {
				counts[e.What()] += e.Times()
				last[e.Target] = e.Op
			}
			return counts, last
		}
		wantCounts, wantLast := digest(raw)
		counts, last := digest(f.drain(folded))
		if !reflect.DeepEqual(counts, wantCounts) || !reflect.DeepEqual(last, wantLast) || f.holding() {
			t.Fatalf("got %v %v, want %v %v", counts, last, wantCounts, wantLast)
		}
	}
}

func TestAFloodKeepsTheStartAndTheEndWithinBounds(t *testing.T) {
	ws := workspace(t)
	l := open(t, ws, "a1")
	l.store.part = 64 << 10
	for i := range 20000 {
		l.Record(file(OpCreate, fmt.Sprint(i)))
	}
	testenv.Must(t, l.Close())
	events, lines := read(t, NewReader(ws, ""))
	has := func(op, target string) bool {
		return slices.ContainsFunc(events, func(e Event) bool { return e.Op == op && e.Target == target })
	}
	if len(lines) > 4*200<<10 || !has(OpCreate, "0") || !has(OpCreate, "19999") || !has(opDropped, "") {
		t.Errorf("%d bytes; first %v, last %v, told %v", len(lines), has(OpCreate, "0"), has(OpCreate, "19999"), has(opDropped, ""))
	}
}

func TestOldSessionsArePrunedUnlessRunning(t *testing.T) {
	ws := workspace(t)
	srv, err := control.Listen(control.Session{ID: "a0"})
	testenv.Must(t, err)
	defer srv.Close()
	var l *Log
	for i := range 6 {
		l = open(t, ws, fmt.Sprint("a", i))
	}
	l.store.sessions = 2
	testenv.Must(t, l.Close())
	if got, _ := Sessions(ws); !slices.Equal(got, []string{"a0", "a4", "a5"}) {
		t.Errorf("kept %v", got)
	}
}

func TestNoSecretValueIsLogged(t *testing.T) {
	const secret = "sk-real/value+123"
	for _, conceal := range []bool{true, false} {
		ws := workspace(t)
		l := open(t, ws, "a1")
		if conceal {
			l.Conceal(secret + "\n")
		}
		args := []string{"echo", secret, strings.Repeat("x", maxField-40) + secret}
		l.Record(Event{
			Kind: Exec, Op: OpRun, Target: "echo " + secret, Args: args, Dir: secret, To: secret, Reason: secret,
			Hint: secret, Path: "/sk-real%2Fvalue%2B123", Model: secret, Decision: Deny,
		})
		testenv.Must(t, l.Close())
		_, lines := read(t, NewReader(ws, ""))
		if leaked := strings.Contains(lines+l.Summary(true), "sk-re"); leaked == conceal || args[1] != secret {
			t.Errorf("concealed %v, leaked %v; the caller's argument is now %q", conceal, leaked, args[1])
		}
	}
}

func TestLabelledSecretsAreMaskedAndCommandsAreNot(t *testing.T) {
	for in, want := range map[string]string{
		`curl -H 'Authorization: Bearer abc.def-123' x`: `curl -H 'Authorization: Bearer [secret]' x`,
		`curl -H "x-api-key: abcdef123" x`:              `curl -H "x-api-key: [secret]" x`,
		`env NPM_TOKEN="abcdef123" npm publish`:         `env NPM_TOKEN="[secret]" npm publish`,
		`mysql --password=hunter22 db`:                  `mysql --password=[secret] db`,
		`git push https://me:hunter22@example.com/r`:    `git push https://me:[secret]@example.com/r`,
		`curl http://example.com:8080/long/path`:        "",
		`TOKEN=$(rm -rf src) make`:                      "",
		`TOKEN= shutdown now`:                           "",
		`TOKEN="" shutdown now`:                         "",
		`grep -r token internal/audit`:                  "",
		`token:`:                                        "",
	} {
		if want == "" {
			want = in
		}
		if got := maskLabelled(in); got != want {
			t.Errorf("%s became %s", in, got)
		}
	}
}

func TestAuditPathGetsACopyOfEverySession(t *testing.T) {
	ws := workspace(t)
	path := filepath.Join(testenv.Scratch(t), "new/belay.jsonl")
	for _, session := range []string{"a1", "a2"} {
		l, err := Open(ws, session, path)
		testenv.Must(t, err)
		l.Record(file(OpCreate, session))
		testenv.Must(t, l.Close())
	}
	copied, _ := os.ReadFile(path)
	if events, lines := read(t, NewReader(ws, "")); len(events) != 2 || lines != string(copied) {
		t.Errorf("log %s, copy %s", lines, copied)
	}
	if _, err := Open(ws, "a3", path+"/below-a-file"); !strings.Contains(hint.Of(err), "audit.path") {
		t.Errorf("got %v", err)
	}
}

func TestAFullDiskIsToldAtTheEnd(t *testing.T) {
	l, err := Open(workspace(t), "a1", "/dev/full")
	testenv.Must(t, err)
	l.Record(file(OpCreate, "a"))
	l.Record(file(OpCreate, "b"))
	if err := l.Close(); err == nil || !strings.Contains(err.Error(), "lacks 2 events") {
		t.Errorf("got %v", err)
	}
}

func TestADamagedLineCostsOnlyItself(t *testing.T) {
	ws := workspace(t)
	l := open(t, ws, "a1")
	r := NewReader(ws, "a1")
	l.store.append([]byte("{\"v\":1,\"ti\n{\"v\":2}\n" + `{"v":1,"target":"who`))
	if events, _ := read(t, r); len(events) != 0 || r.Damaged != 2 {
		t.Errorf("got %v and %d damaged", events, r.Damaged)
	}
	l.store.file.torn = false
	l.store.append([]byte("le\"}\n"))
	if events, _ := read(t, r); len(events) != 1 || events[0].Target != "whole" {
		t.Errorf("a line written in two halves became %v", events)
	}
}

func TestFindSession(t *testing.T) {
	ws := workspace(t)
	open(t, ws, "ab12")
	open(t, ws, "ac34")
	for name, want := range map[string]string{"last": "ac34", "ab": "ab12", "ac34": "ac34", "a": "", "zz": ""} {
		if got, err := FindSession(ws, name); got != want || (err == nil) != (want != "") {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, e := range []Event{
		file(OpWrite, "a\"b\\c\n\u009b\U0001F600"),
		{Kind: Exec, Args: []string{"a", ""}, Status: new(0), Milliseconds: 1.5, Dir: "d", Count: 2},
		{Kind: Net, Sent: 1, Received: 2, Method: "GET", Path: "/", Rule: "r", Reason: "r", Hint: "h", To: "t", Address: "a"},
	} {
		e.V, e.Time = 1, time.Unix(1, 5).UTC()
		line := bytes.Clone(new(Log).encode([]Event{e}))
		if !(&scanner{rest: string(line)}).event(new(Event)) {
			f.Errorf("the scanner gave up on %s", line)
		}
		f.Add(line)
	}
	f.Fuzz(func(t *testing.T, line []byte) {
		var got, want Event
		ok := decode(line, &got)
		if json.Unmarshal(line, &want) != nil {
			return
		}
		a, _ := json.Marshal(got)
		b, _ := json.Marshal(want)
		if !ok || !bytes.Equal(a, b) {
			t.Errorf("got %s, want %s", a, b)
		}
	})
}

func FuzzEncode(f *testing.F) {
	f.Add("src/main.go", "", 0)
	f.Add("a\"b\u009b\xff", "to", 2)
	f.Fuzz(func(t *testing.T, target, to string, count int) {
		e := Event{V: 1, Time: time.Unix(9, 5).UTC(), Session: "a1", Step: 3, Kind: File, Op: OpWrite, Target: target, To: to, Count: count, Decision: Allow}
		var got, want Event
		reference, _ := json.Marshal(e)
		testenv.Must(t, json.Unmarshal(reference, &want))
		if line := appendLine(nil, &e); json.Unmarshal(line, &got) != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %s, want %s", line, reference)
		}
	})
}

func FuzzLoggedTextIsPrintable(f *testing.F) {
	f.Add("a\x1b]0;x\a\u009b\u202e\x7f\xff token=abcdefgh https://a:bcdefgh@c")
	f.Fuzz(func(t *testing.T, s string) {
		l := new(Log)
		e := l.Clean(Event{Kind: Exec, Op: s, Target: s, Reason: s, Hint: s, Model: s, InputTokens: 1, Decision: Deny})
		var timeline Timeline
		timeline.Add(&e)
		l.tally.Add(&e)
		var out bytes.Buffer
		out.Write(l.encode([]Event{e}))
		out.WriteString(l.Summary(true))
		testenv.Must(t, Printer{Hints: true}.Timeline(&out, &timeline))
		testenv.Must(t, Printer{}.Event(&out, &e))
		if i := strings.IndexAny(out.String(), "\x1b\a\r\x7f\u009b\u202e"); i >= 0 {
			t.Errorf("byte %d of %q", i, out.String())
		}
	})
}

func BenchmarkRecord(b *testing.B) {
	ws, err := state.Open(testenv.Isolate(b))
	testenv.Must(b, err)
	l, err := Open(ws, "a1", "")
	testenv.Must(b, err)
	defer l.Close()
	for i := 0; b.Loop(); i++ {
		l.Record(file(OpCreate, fmt.Sprint("src/pkg/file", i)))
	}
}
