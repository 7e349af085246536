package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/bench/internal/measure"
)

const chunk = 256 << 10

// serveOrders reads lines of "TASK WAY TARGET", and answers each with the nanoseconds that it took.
func serveOrders() {
	var kept []net.Conn
	for orders := bufio.NewScanner(os.Stdin); orders.Scan(); {
		order := strings.Fields(orders.Text())
		dial := dialer(order[1], order[2])
		var took time.Duration
		switch order[0] {
		case "download", "upload":
			conn, task, move := dial(), byte(download), receive
			if order[0] == "upload" {
				task, move = upload, send
			}
			took = measure.Time(func() {
				exchange(conn, []byte{task}, 0)
				move(conn)
				exchange(conn, nil, 1)
			})
			measure.Check(conn.Close())
		case "open": // connect, one round trip, close
			samples := make([]time.Duration, 200)
			for i := range samples {
				samples[i] = measure.Time(func() {
					conn := dial()
					exchange(conn, []byte{echo}, 1)
					measure.Check(conn.Close())
				})
			}
			took = measure.Median(samples)
		case "hold":
			took = measure.Time(func() {
				for range held {
					kept = append(kept, dial())
				}
				for _, conn := range kept {
					exchange(conn, []byte{echo}, 1)
				}
			})
		}
		fmt.Println(int64(took))
	}
}

// dialer looks the name up once, as it would be for direct loopback.
func dialer(way, target string) func() net.Conn {
	first := map[string]string{
		"direct": target, "connect": strings.TrimPrefix(os.Getenv("HTTPS_PROXY"), "http://"), "socks": os.Getenv("BELAY_SOCKS5"),
	}[way]
	address, err := net.ResolveTCPAddr("tcp", first)
	measure.Check(err)
	host, port, _ := net.SplitHostPort(target)
	number, _ := strconv.ParseUint(port, 10, 16)
	return func() net.Conn {
		conn, err := net.DialTCP("tcp", nil, address)
		measure.Check(err)
		switch way {
		case "connect":
			const want = "HTTP/1.1 200 Connection established\r\n\r\n"
			if got := exchange(conn, fmt.Appendf(nil, "CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n\r\n", target), len(want)); string(got) != want {
				log.Panicf("the proxy said %q", got)
			}
		case "socks":
			exchange(conn, []byte{5, 1, 0}, 2)
			request := append([]byte{5, 1, 0, 3, byte(len(host))}, host...)
			if got := exchange(conn, binary.BigEndian.AppendUint16(request, uint16(number)), 10); got[1] != 0 {
				log.Panicf("the proxy said %q", got)
			}
		}
		return conn
	}
}

func exchange(conn net.Conn, request []byte, replySize int) []byte {
	_, err := conn.Write(request)
	measure.Check(err)
	reply := make([]byte, replySize)
	_, err = io.ReadFull(conn, reply)
	measure.Check(err)
	return reply
}

func send(conn net.Conn) {
	buffer := make([]byte, chunk)
	for range volume / chunk {
		_, err := conn.Write(buffer)
		measure.Check(err)
	}
}

func receive(conn net.Conn) {
	buffer := make([]byte, chunk)
	for range volume / chunk {
		_, err := io.ReadFull(conn, buffer)
		measure.Check(err)
	}
}
