package limits

import (
	"math/rand/v2"
	"syscall"
	"testing"
	"time"
)

func TestPacerNeverRunsAheadOfItsRateAndNeverFallsBehind(t *testing.T) {
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		p := &pacer{rate: 4096 + random.Int64N(100<<20)}
		now := time.Unix(0, 0)
		clock := func() time.Time { return now }
		p.take(1, clock)
		now = now.Add(time.Hour) // idle time earns no credit
		start, moved := now, 0
		for range 1000 {
			n := random.IntN(1 << 20)
			moved += n
			now = now.Add(p.take(n, clock))
			due := time.Duration(float64(moved) / float64(p.rate) * float64(time.Second))
			if ahead := due - now.Sub(start); ahead > burst+time.Millisecond || ahead < -time.Millisecond {
				t.Fatalf("seed %d: %v ahead after %d bytes", seed, ahead, moved)
			}
		}
	}
}

func TestWithoutCgroupsUsageComesFromRusageAndTheWorkspace(t *testing.T) {
	var g Group
	g.Read(1000)
	g.Write(1 << 40) // no rate: returns at once
	got := g.Usage(syscall.Rusage{
		Utime: syscall.Timeval{Sec: 2}, Stime: syscall.Timeval{Usec: 500_000}, Maxrss: 2048, Inblock: 2, Oublock: 1,
	})
	if want := (Usage{2500 * time.Millisecond, 2 << 20, 2024, 1<<40 + 512}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
