package netproxy

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/httpbody"
)

// sendWithCredentials puts the real values into req's headers and takes them out of the reply. It sends that
// one request: a redirect goes back to the client, whose next request is judged afresh.
func sendWithCredentials(req *http.Request, credentials []credential, transport http.RoundTripper) (*http.Response, error) {
	var in, out swaps
	for _, c := range credentials {
		in, out = append(in, swap{c.standIn, c.real}), append(out, swap{c.real, c.standIn})
	}
	req = req.WithContext(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{
		Got1xxResponse: func(_ int, header textproto.MIMEHeader) error {
			out.applyToHeader(http.Header(header))
			return nil
		},
	}))
	req.Header = req.Header.Clone()
	in.longestFirst()
	in.applyToHeader(req.Header)
	for i, value := range req.Header["Authorization"] {
		scheme, encoded, _ := strings.Cut(value, " ")
		pair, err := base64.StdEncoding.DecodeString(encoded)
		if swapped := in.applyToString(string(pair)); strings.EqualFold(scheme, "Basic") && err == nil && swapped != string(pair) {
			real := base64.StdEncoding.EncodeToString([]byte(swapped))
			req.Header["Authorization"][i] = scheme + " " + real
			out = append(out, swap{strings.TrimRight(real, "="), strings.TrimRight(encoded, "=")})
		}
	}
	out.longestFirst()
	httpbody.AskForReadable(req.Header)

	reply, err := transport.RoundTrip(req)
	if err != nil {
		if scrubbed := out.applyToString(err.Error()); scrubbed != err.Error() { // it can quote a malformed reply
			err = errors.New(scrubbed)
		}
		return nil, err
	}
	if err := out.applyToReply(reply); err != nil {
		_ = reply.Body.Close()
		return nil, err
	}
	return reply, nil
}

// A swap replaces text with other text of the same length, so no length or frame around it changes.
type swap struct{ from, to string }

type swaps []swap

// longestFirst keeps a value that contains another from being left half replaced.
func (s swaps) longestFirst() {
	slices.SortFunc(s, func(a, b swap) int { return cmp.Compare(len(b.from), len(a.from)) })
}

func (s swaps) apply(b []byte) {
	for _, swap := range s {
		for rest, from := b, []byte(swap.from); ; {
			i := bytes.Index(rest, from)
			if i < 0 {
				break
			}
			rest = rest[i+copy(rest[i:], swap.to):]
		}
	}
}

func (s swaps) applyToString(text string) string {
	b := []byte(text)
	s.apply(b)
	return string(b)
}

func (s swaps) applyToHeader(header http.Header) {
	for _, values := range header {
		for i, value := range values {
			values[i] = s.applyToString(value)
		}
	}
}

func (s swaps) applyToReply(reply *http.Response) error {
	s.applyToHeader(reply.Header)
	if socket, ok := reply.Body.(io.ReadWriteCloser); ok && reply.StatusCode == http.StatusSwitchingProtocols {
		reply.Body = scrubbedSocket{&scrubber{source: socket, swaps: s, frames: new(httpbody.Frames)}, socket}
		return nil
	}
	encoding := httpbody.Encoding(reply.Header)
	plain := httpbody.Decode(reply.Body, encoding)
	if plain == nil {
		return fmt.Errorf("the reply has the encoding %.40q, in which belay cannot look for the credential", encoding)
	} else if encoding != "" {
		httpbody.MarkDecoded(reply)
	}
	reply.Body = &scrubbedBody{scrubber{source: plain, swaps: s}, reply.Body, reply}
	return nil
}
